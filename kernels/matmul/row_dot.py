"""The inner loop of decoding: some rows of a matrix times 1 to 8 activations, reading the weights once.

Blocks here are flat, with one entry for each thread, and a thread's several rows are unrolled as tuples.
Given blocks of [rows, groups], Triton lays codes, scales and activations out differently, and then
moves them between threads through shared memory in every step.
"""

from typing import Any, NamedTuple

import triton.language as tl

from redkiln.kernels.core.launch import GROUP, Block, Pointer, Record, Scalar, ceil_div, compile_time, jit, padded
from redkiln.kernels.core.primitives import after_loads, clamped, dot4, keep_loads_ahead, log2_up, one_a_thread, threads
from redkiln.kernels.elementwise.activation import Activation
from redkiln.kernels.formats.decoders import decode, fetch, has_offset, is_float, scales_halves_apart
from redkiln.kernels.formats.matrix import FLOAT_TYPES, Matrix
from redkiln.presets.preset import MatvecTile

_CHANNEL_STRIDE = 4096
_LANES = 32
_MOST_HELD_GROUPS = 8
"""A thread has no registers for more of a gate's and an up projection's weights at once."""


class Walk(NamedTuple):
    """How one program walks a matrix. All fields are `tl.constexpr`."""

    TOKENS: Any
    ROWS: Any
    GROUPS: Any
    WARPS: Any
    UNROLL: Any
    STAGGER: Any
    SLOTS: Any
    """How many experts' rows lie end to end in one row of the product."""
    PAIRED: Any = tl.constexpr(False)
    """Whether a gate and an up projection are walked together."""
    HEAD: Any = tl.constexpr(0)
    HEAD_EPSILON: Any = tl.constexpr(0.0)
    """As the activation has them."""

    def over(self, x: Activation) -> "Walk":
        return self._replace(HEAD=x.HEAD, HEAD_EPSILON=x.HEAD_EPSILON)


def plan_walk(matrix: Matrix, tokens: int, tile: MatvecTile, slots: int = 1) -> Walk:
    row_groups = slots * matrix.columns // GROUP
    groups = min(tile.groups, padded(row_groups))
    # Both were found on a Radeon 8060S. A matrix past L2 waits on memory, so more should be in flight.
    wide = tile.wide_above_bytes is not None and slots * matrix.nbytes // matrix.experts > tile.wide_above_bytes
    unroll = min(tile.unroll * (2 if wide else 1), ceil_div(row_groups, groups))
    # With rows a multiple of 4096 bytes apart, programs that keep step all ask the same memory channel.
    stagger = tile.stagger and matrix.codes[0].nbytes % _CHANNEL_STRIDE == 0
    return Walk(*map(tl.constexpr, (tokens, tile.rows, groups, tile.warps, unroll, stagger, slots)))


def plan_gate_up(gate: Matrix, up: Matrix, tokens: int, tile: MatvecTile) -> Walk:
    walk = plan_walk(gate, tokens, tile)
    held = 2 * ceil_div(tile.rows * walk.GROUPS.value, _LANES * tile.warps) * walk.UNROLL.value
    return walk._replace(PAIRED=tl.constexpr(gate.format == up.format and held * tokens <= _MOST_HELD_GROUPS))


def plan_one_step(matrix: Matrix, tile: MatvecTile) -> Walk:
    """For short rows, which `fetch_step` then takes whole."""
    walk = plan_walk(matrix, 1, tile)
    units = matrix.columns // _unit(matrix.format)
    return walk._replace(UNROLL=tl.constexpr(ceil_div(units, walk.GROUPS.value)))


