"""What a mixer does to a prompt before, between and after its two matrix products."""

import torch
import triton.language as tl
from torch.nn.functional import silu as silu_reference

from redkiln.kernels.core.launch import (
    Pointer,
    Record,
    Scalar,
    ceil_div,
    jit_any_length,
    launch,
    padded,
    with_reference,
)
from redkiln.kernels.elementwise.gating import sigmoid, silu
from redkiln.kernels.elementwise.rows import ROW_LENGTH, Rows, rescale_rows
from redkiln.kernels.streams.mixer import Mixer, Streams, inverse_rms_reference, load_stream, streams_reference
from redkiln.presets.preset import RowTile


@jit_any_length("count")
def _norm_streams(
    out: Pointer, streams: Record, mixer: Record, count: Scalar, TOKENS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    places, stream = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.program_id(1)
    tokens, columns = tl.minimum(places, count - 1), tl.arange(0, WIDTH)[None, :]
    live = (places < count) & (columns < mixer.HIDDEN)
    values = load_stream(streams, tokens, stream, columns, live, mixer.STREAMS, mixer.HIDDEN)
    factors = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / mixer.HIDDEN + mixer.EPSILON)
    weights = tl.load(mixer.norm + stream * mixer.HIDDEN + columns, columns < mixer.HIDDEN, 0.0)
    offsets = (tokens * mixer.STREAMS + stream) * mixer.HIDDEN + columns
    tl.store(streams.rows + offsets, values, live)
    tl.store(out + offsets, (values * factors * weights).to(tl.float16), live)


def _norm_reference(out: torch.Tensor, streams: Streams, mixer: Mixer, tile: RowTile) -> None:
    streams.rows.copy_(streams_reference(streams))
    out.copy_((streams.rows * inverse_rms_reference(streams.rows, mixer.EPSILON.value) * mixer.norm).flatten(1))


@with_reference(_norm_reference)
def norm_streams(out: torch.Tensor, streams: Streams, mixer: Mixer, tile: RowTile) -> None:
    """Add the update to the streams. `out` is float16, and gets each one's norm, side by side."""
    grid, width = (ceil_div(len(out), tile.rows), mixer.STREAMS.value), padded(mixer.HIDDEN.value)
    launch(_norm_streams, grid, out, streams, mixer, len(out), tile.rows, width, num_warps=tile.warps)


@jit_any_length("count")
def _gate_low_rank(
    out: Pointer,
    shares: Pointer,
    products: Pointer,
    count: Scalar,
    STREAMS: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    tokens, columns = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, PADDED_WIDTH)[None, :]
    live = (tokens < count) & (columns < WIDTH)
    values = tl.load(products + tokens * WIDTH + columns, live, 0.0) / STREAMS
    tl.store(out + tokens * RANK + columns, silu(values).to(tl.float16), live & (columns < RANK))
    stream = tl.maximum(columns - RANK, 0)
    tl.store(shares + tokens * STREAMS + stream, 2.0 * sigmoid(values), live & (columns >= RANK))


def _gate_reference(out: torch.Tensor, shares: torch.Tensor, products: torch.Tensor, tile: RowTile) -> None:
    inner, logits = (products / shares.shape[1]).tensor_split([out.shape[1]], 1)
    out.copy_(silu_reference(inner))
    if logits.numel():
        shares.copy_(2 * logits.sigmoid())


@with_reference(_gate_reference)
def gate_low_rank(out: torch.Tensor, shares: torch.Tensor, products: torch.Tensor, tile: RowTile) -> None:
    """`products` are float32: those with `down`, for float16 `out`, and then any with `inject`, for `shares`."""
    count, width = products.shape
    sizes = shares.shape[1], out.shape[1], width, tile.rows, padded(width)
    launch(_gate_low_rank, (ceil_div(count, tile.rows),), out, shares, products, count, *sizes, num_warps=tile.warps)


@jit_any_length("count")
def _mix_streams(
    out: Record,
    update: Pointer,
    normed: Pointer,
    gates: Pointer,
    mixer: Record,
    count: Scalar,
    LENGTH: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    tokens, columns = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, WIDTH)[None, :]
    live, mixed = (tokens < count) & (columns < mixer.HIDDEN), tl.zeros((TOKENS, WIDTH), tl.float32)
    for stream in tl.range(mixer.STREAMS, num_stages=1):
        offsets = (tokens * mixer.STREAMS + stream) * mixer.HIDDEN + columns
        gate = sigmoid(tl.load(gates + offsets, live, 0.0).to(tl.float32))
        mixed += gate * tl.load(normed + offsets, live, 0.0).to(tl.float32) / mixer.STREAMS
    scale = tl.maximum(tl.sqrt(tl.sum(mixed * mixed, 1, keep_dims=True)) / LENGTH, 1e-30)
    tl.store(out.scaled + tokens * mixer.HIDDEN + columns, (mixed / scale).to(tl.float16), live)
    tl.store(out.scales + tokens, scale, tokens < count)
    if mixer.INJECTS:
        mixed = tl.zeros_like(mixed)
    tl.store(update + tokens * mixer.HIDDEN + columns, mixed, live)


def _mix_reference(
    out: Rows, update: torch.Tensor, normed: torch.Tensor, gates: torch.Tensor, mixer: Mixer, tile: RowTile
) -> None:
    mixed = (gates.float().sigmoid() * normed).view(-1, *mixer.norm.shape).mean(1)
    rescale_rows.reference(out, mixed, tile)
    update.copy_(mixed * (mixer.inject is None))


@with_reference(_mix_reference)
def mix_streams(
    out: Rows, update: torch.Tensor, normed: torch.Tensor, gates: torch.Tensor, mixer: Mixer, tile: RowTile
) -> None:
    """`out` gets the mean of the `normed` streams, each through its `gates`."""
    arguments = out, update, normed, gates, mixer, len(update), ROW_LENGTH, tile.rows, padded(mixer.HIDDEN.value)
    launch(_mix_streams, (ceil_div(len(update), tile.rows),), *arguments, num_warps=tile.warps)
