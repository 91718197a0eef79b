"""Attention for a chunk of a few dozen tokens. As in decode, the context is split over programs, or most would idle."""

import torch
import triton.language as tl
from msgspec.structs import replace

from redkiln.kernels.attention.cached import attend_split
from redkiln.kernels.attention.decode import Parts, cached_spans
from redkiln.kernels.attention.kv_cache import AttentionLayer, Heads
from redkiln.kernels.attention.softmax import attention_reference, gate_reference, start_softmax, with_sinks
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
from redkiln.kernels.elementwise.gating import sigmoid
from redkiln.kernels.elementwise.rows import ROW_LENGTH, Rows, rescale_rows
from redkiln.presets.preset import AttentionTile, RowTile

_MOST_SPLITS, _USUAL_SLICE, _WIDEST_TILE = 16, 128, 256


@jit_any_length("count")
def _short_attention(
    parts: Record,
    queries: Pointer,
    layer: Record,
    heads: Record,
    length: Pointer,
    count: Scalar,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    attend_split(parts, queries, layer, heads, length, count, tl.num_programs(1), ROWS, KEYS, VALUES, SLICE)


@jit_any_length("splits")
def _merge_rows(
    out: Record,
    parts: Record,
    qkv: Record,
    layer: Record,
    heads: Record,
    length: Pointer,
    splits: Scalar,
    KEYS: tl.constexpr,
    HEADS: tl.constexpr,
    VALUES: tl.constexpr,
    LENGTH: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = heads.QUERIES * heads.VALUE_SIZE
    token, cached, lanes = tl.program_id(0), tl.load(length), tl.arange(0, VALUES)[None, :]
    head = tl.minimum(tl.arange(0, HEADS), heads.QUERIES - 1)
    first, span = cached_spans(cached, heads, splits, KEYS)
    columns = tl.arange(0, HEADS)[:, None] * heads.VALUE_SIZE + lanes
    live = (columns < WIDTH) & (lanes < heads.VALUE_SIZE)
    total, peak, weight = with_sinks(start_softmax(HEADS, VALUES, 1), layer, head)
    for split in tl.range(splits, num_stages=1):
        slot, is_written = token * splits + split, (split == splits - 1) | (split * span + first < cached)
        own = tl.load(parts.log_weights + slot * heads.QUERIES + head, is_written, float("-inf"))
        top = tl.maximum(peak, own)
        fade, share = tl.exp2(peak - top), tl.exp2(own - top)
        means = tl.load(parts.means + slot * WIDTH + columns, live & is_written, 0.0)
        total, peak, weight = total * fade[:, None] + means * share[:, None], top, weight * fade + share
    total /= weight[:, None]
    if heads.GATED:
        GATE: tl.constexpr = WIDTH + 2 * heads.KV * heads.SIZE
        gates = tl.load(qkv.scaled + token * (GATE + WIDTH) + GATE + columns, live, 0.0).to(tl.float32)
        total *= sigmoid(gates * tl.load(qkv.scales + token))
    scale = tl.maximum(tl.sqrt(tl.sum(total * total)) / LENGTH, 1e-30)
    tl.store(out.scaled + token * WIDTH + columns, (total / scale).to(tl.float16), live)
    tl.store(out.scales + token, scale)


def most_splits(count: int, heads: Heads, scratch: torch.Tensor) -> int:
    """`short_attention` needs two."""
    return len(scratch) // int(count * heads.QUERIES.value * (heads.VALUE_SIZE.value + 1))


def _reference(
    out: Rows,
    queries: torch.Tensor,
    qkv: Rows,
    layer: AttentionLayer,
    heads: Heads,
    length: torch.Tensor,
    scratch: torch.Tensor,
    tile: AttentionTile,
    programs: int,
    merge: RowTile,
) -> None:
    attended = attention_reference(queries, layer, heads, int(length))
    rescale_rows.reference(out, gate_reference(attended, qkv, heads), merge)


@with_reference(_reference)
def short_attention(
    out: Rows,
    queries: torch.Tensor,
    qkv: Rows,
    layer: AttentionLayer,
    heads: Heads,
    length: torch.Tensor,
    scratch: torch.Tensor,
    tile: AttentionTile,
    programs: int,
    merge: RowTile,
) -> None:
    """`queries` follow the first `length` tokens, and their keys are in the cache. `scratch` is float32."""
    count, width = out.scaled.shape
    if heads.VALUE_SIZE.value > _WIDEST_TILE:
        tile = replace(tile, queries=max(tile.queries // 2, 16), keys=max(tile.keys // 2, 16), slice=2 * tile.slice)
    blocks = heads.KV.value * ceil_div(count * heads.QUERIES.value // heads.KV.value, tile.queries)
    # The last split has only the new tokens, and is soon done.
    splits = min(ceil_div(programs, blocks) + 1, _MOST_SPLITS, most_splits(count, heads, scratch))
    values, parts = padded(heads.VALUE_SIZE.value, 16), Parts(scratch, scratch[count * splits * width :], scratch)
    lanes = min(tile.slice or _USUAL_SLICE, padded(heads.SIZE.value, 32))
    arguments = parts, queries, layer, heads, length, count, tile.queries, tile.keys, values, lanes
    launch(_short_attention, (blocks, splits), *arguments, num_warps=tile.warps, num_stages=1)
    sizes = splits, tile.keys, padded(heads.QUERIES.value), values, ROW_LENGTH
    launch(_merge_rows, (count,), out, parts, qkv, layer, heads, length, *sizes, num_warps=merge.warps, num_stages=1)
