"""Decode attention over the cache alone: the queries are rotated, and the new keys written, by an earlier launch.

It takes what the fused kernel cannot: a layer that reads another's cache, and heads too wide to pass through
registers whole. A program takes 16 queries of one KV head, and multiplies their keys a slice at a time.
"""

import torch
import triton.language as tl

from redkiln.kernels.attention.decode import Parts, cached_spans, merge_splits
from redkiln.kernels.attention.kv_cache import AttentionLayer, Heads
from redkiln.kernels.attention.softmax import attend_cached, attention_reference, start_softmax
from redkiln.kernels.core.launch import Pointer, Record, Scalar, ceil_div, jit, launch, padded, with_reference
from redkiln.kernels.elementwise.activation import Activation, store_activation_reference
from redkiln.presets.preset import RowTile, SplitTile

_ROWS, _USUAL_SLICE = 16, 128


@jit
def attend_split(
    parts: Record,
    all_queries: Pointer,
    layer: Record,
    heads: Record,
    length: Pointer,
    count: Scalar,
    splits: Scalar,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    SHARING: tl.constexpr = heads.QUERIES // heads.KV
    blocks = (count * SHARING + (ROWS - 1)) // ROWS
    kv_head, split, cached = tl.program_id(0) // blocks, tl.program_id(1), tl.load(length)
    first, span = cached_spans(cached, heads, splits, KEYS)
    is_last = split == splits - 1
    begin = tl.where(is_last, cached, split * span + first)
    end = tl.where(is_last, cached + count, tl.minimum(begin + span, cached))
    if begin < end:
        rows = tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)
        tokens, head = tl.minimum(rows // SHARING, count - 1), kv_head * SHARING + rows % SHARING
        queries, state = all_queries + (tokens * heads.QUERIES + head) * heads.SIZE, start_softmax(ROWS, VALUES, 0)
        for block in range(begin, end, KEYS):
            positions = block + tl.arange(0, KEYS)
            visible = (positions < end)[:, None] & (positions[:, None] <= (cached + tokens)[None, :])
            if heads.WINDOW:
                visible &= positions[:, None] > (cached + tokens - heads.WINDOW)[None, :]
            state = attend_cached(state, queries, layer, heads, kv_head, positions, end, visible, 0, 0, SLICE)
        total, peak, weight = state
        weight = tl.maximum(weight, 1e-30)  # a split that lies before a later token's window
        slots, lanes = (tokens * splits + split) * heads.QUERIES + head, tl.arange(0, VALUES)[:, None]
        live = rows < count * SHARING
        means = parts.means + slots[None, :] * heads.VALUE_SIZE + lanes
        tl.store(means, total / weight[None, :], live[None, :] & (lanes < heads.VALUE_SIZE))
        tl.store(parts.log_weights + slots, peak + tl.log2(weight), live)


@jit
def _cached_attention(
    parts: Record,
    queries: Pointer,
    layer: Record,
    heads: Record,
    length: Pointer,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    attend_split(parts, queries, layer, heads, length, TOKENS, SPLITS, ROWS, KEYS, VALUES, SLICE)


def _reference(
    out: Activation,
    queries: torch.Tensor,
    layer: AttentionLayer,
    heads: Heads,
    length: torch.Tensor,
    parts: Parts,
    tile: SplitTile,
    merge: RowTile,
) -> None:
    store_activation_reference(out, attention_reference(queries, layer, heads, int(length)), None)


@with_reference(_reference)
def cached_attention(
    out: Activation,
    queries: torch.Tensor,
    layer: AttentionLayer,
    heads: Heads,
    length: torch.Tensor,
    parts: Parts,
    tile: SplitTile,
    merge: RowTile,
) -> None:
    """`queries` are float16, for the tokens that follow the first `length`. Their attention is quantised into `out`."""
    tokens, splits, _ = parts.means.shape
    blocks = ceil_div(tokens * heads.QUERIES.value // heads.KV.value, _ROWS)
    lanes = min(tile.slice or _USUAL_SLICE, padded(heads.SIZE.value, 32))
    sizes = tokens, _ROWS, splits, tile.keys, padded(heads.VALUE_SIZE.value, 16), lanes
    grid = heads.KV.value * blocks, splits
    launch(_cached_attention, grid, parts, queries, layer, heads, length, *sizes, num_warps=tile.warps, num_stages=1)
    merge_splits(out, parts, None, heads, length, tile, merge)
