"""An attention layer's geometry and its cache: float16 or q8_0, whole or as a ring behind a sliding window."""

from typing import Any, NamedTuple

import torch
import triton.language as tl

from redkiln.kernels.core.launch import GROUP, Block, Pointer, Record, Scalar, jit, padded


class Heads(NamedTuple):
    """All fields are `tl.constexpr`."""

    QUERIES: Any
    KV: Any
    SIZE: Any
    PADDED_SIZE: Any
    INTERLEAVED: Any
    """Whether RoPE pairs neighbours, or element i with i + ROTARY / 2."""
    SCALE: Any
    EPSILON: Any
    ROTARY: Any
    """How many of a head's elements RoPE turns."""
    WINDOW: Any
    """How many tokens a query sees, itself among them. 0 is all."""
    RING: Any
    """A power of two at which positions wrap in the cache. 0 is never."""
    GATED: Any
    """Whether an output gate follows Q, K and V in the projection."""
    KV_PROJECTIONS: Any
    """2 for K and V. With 1, V is K before its norm. With 0, another layer writes the cache."""
    NORMS_VALUES: Any
    VALUE_SIZE: Any
    """Under `SIZE`, the values are the first lanes of the keys."""


def describe_heads(
    queries: int,
    kv: int,
    size: int,
    interleaved: bool,
    scale: float,
    epsilon: float,
    rotary: int | None = None,
    window: int = 0,
    ring: int = 0,
    gated: bool = False,
    kv_projections: int = 2,
    norms_values: bool = False,
    value_size: int | None = None,
) -> Heads:
    fields = queries, kv, size, padded(size, 16), interleaved, scale, epsilon, rotary or size, window, ring, gated
    return Heads(*map(tl.constexpr, (*fields, kv_projections, norms_values, value_size or size)))


class AttentionLayer(NamedTuple):
    key_cache: torch.Tensor
    """float16 or int8 [KV heads, capacity, size], as the next is."""
    value_cache: torch.Tensor
    capacity: int
    rotations: torch.Tensor
    """float32 [positions, cosine or sine, rotary / 2]."""
    bias: torch.Tensor | None
    """For Q, K and V side by side."""
    query_norm: torch.Tensor | None
    key_norm: torch.Tensor | None
    key_scales: torch.Tensor | None = None
    """Of an int8 cache: float16 [KV heads, capacity, size / 32], as the next is."""
    value_scales: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    """For each query head, the score of a key that has no value."""
    query_scales: torch.Tensor | None = None
    """float32, a factor for each position."""


@jit
def _slots(positions: Block, heads: Record) -> Block:
    return (positions & (heads.RING - 1) if heads.RING else positions)[:, None]


@jit
def _halves(words: Block) -> Block:
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(tl.float16, bitcast=True)


@jit
def _codes_as_floats(words: Block) -> Block:
    """Each word's four signed bytes as float16, two at a time: a conversion for each would take longer than the load.

    0x6400 is 1,024, whose last bit is worth 1. So with a byte's sign bit flipped, it reads 1,152 plus that byte.
    """
    even, odd = (words & 0x00FF00FF) ^ 0x64806480, ((words >> 8) & 0x00FF00FF) ^ 0x64806480
    return tl.join(_halves(even), _halves(odd)) - 1152.0


@jit
def _load_rows(plane: Pointer, first: Scalar, slots: Block, live: Block, columns: Block, WIDTH: tl.constexpr) -> Block:
    return tl.load(plane + first * WIDTH + (slots * WIDTH + columns[None, :]), live & (columns[None, :] < WIDTH), 0)


@jit
def load_cached(
    cache: Pointer,
    scales: Pointer,
    layer: Record,
    heads: Record,
    kv_head: Scalar,
    positions: Block,
    end: Scalar,
    first_lane: Scalar,
    LANES: tl.constexpr,
) -> Block:
    """Some lanes of the layer's keys or values at `positions`; zeros from `end` on, unless that is None."""
    first, slots = kv_head.to(tl.int64) * layer.capacity, _slots(positions, heads)
    live = tl.full((1, 1), 1, tl.int1) if end is None else (positions < end)[:, None]
    if scales is None:
        values = _load_rows(cache, first, slots, live, tl.arange(0, LANES) + first_lane, heads.SIZE)
    else:
        quads, groups = tl.arange(0, LANES // 4) + first_lane // 4, tl.arange(0, LANES // 32) + first_lane // 32
        words = _load_rows(cache.to(tl.pointer_type(tl.int32)), first, slots, live, quads, heads.SIZE // 4)
        scale = _load_rows(scales, first, slots, live, groups, heads.SIZE // 32)
        codes = tl.reshape(_codes_as_floats(words), (slots.shape[0], LANES // 32, 32))
        values = tl.reshape(codes * scale[:, :, None], (slots.shape[0], LANES))
    return values


@jit
def _store(
    cache: Pointer, scales: Pointer, first: Scalar, slots: Block, live: Block, values: Block, heads: Record
) -> None:
    lanes = tl.arange(0, heads.PADDED_SIZE)[None, :]
    if scales is not None:
        GROUPS: tl.constexpr = heads.SIZE // 32
        grouped = tl.reshape(values.to(tl.float32), (slots.shape[0], heads.PADDED_SIZE // 32, 32))
        scale, groups = tl.max(tl.abs(grouped), 2) / 127.0, tl.arange(0, heads.PADDED_SIZE // 32)[None, :]
        tl.store(scales + first * GROUPS + (slots * GROUPS + groups), scale.to(tl.float16), live & (groups < GROUPS))
        values = tl.reshape(tl.floor(grouped / tl.maximum(scale, 1e-30)[:, :, None] + 0.5), values.shape).to(tl.int8)
    tl.store(cache + first * heads.SIZE + (slots * heads.SIZE + lanes), values, live & (lanes < heads.SIZE))


@jit
def store_cached(
    layer: Record, heads: Record, kv_head: Scalar, positions: Block, live: Block, keys: Block, values: Block
) -> None:
    first, slots = kv_head.to(tl.int64) * layer.capacity, _slots(positions, heads)
    _store(layer.key_cache, layer.key_scales, first, slots, live[:, None], keys, heads)
    if values is not None:
        _store(layer.value_cache, layer.value_scales, first, slots, live[:, None], values, heads)


def _parts(layer: AttentionLayer) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
    return [(layer.key_cache, layer.key_scales), (layer.value_cache, layer.value_scales)]


def _slots_reference(layer: AttentionLayer, start: int, end: int) -> torch.Tensor:
    return torch.arange(start, end, device=layer.key_cache.device) % layer.capacity


def load_cached_reference(layer: AttentionLayer, start: int, end: int) -> list[torch.Tensor]:
    """Keys and values: float16 [KV heads, positions, size]."""
    slots = _slots_reference(layer, start, end)
    return [
        cache[:, slots] if scales is None else cache[:, slots] * scales[:, slots].repeat_interleave(GROUP, 2)
        for cache, scales in _parts(layer)
    ]


def store_cached_reference(layer: AttentionLayer, start: int, keys: torch.Tensor, values: torch.Tensor | None) -> None:
    slots = _slots_reference(layer, start, start + keys.shape[1])
    for (cache, scales), new in zip(_parts(layer), (keys, values), strict=True):
        if new is None:
            continue
        if scales is not None:
            grouped = new.float().unflatten(2, (-1, GROUP))
            scale = grouped.abs().amax(3) / 127
            scales[:, slots], new = scale.half(), (grouped / scale.clamp(min=1e-30)[..., None] + 0.5).floor().flatten(2)
        cache[:, slots] = new.to(cache.dtype)
