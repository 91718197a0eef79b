"""A mixture's prefill, as two grouped GEMMs over choices that are sorted by expert.

The first gathers tokens, and one tile of them feeds both gate and up. The second scales by the routing weight, and
scatters. Programs find their tile from the experts' counts, so the host never learns the routing.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch.nn.functional import linear

from redkiln.kernels.core.launch import Block, Pointer, Record, ceil_div, jit, launch, padded, with_reference
from redkiln.kernels.core.primitives import clamped
from redkiln.kernels.elementwise.gating import gated, gated_reference
from redkiln.kernels.elementwise.rows import Rows, true_values
from redkiln.kernels.formats.decoders import load_operand
from redkiln.kernels.formats.matrix import Matrix, operand_rows
from redkiln.kernels.matmul.gemm import step_depth
from redkiln.kernels.moe.routing import Experts, Sorted
from redkiln.presets.preset import MatrixTile

_BAND = 8
"""This many tiles of tokens go through all rows together, so that both stay in the cache."""
_STREAMING_HEIGHT = 32
_REFERENCE_WEIGHTS = 2**24


class Tiling(NamedTuple):
    """All fields are `tl.constexpr`."""

    TOKENS: Any
    ROWS: Any
    DEPTH: Any
    ROW_TILES: Any
    EXPERTS: Any
    PADDED_EXPERTS: Any
    BAND: Any
    READ_ONCE: Any
    PIPELINED: Any


def _launch(kernel: Any, matrix: Matrix, by_expert: Sorted, tile: MatrixTile, *arguments: Any) -> None:
    choices, experts, row_tiles = len(by_expert.order), len(by_expert.counts), ceil_div(matrix.rows, tile.rows)
    # Under a short tile an expert's weights are read once, and would only crowd the cache.
    is_read_once = tile.tokens <= _STREAMING_HEIGHT
    sizes = (
        tile.tokens,
        tile.rows,
        step_depth(matrix, tile),
        row_tiles,
        experts,
        padded(experts),
        _BAND,
        is_read_once,
        tile.stages > 1,
    )
    most_tiles = choices // tile.tokens + min(matrix.experts, choices)
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    launch(kernel, (most_tiles * row_tiles,), *arguments, by_expert, Tiling(*map(tl.constexpr, sizes)), **options)


@jit
def _find_tile(by_expert: Record, tiling: Record) -> Record:
    """Whether this program has a tile; its expert's slot; its first row; and its first and the expert's last place."""
    experts = tl.arange(0, tiling.PADDED_EXPERTS)
    counts = tl.load(by_expert.counts + experts, experts < tiling.EXPERTS, 0)
    tiles = (counts + (tiling.TOKENS - 1)) // tiling.TOKENS
    if by_expert.slots is not None:
        slots = tl.load(by_expert.slots + experts, experts < tiling.EXPERTS, -1)
        tiles = tl.where(slots >= 0, tiles, 0)
    all_tiles, program = tl.sum(tiles), tl.program_id(0)
    first, within = (
        program // (tiling.BAND * tiling.ROW_TILES) * tiling.BAND,
        program % (tiling.BAND * tiling.ROW_TILES),
    )
    band = tl.maximum(tl.minimum(all_tiles - first, tiling.BAND), 1)
    tile = first + within % band
    is_earlier = tl.cumsum(tiles) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    place = tl.sum(tl.where(is_earlier, counts - tiles * tiling.TOKENS, 0)) + tile * tiling.TOKENS
    last = tl.sum(tl.where(experts <= expert, counts, 0)) - 1
    if by_expert.slots is not None:
        expert = tl.sum(tl.where(experts == expert, slots, 0))
    return program < all_tiles * tiling.ROW_TILES, expert, within // band * tiling.ROWS, place, last


@jit
def _load_inputs(inputs: Block, start: Block, COLUMNS: tl.constexpr, DEPTH: tl.constexpr) -> tuple[Block, Block]:
    """A step's activations, and the groups of weights that they meet."""
    columns = start + tl.arange(0, DEPTH)[:, None]
    values = tl.load(inputs + columns) if COLUMNS % DEPTH == 0 else tl.load(inputs + columns, columns < COLUMNS, 0.0)
    return values, clamped(start // 32 + tl.arange(0, DEPTH // 32), COLUMNS // 32, DEPTH // 32)


@jit
def _grouped_gate_up(
    out: Pointer, experts: Record, x: Record, USED: tl.constexpr, by_expert: Record, tiling: Record
) -> None:
    WIDTH: tl.constexpr = experts.gate.ROWS
    HIDDEN: tl.constexpr = experts.gate.COLUMNS
    has_tile, expert, first_row, first_place, last = _find_tile(by_expert, tiling)
    if has_tile:
        places = first_place + tl.arange(0, tiling.TOKENS)
        rows = tl.multiple_of(first_row, tiling.ROWS) + tl.arange(0, tiling.ROWS)
        tokens = tl.load(by_expert.order + tl.minimum(places, last)) // USED
        inputs, own_rows = x.scaled + tokens[None, :] * HIDDEN, expert * WIDTH + clamped(rows, WIDTH, tiling.ROWS)
        gate, up = (
            tl.zeros((tiling.ROWS, tiling.TOKENS), tl.float32),
            tl.zeros((tiling.ROWS, tiling.TOKENS), tl.float32),
        )
        for start in range(0, HIDDEN, tiling.DEPTH):
            values, groups = _load_inputs(inputs, start, HIDDEN, tiling.DEPTH)
            gate = tl.dot(
                load_operand(experts.gate, own_rows, groups, tiling.READ_ONCE, tiling.PIPELINED), values, gate
            )
            up = tl.dot(load_operand(experts.up, own_rows, groups, tiling.READ_ONCE, tiling.PIPELINED), values, up)
        scales = tl.load(x.scales + tokens)[None, :]
        gate, up = gate * scales, up * scales
        if experts.gate_bias is not None:
            gate += tl.load(experts.gate_bias + own_rows)[:, None]
            up += tl.load(experts.up_bias + own_rows)[:, None]
        live = (places <= last)[None, :] & (rows < WIDTH)[:, None]
        tl.store(out + places[None, :] * WIDTH + rows[:, None], gated(gate, up, experts.GATING), live)


def _spans(by_expert: Sorted) -> list[tuple[int, slice]]:
    ends = by_expert.counts.cumsum(0).tolist()
    slots = range(len(ends)) if by_expert.slots is None else by_expert.slots.tolist()
    spans = zip(slots, [0, *ends], ends, strict=False)
    return [(slot, slice(start, end)) for slot, start, end in spans if start < end and slot >= 0]


def _product_reference(
    matrix: Matrix, bias: torch.Tensor | None, by_expert: Sorted, values: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The places that have an expert here, and their results. Experts are decoded in batches, to spare launches."""
    spans, device = _spans(by_expert), values.device
    step, results = max(_REFERENCE_WEIGHTS // (matrix.rows * matrix.columns), 1), [values.new_zeros((0, matrix.rows))]
    for batch in (spans[start : start + step] for start in range(0, len(spans), step)):
        rows = torch.tensor([slot for slot, _ in batch])[:, None] * matrix.rows + torch.arange(matrix.rows)
        decoded = operand_rows(matrix, rows.flatten().to(device)).split(matrix.rows)
        for (slot, span), weights in zip(batch, decoded, strict=True):
            results.append(linear(values[span], weights, None if bias is None else bias[slot]))
    places = [place for _, span in spans for place in range(span.start, span.stop)]
    return torch.tensor(places, dtype=torch.int64, device=device), torch.cat(results)


def _gate_up_reference(out: torch.Tensor, experts: Experts, x: Rows, by_expert: Sorted, tile: MatrixTile) -> None:
    gathered = true_values(x)[by_expert.order // (len(out) // len(x.scaled))]
    places, gate = _product_reference(experts.gate, experts.gate_bias, by_expert, gathered)
    _, up = _product_reference(experts.up, experts.up_bias, by_expert, gathered)
    out[places] = gated_reference(gate, up, experts.GATING.value)


@with_reference(_gate_up_reference)
def grouped_gate_up(out: torch.Tensor, experts: Experts, x: Rows, by_expert: Sorted, tile: MatrixTile) -> None:
    """`out` is float32, since a gated value can pass float16's range: a row for each choice, in sorted order."""
    _launch(_grouped_gate_up, experts.gate, by_expert, tile, out, experts, x, len(out) // len(x.scaled))


@jit
def _grouped_down(out: Record, experts: Record, x: Record, weights: Pointer, by_expert: Record, tiling: Record) -> None:
    HIDDEN: tl.constexpr = experts.down.ROWS
    WIDTH: tl.constexpr = experts.down.COLUMNS
    has_tile, expert, first_row, first_place, last = _find_tile(by_expert, tiling)
    if has_tile:
        places = first_place + tl.arange(0, tiling.TOKENS)
        rows = tl.multiple_of(first_row, tiling.ROWS) + tl.arange(0, tiling.ROWS)
        own_places, own_rows = tl.minimum(places, last), expert * HIDDEN + clamped(rows, HIDDEN, tiling.ROWS)
        inputs = x.scaled + own_places[None, :] * WIDTH
        total = tl.zeros((tiling.ROWS, tiling.TOKENS), tl.float32)
        for start in range(0, WIDTH, tiling.DEPTH):
            values, groups = _load_inputs(inputs, start, WIDTH, tiling.DEPTH)
            total = tl.dot(
                load_operand(experts.down, own_rows, groups, tiling.READ_ONCE, tiling.PIPELINED), values, total
            )
        choices, scales = tl.load(by_expert.order + own_places), tl.load(x.scales + own_places)
        if experts.down_bias is not None:  # under a small scale, the bias would pass float16's range
            total = total * scales[None, :] + tl.load(experts.down_bias + own_rows)[:, None]
            scales = tl.maximum(scales, 1.0)
            total /= scales[None, :]
        live = (places <= last)[None, :] & (rows < HIDDEN)[:, None]
        tl.store(out.scaled + choices[None, :] * HIDDEN + rows[:, None], total.to(tl.float16), live)
        if first_row == 0:
            tl.store(out.scales + choices, scales * tl.load(weights + choices), places <= last)


def _down_reference(
    out: Rows, experts: Experts, x: Rows, weights: torch.Tensor, by_expert: Sorted, tile: MatrixTile
) -> None:
    assert out.scales is not None and x.scales is not None
    scales, values = x.scales if experts.down_bias is None else x.scales.clamp(min=1), true_values(x)
    places, results = _product_reference(experts.down, experts.down_bias, by_expert, values)
    choices = by_expert.order[places]
    out.scaled[choices] = (results / scales[places, None]).half()
    out.scales[choices] = scales[places] * weights.flatten()[choices]


@with_reference(_down_reference)
def grouped_down(
    out: Rows, experts: Experts, x: Rows, weights: torch.Tensor, by_expert: Sorted, tile: MatrixTile
) -> None:
    """`x` is in sorted order. `out` has a row for each choice, a token's together."""
    _launch(_grouped_down, experts.down, by_expert, tile, out, experts, x, weights)
