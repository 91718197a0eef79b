"""The inner loop of decoding: some rows of a matrix times 1 to 8 activations, reading the weights once.

Blocks here are flat, with one entry for each thread, and a thread's several rows are unrolled as tuples.
Given blocks of [rows, groups], Triton lays codes, scales and activations out differently, and then
moves them between threads through shared memory in every step.
"""

from typing import Any, NamedTuple

import triton.language as tl

from redkiln.kernels.core.launch import GROUP, Block, Pointer, Record, Scalar, ceil_div, jit, padded
from redkiln.kernels.core.primitives import after_loads, clamped, dot4, keep_loads_ahead, log2_up, threads
from redkiln.kernels.formats.decoders import decode, fetch, has_offset, is_float, scales_halves_apart
from redkiln.kernels.formats.matrix import Matrix
from redkiln.presets.preset import MatvecTile

_CHANNEL_STRIDE = 4096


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


def plan_walk(matrix: Matrix, tokens: int, tile: MatvecTile, slots: int = 1) -> Walk:
    row_groups = slots * matrix.columns // GROUP
    groups = min(tile.groups, padded(row_groups))
    # Both were found on a Radeon 8060S. A matrix past L2 waits on memory, so more should be in flight.
    wide = tile.wide_above_bytes is not None and slots * matrix.nbytes // matrix.experts > tile.wide_above_bytes
    unroll = min(tile.unroll * (2 if wide else 1), ceil_div(row_groups, groups))
    # With rows a multiple of 4096 bytes apart, programs that keep step all ask the same memory channel.
    stagger = tile.stagger and matrix.codes[0].nbytes % _CHANNEL_STRIDE == 0
    return Walk(*map(tl.constexpr, (tokens, tile.rows, groups, tile.warps, unroll, stagger, slots)))


@jit
def _load_activation(
    x: Record, token: tl.constexpr, groups: Block, live: Block, gate: Block, ROW_GROUPS: tl.constexpr
) -> Record:
    words = groups[:, None] * 4 + tl.arange(0, 4)[None, :]
    codes = x.codes.to(tl.pointer_type(tl.int32)) + 2 * token * ROW_GROUPS * 4 + words
    statistics = tl.load(x.statistics + token * ROW_GROUPS * 4 + words)
    even, odd = tl.split(tl.reshape(statistics, (groups.shape[0], 2, 2)))
    scale, second_sum = tl.split(even)
    first_sum, _ = tl.split(odd)
    total = after_loads(first_sum, gate) + second_sum  # or Triton 3.8 waits for this before it loads the weights
    if live is not None:
        scale, total, second_sum = (
            tl.where(live, scale, 0.0),
            tl.where(live, total, 0.0),
            tl.where(live, second_sum, 0.0),
        )
    return tl.load(codes), tl.load(codes + ROW_GROUPS * 4), scale, total, second_sum


@jit
def _dot_group(codes: Record, scales: Record, x: Record, FORMAT: tl.constexpr) -> Block:
    first_scale, second_scale, offset, second_offset = scales
    x_first, x_second, x_scale, x_total, x_second_sum = x
    zeros = tl.zeros_like(x_first)
    dots = dot4(codes[0], x_first, zeros)
    if scales_halves_apart(FORMAT):
        second_dots = tl.sum(dot4(codes[1], x_second, zeros), 1)
        product = tl.sum(dots, 1).to(tl.float32) * first_scale + second_dots.to(tl.float32) * second_scale
    else:
        product = tl.sum(dot4(codes[1], x_second, dots), 1).to(tl.float32) * first_scale
    product *= x_scale
    if has_offset(FORMAT):
        product += offset * x_total
        if scales_halves_apart(FORMAT):
            product += (second_offset - offset) * x_second_sum
    return product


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
            inputs += (floats if live is None else tl.where(live[:, None], floats, 0.0),)
        else:
            inputs += (_load_activation(x, token, units, live, gate, UNITS),)
    updated: Record = ()
    for row in tl.static_range(len(fetched)):
        if not is_float(FORMAT):
            planes: Record = ()
            for plane in tl.static_range(len(fetched[row])):
                planes += (after_loads(fetched[row][plane], gate),)
            codes, scales = decode(planes, units, table, FORMAT)
        for token in tl.static_range(walk.TOKENS):
            if is_float(FORMAT):
                product = tl.sum(fetched[row].to(tl.float32) * inputs[token], 1)
            else:
                product = _dot_group(codes, scales, inputs[token], FORMAT)
            updated += (totals[row * walk.TOKENS + token] + product,)
    return updated


@jit
def dot_rows(matrix: Record, x: Record, first_row: Scalar, walk: Record, experts: Pointer) -> Record:
    """Each thread's partial sums, by its row and then by token. `row_sums` finishes them.

    `experts` is None, or points to the index of the expert in each slot.
    """
    # A thread takes 16 bytes of a row at a time: 32 codes, or 8 half floats.
    UNITS: tl.constexpr = walk.SLOTS * matrix.COLUMNS // (8 if is_float(matrix.FORMAT) else 32)
    STEPS: tl.constexpr = (UNITS - 1) // (walk.GROUPS * walk.UNROLL) + 1
    THREADS: tl.constexpr = threads(walk.WARPS, walk.ROWS * walk.GROUPS)
    ROWS_EACH: tl.constexpr = walk.ROWS * walk.GROUPS // THREADS
    tl.static_assert(walk.GROUPS <= THREADS, "a tile needs a thread for each of its groups")
    thread = tl.arange(0, THREADS)
    rows = first_row + thread // walk.GROUPS * ROWS_EACH
    totals: Record = ()
    for _ in tl.static_range(ROWS_EACH * walk.TOKENS):
        totals += (tl.zeros((THREADS,), tl.float32),)
    for step in tl.range(0, STEPS, num_stages=1):
        place = (tl.program_id(0) + step) % STEPS if walk.STAGGER else step
        units = thread % walk.GROUPS + place * (walk.GROUPS * walk.UNROLL)
        # Every load of a step is issued before any is used: memory's latency is then paid once.
        fetched: Record = ()
        for part in tl.static_range(walk.UNROLL):
            fetched += (_fetch_rows(matrix, rows, units + part * walk.GROUPS, walk, experts, ROWS_EACH, UNITS),)
        gate = keep_loads_ahead(_quantised_planes(fetched, matrix.FORMAT))
        for part in tl.static_range(walk.UNROLL):
            own_units = units + part * walk.GROUPS
            totals = _accumulate(totals, fetched[part], gate, x, own_units, walk, matrix.table, matrix.FORMAT, UNITS)
    return totals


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
    if walk.ROWS % 32 == 0:
        # This changes no value. It brings the rows into one warp, where quantising them needs no barrier.
        sums = tl.gather(sums, tl.arange(0, walk.ROWS), 0)
    return sums
