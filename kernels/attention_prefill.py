"""Causal attention for a chunk of the prompt, over the cache."""

import torch
import triton.language as tl

from redkiln.kernels.launch import Pointer, Record, Scalar, ceil_div, jit_any_length, launch, with_twin
from redkiln.kernels.rope import AttentionLayer, Heads
from redkiln.kernels.softmax import attend, attention_twin, load_cached, start_softmax
from redkiln.presets.preset import AttentionTile


@jit_any_length("count", "start")
def _prefill_attention(
    out: Pointer,
    all_queries: Pointer,
    layer: Record,
    heads: Record,
    count: Scalar,
    start: Scalar,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    # The last queries see the most keys, so they start first.
    head, first = tl.program_id(0), (tl.num_programs(1) - 1 - tl.program_id(1)) * QUERIES
    kv_head = head // (heads.QUERIES // heads.KV)
    tokens, lanes = first + tl.arange(0, QUERIES), tl.arange(0, heads.PADDED_SIZE)[None, :]
    offsets = (tokens[:, None] * heads.QUERIES + head) * heads.SIZE + lanes
    live = (tokens < count)[:, None] & (lanes < heads.SIZE)
    queries = tl.load(all_queries + offsets, live, 0.0)
    state = start_softmax(queries, 1)
    seen_by_all, end = (start + first) // KEYS * KEYS, start + tl.minimum(first + QUERIES, count)
    for block in range(0, seen_by_all, KEYS):
        keys, values = load_cached(layer, heads, kv_head, block + tl.arange(0, KEYS), None)
        state = attend(state, queries, keys, values, None, heads, 1)
    for block in range(seen_by_all, end, KEYS):
        positions = block + tl.arange(0, KEYS)
        keys, values = load_cached(layer, heads, kv_head, positions, end)
        state = attend(state, queries, keys, values, positions[None, :] <= (start + tokens)[:, None], heads, 1)
    total, _, weight = state
    tl.store(out + offsets, (total / weight[:, None]).to(tl.float16), live)


def _twin(
    out: torch.Tensor, queries: torch.Tensor, layer: AttentionLayer, heads: Heads, start: int, tile: AttentionTile
) -> None:
    out.copy_(attention_twin(queries, layer, heads, start))


@with_twin(_twin)
def prefill_attention(
    out: torch.Tensor, queries: torch.Tensor, layer: AttentionLayer, heads: Heads, start: int, tile: AttentionTile
) -> None:
    """`queries` begin at position `start`; their own keys are in the cache already."""
    grid = (heads.QUERIES.value, ceil_div(len(queries), tile.queries))
    arguments = out, queries, layer, heads, len(queries), start, tile.queries, tile.keys
    launch(_prefill_attention, grid, *arguments, num_warps=tile.warps, num_stages=tile.stages)


@with_twin(_twin)
def vendor_attention(
    out: torch.Tensor, queries: torch.Tensor, layer: AttentionLayer, heads: Heads, start: int, tile: AttentionTile
) -> None:
    """The same through torch's own fused attention."""
    from torch.nn.attention.bias import causal_lower_right  # takes seconds: it imports torch's compiler

    count, end = len(queries), start + len(queries)
    attended = torch.nn.functional.scaled_dot_product_attention(
        queries.view(1, count, -1, heads.SIZE.value).transpose(1, 2),
        layer.key_cache[None, :, :end],
        layer.value_cache[None, :, :end],
        causal_lower_right(count, end),
        scale=heads.SCALE.value,
        enable_gqa=True,
    )
    out.view(count, -1, heads.SIZE.value).copy_(attended[0].transpose(0, 1))
