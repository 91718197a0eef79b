"""From a Q/K/V projection to attention's inputs: bias, Q/K norm, rotation, and the cache write."""

from typing import Any, NamedTuple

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
from redkiln.kernels.rows import Rows, true_values
from redkiln.presets.preset import RowTile


class Heads(NamedTuple):
    """A model's attention geometry. All fields are `tl.constexpr`."""

    QUERIES: Any
    KV: Any
    SIZE: Any
    PADDED_SIZE: Any
    INTERLEAVED: Any
    """Whether RoPE pairs neighbours, or element i with i + SIZE / 2."""
    SCALE: Any
    EPSILON: Any


def describe_heads(queries: int, kv: int, size: int, interleaved: bool, scale: float, epsilon: float) -> Heads:
    return Heads(*map(tl.constexpr, (queries, kv, size, padded(size, 16), interleaved, scale, epsilon)))


class AttentionLayer(NamedTuple):
    key_cache: torch.Tensor
    """float16 [KV heads, capacity, size], as the next is."""
    value_cache: torch.Tensor
    capacity: int
    rotations: torch.Tensor
    """float32 [capacity, cosine or sine, size / 2]."""
    bias: torch.Tensor | None
    """For Q, K and V side by side."""
    query_norm: torch.Tensor | None
    key_norm: torch.Tensor | None


@jit
def cache_offset(layer: Record, heads: Record, kv_head: Scalar) -> Scalar:
    return kv_head.to(tl.int64) * layer.capacity * heads.SIZE


@jit
def load_heads(qkv: Record, layer: Record, heads: Record, tokens: Block, head: Block, lanes: Block) -> Block:
    """Row r is head `head[r]` of `tokens[r]`, counting through Q, K and V. Lanes past the head's size are 0."""
    columns = head[:, None] * heads.SIZE + lanes[None, :]
    live = (tl.arange(0, heads.PADDED_SIZE) < heads.SIZE)[None, :]
    width = (heads.QUERIES + 2 * heads.KV) * heads.SIZE
    values = tl.load(qkv.scaled + tokens[:, None] * width + columns, live, 0.0).to(tl.float32)
    if qkv.scales is not None:
        values *= tl.load(qkv.scales + tokens)[:, None]
    if layer.bias is not None:
        values += tl.load(layer.bias + columns, live, 0.0)
    return values


@jit
def load_rotated(
    qkv: Record, layer: Record, heads: Record, norm: Pointer, tokens: Block, head: Block, start: Scalar
) -> Block:
    HALF: tl.constexpr = heads.SIZE // 2
    lanes = tl.arange(0, heads.PADDED_SIZE)
    live = lanes < heads.SIZE
    if heads.INTERLEAVED:
        partners, pair, leads = lanes ^ 1, lanes // 2, lanes % 2 == 0
    else:
        partners, pair, leads = (lanes + HALF) % heads.SIZE, lanes % HALF, lanes < HALF
    own = load_heads(qkv, layer, heads, tokens, head, lanes)
    other = load_heads(qkv, layer, heads, tokens, head, partners)
    angles = layer.rotations + (start + tokens)[:, None] * heads.SIZE + pair[None, :]
    cosine, sine = tl.load(angles, live[None, :], 0.0), tl.load(angles + HALF, live[None, :], 0.0)
    if norm is not None:
        own_weight, other_weight = tl.load(norm + lanes, live, 0.0), tl.load(norm + partners, live, 0.0)
        inverse_rms = tl.rsqrt(tl.sum(own * own, 1) / heads.SIZE + heads.EPSILON)[:, None]
        own, other = own * inverse_rms * own_weight[None, :], other * inverse_rms * other_weight[None, :]
    return (own * cosine + tl.where(leads[None, :], -other, other) * sine).to(tl.float16)