@jit
def _head_factors(squares: Pointer, columns: Block, gate: Block, walk: Record) -> Block:
    """The norm's factor for the head of each of `columns`."""
    HALVES: tl.constexpr = walk.HEAD // 16
    WORDS: tl.constexpr = 4 if HALVES > 4 else HALVES  # so many stay in one thread
    first, total = (columns // walk.HEAD * HALVES)[:, None], tl.zeros((columns.shape[0], WORDS), tl.float32)
    for start in tl.static_range(0, HALVES, WORDS):
        total += after_loads(tl.load(squares + first + start + tl.arange(0, WORDS)[None, :]), gate)
    return tl.rsqrt(tl.sum(total, 1) / walk.HEAD + walk.HEAD_EPSILON)


@jit
def _load_activation(
    x: Record, token: tl.constexpr, groups: Block, live: Block, gate: Block, walk: Record, ROW_GROUPS: tl.constexpr
) -> Record:
    words = groups[:, None] * 4 + tl.arange(0, 4)[None, :]
    codes = x.codes.to(tl.pointer_type(tl.int32)) + 2 * token * ROW_GROUPS * 4 + words
    scales, sums = tl.split(tl.reshape(tl.load(x.scales + token * ROW_GROUPS * 4 + words), (groups.shape[0], 2, 2)))
    first_scale, second_scale = tl.split(scales)
    first_sum, second_sum = tl.split(sums)
    total = after_loads(first_sum, gate) + second_sum  # or Triton 3.8 waits for this before it loads the weights
    if walk.HEAD:
        factors = _head_factors(x.squares + token * ROW_GROUPS * 2, groups * 32, gate, walk)
        first_scale, second_scale = first_scale * factors, second_scale * factors
        total, second_sum = total * factors, second_sum * factors
    if live is not None:
        first_scale, second_scale = tl.where(live, first_scale, 0.0), tl.where(live, second_scale, 0.0)
        total, second_sum = tl.where(live, total, 0.0), tl.where(live, second_sum, 0.0)
    return tl.load(codes), tl.load(codes + ROW_GROUPS * 4), first_scale, second_scale, total, second_sum


@jit
def _add_group(total: Block, codes: Record, scales: Record, x: Record, FORMAT: tl.constexpr) -> Block:
    first_scale, second_scale, offset, second_offset = scales
    x_first, x_second, x_first_scale, x_second_scale, x_total, x_second_sum = x
    zeros = tl.zeros_like(x_first)
    first = tl.sum(dot4(codes[0], x_first, zeros), 1).to(tl.float32) * x_first_scale
    second = tl.sum(dot4(codes[1], x_second, zeros), 1).to(tl.float32)
    if scales_halves_apart(FORMAT):
        total = total + first * first_scale + second * x_second_scale * second_scale
    else:
        total += (second * x_second_scale + first) * first_scale
    if has_offset(FORMAT):
        total += offset * x_total
        if scales_halves_apart(FORMAT):
            total += (second_offset - offset) * x_second_sum
    return total


@jit
def _fetch_rows(
    matrix: Record, rows: Block, units: Block, walk: Record, experts: Pointer, COUNT: tl.constexpr, UNITS: tl.constexpr
) -> Record:
    ROW_UNITS: tl.constexpr = UNITS // walk.SLOTS
    units = clamped(units, UNITS, walk.GROUPS * walk.UNROLL)
    if experts is not None:
        units = tl.load(experts + units // ROW_UNITS) * (matrix.ROWS * ROW_UNITS) + units % ROW_UNITS
    fetched: Record = ()
    for row in tl.static_range(COUNT):
        index = clamped(rows + row, matrix.ROWS, walk.ROWS) * ROW_UNITS + units
        if is_float(matrix.FORMAT):
            fetched += (tl.load(matrix.codes + index[:, None] * 8 + tl.arange(0, 8)[None, :]),)
        else:
            fetched += (fetch(matrix, index, ""),)
    return fetched


@jit
def _quantised_planes(fetched: Record, FORMAT: tl.constexpr) -> Record:
    planes: Record = ()
    if not is_float(FORMAT):
        for part in tl.static_range(len(fetched)):
            for row in tl.static_range(len(fetched[part])):
                planes += fetched[part][row]
    return planes


@jit
def _accumulate(
    totals: Record,
    fetched: Record,
    gate: Block,
    x: Record,
    units: Block,
    walk: Record,
    table: Pointer,
    FORMAT: tl.constexpr,
    UNITS: tl.constexpr,
) -> Record:
    live = units < UNITS if UNITS % (walk.GROUPS * walk.UNROLL) != 0 else None
    units = clamped(units, UNITS, walk.GROUPS * walk.UNROLL)
    inputs: Record = ()
    for token in tl.static_range(walk.TOKENS):
        if is_float(FORMAT):
            floats = tl.load(x.floats + (units + token * UNITS)[:, None] * 8 + tl.arange(0, 8)[None, :])
            if walk.HEAD:
                floats *= _head_factors(x.squares + token * (UNITS // 2), units * 8, units, walk)[:, None]
            inputs += (floats if live is None else tl.where(live[:, None], floats, 0.0),)
        else:
            inputs += (_load_activation(x, token, units, live, gate, walk, UNITS),)
    updated: Record = ()
    for row in tl.static_range(len(fetched)):
        if not is_float(FORMAT):
            planes: Record = ()
            for plane in tl.static_range(len(fetched[row])):
                planes += (after_loads(fetched[row][plane], gate),)
            codes, scales = decode(planes, units, table, FORMAT)
        for token in tl.static_range(walk.TOKENS):
            total = totals[row * walk.TOKENS + token]
            if is_float(FORMAT):
                updated += (total + tl.sum(fetched[row].to(tl.float32) * inputs[token], 1),)
            else:
                updated += (_add_group(total, codes, scales, inputs[token], FORMAT),)
    return updated


@compile_time
def _unit(format_name: str) -> int:
    """A thread takes 16 bytes of a row at a time: 32 codes, or 8 half floats."""
    return 8 if format_name in FLOAT_TYPES else GROUP


@jit
def _threads(walk: Record) -> Block:
    THREADS: tl.constexpr = threads(walk.WARPS, walk.ROWS * walk.GROUPS)
    tl.static_assert(walk.GROUPS <= THREADS, "a tile needs a thread for each of its groups")
    return tl.arange(0, THREADS)


@jit
def fetch_step(matrix: Record, twin: Record, first_row: Scalar, walk: Record, experts: Pointer, step: Scalar) -> Record:
    """Every load of a step is issued before any is used: memory's latency is then paid once."""
    UNITS: tl.constexpr = walk.SLOTS * matrix.COLUMNS // _unit(matrix.FORMAT)
    thread = _threads(walk)
    ROWS_EACH: tl.constexpr = walk.ROWS * walk.GROUPS // thread.shape[0]
    rows = first_row + thread // walk.GROUPS * ROWS_EACH
    fetched: Record = ()
    for part in tl.static_range(walk.UNROLL):
        units = thread % walk.GROUPS + (step * walk.UNROLL + part) * walk.GROUPS
        of_both: Record = _fetch_rows(matrix, rows, units, walk, experts, ROWS_EACH, UNITS)
        if walk.PAIRED:
            of_both += _fetch_rows(twin, rows, units, walk, experts, ROWS_EACH, UNITS)
        fetched += (of_both,)
    return fetched


@jit
def add_step(totals: Record, fetched: Record, matrix: Record, x: Record, walk: Record, step: Scalar) -> Record:
    UNITS: tl.constexpr = walk.SLOTS * matrix.COLUMNS // _unit(matrix.FORMAT)
    gate = keep_loads_ahead(_quantised_planes(fetched, matrix.FORMAT))
    for part in tl.static_range(walk.UNROLL):
        units = _threads(walk) % walk.GROUPS + (step * walk.UNROLL + part) * walk.GROUPS
        totals = _accumulate(totals, fetched[part], gate, x, units, walk, matrix.table, matrix.FORMAT, UNITS)
    return totals


@jit
def no_totals(walk: Record) -> Record:
    """Each thread's partial sums: by matrix, by its row and then by token. `row_sums` finishes one matrix's."""
    thread = _threads(walk)
    totals: Record = ()
    for _ in tl.static_range((1 + walk.PAIRED) * walk.ROWS * walk.GROUPS // thread.shape[0] * walk.TOKENS):
        totals += (tl.zeros(thread.shape, tl.float32),)
    return totals


@jit
def dot_rows(matrix: Record, twin: Record, x: Record, first_row: Scalar, walk: Record, experts: Pointer) -> Record:
    """`twin` is None unless the walk is `PAIRED`. `experts` is None, or points to the expert in each slot."""
    UNITS: tl.constexpr = walk.SLOTS * matrix.COLUMNS // _unit(matrix.FORMAT)
    STEPS: tl.constexpr = (UNITS - 1) // (walk.GROUPS * walk.UNROLL) + 1
    totals = no_totals(walk)
    for step in tl.range(0, STEPS, num_stages=1):
        place = (tl.program_id(0) + step) % STEPS if walk.STAGGER else step
        totals = add_step(totals, fetch_step(matrix, twin, first_row, walk, experts, place), matrix, x, walk, place)
    return totals


@jit
def dot_gate_up(gate: Record, up: Record, x: Record, first_row: Scalar, walk: Record) -> tuple[Record, Record]:
    """In one walk they share each wait for memory, and each load of the activation."""
    if walk.PAIRED:
        both = dot_rows(gate, up, x, first_row, walk, None)
        gates: Record = ()
        ups: Record = ()
        for index in tl.static_range(len(both) // 2):
            gates, ups = gates + (both[index],), ups + (both[index + len(both) // 2],)
        return gates, ups
    else:
        return dot_rows(gate, None, x, first_row, walk, None), dot_rows(up, None, x, first_row, walk, None)


@jit
def row_sums(totals: Record, token: tl.constexpr, walk: Record) -> Block:
    """One token's result for each of the program's rows."""
    ROWS_EACH: tl.constexpr = len(totals) // walk.TOKENS
    parts: Record = ()
    for row in tl.static_range(ROWS_EACH):
        parts += (totals[row * walk.TOKENS + token],)
    # Joined into one block first, so that all rows share one reduction.
    for _ in tl.static_range(log2_up(ROWS_EACH)):
        joined: Record = ()
        for index in tl.static_range(len(parts) // 2):
            joined += (tl.join(parts[index], parts[index + len(parts) // 2]),)
        parts = joined
    by_row = tl.reshape(parts[0], (walk.ROWS // ROWS_EACH, walk.GROUPS, ROWS_EACH))
    sums = tl.reshape(tl.sum(by_row, 1), (walk.ROWS,))
    if walk.ROWS % 16 == 0:
        sums = one_a_thread(sums)  # quantising them then needs no barrier
    return sums
