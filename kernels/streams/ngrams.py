"""The n-gram embedding: each stream gates a token's value, and adds it with a dilated convolution over such values.

The convolution's input is that one value times a number for each stream. So a token's signal is kept as the value, each
stream's number, and each stream's gate.
"""

from typing import Any, NamedTuple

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
from redkiln.kernels.elementwise.rows import Rows, true_values
from redkiln.kernels.streams.mixer import Streams, inverse_rms_reference, load_stream, streams_reference
from redkiln.presets.preset import RowTile


class NgramLayer(NamedTuple):
    """The capitals are `tl.constexpr`."""

    match: torch.Tensor
    """[streams, hidden]: the weights of the key's norm times those of the stream's."""
    taps: torch.Tensor
    """[taps, streams, hidden], the oldest first, times the weights of their input's norm."""
    STREAMS: Any
    HIDDEN: Any
    TAPS: Any
    DILATION: Any
    EPSILON: Any


@jit_any_length("count")
def _gate_ngrams(
    out: Pointer,
    streams: Record,
    projected: Record,
    layer: Record,
    count: Scalar,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    HIDDEN: tl.constexpr = layer.HIDDEN
    places, stream = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.program_id(1)
    tokens, columns = tl.minimum(places, count - 1), tl.arange(0, WIDTH)[None, :]
    live = (places < count) & (columns < HIDDEN)
    scale = 1.0 if projected.scales is None else tl.load(projected.scales + tokens)
    row = projected.scaled + tokens * ((layer.STREAMS + 1) * HIDDEN) + columns
    key = tl.load(row + stream * HIDDEN, live, 0.0).to(tl.float32) * scale
    value = tl.load(row + layer.STREAMS * HIDDEN, live, 0.0).to(tl.float32) * scale
    query = load_stream(streams, tokens, stream, columns, live, layer.STREAMS, HIDDEN)
    weights = tl.load(layer.match + stream * HIDDEN + columns, columns < HIDDEN, 0.0)
    score = tl.sum(key * query * weights, 1, keep_dims=True)
    score *= tl.rsqrt(tl.sum(key * key, 1, keep_dims=True) + layer.EPSILON * HIDDEN)
    score *= tl.rsqrt(tl.sum(query * query, 1, keep_dims=True) / HIDDEN + layer.EPSILON)
    root = tl.sqrt(tl.maximum(tl.abs(score), 1e-6))
    gate = sigmoid(tl.where(score > 0, root, tl.where(score < 0, -root, 0.0)))
    factor = gate * tl.rsqrt(gate * gate * tl.sum(value * value, 1, keep_dims=True) / HIDDEN + layer.EPSILON)
    signal = out + tokens * (HIDDEN + 2 * layer.STREAMS)
    tl.store(signal + columns, value, live & (stream == 0))
    tl.store(signal + HIDDEN + stream, factor, places < count)
    tl.store(signal + HIDDEN + layer.STREAMS + stream, gate, places < count)


def _gate_reference(out: torch.Tensor, streams: Streams, projected: Rows, layer: NgramLayer, tile: RowTile) -> None:
    hidden, epsilon, queries = layer.HIDDEN.value, layer.EPSILON.value, streams_reference(streams)
    keys, value = true_values(projected).unflatten(1, (-1, hidden)).tensor_split([-1], 1)
    keys, queries = (one * inverse_rms_reference(one, epsilon) for one in (keys, queries))
    scores = (keys * queries * layer.match).sum(-1, keepdim=True) / hidden**0.5
    gates = (scores.abs().clamp(min=1e-6).sqrt() * scores.sign()).sigmoid()
    factors = gates * inverse_rms_reference(gates * value, epsilon)
    out.copy_(torch.cat([value[:, 0], factors[..., 0], gates[..., 0]], 1))


@with_reference(_gate_reference)
def gate_ngrams(out: torch.Tensor, streams: Streams, projected: Rows, layer: NgramLayer, tile: RowTile) -> None:
    """`projected` has each stream's key and then the value. `out` is float32, and gets the tokens' signals."""
    grid, width = (ceil_div(len(out), tile.rows), layer.STREAMS.value), padded(layer.HIDDEN.value)
    launch(_gate_ngrams, grid, out, streams, projected, layer, len(out), tile.rows, width, num_warps=tile.warps)


@jit_any_length("count")
def _add_ngrams(
    rows: Pointer,
    signals: Pointer,
    layer: Record,
    length: Pointer,
    count: Scalar,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    HIDDEN: tl.constexpr = layer.HIDDEN
    SIGNAL: tl.constexpr = HIDDEN + 2 * layer.STREAMS
    REACH: tl.constexpr = (layer.TAPS - 1) * layer.DILATION
    places, stream = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.program_id(1)
    tokens, columns = tl.minimum(places, count - 1), tl.arange(0, WIDTH)[None, :]
    live, start, total = columns < HIDDEN, tl.load(length), tl.zeros((TOKENS, WIDTH), tl.float32)
    for tap in tl.range(layer.TAPS, num_stages=1):
        earlier = tokens + tap * layer.DILATION
        signal, exists = signals + earlier * SIGNAL, start + earlier >= REACH
        inputs = tl.load(signal + columns, live & exists, 0.0) * tl.load(signal + HIDDEN + stream, exists, 0.0)
        total += inputs * tl.load(layer.taps + (tap * layer.STREAMS + stream) * HIDDEN + columns, live, 0.0)
    own = signals + (tokens + REACH) * SIGNAL
    total = silu(total) + tl.load(own + columns, live, 0.0) * tl.load(own + HIDDEN + layer.STREAMS + stream)
    place, is_ours = rows + (tokens * layer.STREAMS + stream) * HIDDEN + columns, live & (places < count)
    total += tl.load(place, is_ours, 0.0)
    tl.debug_barrier()
    tl.store(place, total, is_ours)


def _add_reference(
    rows: torch.Tensor, signals: torch.Tensor, layer: NgramLayer, length: torch.Tensor, tile: RowTile
) -> None:
    reach, count = len(signals) - len(rows), layer.STREAMS.value
    exists = torch.arange(len(signals), device=rows.device)[:, None] + length >= reach
    values, factors, gates = torch.where(exists, signals, 0.0).split([layer.HIDDEN.value, count, count], 1)
    inputs, total = factors[..., None] * values[:, None], torch.zeros_like(rows)
    for tap, weights in enumerate(layer.taps):
        total += weights * inputs[tap * layer.DILATION.value :][: len(rows)]
    rows += silu_reference(total) + gates[reach:, :, None] * values[reach:, None]


@with_reference(_add_reference)
def add_ngrams(
    rows: torch.Tensor, signals: torch.Tensor, layer: NgramLayer, length: torch.Tensor, tile: RowTile
) -> None:
    """`signals` are those of the tokens that the convolution reaches back to, and then those for `rows`."""
    grid, width = (ceil_div(len(rows), tile.rows), layer.STREAMS.value), padded(layer.HIDDEN.value)
    launch(_add_ngrams, grid, rows, signals, layer, length, len(rows), tile.rows, width, num_warps=tile.warps)
