"""Gated DeltaNet for one token: convolution, gates, the state's update and the gated norm, in one launch.

A token's projection is its queries, keys and values (the channels), then the output gate, beta and alpha.
"""

from itertools import zip_longest
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch.nn import functional

from redkiln.kernels.core.launch import Block, Pointer, Record, Scalar, jit, jit_any_length, launch, with_reference
from redkiln.kernels.elementwise.activation import Activation, store_activation, store_activation_reference
from redkiln.kernels.elementwise.gating import sigmoid, silu
from redkiln.presets.preset import RowTile


class DeltaLayer(NamedTuple):
    """The capitals are `tl.constexpr`. At position 0 the state counts as empty, so nothing ever clears it."""

    state: torch.Tensor
    """float32 [value heads, value, key]."""
    recent: torch.Tensor
    """float32 [taps, channels]: the convolution's inputs, by position modulo taps. Two heads that share a key can
    then both read its past while either writes its present."""
    taps: torch.Tensor
    """[taps, channels], the oldest first."""
    decay_rates: torch.Tensor
    step_bias: torch.Tensor
    norm: torch.Tensor
    KEY_HEADS: Any
    VALUE_HEADS: Any
    SIZE: Any
    TAPS: Any
    CHANNELS: Any
    WIDTH: Any
    EPSILON: Any
    GROUPED: Any = tl.constexpr(False)
    """Whether a key head's value heads lie side by side. If not, the key heads come round in turn."""
    SIGMOID_GATE: Any = tl.constexpr(False)


def delta_constants(key_heads: int, value_heads: int, size: int, taps: int, epsilon: float) -> list[Any]:
    channels = (2 * key_heads + value_heads) * size
    return list(
        map(tl.constexpr, (key_heads, value_heads, size, taps, channels, channels + value_heads * (size + 2), epsilon))
    )


@jit
def key_head(head: Scalar, layer: Record) -> Scalar:
    return head // (layer.VALUE_HEADS // layer.KEY_HEADS) if layer.GROUPED else head % layer.KEY_HEADS


@jit
def output_gate(gate: Block, layer: Record) -> Block:
    return sigmoid(gate) if layer.SIGMOID_GATE else silu(gate)


@jit
def log_decay(alpha: Block, layer: Record, head: Scalar) -> Block:
    step = alpha + tl.load(layer.step_bias + head)
    return tl.load(layer.decay_rates + head) * (tl.maximum(step, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(step))))


@jit
def _convolve(projected: Pointer, layer: Record, slot: Scalar, position: Scalar) -> tuple[Block, Block]:
    """One head's channels: their newest input, and their output."""
    channels = slot * layer.SIZE + tl.arange(0, layer.SIZE)
    newest = tl.load(projected + channels)
    total = newest * tl.load(layer.taps + (layer.TAPS - 1) * layer.CHANNELS + channels)
    for tap in tl.static_range(layer.TAPS - 1):
        past = tl.load(layer.recent + (position + (tap + 1)) % layer.TAPS * layer.CHANNELS + channels)
        past = tl.where(position + (tap + 1) >= layer.TAPS, past, 0.0)
        total += past * tl.load(layer.taps + tap * layer.CHANNELS + channels)
    return newest, silu(total)


@jit_any_length("token")
def _delta_step(
    out: Record, projected: Pointer, layer: Record, length: Pointer, snapshot: Pointer, token: Scalar
) -> None:
    VALUES: tl.constexpr = layer.VALUE_HEADS * layer.SIZE
    head, position, lanes = tl.program_id(0), tl.load(length) + token, tl.arange(0, layer.SIZE)
    projected += token * layer.WIDTH
    place = (head * layer.SIZE + lanes[:, None]) * layer.SIZE + lanes[None, :]
    state = tl.load(layer.state + place)
    slots = key_head(head, layer), key_head(head, layer) + layer.KEY_HEADS, head + 2 * layer.KEY_HEADS
    new_query, query = _convolve(projected, layer, slots[0], position)
    new_key, key = _convolve(projected, layer, slots[1], position)
    new_value, value = _convolve(projected, layer, slots[2], position)
    gate, norm = tl.load(projected + layer.CHANNELS + head * layer.SIZE + lanes), tl.load(layer.norm + lanes)
    beta = sigmoid(tl.load(projected + (layer.CHANNELS + VALUES) + head))
    decay = tl.exp(log_decay(tl.load(projected + (layer.CHANNELS + VALUES + layer.VALUE_HEADS) + head), layer, head))

    query *= tl.rsqrt((tl.sum(query * query) + layer.EPSILON) * layer.SIZE)
    key *= tl.rsqrt(tl.sum(key * key) + layer.EPSILON)
    state = tl.where(position > 0, state * decay, 0.0)
    state += ((value - tl.sum(state * key[None, :], 1)) * beta)[:, None] * key[None, :]
    tl.store(layer.state + place, state)
    if snapshot is not None:
        tl.store(snapshot + place, state)
    read = tl.sum(state * query[None, :], 1)
    read *= tl.rsqrt(tl.sum(read * read) / layer.SIZE + layer.EPSILON)
    store_activation(out, token, head * layer.SIZE, read * norm * output_gate(gate, layer), None, VALUES)
    newest = new_query, new_key, new_value
    for part in tl.static_range(3):
        tl.store(layer.recent + position % layer.TAPS * layer.CHANNELS + slots[part] * layer.SIZE + lanes, newest[part])
        if snapshot is not None:
            for tap in tl.static_range(layer.TAPS):
                channels = tap * layer.CHANNELS + slots[part] * layer.SIZE + lanes
                inputs = tl.where(position % layer.TAPS == tap, newest[part], tl.load(layer.recent + channels))
                tl.store(snapshot + VALUES * layer.SIZE + channels, inputs)


