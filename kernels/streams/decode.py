"""A mixer for 1 to 8 tokens, in two launches. Its matrices are small, so their inputs are not quantised."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch.nn.functional import silu as silu_reference

from redkiln.kernels.core.launch import Pointer, Record, Scalar, ceil_div, jit, launch, padded, with_reference
from redkiln.kernels.core.primitives import clamped
from redkiln.kernels.elementwise.activation import HALF, Activation, store_activation, store_activation_reference
from redkiln.kernels.elementwise.gating import sigmoid, silu
from redkiln.kernels.formats.decoders import load_operand, load_values
from redkiln.kernels.formats.matrix import dequantise_rows, operand_rows
from redkiln.kernels.streams.mixer import Mixer, Streams, inverse_rms_reference, load_stream, streams_reference
from redkiln.presets.preset import RowTile


class LowRank(NamedTuple):
    """float32, for each token and stream."""

    products: torch.Tensor
    """That stream's part of the products with `down` and `inject`, side by side."""
    factors: torch.Tensor
    """Its norm's factor, and its share of the update. The second launch overwrites the shares while it needs them."""


def empty_low_rank(tokens: int, mixer: Mixer, device: torch.device | str) -> LowRank:
    widths = mixer.down.rows + (mixer.inject.rows if mixer.inject else 0), 2
    return LowRank(*(torch.zeros((tokens, mixer.STREAMS.value, width), device=device) for width in widths))


