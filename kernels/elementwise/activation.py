"""The input of a matrix-vector product: quantised to int8 once, by the kernel that makes it.

RMS norm is split in two. Its weight is applied before quantising. Its division is by one number, so the
product applies that to its results. No program then needs to see a whole vector in order to write part of it.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl

from redkiln.kernels.core.launch import (
    GROUP,
    Block,
    Pointer,
    Record,
    Scalar,
    ceil_div,
    jit,
    launch,
    padded,
    with_reference,
)
from redkiln.kernels.core.primitives import log2_up
from redkiln.kernels.elementwise.gating import Gating, gated, gated_reference
from redkiln.kernels.formats.matrix import FLOAT_TYPES
from redkiln.presets.preset import RowTile

HALF = GROUP // 2
"""So many columns share a scale. A program that makes as many can quantise them, so small programs fill a card."""


class Activation(NamedTuple):
    floats: torch.Tensor
    """float32 [tokens, columns], for float weights."""
    codes: torch.Tensor
    """int8 [tokens, half, groups, 16]."""
    scales: torch.Tensor
    """float32 [tokens, halves, 2]: the scale, and the quantised sum."""
    squares: torch.Tensor
    """float32 [tokens, halves]: the sum of squares before the weight."""
    HEAD: Any = tl.constexpr(0)
    """If not 0, each head of so many columns has an RMS norm of its own, whose division is still to be done."""
    HEAD_EPSILON: Any = tl.constexpr(0.0)


def empty_activation(tokens: int, columns: int, device: torch.device | str) -> Activation:
    return Activation(
        torch.zeros((tokens, columns), dtype=torch.float32, device=device),
        torch.zeros((tokens, 2, columns // GROUP, HALF), dtype=torch.int8, device=device),
        torch.zeros((tokens, columns // HALF, 2), dtype=torch.float32, device=device),
        torch.zeros((tokens, columns // HALF), dtype=torch.float32, device=device),
    )


def quantised_values(activation: Activation) -> torch.Tensor:
    return (activation.codes.transpose(1, 2).flatten(1, 2) * activation.scales[..., :1]).flatten(1)


def normed_values(x: Activation, format_name: str, epsilon: float | None) -> torch.Tensor:
    """What weights of that format are multiplied by. With no `epsilon` there is no norm."""
    values = x.floats if format_name in FLOAT_TYPES else quantised_values(x)
    if head := x.HEAD.value:
        squares = x.squares.unflatten(1, (-1, head // HALF)).sum(-1, keepdim=True)
        values = (values.unflatten(1, (-1, head)) * (squares / head + x.HEAD_EPSILON.value).rsqrt()).flatten(1)
    if epsilon is None:
        return values
    return values * (x.squares.sum(-1, keepdim=True) / values.shape[1] + epsilon).rsqrt()


def store_activation_reference(out: Activation, values: torch.Tensor, weight: torch.Tensor | None) -> None:
    out.squares.copy_(values.unflatten(1, (-1, HALF)).square().sum(-1))
    out.floats.copy_(values if weight is None else values * weight)
    halves = out.floats.unflatten(1, (-1, HALF))
    scale = halves.abs().amax(-1, keepdim=True) / 127
    codes = (halves / scale.clamp(min=1e-30) + 0.5).floor()
    out.codes.copy_(codes.unflatten(1, (-1, 2)).transpose(1, 2))
    out.scales.copy_(torch.cat([scale, codes.sum(-1, keepdim=True) * scale], dim=-1))


@jit
def of_token(x: Record, token: Scalar, COLUMNS: tl.constexpr) -> Record:
    """The same activation, with `token` as its first. It has no heads."""
    columns, halves = token * COLUMNS, token * (COLUMNS // 16)
    scales, squares = x.scales + token * (COLUMNS // 8), x.squares + halves
    return Activation(x.floats + columns, x.codes + columns, scales, squares, 0, 0.0)


@jit
def load_squares(x: Record, token: Scalar, COLUMNS: tl.constexpr) -> Block:
    """Apart from `inverse_rms`, so that its latency can pass while the weights stream in."""
    HALVES: tl.constexpr = COLUMNS // 16
    halves = tl.arange(0, 1 << log2_up(HALVES))
    return tl.load(x.squares + token * HALVES + halves, halves < HALVES, 0.0)


@jit
def inverse_rms(squares: Block, COLUMNS: tl.constexpr, EPSILON: tl.constexpr) -> Block:
    """With no `EPSILON` there is no norm."""
    factor = 1.0
    if EPSILON is not None:
        factor = tl.rsqrt(tl.sum(squares) / COLUMNS + EPSILON)
    return factor


@jit
def store_activation(
    out: Record, token: Scalar, start: Scalar, values: Block, weight: Block, COLUMNS: tl.constexpr
) -> None:
    """Quantise `values`, whole halves from column `start` on. `weight` is None or the norm's for those columns."""
    SHAPE: tl.constexpr = (values.shape[0] // 16, 16)
    HALVES: tl.constexpr = COLUMNS // 16
    squares = tl.sum(tl.reshape(values * values, SHAPE), 1)
    if weight is not None:
        values *= weight
    values = tl.reshape(values, SHAPE)
    half, lane = start // 16 + tl.arange(0, SHAPE[0]), tl.arange(0, 16)[None, :]
    live, place = half < HALVES, half + token * HALVES
    scale = tl.max(tl.abs(values), 1) / 127.0
    codes = tl.floor(values / tl.maximum(scale, 1e-30)[:, None] + 0.5)
    among_codes = half % 2 * (HALVES // 2) + half // 2 + token * HALVES
    tl.store(out.floats + place[:, None] * 16 + lane, values, live[:, None])
    tl.store(out.codes + among_codes[:, None] * 16 + lane, codes.to(tl.int8), live[:, None])
    tl.store(out.scales + place * 2, scale, live)
    tl.store(out.scales + place * 2 + 1, tl.sum(codes, 1) * scale, live)
    tl.store(out.squares + place, squares, live)


@jit
def _quantise(
    out: Record, source: Pointer, weight: Pointer, STRIDE: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    start, token = tl.program_id(0) * WIDTH, tl.program_id(1)
    columns = start + tl.arange(0, WIDTH)
    values = tl.load(source + token * STRIDE + columns, columns < COLUMNS, 0.0)
    if weight is not None:
        store_activation(out, token, start, values, tl.load(weight + columns, columns < COLUMNS, 0.0), COLUMNS)
    else:
        store_activation(out, token, start, values, None, COLUMNS)


def _quantise_reference(out: Activation, source: torch.Tensor, weight: torch.Tensor | None, tile: RowTile) -> None:
    store_activation_reference(out, source, weight)


@with_reference(_quantise_reference)
def norm_quantise(out: Activation, source: torch.Tensor, weight: torch.Tensor | None, tile: RowTile) -> None:
    """Quantise float32 `source`, with the norm's `weight` if there is one."""
    tokens, columns = source.shape
    grid = (ceil_div(columns, tile.columns), tokens)
    launch(_quantise, grid, out, source, weight, source.stride(0), columns, tile.columns, num_warps=tile.warps)


@jit
def _gate_quantise(
    out: Record,
    gate: Pointer,
    up: Pointer,
    GATING: tl.constexpr,
    STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    start, token = tl.program_id(0) * WIDTH, tl.program_id(1)
    columns = start + tl.arange(0, WIDTH)
    gates = tl.load(gate + token * COLUMNS + columns, columns < COLUMNS, 0.0)
    values = gated(gates, tl.load(up + token * STRIDE + columns, columns < COLUMNS, 0.0), GATING)
    store_activation(out, token, start, values, None, COLUMNS)


def _gate_reference(out: Activation, gate: torch.Tensor, up: torch.Tensor, gating: Gating, tile: RowTile) -> None:
    store_activation_reference(out, gated_reference(gate, up, gating), None)


@with_reference(_gate_reference)
def gate_quantise(out: Activation, gate: torch.Tensor, up: torch.Tensor, gating: Gating, tile: RowTile) -> None:
    tokens, columns = gate.shape
    grid = (ceil_div(columns, tile.columns), tokens)
    launch(_gate_quantise, grid, out, gate, up, gating, up.stride(0), columns, tile.columns, num_warps=tile.warps)


class NormedUpdate(NamedTuple):
    """The RMS norm of a block's result. Several results each have a norm of their own, and are added up first."""

    results: tuple[torch.Tensor, ...]
    own_weights: tuple[torch.Tensor, ...] | None
    weight: torch.Tensor
    residual_scale: torch.Tensor | None
    """A factor on the residual that the update is added to."""


@jit
def _add_normed(
    residual: Pointer,
    out: Record,
    weight: Pointer,
    update: Record,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    EPSILON: tl.constexpr,
) -> None:
    start, token = tl.program_id(0) * WIDTH, tl.program_id(1)
    everything, columns = tl.arange(0, 1 << log2_up(COLUMNS)), start + tl.arange(0, WIDTH)
    whole, own, live = tl.zeros(everything.shape, tl.float32), tl.zeros((WIDTH,), tl.float32), columns < COLUMNS
    for index in tl.static_range(len(update.results)):
        row = update.results[index] + token * COLUMNS
        all_of_it, part = tl.load(row + everything, everything < COLUMNS, 0.0), tl.load(row + columns, live, 0.0)
        if update.own_weights is not None:
            scale = tl.rsqrt(tl.sum(all_of_it * all_of_it) / COLUMNS + EPSILON)
            all_of_it *= tl.load(update.own_weights[index] + everything, everything < COLUMNS, 0.0) * scale
            part *= tl.load(update.own_weights[index] + columns, live, 0.0) * scale
        whole, own = whole + all_of_it, own + part
    own *= tl.load(update.weight + columns, live, 0.0)
    values = tl.load(residual + token * COLUMNS + columns, live, 0.0)
    if update.residual_scale is not None:
        values *= tl.load(update.residual_scale)
    values += own * tl.rsqrt(tl.sum(whole * whole) / COLUMNS + EPSILON)
    tl.store(residual + token * COLUMNS + columns, values, live)
    store_activation(out, token, start, values, tl.load(weight + columns, live, 0.0), COLUMNS)


def _add_normed_reference(
    residual: torch.Tensor, out: Activation, weight: torch.Tensor, update: NormedUpdate, epsilon: float, tile: RowTile
) -> None:
    def normed(values: torch.Tensor, by: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.rms_norm(values, by.shape, by, epsilon)

    results = map(normed, update.results, update.own_weights) if update.own_weights else update.results
    residual *= 1.0 if update.residual_scale is None else update.residual_scale
    residual += normed(torch.stack(list(results)).sum(0), update.weight)
    store_activation_reference(out, residual, weight)


@with_reference(_add_normed_reference)
def add_normed(
    residual: torch.Tensor, out: Activation, weight: torch.Tensor, update: NormedUpdate, epsilon: float, tile: RowTile
) -> None:
    """Add `update` to `residual`, and quantise the sum into `out` with the next norm's `weight`."""
    tokens, columns = residual.shape
    warps = tile.warps * padded(len(update.results)) ** 2  # each result is a whole row in registers
    arguments = residual, out, weight, update, columns, tile.columns, epsilon
    launch(_add_normed, (ceil_div(columns, tile.columns), tokens), *arguments, num_warps=warps)
