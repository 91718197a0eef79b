"""What prefill does between its matrix products: residual and norm, or gating, a token's row at a time.

Real models reach activations of 1e5, past float16. So a row goes into a product scaled to a fixed length,
which also bounds the results, and its float32 scale is applied by whichever kernel reads those.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl

from redkiln.kernels.core.launch import (
    Block,
    Pointer,
    Record,
    Scalar,
    ceil_div,
    jit,
    jit_any_length,
    launch,
    padded,
    with_reference,
)
from redkiln.kernels.elementwise.gating import Gating, gated, gated_reference
from redkiln.presets.preset import RowTile

ROW_LENGTH = 64.0


class Rows(NamedTuple):
    scaled: torch.Tensor
    """float16 [tokens, columns]."""
    scales: torch.Tensor | None
    """float32 [tokens]; None means 1."""


class _Source(NamedTuple):
    scaled: torch.Tensor | None
    scales: torch.Tensor | None
    bias: torch.Tensor | None


class _Form(NamedTuple):
    WIDTH: Any
    PARTS: Any
    GATING: Any


def true_values(rows: Rows) -> torch.Tensor:
    return rows.scaled.float() * (1.0 if rows.scales is None else rows.scales[:, None])


@jit
def _load(source: Record, residual: Pointer, tokens: Block, columns: Block, live: Block, form: Record) -> Block:
    values = tl.zeros(live.shape, tl.float32)
    if source.scaled is not None:
        for part in tl.static_range(form.PARTS):
            rows = tokens * form.PARTS + part
            place = source.scaled + rows * (form.WIDTH if form.GATING == "" else 2 * form.WIDTH) + columns
            scale = 1.0 if source.scales is None else tl.load(source.scales + rows)
            own = tl.load(place, live, 0.0).to(tl.float32) * scale
            if form.GATING != "":
                own = gated(own, tl.load(place + form.WIDTH, live, 0.0).to(tl.float32) * scale, form.GATING)
            values += own
    if source.bias is not None:
        values += tl.load(source.bias + columns, columns < form.WIDTH, 0.0)
    if residual is not None:
        values += tl.load(residual + tokens * form.WIDTH + columns, live, 0.0)
    return values


@jit_any_length("count")
def _prepare_rows(
    out: Record,
    source: Record,
    residual: Pointer,
    weight: Pointer,
    count: Scalar,
    form: Record,
    EPSILON: tl.constexpr,
    LENGTH: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = form.WIDTH
    places = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    tokens, lanes = tl.minimum(places, count - 1), tl.arange(0, STEP)[None, :]
    squares, weighted_squares = tl.zeros((TOKENS, 1), tl.float32), tl.zeros((TOKENS, 1), tl.float32)
    for start in range(0, WIDTH, STEP):
        columns = start + lanes
        values = _load(source, residual, tokens, columns, (places < count) & (columns < WIDTH), form)
        if weight is not None:
            squares += tl.sum(values * values, 1, keep_dims=True)
            values *= tl.load(weight + columns, columns < WIDTH, 0.0)
        weighted_squares += tl.sum(values * values, 1, keep_dims=True)
    scale = tl.maximum(tl.sqrt(weighted_squares) / LENGTH, 1e-30)
    shrink = 1.0 / scale
    for start in range(0, WIDTH, STEP):
        columns = start + lanes
        live = (places < count) & (columns < WIDTH)
        values = _load(source, residual, tokens, columns, live, form)
        if residual is not None:
            tl.store(residual + tokens * WIDTH + columns, values, live)
        if weight is not None:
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
    gating: Gating | None = None,
    bias: torch.Tensor | None = None,
) -> None:
    count, width = out.scaled.shape
    step = min(tile.columns, padded(width))
    tokens = tile.rows * (tile.columns // step) if tile.rows == 1 else tile.rows  # narrow rows share a program
    scaled, scales = source or (None, None)
    form = _Form(*map(tl.constexpr, (width, len(source.scaled) // count if source else 1, gating or "")))
    arguments = out, _Source(scaled, scales, bias), residual, weight, count, form, epsilon, ROW_LENGTH
    launch(_prepare_rows, (ceil_div(count, tokens),), *arguments, tokens, step, num_warps=tile.warps, num_stages=1)


def _store_reference(out: Rows, values: torch.Tensor) -> None:
    assert out.scales is not None
    out.scales.copy_((values.norm(dim=1) / ROW_LENGTH).clamp(min=1e-30))
    out.scaled.copy_(values / out.scales[:, None])


def _add_norm_reference(
    out: Rows,
    residual: torch.Tensor,
    update: Rows | None,
    weight: torch.Tensor,
    epsilon: float,
    tile: RowTile,
    bias: torch.Tensor | None = None,
) -> None:
    if update is not None:
        residual += true_values(update).unflatten(0, (len(residual), -1)).sum(1) + (0.0 if bias is None else bias)
    _store_reference(out, torch.nn.functional.rms_norm(residual, weight.shape, weight, epsilon))


@with_reference(_add_norm_reference)
def add_norm_rows(
    out: Rows,
    residual: torch.Tensor,
    update: Rows | None,
    weight: torch.Tensor,
    epsilon: float,
    tile: RowTile,
    bias: torch.Tensor | None = None,
) -> None:
    """Add `update`, which may have several rows a token, to `residual`; `out` is the RMS norm of the sum."""
    _launch(out, update, tile, residual, weight, epsilon, bias=bias)


def _norm_reference(out: Rows, source: Rows, weight: torch.Tensor, epsilon: float, tile: RowTile) -> None:
    values = true_values(source).unflatten(0, (len(out.scaled), -1)).sum(1)
    _store_reference(out, torch.nn.functional.rms_norm(values, weight.shape, weight, epsilon))


@with_reference(_norm_reference)
def norm_rows(out: Rows, source: Rows, weight: torch.Tensor, epsilon: float, tile: RowTile) -> None:
    """`source` may have several rows a token, which are added up."""
    _launch(out, source, tile, None, weight, epsilon)


def _gate_reference(out: Rows, gate_and_up: Rows, tile: RowTile, gating: Gating = "swiglu") -> None:
    gate, up = true_values(gate_and_up).chunk(2, dim=1)
    _store_reference(out, gated_reference(gate, up, gating))


@with_reference(_gate_reference)
def gate_rows(out: Rows, gate_and_up: Rows, tile: RowTile, gating: Gating = "swiglu") -> None:
    _launch(out, gate_and_up, tile, gating=gating)


def _rescale_reference(out: Rows, values: torch.Tensor, tile: RowTile) -> None:
    _store_reference(out, values.float())


@with_reference(_rescale_reference)
def rescale_rows(out: Rows, values: torch.Tensor, tile: RowTile) -> None:
    _launch(out, Rows(values, None), tile)
