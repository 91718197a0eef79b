"""Attention for 1 to 8 new tokens: the context is split over programs, and a second launch merges their parts.

A program reads one KV head once for its whole query group. The last split takes the new tokens: it rotates
their keys, writes the cache and attends from registers, so no program waits for another's write.
"""

from typing import NamedTuple

import torch
import triton.language as tl

from redkiln.kernels.attention.kv_cache import AttentionLayer, Heads
from redkiln.kernels.attention.rope import append_to_cache, load_queries, rotate_and_append_reference
from redkiln.kernels.attention.softmax import (
    attend,
    attend_cached,
    attention_reference,
    gate_reference,
    start_softmax,
    with_sinks,
)
from redkiln.kernels.core.launch import Pointer, Record, Scalar, ceil_div, jit, launch, padded, with_reference
from redkiln.kernels.elementwise.activation import Activation, store_activation, store_activation_reference
from redkiln.kernels.elementwise.gating import sigmoid
from redkiln.kernels.elementwise.rows import Rows
from redkiln.presets.preset import RowTile, SplitTile

_MOST_SPLITS = 128
_SPLITS_A_WARP = 16


class Parts(NamedTuple):
    """Scratch between the two launches."""

    means: torch.Tensor
    """float32 [tokens, splits, heads * size]."""
    log_weights: torch.Tensor
    """float32 [tokens, splits, heads], base 2."""
    queries: torch.Tensor
    """float16: each program's own, where it reads them a slice at a time."""


