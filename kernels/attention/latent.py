"""Latent attention's (MLA) inputs. The cache holds one vector a token: the normed latent, then a rotated key.

Each head's query is multiplied into the latent's space, so all heads attend to that one vector, as one KV head.
"""

import torch
import triton.language as tl

from redkiln.kernels.attention.kv_cache import AttentionLayer, Heads, store_cached, store_cached_reference
from redkiln.kernels.attention.rope import rotate_reference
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
from redkiln.kernels.elementwise.rows import Rows, true_values
from redkiln.presets.preset import RowTile


@jit
def _load(source: Record, stride: Scalar, tokens: Block, columns: Block, live: Block) -> Block:
    values = tl.load(source.scaled + tokens[:, None] * stride + columns[None, :], live[None, :], 0.0).to(tl.float32)
    return values if source.scales is None else values * tl.load(source.scales + tokens)[:, None]


@jit
def _rotated(
    source: Record, stride: Scalar, tokens: Block, first: Scalar, lanes: Block, angles: Block, ROTARY: tl.constexpr
) -> Block:
    """`lanes` count from column `first`. Those outside the rotary part give 0."""
    turns = (lanes >= 0) & (lanes < ROTARY)
    own, other = (
        _load(source, stride, tokens, lanes + first, turns),
        _load(source, stride, tokens, (lanes ^ 1) + first, turns),
    )
    pairs = angles[:, None] + (lanes >> 1)[None, :]
    cosine, sine = tl.load(pairs, turns[None, :], 0.0), tl.load(pairs + ROTARY // 2, turns[None, :], 0.0)
    return own * cosine + tl.where((lanes & 1 == 0)[None, :], -other, other) * sine


@jit_any_length("count")
def _latent_cache(
    queries: Pointer,
    projected: Record,
    latent: Record,
    layer: Record,
    heads: Record,
    count: Scalar,
    length: Pointer,
    STRIDE: tl.constexpr,
    HEAD: tl.constexpr,
    ROTARY_LANES: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    head, places = tl.program_id(0), tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    first, tokens = tl.load(length), tl.minimum(places, count - 1)
    angles = layer.rotations + (first + tokens) * heads.ROTARY
    if head < heads.QUERIES:
        own = tl.arange(0, ROTARY_LANES)
        rotated = _rotated(
            projected, heads.QUERIES * HEAD, tokens, (head + 1) * HEAD - heads.ROTARY, own, angles, heads.ROTARY
        )
        offsets = (places[:, None] * heads.QUERIES + head) * heads.SIZE + heads.VALUE_SIZE + own[None, :]
        tl.store(queries + offsets, rotated.to(tl.float16), (places < count)[:, None] & (own < heads.ROTARY)[None, :])
    else:
        lanes = tl.arange(0, heads.PADDED_SIZE)
        values = _load(latent, STRIDE, tokens, lanes, lanes < heads.VALUE_SIZE)
        values *= tl.rsqrt(tl.sum(values * values, 1) / heads.VALUE_SIZE + heads.EPSILON)[:, None]
        values *= tl.load(layer.key_norm + lanes, lanes < heads.VALUE_SIZE, 0.0)[None, :]
        values += _rotated(latent, STRIDE, tokens, heads.VALUE_SIZE, lanes - heads.VALUE_SIZE, angles, heads.ROTARY)
        store_cached(layer, heads, head * 0, first + places, places < count, values.to(tl.float16), None)


def _reference(
    queries: torch.Tensor,
    projected: Rows,
    latent: Rows,
    layer: AttentionLayer,
    heads: Heads,
    length: torch.Tensor,
    tile: RowTile,
) -> None:
    rank, rotations = heads.VALUE_SIZE.value, layer.rotations[int(length) :][: len(queries)]
    own = true_values(projected).unflatten(1, (heads.QUERIES.value, -1))[..., -heads.ROTARY.value :]
    queries.unflatten(1, (heads.QUERIES.value, -1))[..., rank:] = rotate_reference(own, None, rotations, heads)
    compressed, key = true_values(latent)[:, None].split([rank, heads.ROTARY.value], -1)
    normed = torch.nn.functional.rms_norm(compressed, (rank,), layer.key_norm, heads.EPSILON.value)
    cached = torch.cat([normed.half(), rotate_reference(key, None, rotations, heads)], -1).transpose(0, 1)
    store_cached_reference(layer, int(length), cached, None)


@with_reference(_reference)
def latent_cache(
    queries: torch.Tensor,
    projected: Rows,
    latent: Rows,
    layer: AttentionLayer,
    heads: Heads,
    length: torch.Tensor,
    tile: RowTile,
) -> None:
    """Append `latent` to the cache, and write the rotated end of each `projected` head to the end of its query."""
    count, rows = len(queries), min(tile.rows, 4) if len(queries) > 1 else 1
    sizes = latent.scaled.stride(0), projected.scaled.shape[1] // heads.QUERIES.value, padded(heads.ROTARY.value), rows
    grid = heads.QUERIES.value + 1, ceil_div(count, rows)
    launch(_latent_cache, grid, queries, projected, latent, layer, heads, count, length, *sizes, num_warps=tile.warps)