@jit
def append_to_cache(
    qkv: Record, layer: Record, heads: Record, kv_head: Scalar, places: Block, count: Scalar, start: Scalar
) -> tuple[Block, Block]:
    """Write the keys and values of tokens `places` below `count`, and return them."""
    tokens, lanes = tl.minimum(places, count - 1), tl.arange(0, heads.PADDED_SIZE)
    head = tl.zeros_like(tokens) + heads.QUERIES + kv_head
    keys = load_rotated(qkv, layer, heads, layer.key_norm, tokens, head, start)
    values = load_heads(qkv, layer, heads, tokens, head + heads.KV, lanes).to(tl.float16)
    offsets = (start + places)[:, None] * heads.SIZE + lanes[None, :]
    live = (places < count)[:, None] & (lanes < heads.SIZE)[None, :]
    tl.store(layer.key_cache + cache_offset(layer, heads, kv_head) + offsets, keys, live)
    tl.store(layer.value_cache + cache_offset(layer, heads, kv_head) + offsets, values, live)
    return keys, values


@jit_any_length("count", "start")
def _rope_cache(
    queries: Pointer, qkv: Record, layer: Record, heads: Record, count: Scalar, start: Scalar, TOKENS: tl.constexpr
) -> None:
    head, places = tl.program_id(0), tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    if head < heads.QUERIES:
        tokens, lanes = tl.minimum(places, count - 1), tl.arange(0, heads.PADDED_SIZE)[None, :]
        rotated = load_rotated(qkv, layer, heads, layer.query_norm, tokens, tl.zeros_like(tokens) + head, start)
        offsets = (places[:, None] * heads.QUERIES + head) * heads.SIZE + lanes
        tl.store(queries + offsets, rotated, (places < count)[:, None] & (lanes < heads.SIZE))
    else:
        append_to_cache(qkv, layer, heads, head - heads.QUERIES, places, count, start)


def _rotate_twin(x: torch.Tensor, norm: torch.Tensor | None, rotations: torch.Tensor, heads: Heads) -> torch.Tensor:
    if norm is not None:
        x = torch.nn.functional.rms_norm(x, norm.shape, norm, heads.EPSILON.value)
    shape, axis = ((-1, 2), -1) if heads.INTERLEAVED.value else ((2, -1), -2)
    first, second = x.unflatten(-1, shape).unbind(axis)
    cosine, sine = rotations[:, None].unbind(2)
    return torch.stack([first * cosine - second * sine, second * cosine + first * sine], axis).flatten(-2)


def rotate_and_append_twin(qkv: Rows, layer: AttentionLayer, heads: Heads, start: int) -> torch.Tensor:
    projected = true_values(qkv) + (0.0 if layer.bias is None else layer.bias)
    q, k, v = projected.unflatten(1, (-1, heads.SIZE.value)).split([heads.QUERIES.value, *[heads.KV.value] * 2], 1)
    new = slice(start, start + len(q))
    layer.key_cache[:, new] = _rotate_twin(k, layer.key_norm, layer.rotations[new], heads).transpose(0, 1)
    layer.value_cache[:, new] = v.transpose(0, 1)
    return _rotate_twin(q, layer.query_norm, layer.rotations[new], heads).flatten(1).half()


def _rope_cache_twin(
    out: torch.Tensor, qkv: Rows, layer: AttentionLayer, heads: Heads, start: int, tile: RowTile
) -> None:
    out.copy_(rotate_and_append_twin(qkv, layer, heads, start))


@with_twin(_rope_cache_twin)
def rope_cache(out: torch.Tensor, qkv: Rows, layer: AttentionLayer, heads: Heads, start: int, tile: RowTile) -> None:
    """Write to `out` the queries of a chunk that begins at position `start`, and append its keys and values."""
    grid = (heads.QUERIES.value + heads.KV.value, ceil_div(len(out), tile.rows))
    launch(_rope_cache, grid, out, qkv, layer, heads, len(out), start, tile.rows, num_warps=tile.warps)
