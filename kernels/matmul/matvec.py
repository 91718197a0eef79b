"""Decode's three matrix-vector products, each fused with what follows it."""

import torch
import triton.language as tl
from msgspec.structs import replace

from redkiln.kernels.core.launch import Pointer, Record, Scalar, ceil_div, jit, launch, padded, with_reference
from redkiln.kernels.elementwise.activation import (
    HALF,
    Activation,
    inverse_rms,
    load_squares,
    norm_quantise,
    normed_values,
    store_activation,
    store_activation_reference,
)
from redkiln.kernels.elementwise.gating import Gating, gated, gated_reference, sigmoid
from redkiln.kernels.formats.matrix import Matrix, dequantise_rows
from redkiln.kernels.matmul.router_scores import Scores, add_scores, add_scores_reference, load_columns
from redkiln.kernels.matmul.row_dot import dot_gate_up, dot_rows, plan_gate_up, plan_walk, row_sums
from redkiln.presets.preset import MatvecTile, RowTile

_REFERENCE_ROWS = 2048
_ROUTER_WEIGHTS_A_WARP, _MOST_WARPS = 512, 16


@jit
def _project(
    out: Pointer,
    matrices: Record,
    x: Record,
    walk: Record,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    EPSILON: tl.constexpr,
    CAP: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = matrices[0].COLUMNS
    tile, squares = tl.program_id(0), load_squares(x, 0, COLUMNS)
    for index in tl.static_range(COUNT):
        tiles = (matrices[index].ROWS + walk.ROWS - 1) // walk.ROWS
        if tile >= 0 and tile < tiles:
            totals = dot_rows(matrices[index], None, x, tile * walk.ROWS, walk, None)
            rows = tile * walk.ROWS + tl.arange(0, walk.ROWS)
            for token in tl.static_range(walk.TOKENS):
                scale = inverse_rms(load_squares(x, token, COLUMNS) if token else squares, COLUMNS, EPSILON)
                values = row_sums(totals, token, walk) * scale
                if CAP > 0:
                    values = (sigmoid(values * (2.0 / CAP)) * 2.0 - 1.0) * CAP
                tl.store(out + token * WIDTH + rows, values, rows < matrices[index].ROWS)
        tile -= tiles
        out += matrices[index].ROWS


@jit
def _gate_up(
    out: Record, gate: Record, up: Record, x: Record, walk: Record, EPSILON: tl.constexpr, GATING: tl.constexpr
) -> None:
    gate_up_rows(out, gate, up, x, walk, tl.program_id(0) * walk.ROWS, EPSILON, GATING)


@jit
def gate_up_rows(
    out: Record,
    gate: Record,
    up: Record,
    x: Record,
    walk: Record,
    start: Scalar,
    EPSILON: tl.constexpr,
    GATING: tl.constexpr,
) -> None:
    rows, squares = start + tl.arange(0, walk.ROWS), load_squares(x, 0, gate.COLUMNS)
    gates, ups = dot_gate_up(gate, up, x, start, walk)
    for token in tl.static_range(walk.TOKENS):
        scale = inverse_rms(load_squares(x, token, gate.COLUMNS) if token else squares, gate.COLUMNS, EPSILON)
        values = gated(row_sums(gates, token, walk) * scale, row_sums(ups, token, walk) * scale, GATING)
        if walk.ROWS % 16 == 0:
            store_activation(out, token, start, values, None, gate.ROWS)
        else:
            tl.store(out.floats + token * gate.ROWS + rows, values, rows < gate.ROWS)


@jit
def _add_residual(
    residual: Pointer,
    out: Record,
    weight: Pointer,
    matrix: Record,
    x: Record,
    walk: Record,
    bias: Pointer,
    scores: Record,
    ROUTERS: tl.constexpr,
) -> None:
    add_residual_rows(residual, out, weight, matrix, x, walk, tl.program_id(0) * walk.ROWS, bias, scores, ROUTERS)


@jit
def add_residual_rows(
    residual: Pointer,
    out: Record,
    weight: Pointer,
    matrix: Record,
    x: Record,
    walk: Record,
    start: Scalar,
    bias: Pointer,
    scores: Record,
    ROUTERS: tl.constexpr,
) -> None:
    rows = start + tl.arange(0, walk.ROWS)
    live = rows < matrix.ROWS
    # Loaded first, so that their latency passes while the weights stream in.
    weights = tl.load(weight + rows, live, 0.0)
    constant = 0.0 if bias is None else tl.load(bias + rows, live, 0.0)
    before: Record = ()
    for token in tl.static_range(walk.TOKENS):
        before += (tl.load(residual + token * matrix.ROWS + rows, live, 0.0) + constant,)
    routers: Record = ()
    for index in tl.static_range(ROUTERS):
        routers += (load_columns(scores.routers[index], rows),)
    totals = dot_rows(matrix, None, x, start, walk, None)
    for token in tl.static_range(walk.TOKENS):
        values = before[token] + row_sums(totals, token, walk)
        tl.store(residual + token * matrix.ROWS + rows, values, live)
        if ROUTERS > 0:
            add_scores(scores, token, routers, values * weights)
        if walk.ROWS % 16 == 0:
            store_activation(out, token, start, values, weights, matrix.ROWS)


def _product_reference(matrix: Matrix, x: Activation, epsilon: float | None = None) -> torch.Tensor:
    values = normed_values(x, matrix.format, epsilon)
    parts = (
        dequantise_rows(matrix, slice(row, row + _REFERENCE_ROWS)) for row in range(0, matrix.rows, _REFERENCE_ROWS)
    )
    return torch.cat([values @ part.T for part in parts], dim=1)


def _project_reference(
    out: torch.Tensor,
    matrices: tuple[Matrix, ...],
    x: Activation,
    epsilon: float | None,
    tile: MatvecTile,
    cap: float = 0.0,
) -> None:
    out.copy_(torch.cat([_product_reference(matrix, x, epsilon) for matrix in matrices], dim=1))
    if cap:
        out.div_(cap).tanh_().mul_(cap)


@with_reference(_project_reference)
def project(
    out: torch.Tensor,
    matrices: tuple[Matrix, ...],
    x: Activation,
    epsilon: float | None,
    tile: MatvecTile,
    cap: float = 0.0,
) -> None:
    """Normalised `x` times each of `matrices`, side by side in `out`: Q, K and V in one launch, or the logits.

    With no `epsilon`, `x` is taken as it is. A `cap` limits the results softly, by tanh.
    """
    walk = plan_walk(matrices[0], len(out), tile).over(x)
    grid = (sum(ceil_div(matrix.rows, tile.rows) for matrix in matrices),)
    launch(_project, grid, out, matrices, x, walk, len(matrices), out.shape[1], epsilon, cap, num_warps=tile.warps)


def _gate_up_reference(
    out: Activation,
    gate: Matrix,
    up: Matrix,
    x: Activation,
    epsilon: float | None,
    tile: MatvecTile,
    quantise: RowTile,
    gating: Gating = "swiglu",
) -> None:
    store_activation_reference(
        out, gated_reference(_product_reference(gate, x, epsilon), _product_reference(up, x, epsilon), gating), None
    )


@with_reference(_gate_up_reference)
def gate_up(
    out: Activation,
    gate: Matrix,
    up: Matrix,
    x: Activation,
    epsilon: float | None,
    tile: MatvecTile,
    quantise: RowTile,
    gating: Gating = "swiglu",
) -> None:
    """The gated product of normalised `x`, quantised into `out`."""
    walk = plan_gate_up(gate, up, len(out.floats), tile)
    launch(_gate_up, (ceil_div(gate.rows, tile.rows),), out, gate, up, x, walk, epsilon, gating, num_warps=tile.warps)
    if tile.rows % HALF:
        norm_quantise.kernel(out, out.floats, None, quantise)


def _add_residual_reference(
    residual: torch.Tensor,
    out: Activation,
    weight: torch.Tensor,
    matrix: Matrix,
    x: Activation,
    tile: MatvecTile,
    quantise: RowTile,
    bias: torch.Tensor | None = None,
    scores: Scores | None = None,
) -> None:
    residual += _product_reference(matrix, x) + (0.0 if bias is None else bias)
    store_activation_reference(out, residual, weight)
    if scores:
        add_scores_reference(scores, out.floats)


@with_reference(_add_residual_reference)
def add_residual(
    residual: torch.Tensor,
    out: Activation,
    weight: torch.Tensor,
    matrix: Matrix,
    x: Activation,
    tile: MatvecTile,
    quantise: RowTile,
    bias: torch.Tensor | None = None,
    scores: Scores | None = None,
) -> None:
    """Add `matrix` times `x` to `residual`, and quantise the sum into `out` with the next norm's `weight`.

    `scores` are those of a mixture that comes next.
    """
    if scores:  # each thread also holds its share of the router's weights
        warps = padded(ceil_div(scores.routers[0].rows * tile.rows, _ROUTER_WEIGHTS_A_WARP))
        tile = replace(tile, warps=max(tile.warps, min(warps, _MOST_WARPS)))
    walk = plan_walk(matrix, len(residual), tile).over(x)
    grid = (ceil_div(matrix.rows, tile.rows),)
    routers = len(scores.routers) if scores else 0
    launch(_add_residual, grid, residual, out, weight, matrix, x, walk, bias, scores, routers, num_warps=tile.warps)
    if tile.rows % HALF:
        norm_quantise.kernel(out, residual, weight, quantise)