def delta_reference(projected: torch.Tensor, layer: DeltaLayer, start: int, rounding: torch.dtype) -> torch.Tensor:
    """The plain recurrence over float32 `projected`, with queries, keys and values rounded to `rounding`."""
    key_heads, heads, size, taps = (
        field.value for field in (layer.KEY_HEADS, layer.VALUE_HEADS, layer.SIZE, layer.TAPS)
    )
    inputs, gate, beta, alpha = projected.split([layer.CHANNELS.value, heads * size, heads, heads], dim=1)
    past = [
        layer.recent[at % taps] if at >= 0 else torch.zeros_like(inputs[0]) for at in range(start + 1 - taps, start)
    ]
    mixed = functional.silu((torch.cat([torch.stack(past), inputs]).unfold(0, taps, 1) * layer.taps.T).sum(-1))
    for token in range(max(len(inputs) - taps, 0), len(inputs)):
        layer.recent[(start + token) % taps] = inputs[token]

    query, key, value = mixed.unflatten(1, (-1, size)).split([key_heads, key_heads, heads], dim=1)
    own = [head // (heads // key_heads) if layer.GROUPED.value else head % key_heads for head in range(heads)]
    query, key = (
        (part * (part.square().sum(-1, keepdim=True) + layer.EPSILON.value).rsqrt())[:, own] for part in (query, key)
    )
    query, key, value = (part.to(rounding).float()[..., None] for part in (query, key, value))
    decay = (layer.decay_rates * functional.softplus(alpha + layer.step_bias)).exp()[..., None, None]
    state, beta, reads = layer.state if start else torch.zeros_like(layer.state), beta.sigmoid()[..., None, None], []
    for token in range(len(inputs)):
        state = state * decay[token]
        state = state + (value[token] - state @ key[token]) * beta[token] * key[token].mT
        reads.append((state @ query[token])[..., 0] * size**-0.5)
    layer.state.copy_(state)
    normed = functional.rms_norm(torch.stack(reads), (size,), layer.norm, layer.EPSILON.value).flatten(1)
    return normed * (gate.sigmoid() if layer.SIGMOID_GATE.value else functional.silu(gate))


def _step_reference(
    out: Activation,
    projected: torch.Tensor,
    layer: DeltaLayer,
    length: torch.Tensor,
    tile: RowTile,
    snapshots: tuple[torch.Tensor, ...] = (),
) -> None:
    reads = []
    for token, snapshot in zip_longest(range(len(projected)), snapshots):
        reads.append(delta_reference(projected[token : token + 1], layer, int(length) + token, torch.float32))
        if snapshot is not None:
            snapshot.copy_(torch.cat([layer.state.flatten(), layer.recent.flatten()]))
    store_activation_reference(out, torch.cat(reads), None)


@with_reference(_step_reference)
def delta_step(
    out: Activation,
    projected: torch.Tensor,
    layer: DeltaLayer,
    length: torch.Tensor,
    tile: RowTile,
    snapshots: tuple[torch.Tensor, ...] = (),
) -> None:
    """Take in the tokens of `projected`, after `length` earlier ones, and quantise what they read into `out`.

    Each of `snapshots` gets `state` and `recent`, end to end, as they are after that token.
    """
    for token, snapshot in zip_longest(range(len(projected)), snapshots):
        arguments = out, projected, layer, length, snapshot, token
        launch(_delta_step, (layer.VALUE_HEADS.value,), *arguments, num_warps=tile.warps)
