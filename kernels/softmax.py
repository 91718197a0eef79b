"""The running softmax that both attention kernels are built from, and its twin."""

import torch
import triton.language as tl

from redkiln.kernels.launch import Block, Record, Scalar, jit
from redkiln.kernels.rope import AttentionLayer, Heads, cache_offset


@jit
def start_softmax(queries: Block, KEY_AXIS: tl.constexpr) -> Record:
    """Per query: the weighted sum of values, the largest score (base 2), and the sum of weights."""
    # Finite, so that a query which has seen no key yet subtracts no infinity from another.
    peak = tl.full((queries.shape[1 - KEY_AXIS],), -1e30, tl.float32)
    return tl.zeros(queries.shape, tl.float32), peak, tl.zeros_like(peak)


@jit
def attend(
    state: Record, queries: Block, keys: Block, values: Block, visible: Block, heads: Record, KEY_AXIS: tl.constexpr
) -> Record:
    """Take in a block of keys. With `KEY_AXIS` 0, queries, scores and sums are transposed.

    Triton spreads warps over the rows of the scores. So prefill has its many queries there, and decode its
    keys: with its few queries as rows, every warp would do the same work.
    """
    total, peak, weight = state
    scores = tl.dot(queries, tl.trans(keys)) if KEY_AXIS == 1 else tl.dot(keys, queries)
    scores *= heads.SCALE * 1.4426950408889634
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, KEY_AXIS))
    weights, fade = tl.exp2(scores - tl.expand_dims(new_peak, KEY_AXIS)), tl.exp2(peak - new_peak)
    total *= tl.expand_dims(fade, KEY_AXIS)
    if KEY_AXIS == 1:
        total = tl.dot(weights.to(tl.float16), values, total)
    else:
        total = tl.dot(tl.trans(values), weights.to(tl.float16), total)
    return total, new_peak, weight * fade + tl.sum(weights, KEY_AXIS)


@jit
def load_cached(layer: Record, heads: Record, kv_head: Scalar, positions: Block, end: Scalar) -> tuple[Block, Block]:
    """Keys and values at `positions`; zeros from `end` on, unless that is None."""
    lanes = tl.arange(0, heads.PADDED_SIZE)[None, :]
    offsets, base = positions[:, None] * heads.SIZE + lanes, cache_offset(layer, heads, kv_head)
    live = lanes < heads.SIZE
    if end is not None:
        live &= (positions < end)[:, None]
    return tl.load(layer.key_cache + base + offsets, live, 0.0), tl.load(layer.value_cache + base + offsets, live, 0.0)


def attention_twin(queries: torch.Tensor, layer: AttentionLayer, heads: Heads, start: int) -> torch.Tensor:
    """Causal attention in float32, for `queries` [tokens, heads * size] that begin at position `start`."""
    count, end = len(queries), start + len(queries)
    grouped = queries.float().view(count, heads.KV.value, -1, heads.SIZE.value)
    scores = torch.einsum("tkgd,kpd->kgtp", grouped, layer.key_cache[:, :end].float()) * heads.SCALE.value
    future = torch.ones((count, end), dtype=torch.bool, device=queries.device).triu(start + 1)
    weights = scores.masked_fill(future, -torch.inf).softmax(-1)
    return torch.einsum("kgtp,kpd->tkgd", weights, layer.value_cache[:, :end].float()).flatten(1)
