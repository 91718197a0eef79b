"""What prefill does between its matrix products: residual and norm, or SwiGLU, a token's row at a time.

Real models reach activations of 1e5, past float16. So a row goes into a product scaled to a fixed length,
which also bounds the results, and its float32 scale is applied by whichever kernel reads those.
"""

from typing import NamedTuple

import torch
import triton.language as tl

from redkiln.kernels.launch import (
    Block,
    Pointer,
    Record,
    Scalar,
    ceil_div,
    jit,
    jit_any_length,
    launch,
    padded,
    with_twin,
)
from redkiln.kernels.primitives import silu
from redkiln.presets.preset import RowTile

_ROW_LENGTH = 64.0


class Rows(NamedTuple):
    scaled: torch.Tensor
    """float16 [tokens, columns]."""
    scales: torch.Tensor | None
    """float32 [tokens]; None means 1."""


def true_values(rows: Rows) -> torch.Tensor:
    return rows.scaled.float() * (1.0 if rows.scales is None else rows.scales[:, None])


@jit
def _load(
    source: Pointer,
    scales: Pointer,
    residual: Pointer,
    tokens: Block,
    columns: Block,
    live: Block,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
) -> Block:
    values = tl.zeros(live.shape, tl.float32)
    if source is not None:
        place = source + tokens * (2 * WIDTH if GATED else WIDTH) + columns
        scale = 1.0 if scales is None else tl.load(scales + tokens)
        values = tl.load(place, live, 0.0).to(tl.float32) * scale
        if GATED:
            values = silu(values) * (tl.load(place + WIDTH, live, 0.0).to(tl.float32) * scale)
    if residual is not None:
        values += tl.load(residual + tokens * WIDTH + columns, live, 0.0)
    return values


@jit_any_length("count")
def _prepare_rows(
    out: Record,
    source: Pointer,
    scales: Pointer,
    residual: Pointer,
    weight: Pointer,
    count: Scalar,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    EPSILON: tl.constexpr,
    LENGTH: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    places = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    tokens, lanes = tl.minimum(places, count - 1), tl.arange(0, STEP)[None, :]
    squares, weighted_squares = tl.zeros((TOKENS, 1), tl.float32), tl.zeros((TOKENS, 1), tl.float32)
    for start in range(0, WIDTH, STEP):
        columns = start + lanes
        values = _load(source, scales, residual, tokens, columns, (places < count) & (columns < WIDTH), WIDTH, GATED)
        if weight is not None:
            squares += tl.sum(values * values, 1, keep_dims=True)
            values *= tl.load(weight + columns, columns < WIDTH, 0.0)
        weighted_squares += tl.sum(values * values, 1, keep_dims=True)
    scale = tl.maximum(tl.sqrt(weighted_squares) / LENGTH, 1e-30)
    shrink = 1.0 / scale
    for start in range(0, WIDTH, STEP):
        columns = start + lanes
        live = (places < count) & (columns < WIDTH)
        values = _load(source, scales, residual, tokens, columns, live, WIDTH, GATED)
        if weight is not None:
            tl.store(residual + tokens * WIDTH + columns, values, live)
            values *= tl.load(weight + columns, columns < WIDTH, 0.0)
        tl.store(out.scaled + tokens * WIDTH + columns, (values * shrink).to(tl.float16), live)
    if weight is not None:
        scale *= tl.rsqrt(squares / WIDTH + EPSILON)
    tl.store(out.scales + places, scale, places < count)


def _launch(
    out: Rows,
    source: Rows | None,
    tile: RowTile,
    residual: torch.Tensor | None = None,
    weight: torch.Tensor | None = None,
    epsilon: float = 0.0,
    gated: bool = False,
) -> None:
    count, width = out.scaled.shape
    constants = width, gated, epsilon, _ROW_LENGTH, tile.rows, min(tile.columns, padded(width))
    grid = (ceil_div(count, tile.rows),)
    launch(
        _prepare_rows,
        grid,
        out,
        *(source or (None, None)),
        residual,
        weight,
        count,
        *constants,
        num_warps=tile.warps,
        num_stages=1,
    )


def _store_twin(out: Rows, values: torch.Tensor) -> None:
    assert out.scales is not None
    out.scales.copy_((values.norm(dim=1) / _ROW_LENGTH).clamp(min=1e-30))
    out.scaled.copy_(values / out.scales[:, None])


def _add_norm_twin(
    out: Rows, residual: torch.Tensor, update: Rows | None, weight: torch.Tensor, epsilon: float, tile: RowTile
) -> None:
    if update is not None:
        residual += true_values(update)
    _store_twin(out, torch.nn.functional.rms_norm(residual, weight.shape, weight, epsilon))


@with_twin(_add_norm_twin)
def add_norm_rows(
    out: Rows, residual: torch.Tensor, update: Rows | None, weight: torch.Tensor, epsilon: float, tile: RowTile
) -> None:
    """Add `update` to `residual`; `out` is the RMS norm of the sum."""
    _launch(out, update, tile, residual, weight, epsilon)


def _swiglu_twin(out: Rows, gate_and_up: Rows, tile: RowTile) -> None:
    gate, up = true_values(gate_and_up).chunk(2, dim=1)
    _store_twin(out, torch.nn.functional.silu(gate) * up)


@with_twin(_swiglu_twin)
def swiglu_rows(out: Rows, gate_and_up: Rows, tile: RowTile) -> None:
    _launch(out, gate_and_up, tile, gated=True)


def _rescale_twin(out: Rows, values: torch.Tensor, tile: RowTile) -> None:
    _store_twin(out, values.float())


@with_twin(_rescale_twin)
def rescale_rows(out: Rows, values: torch.Tensor, tile: RowTile) -> None:
    _launch(out, Rows(values, None), tile)
