"""From a Q/K/V projection to attention's inputs: bias, Q/K norm, rotation, and the cache write."""

import torch
import triton.language as tl

from redkiln.kernels.attention.kv_cache import AttentionLayer, Heads, store_cached, store_cached_reference
from redkiln.kernels.core.launch import (
    Block,
    Pointer,
    Record,
    Scalar,
    ceil_div,
    jit,
    jit_any_length,
    launch,
    with_reference,
)
from redkiln.kernels.elementwise.rows import Rows, true_values
from redkiln.presets.preset import RowTile

_TILE_HEAD = 256
"""A tile's rows are for heads of up to this size."""


@jit
def load_heads(qkv: Record, layer: Record, heads: Record, tokens: Block, head: Block, lanes: Block) -> Block:
    """Row r is head `head[r]` of `tokens[r]`, counting through Q, K and V. Lanes past the head's size are 0."""
    columns = head[:, None] * heads.SIZE + lanes[None, :]
    live = (tl.arange(0, heads.PADDED_SIZE) < heads.SIZE)[None, :]
    width = (heads.QUERIES * (2 if heads.GATED else 1) + heads.KV_PROJECTIONS * heads.KV) * heads.SIZE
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
    HALF: tl.constexpr = heads.ROTARY // 2
    lanes = tl.arange(0, heads.PADDED_SIZE)
    live = lanes < heads.SIZE
    if heads.INTERLEAVED:
        partners, pair, leads = lanes ^ 1, lanes // 2, lanes % 2 == 0
    else:
        partners, pair, leads = (lanes + HALF) % heads.ROTARY, lanes % HALF, lanes < HALF
    own = load_heads(qkv, layer, heads, tokens, head, lanes)
    other = load_heads(qkv, layer, heads, tokens, head, partners)
    angles = layer.rotations + (start + tokens)[:, None] * heads.ROTARY + pair[None, :]
    turns = (lanes < heads.ROTARY)[None, :]
    cosine, sine = tl.load(angles, turns, 1.0), tl.load(angles + HALF, turns, 0.0)
    if norm is not None:
        own_weight, other_weight = tl.load(norm + lanes, live, 0.0), tl.load(norm + partners, live, 0.0)
        inverse_rms = tl.rsqrt(tl.sum(own * own, 1) / heads.SIZE + heads.EPSILON)[:, None]
        own, other = own * inverse_rms * own_weight[None, :], other * inverse_rms * other_weight[None, :]
    return own * cosine + tl.where(leads[None, :], -other, other) * sine


@jit
def load_queries(qkv: Record, layer: Record, heads: Record, tokens: Block, head: Block, start: Scalar) -> Block:
    queries = load_rotated(qkv, layer, heads, layer.query_norm, tokens, head, start)
    if layer.query_scales is not None:
        queries *= tl.load(layer.query_scales + start + tokens)[:, None]
    return queries.to(tl.float16)


@jit
def append_to_cache(
    qkv: Record, layer: Record, heads: Record, kv_head: Scalar, places: Block, count: Scalar, start: Scalar
) -> tuple[Block, Block]:
    """Write the keys and values of tokens `places` below `count`, and return them."""
    tokens, lanes = tl.minimum(places, count - 1), tl.arange(0, heads.PADDED_SIZE)
    head = tl.zeros_like(tokens) + heads.QUERIES + kv_head
    keys = load_rotated(qkv, layer, heads, layer.key_norm, tokens, head, start).to(tl.float16)
    values = load_heads(qkv, layer, heads, tokens, head + (heads.KV_PROJECTIONS - 1) * heads.KV, lanes)
    if heads.NORMS_VALUES:
        values *= tl.rsqrt(tl.sum(values * values, 1) / heads.SIZE + heads.EPSILON)[:, None]
    values = values.to(tl.float16)
    store_cached(layer, heads, kv_head, start + places, places < count, keys, values)
    return keys, values


