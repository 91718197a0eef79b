"""Gated attention over the blocks that the indexer chose. A program takes one token's queries of one KV head."""

from typing import NamedTuple

import torch
import triton.language as tl

from redkiln.kernels.attention.decode import Parts, merge_splits
from redkiln.kernels.attention.kv_cache import AttentionLayer, Heads, load_cached_reference
from redkiln.kernels.attention.softmax import attend_cached, gate_reference, start_softmax
from redkiln.kernels.core.launch import Pointer, Record, jit, launch, padded, with_reference
from redkiln.kernels.core.primitives import log2_up
from redkiln.kernels.elementwise.activation import Activation, store_activation_reference
from redkiln.kernels.elementwise.gating import sigmoid
from redkiln.kernels.elementwise.rows import Rows
from redkiln.presets.preset import RowTile, SplitTile

_USUAL_SLICE = 64


class Selection(NamedTuple):
    queries: torch.Tensor
    """float16, rotated, for the tokens that follow the first `length`. Their keys are in the cache already."""
    chosen: torch.Tensor
    """As `choose_blocks` leaves it."""
    length: torch.Tensor


@jit
def _attend_chosen(selection: Record, layer: Record, heads: Record, SIZES: tl.constexpr) -> Record:
    """Each query's mean value as [lanes, queries], the logarithm of its weight, and its place among all heads."""
    RATIO: tl.constexpr = SIZES[0]
    BEST: tl.constexpr = SIZES[1]
    KEYS: tl.constexpr = SIZES[2]
    SHARING: tl.constexpr = heads.QUERIES // heads.KV
    token, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    seen = tl.load(selection.length) + token + 1
    count = tl.minimum(seen // RATIO, BEST) * RATIO + seen % RATIO
    span = tl.cdiv(count, tl.num_programs(2) * KEYS) * KEYS
    head = kv_head * SHARING + tl.minimum(tl.arange(0, 16), SHARING - 1)
    queries = selection.queries + (token * heads.QUERIES + head) * heads.SIZE
    state = start_softmax(16, heads.PADDED_SIZE, 0)
    for first in range(split * span, tl.minimum(count, (split + 1) * span), KEYS):
        places = first + tl.arange(0, KEYS)
        own = tl.minimum(places, count - 1)
        positions = tl.load(selection.chosen + token * (BEST + 1) + (own >> log2_up(RATIO))) * RATIO + (
            own & (RATIO - 1)
        )
        visible = (places < count)[:, None]
        state = attend_cached(state, queries, layer, heads, kv_head, positions, None, visible, 0, 0, SIZES[3])
    total, peak, weight = state
    weight = tl.maximum(weight, 1e-30)  # a split with no keys
    return total / weight[None, :], peak + tl.log2(weight), head


@jit
def _sparse_split(parts: Record, selection: Record, layer: Record, heads: Record, SIZES: tl.constexpr) -> None:
    means, log_weights, head = _attend_chosen(selection, layer, heads, SIZES)
    slots = (tl.program_id(0) * tl.num_programs(2) + tl.program_id(2)) * heads.QUERIES + head
    lanes, live = tl.arange(0, heads.PADDED_SIZE)[:, None], tl.arange(0, 16) < heads.QUERIES // heads.KV
    tl.store(parts.means + slots[None, :] * heads.SIZE + lanes, means, live[None, :] & (lanes < heads.SIZE))
    tl.store(parts.log_weights + slots, log_weights, live)


@jit
def _sparse_attention(
    out: Pointer, qkv: Record, selection: Record, layer: Record, heads: Record, SIZES: tl.constexpr
) -> None:
    WIDTH: tl.constexpr = heads.QUERIES * heads.SIZE
    GATE: tl.constexpr = WIDTH + 2 * heads.KV * heads.SIZE
    means, _, head = _attend_chosen(selection, layer, heads, SIZES)
    token, lanes = tl.program_id(0), tl.arange(0, heads.PADDED_SIZE)[:, None]
    columns = head[None, :] * heads.SIZE + lanes
    live = (tl.arange(0, 16) < heads.QUERIES // heads.KV)[None, :] & (lanes < heads.SIZE)
    gates = tl.load(qkv.scaled + token * (GATE + WIDTH) + GATE + columns, live, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, (means * sigmoid(gates * tl.load(qkv.scales + token))).to(tl.float16), live)


def _sizes(selection: Selection, layer: AttentionLayer, heads: Heads, ratio: int, tile: SplitTile) -> tuple[int, ...]:
    # Dequantising a whole tile of keys would spill.
    keys = tile.keys if layer.key_scales is None else max(tile.keys // 2, 16)
    return ratio, selection.chosen.shape[1] - 1, keys, min(tile.slice or _USUAL_SLICE, padded(heads.SIZE.value, 32))


def _attention_reference(selection: Selection, layer: AttentionLayer, heads: Heads, ratio: int) -> torch.Tensor:
    start, (count, most), results = int(selection.length), selection.chosen.shape, []
    keys, values = (plane.float() for plane in load_cached_reference(layer, 0, start + count))
    for seen, (queries, blocks) in enumerate(zip(selection.queries, selection.chosen, strict=True), start + 1):
        positions = (blocks[:, None] * ratio + torch.arange(ratio, device=blocks.device)).flatten()
        positions = positions[: min(seen // ratio, most - 1) * ratio + seen % ratio]
        scores = queries.float().view(heads.KV.value, -1, heads.SIZE.value) @ keys[:, positions].mT
        results.append(((scores * heads.SCALE.value).softmax(-1) @ values[:, positions]).flatten())
    return torch.stack(results)


def _chunk_reference(
    out: torch.Tensor, qkv: Rows, layer: AttentionLayer, heads: Heads, selection: Selection, ratio: int, tile: SplitTile
) -> None:
    out.copy_(gate_reference(_attention_reference(selection, layer, heads, ratio), qkv, heads))


@with_reference(_chunk_reference)
def sparse_attention(
    out: torch.Tensor, qkv: Rows, layer: AttentionLayer, heads: Heads, selection: Selection, ratio: int, tile: SplitTile
) -> None:
    """For a chunk of the prompt. `qkv` holds the output gate."""
    arguments = out, qkv, selection, layer, heads, _sizes(selection, layer, heads, ratio, tile)
    launch(_sparse_attention, (len(out), heads.KV.value, 1), *arguments, num_warps=tile.warps, num_stages=1)


def _step_reference(
    out: Activation,
    qkv: torch.Tensor,
    layer: AttentionLayer,
    heads: Heads,
    selection: Selection,
    ratio: int,
    parts: Parts,
    tile: SplitTile,
    merge: RowTile,
) -> None:
    attended = _attention_reference(selection, layer, heads, ratio)
    store_activation_reference(out, gate_reference(attended, Rows(qkv, None), heads), None)


@with_reference(_step_reference)
def sparse_step(
    out: Activation,
    qkv: torch.Tensor,
    layer: AttentionLayer,
    heads: Heads,
    selection: Selection,
    ratio: int,
    parts: Parts,
    tile: SplitTile,
    merge: RowTile,
) -> None:
    """The same for 1 to 8 tokens, whose keys are split over programs. Their attention is quantised into `out`."""
    tokens, splits, _ = parts.means.shape
    arguments = parts, selection, layer, heads, _sizes(selection, layer, heads, ratio, tile)
    launch(_sparse_split, (tokens, heads.KV.value, splits), *arguments, num_warps=tile.warps, num_stages=1)
    merge_splits(out, parts, qkv, heads, None, tile, merge)