def _rows(tokens: int, heads: Heads) -> int:
    return padded(tokens * heads.QUERIES.value // heads.KV.value, 16)


def empty_parts(tokens: int, heads: Heads, tile: SplitTile, device: torch.device | str) -> Parts:
    most = ceil_div(heads.WINDOW.value, tile.keys) + 1 if heads.WINDOW.value else _MOST_SPLITS
    splits = min(max(tile.programs // heads.KV.value, 2), most, _MOST_SPLITS)
    return Parts(
        torch.zeros((tokens, splits, heads.QUERIES.value * heads.VALUE_SIZE.value), dtype=torch.float32, device=device),
        torch.zeros((tokens, splits, heads.QUERIES.value), dtype=torch.float32, device=device),
        torch.zeros(
            (heads.KV.value, splits, _rows(tokens, heads), heads.PADDED_SIZE.value), dtype=torch.float16, device=device
        ),
    )


@jit
def cached_spans(cached: Scalar, heads: Record, splits: Scalar, KEYS: tl.constexpr) -> tuple[Scalar, Scalar]:
    """Where the first split begins, and each one's length. A short context leaves most splits with nothing to write."""
    first = tl.maximum(cached + (1 - heads.WINDOW), 0) if heads.WINDOW else 0
    return first, tl.maximum(tl.cdiv(cached - first, (splits - 1) * 16) * 16, KEYS)


@jit
def _split_attention(
    parts: Record,
    qkv: Record,
    layer: Record,
    heads: Record,
    length: Pointer,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    KEYS: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    SHARING: tl.constexpr = heads.QUERIES // heads.KV
    kv_head, split, cached = tl.program_id(0), tl.program_id(1), tl.load(length)
    first, span = cached_spans(cached, heads, SPLITS, KEYS)
    if (split < SPLITS - 1) & (split * span + first >= cached):
        return
    rows = tl.arange(0, ROWS)
    tokens, head = tl.minimum(rows // SHARING, TOKENS - 1), kv_head * SHARING + rows % SHARING
    rotated = load_queries(qkv, layer, heads, tokens, head, cached)
    state, lanes = start_softmax(ROWS, heads.PADDED_SIZE, 0), tl.arange(0, heads.PADDED_SIZE)[None, :]
    if SLICE:
        queries = parts.queries + ((kv_head * SPLITS + split) * ROWS + rows) * heads.PADDED_SIZE
        tl.store(queries[:, None] + lanes, rotated)
        tl.debug_barrier()
    else:
        queries = tl.trans(rotated)
    if split == SPLITS - 1:
        new = tl.arange(0, 16)
        new_keys, new_values = append_to_cache(qkv, layer, heads, kv_head, new, TOKENS, cached)
        state = with_sinks(state, layer, tl.minimum(head, heads.QUERIES - 1))
        state = attend(
            state, tl.dot(new_keys, tl.trans(rotated)), new_values, new[:, None] <= tokens[None, :], heads, 0
        )
    else:
        end = tl.minimum((split + 1) * span + first, cached)
        for block in range(split * span + first, end, KEYS):
            positions = block + tl.arange(0, KEYS)
            visible = (positions < end)[:, None]
            if heads.WINDOW:
                visible &= positions[:, None] > (cached + tokens - heads.WINDOW)[None, :]
            state = attend_cached(state, queries, layer, heads, kv_head, positions, end, visible, 0, 0, SLICE)
    total, peak, weight = state
    weight = tl.maximum(weight, 1e-30)  # a split that lies before a later token's window
    slots = (tokens * SPLITS + split) * heads.QUERIES + head
    live = rows < TOKENS * SHARING
    tl.store(
        parts.means + slots[:, None] * heads.SIZE + lanes,
        tl.trans(total) / weight[:, None],
        live[:, None] & (lanes < heads.SIZE),
    )
    tl.store(parts.log_weights + slots, peak + tl.log2(weight), live)


@jit
def _merge_splits(
    out: Record,
    parts: Record,
    qkv: Pointer,
    heads: Record,
    length: Pointer,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    PADDED_SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    COLUMNS: tl.constexpr = heads.QUERIES * heads.VALUE_SIZE
    start, token = tl.program_id(0) * WIDTH, tl.program_id(1)
    splits, columns = tl.arange(0, PADDED_SPLITS)[:, None], start + tl.arange(0, WIDTH)[None, :]
    written = splits < SPLITS
    if length is not None:
        cached = tl.load(length)
        first, span = cached_spans(cached, heads, SPLITS, KEYS)
        written = (splits == SPLITS - 1) | (splits * span + first < cached)
    slots, live = token * SPLITS + splits, written & (columns < COLUMNS)
    means = tl.load(parts.means + slots * COLUMNS + columns, live, 0.0)
    if heads.VALUE_SIZE % WIDTH == 0:
        log_weights = tl.load(parts.log_weights + slots * heads.QUERIES + start // heads.VALUE_SIZE, written, -1e30)
    else:
        log_weights = tl.load(parts.log_weights + slots * heads.QUERIES + columns // heads.VALUE_SIZE, live, -1e30)
    weights = tl.exp2(log_weights - tl.max(log_weights, 0)[None, :])
    attended = tl.sum(means * weights, 0) / tl.sum(weights, 0)
    if heads.GATED:
        GATE: tl.constexpr = COLUMNS + 2 * heads.KV * heads.SIZE
        own = start + tl.arange(0, WIDTH)
        attended *= sigmoid(tl.load(qkv + token * (GATE + COLUMNS) + GATE + own, own < COLUMNS, 0.0))
    store_activation(out, token, start, attended, None, COLUMNS)


def _reference(
    out: Activation,
    qkv: torch.Tensor,
    layer: AttentionLayer,
    heads: Heads,
    length: torch.Tensor,
    parts: Parts,
    tile: SplitTile,
    merge: RowTile,
) -> None:
    queries, *newest = rotate_and_append_reference(Rows(qkv, None), layer, heads, int(length))
    attended = attention_reference(queries, layer, heads, int(length), newest)
    store_activation_reference(out, gate_reference(attended, Rows(qkv, None), heads), None)


@with_reference(_reference)
def decode_attention(
    out: Activation,
    qkv: torch.Tensor,
    layer: AttentionLayer,
    heads: Heads,
    length: torch.Tensor,
    parts: Parts,
    tile: SplitTile,
    merge: RowTile,
) -> None:
    """Append the tokens of `qkv` after the `length` cached ones, and quantise their attention into `out`."""
    tokens, splits, _ = parts.means.shape
    arguments = (
        parts,
        Rows(qkv, None),
        layer,
        heads,
        length,
        tokens,
        _rows(tokens, heads),
        splits,
        tile.keys,
        tile.slice,
    )
    launch(_split_attention, (heads.KV.value, splits), *arguments, num_warps=tile.warps, num_stages=tile.stages)
    merge_splits(out, parts, qkv, heads, length, tile, merge)


def merge_splits(
    out: Activation,
    parts: Parts,
    qkv: torch.Tensor | None,
    heads: Heads,
    length: torch.Tensor | None,
    tile: SplitTile,
    merge: RowTile,
) -> None:
    """With no `length`, every split has been written."""
    tokens, splits, columns = parts.means.shape
    grid = (ceil_div(columns, merge.columns), tokens)
    warps = merge.warps * padded(ceil_div(splits, _SPLITS_A_WARP))
    sizes = tile.keys, splits, padded(splits), merge.columns
    launch(_merge_splits, grid, out, parts, qkv, heads, length, *sizes, num_warps=warps)