@jit_any_length("count")
def _rope_cache(
    queries: Pointer,
    qkv: Record,
    layer: Record,
    heads: Record,
    count: Scalar,
    length: Pointer,
    TOKENS: tl.constexpr,
) -> None:
    first = tl.load(length)
    head, places = tl.program_id(0), tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    if head < heads.QUERIES:
        tokens, lanes = tl.minimum(places, count - 1), tl.arange(0, heads.PADDED_SIZE)[None, :]
        rotated = load_queries(qkv, layer, heads, tokens, tl.zeros_like(tokens) + head, first)
        offsets = (places[:, None] * heads.QUERIES + head) * heads.SIZE + lanes
        tl.store(queries + offsets, rotated, (places < count)[:, None] & (lanes < heads.SIZE))
    elif heads.KV_PROJECTIONS:
        append_to_cache(qkv, layer, heads, head - heads.QUERIES, places, count, first)


def rotate_reference(
    x: torch.Tensor,
    norm: torch.Tensor | None,
    rotations: torch.Tensor,
    heads: Heads,
    factor: torch.Tensor | float = 1.0,
) -> torch.Tensor:
    if norm is not None:
        x = torch.nn.functional.rms_norm(x, norm.shape, norm, heads.EPSILON.value)
    shape, axis = ((-1, 2), -1) if heads.INTERLEAVED.value else ((2, -1), -2)
    first, second = x[..., : heads.ROTARY.value].unflatten(-1, shape).unbind(axis)
    cosine, sine = rotations[:, None].unbind(2)
    turned = torch.stack([first * cosine - second * sine, second * cosine + first * sine], axis).flatten(-2)
    return (torch.cat([turned, x[..., heads.ROTARY.value :]], -1) * factor).half()


def rotate_and_append_reference(qkv: Rows, layer: AttentionLayer, heads: Heads, start: int) -> list[torch.Tensor]:
    """Return the queries [tokens, heads * size], and the new keys and values [KV heads, tokens, size]."""
    counts = [heads.QUERIES.value] + [heads.KV.value] * heads.KV_PROJECTIONS.value
    projected = true_values(qkv)[:, : sum(counts) * heads.SIZE.value] + (0.0 if layer.bias is None else layer.bias)
    q, *kv = projected.unflatten(1, (-1, heads.SIZE.value)).split(counts, 1)
    rotations = layer.rotations[start : start + len(q)]
    factor = 1.0 if layer.query_scales is None else layer.query_scales[start : start + len(q), None, None]
    queries = rotate_reference(q, layer.query_norm, rotations, heads, factor).flatten(1)
    if not kv:
        return [queries]
    v = kv[-1]
    v = torch.nn.functional.rms_norm(v, v.shape[-1:], None, heads.EPSILON.value) if heads.NORMS_VALUES.value else v
    keys, values = rotate_reference(kv[0], layer.key_norm, rotations, heads).transpose(0, 1), v.half().transpose(0, 1)
    store_cached_reference(layer, start, keys, values)
    return [queries, keys, values]


def _rope_cache_reference(
    out: torch.Tensor, qkv: Rows, layer: AttentionLayer, heads: Heads, length: torch.Tensor, tile: RowTile
) -> None:
    out.copy_(rotate_and_append_reference(qkv, layer, heads, int(length))[0])


@with_reference(_rope_cache_reference)
def rope_cache(
    out: torch.Tensor, qkv: Rows, layer: AttentionLayer, heads: Heads, length: torch.Tensor, tile: RowTile
) -> None:
    """Write to `out` the queries of the tokens after the first `length`, and append their keys and values."""
    rows = max(tile.rows // max(heads.PADDED_SIZE.value // _TILE_HEAD, 1), 1) if len(out) > 1 else 1
    grid = (heads.QUERIES.value + heads.KV.value * bool(heads.KV_PROJECTIONS.value), ceil_div(len(out), rows))
    launch(_rope_cache, grid, out, qkv, layer, heads, len(out), length, rows, num_warps=tile.warps)
