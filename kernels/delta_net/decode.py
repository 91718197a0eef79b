"""Gated DeltaNet for 1 to 8 tokens: convolution, gates, the state's update and the gated norm.

A token's projection is its queries, keys and values (the channels), then the output gate, beta and alpha.
"""

from itertools import zip_longest
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch.nn import functional

from redkiln.kernels.core.launch import Block, Pointer, Record, Scalar, jit, launch, with_reference
from redkiln.kernels.core.primitives import one_a_thread
from redkiln.kernels.elementwise.activation import HALF, Activation, store_activation, store_activation_reference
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
def _convolve(projected: Pointer, layer: Record, channels: Block, start: Scalar, token: tl.constexpr) -> Block:
    total = tl.zeros(channels.shape, tl.float32)
    for age in tl.static_range(layer.TAPS):
        if age <= token:
            inputs = tl.load(projected + (token - age) * layer.WIDTH + channels)
        else:
            inputs = tl.load(
                layer.recent + (start + (token - age + layer.TAPS)) % layer.TAPS * layer.CHANNELS + channels
            )
            inputs = tl.where(start >= age - token, inputs, 0.0)
        total += inputs * tl.load(layer.taps + (layer.TAPS - 1 - age) * layer.CHANNELS + channels)
    return total


@jit
def _delta_step(
    out: Record,
    projected: Pointer,
    layer: Record,
    length: Pointer,
    snapshots: Record,
    TOKENS: tl.constexpr,
    SNAPSHOTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program carries `ROWS` values of one head's state through all the tokens."""
    VALUES: tl.constexpr = layer.VALUE_HEADS * layer.SIZE
    first, start, lanes = tl.program_id(0) * ROWS, tl.load(length), tl.arange(0, layer.SIZE)
    head, rows = first // layer.SIZE, first + tl.arange(0, ROWS)
    place = rows[:, None] * layer.SIZE + lanes[None, :]
    state, norm = tl.load(layer.state + place), tl.load(layer.norm + first % layer.SIZE + tl.arange(0, ROWS))
    queries = key_head(head, layer) * layer.SIZE + lanes
    keys, values = queries + layer.KEY_HEADS * layer.SIZE, rows + 2 * layer.KEY_HEADS * layer.SIZE
    newest = tl.load(projected + queries), tl.load(projected + keys), tl.load(projected + values)
    # All tokens' loads come first: none could pass a store or a barrier, and each would be waited for in turn.
    inputs: Record = ()
    for token in tl.static_range(TOKENS):
        own = projected + token * layer.WIDTH + layer.CHANNELS
        inputs += (
            _convolve(projected, layer, queries, start, token),
            _convolve(projected, layer, keys, start, token),
            _convolve(projected, layer, values, start, token),
            tl.load(own + rows),
            tl.load(own + VALUES + head),
            log_decay(tl.load(own + (VALUES + layer.VALUE_HEADS) + head), layer, head),
        )
    for token in tl.static_range(TOKENS):
        query, key, value = silu(inputs[6 * token]), silu(inputs[6 * token + 1]), silu(inputs[6 * token + 2])
        gate, beta, decay = inputs[6 * token + 3], sigmoid(inputs[6 * token + 4]), tl.exp(inputs[6 * token + 5])
        query *= tl.rsqrt((tl.sum(query * query) + layer.EPSILON) * layer.SIZE)
        key *= tl.rsqrt(tl.sum(key * key) + layer.EPSILON)
        state = state * decay if token else tl.where(start > 0, state * decay, 0.0)
        state += one_a_thread((value - one_a_thread(tl.sum(state * key[None, :], 1))) * beta)[:, None] * key[None, :]
        if token < SNAPSHOTS:
            tl.store(snapshots[token] + place, state)
        read = one_a_thread(tl.sum(state * query[None, :], 1))
        store_activation(out, token, first, read, norm * output_gate(gate, layer), VALUES)
    tl.store(layer.state + place, state)
    if TOKENS == 1:
        slot = layer.recent + start % layer.TAPS * layer.CHANNELS
        tl.store(slot + values, newest[2])
        if first % layer.SIZE == 0:
            tl.store(slot + queries, newest[0])
            tl.store(slot + keys, newest[1])


@jit
def _keep_inputs(
    projected: Pointer, layer: Record, length: Pointer, snapshots: Record, TOKENS: tl.constexpr, SNAPSHOTS: tl.constexpr
) -> None:
    """Apart from the step, because several tokens overwrite a past that other programs still read."""
    slot, channels, start = tl.program_id(1), tl.program_id(0) * layer.SIZE + tl.arange(0, layer.SIZE), tl.load(length)
    place = slot * layer.CHANNELS + channels
    inputs = tl.load(layer.recent + place)
    for token in tl.static_range(TOKENS):
        inputs = tl.where(
            (start + token) % layer.TAPS == slot, tl.load(projected + token * layer.WIDTH + channels), inputs
        )
        if token < SNAPSHOTS:
            tl.store(snapshots[token] + layer.VALUE_HEADS * layer.SIZE * layer.SIZE + place, inputs)
    tl.store(layer.recent + place, inputs)


def delta_reference(
    projected: torch.Tensor, layer: DeltaLayer, start: int, rounding: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """The plain recurrence over float32 `projected`, with queries, keys and values rounded to `rounding`.

    Return what each head reads, and the weights of its norm with the gate in them. Both are [tokens, heads, size].
    """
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
    gate = gate.sigmoid() if layer.SIGMOID_GATE.value else functional.silu(gate)
    return torch.stack(reads), gate.unflatten(1, (heads, size)) * layer.norm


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
    read, weights = (torch.cat(parts).flatten(1) for parts in zip(*reads, strict=True))
    store_activation_reference(out, read, weights)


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

    The product with `out` finishes each head's norm. Each of `snapshots` gets `state` and `recent`, end to end, as
    they are after that token.
    """
    assert out.HEAD.value == layer.SIZE.value and len(snapshots) < len(projected)
    size, arguments = layer.SIZE.value, (projected, layer, length, snapshots or None, len(projected), len(snapshots))
    rows = min(max(tile.rows, HALF), size)
    launch(_delta_step, (layer.VALUE_HEADS.value * size // rows,), out, *arguments, rows, num_warps=tile.warps)
    if len(projected) > 1:
        launch(_keep_inputs, (layer.CHANNELS.value // size, layer.TAPS.value), *arguments, num_warps=1)