@jit
def _multiply_stream(
    out: Pointer, matrix: Record, first: Scalar, streams: Record, mixer: Record, ROWS: tl.constexpr, DEPTH: tl.constexpr
) -> Scalar:
    """Return the norm's factor."""
    GROUPS: tl.constexpr = mixer.HIDDEN // 32
    stream, token, rows = tl.program_id(1), tl.program_id(2), first + tl.arange(0, ROWS)
    totals, squares = tl.zeros((ROWS,), tl.float32), tl.zeros((DEPTH,), tl.float32)
    for start in tl.range(0, mixer.HIDDEN, DEPTH, num_stages=1):
        groups = stream * GROUPS + clamped(start // 32 + tl.arange(0, DEPTH // 32), GROUPS, DEPTH // 32)
        weights = load_values(matrix, tl.minimum(rows, matrix.ROWS - 1), groups, tl.float32, "")
        columns = start + tl.arange(0, DEPTH)
        live = columns < mixer.HIDDEN
        values = load_stream(streams, token, stream, columns, live, mixer.STREAMS, mixer.HIDDEN)
        squares += values * values
        values *= tl.load(mixer.norm + stream * mixer.HIDDEN + columns, live, 0.0)
        totals += tl.sum(weights * values[None, :], 1)
    factor = tl.rsqrt(tl.sum(squares) / mixer.HIDDEN + mixer.EPSILON)
    tl.store(out + rows, totals * factor, rows < matrix.ROWS)
    return factor


@jit
def _streams_down(
    out: Record, streams: Record, mixer: Record, WIDTH: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr
) -> None:
    first, row = tl.program_id(0) * ROWS, tl.program_id(2) * mixer.STREAMS + tl.program_id(1)
    if first < mixer.down.ROWS:
        factor = _multiply_stream(out.products + row * WIDTH, mixer.down, first, streams, mixer, ROWS, DEPTH)
        if first == 0:
            tl.store(out.factors + row * 2, factor)
            tl.store(out.factors + row * 2 + 1, tl.load(streams.shares + row))
    elif mixer.INJECTS:
        _multiply_stream(out.products + row * WIDTH + mixer.down.ROWS, mixer.inject, 0, streams, mixer, ROWS, DEPTH)


def _down_reference(out: LowRank, streams: Streams, mixer: Mixer, tile: RowTile) -> None:
    values = streams_reference(streams)
    factors = inverse_rms_reference(values, mixer.EPSILON.value)
    weights = torch.cat([dequantise_rows(matrix) for matrix in (mixer.down, mixer.inject) if matrix])
    out.products.copy_(torch.einsum("tsh,rsh->tsr", values * factors * mixer.norm, weights.view(-1, *mixer.norm.shape)))
    out.factors.copy_(torch.cat([factors, streams.shares[..., None]], -1))


@with_reference(_down_reference)
def streams_down(out: LowRank, streams: Streams, mixer: Mixer, tile: RowTile) -> None:
    tokens, count, width = out.products.shape
    rows, depth = max(tile.rows, count), min(tile.columns, padded(mixer.HIDDEN.value))
    grid = ceil_div(mixer.down.rows, rows) + bool(mixer.inject), count, tokens
    launch(_streams_down, grid, out, streams, mixer, width, rows, depth, num_warps=tile.warps)


@jit
def _streams_up(
    out: Record,
    streams: Record,
    low: Record,
    mixer: Record,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    PEEKS: tl.constexpr,
) -> None:
    COUNT: tl.constexpr = mixer.STREAMS
    HIDDEN: tl.constexpr = mixer.HIDDEN
    RANK: tl.constexpr = mixer.down.ROWS
    start, token, stream = tl.program_id(0) * ROWS, tl.program_id(1), tl.arange(0, COUNT)[:, None]
    own = start + tl.arange(0, ROWS)
    columns, row = clamped(own, HIDDEN, ROWS)[None, :], token * COUNT + stream
    rows, products = tl.reshape(stream * HIDDEN + columns, (COUNT * ROWS,)), tl.zeros((COUNT * ROWS, 16), tl.float32)
    for first in tl.static_range(0, RANK, DEPTH):
        groups = clamped(first // 32 + tl.arange(0, DEPTH // 32), RANK // 32, DEPTH // 32)
        ranks = first + tl.arange(0, DEPTH)[None, :]
        inner = silu(tl.sum(tl.load(low.products + row * WIDTH + ranks, ranks < RANK, 0.0), 0) / COUNT)
        # The matrix cores take 16 columns at least, so all are alike. Plain sums would redo `inner` in every row.
        repeated = tl.broadcast_to(inner.to(tl.float16)[:, None], (DEPTH, 16))
        products = tl.dot(load_operand(mixer.up, rows, groups, True, False), repeated, products)
    gates = tl.max(products, 1)
    values = tl.load(streams.rows + row * HIDDEN + columns)
    values += tl.load(low.factors + row * 2 + 1) * tl.load(streams.update + token * HIDDEN + columns)
    normed = values * tl.load(low.factors + row * 2) * tl.load(mixer.norm + stream * HIDDEN + columns)
    mixed = tl.sum(sigmoid(tl.reshape(gates, (COUNT, ROWS))) * normed, 0) / COUNT
    store_activation(out, token, start, mixed, None, HIDDEN)
    if not PEEKS:
        tl.debug_barrier()  # every thread has read what is overwritten below
        tl.store(streams.rows + row * HIDDEN + own[None, :], values, (own < HIDDEN)[None, :])
        tl.store(streams.update + token * HIDDEN + own, 0.0 if mixer.INJECTS else mixed, own < HIDDEN)
        if mixer.INJECTS and start == 0:
            each = tl.arange(0, COUNT)
            logits = tl.sum(tl.load(low.products + row * WIDTH + RANK + each[None, :]), 0) / COUNT
            tl.store(streams.shares + token * COUNT + each, 2.0 * sigmoid(logits))


def _up_reference(
    out: Activation, streams: Streams, low: LowRank, mixer: Mixer, tile: RowTile, peeks: bool = False
) -> None:
    if peeks:
        streams = Streams(*map(torch.clone, streams))
    streams.rows.add_(low.factors[..., 1:] * streams.update[:, None])
    inner, logits = low.products.mean(1).tensor_split([mixer.down.rows], 1)
    gates = (silu_reference(inner).half().float() @ operand_rows(mixer.up).T).view_as(streams.rows).sigmoid()
    mixed = (gates * streams.rows * low.factors[..., :1] * mixer.norm).mean(1)
    store_activation_reference(out, mixed, None)
    streams.update.copy_(mixed * (mixer.inject is None))
    if mixer.inject:
        streams.shares.copy_(2 * logits.sigmoid())


@with_reference(_up_reference)
def streams_up(
    out: Activation, streams: Streams, low: LowRank, mixer: Mixer, tile: RowTile, peeks: bool = False
) -> None:
    """Add the update to the streams, and quantise their gated mean into `out`. If it `peeks`, only `out` changes."""
    tokens, _, width = low.products.shape
    rows, depth = max(min(tile.rows, padded(mixer.HIDDEN.value)), HALF), min(tile.columns, padded(mixer.down.rows))
    grid = ceil_div(mixer.HIDDEN.value, rows), tokens
    launch(_streams_up, grid, out, streams, low, mixer, width, rows, depth, peeks, num_warps=tile.warps)
