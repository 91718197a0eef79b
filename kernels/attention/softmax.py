"""The running softmax that both attention kernels are built from, and its reference."""

import torch
import triton.language as tl

from redkiln.kernels.attention.kv_cache import AttentionLayer, Heads, load_cached, load_cached_reference
from redkiln.kernels.core.launch import Block, Record, Scalar, jit
from redkiln.kernels.core.primitives import computed_once
from redkiln.kernels.elementwise.rows import Rows, true_values


@jit
def start_softmax(QUERIES: tl.constexpr, VALUES: tl.constexpr, KEY_AXIS: tl.constexpr) -> Record:
    """Per query: the weighted sum of values, the largest score (base 2), and the sum of weights."""
    # Finite, so that a query which has seen no key yet subtracts no infinity from another.
    peak = tl.full((QUERIES,), -1e30, tl.float32)
    return tl.zeros((QUERIES, VALUES) if KEY_AXIS == 1 else (VALUES, QUERIES), tl.float32), peak, tl.zeros_like(peak)


@jit
def with_sinks(state: Record, layer: Record, head: Block) -> Record:
    """For a state that has seen no key yet."""
    total, peak, weight = state
    if layer.sinks is not None:
        peak, weight = peak * 0.0 + tl.load(layer.sinks + head) * 1.4426950408889634, weight + 1.0
    return total, peak, weight


@jit
def attend(
    state: Record, scores: Block, values: Block, visible: Block, heads: Record, KEY_AXIS: tl.constexpr
) -> Record:
    """Take in a block of keys. With `KEY_AXIS` 0, queries, scores and sums are transposed.

    Triton spreads warps over the rows of the scores. So prefill has its many queries there, and decode its
    keys: with its few queries as rows, every warp would do the same work.
    """
    total, peak, weight = state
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
def attend_cached(
    state: Record,
    queries: Block,
    layer: Record,
    heads: Record,
    kv_head: Scalar,
    positions: Block,
    end: Scalar,
    visible: Block,
    first_value: Scalar,
    KEY_AXIS: tl.constexpr,
    SLICE: tl.constexpr,
) -> Record:
    """With a `SLICE`, `queries` are pointers to their rows, and are read again so many lanes at a time.

    RDNA3's matrix unit holds each operand twice, so a head of 256 would fill its registers.
    """
    if SLICE:
        scores = tl.zeros((queries.shape[0], positions.shape[0]), tl.float32)
        scores = scores if KEY_AXIS == 1 else tl.trans(scores)
        for lane in tl.range(0, heads.SIZE, SLICE, num_stages=1):
            lanes = lane + tl.arange(0, SLICE)[None, :]
            part = tl.load(queries[:, None] + lanes, lanes < heads.SIZE, 0.0)
            keys = load_cached(layer.key_cache, layer.key_scales, layer, heads, kv_head, positions, end, lane, SLICE)
            scores = tl.dot(part, tl.trans(keys), scores) if KEY_AXIS == 1 else tl.dot(keys, tl.trans(part), scores)
    else:
        keys = load_cached(
            layer.key_cache, layer.key_scales, layer, heads, kv_head, positions, end, 0, heads.PADDED_SIZE
        )
        if KEY_AXIS == 1 and layer.key_scales is not None:
            keys = computed_once(keys, False)
        scores = tl.dot(queries, tl.trans(keys)) if KEY_AXIS == 1 else tl.dot(keys, queries)
    VALUES: tl.constexpr = state[0].shape[KEY_AXIS]
    values = load_cached(
        layer.value_cache, layer.value_scales, layer, heads, kv_head, positions, end, first_value, VALUES
    )
    return attend(state, scores, values, visible, heads, KEY_AXIS)


def attention_reference(
    queries: torch.Tensor, layer: AttentionLayer, heads: Heads, start: int, newest: list[torch.Tensor] | None = None
) -> torch.Tensor:
    """Causal attention in float32, for `queries` [tokens, heads * size] that begin at position `start`.

    `newest` are those tokens' keys and values before the cache rounded them.
    """
    count, end, window = len(queries), start + len(queries), heads.WINDOW.value
    first = max(start + 1 - window, 0) if window else 0
    keys, values = load_cached_reference(layer, first, end)
    if newest:
        keys[:, -count:], values[:, -count:] = newest
    grouped = queries.float().view(count, heads.KV.value, -1, heads.SIZE.value)
    scores = torch.einsum("tkgd,kpd->kgtp", grouped, keys.float()) * heads.SCALE.value
    ages = torch.arange(start, end, device=queries.device)[:, None] - torch.arange(first, end, device=queries.device)
    scores.masked_fill_((ages < 0) | (ages >= (window or end)), -torch.inf)
    if layer.sinks is not None:
        scores = torch.cat([scores, layer.sinks.view(len(scores), -1, 1, 1).expand(-1, -1, count, 1)], -1)
    return torch.einsum(
        "kgtp,kpd->tkgd", scores.softmax(-1)[..., : end - first], values[..., : heads.VALUE_SIZE.value].float()
    ).flatten(1)


def gate_reference(attended: torch.Tensor, qkv: Rows, heads: Heads) -> torch.Tensor:
    return attended * true_values(qkv)[:, -attended.shape[1] :].sigmoid() if heads.GATED.value else attended
