"""Causal attention for a chunk of the prompt, over the cache.

A long context is taken in several launches, a span of keys each, so that none runs long enough for a desktop's driver
to reset the GPU. Between them the result waits in `out`, and its weight in the scratch.
"""

import torch
import triton.language as tl

from redkiln.kernels.attention.kv_cache import AttentionLayer, Heads
from redkiln.kernels.attention.softmax import (
    attend_cached,
    attention_reference,
    gate_reference,
    start_softmax,
    with_sinks,
)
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
from redkiln.kernels.elementwise.rows import Rows
from redkiln.presets.preset import AttentionTile

MOST_VALUE_PARTS = 4
_WIDEST_WHOLE_HEAD, _USUAL_SLICE = 256, 64
_NO_LIMIT = 2**31 - 1


@jit_any_length("count", "first_key", "key_limit")
def _prefill_attention(
    out: Pointer,
    log_weights: Pointer,
    all_queries: Pointer,
    qkv: Record,
    layer: Record,
    heads: Record,
    count: Scalar,
    length: Pointer,
    first_key: Scalar,
    key_limit: Scalar,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    # The last queries see the most keys, so they start first.
    head, first = tl.program_id(0), (tl.num_programs(1) - 1 - tl.program_id(1)) * QUERIES
    start, kv_head = tl.load(length), head // (heads.QUERIES // heads.KV)
    first_value = 0 if VALUES >= heads.VALUE_SIZE else tl.program_id(2) * VALUES
    tokens, lanes = first + tl.arange(0, QUERIES), tl.arange(0, VALUES)[None, :] + first_value
    offsets = (tokens[:, None] * heads.QUERIES + head) * heads.VALUE_SIZE + lanes
    live = (tokens < count)[:, None] & (lanes < heads.VALUE_SIZE)
    if SLICE:
        queries = all_queries + (tl.minimum(tokens, count - 1) * heads.QUERIES + head) * heads.SIZE
    else:
        queries = tl.load(all_queries + offsets, live, 0.0)
    state = start_softmax(QUERIES, VALUES, 1)
    if first_key == 0:
        state = with_sinks(state, layer, head)

    masked_from, end = (start + first) // KEYS * KEYS, tl.minimum(start + tl.minimum(first + QUERIES, count), key_limit)
    if heads.WINDOW:
        masked_from = tl.maximum(start + first + (1 - heads.WINDOW), 0)
    else:
        for block in range(first_key, tl.minimum(masked_from, key_limit), KEYS):
            positions = block + tl.arange(0, KEYS)
            state = attend_cached(state, queries, layer, heads, kv_head, positions, None, None, first_value, 1, SLICE)
    for block in range(masked_from, end, KEYS):
        positions = block + tl.arange(0, KEYS)
        visible = positions[None, :] <= (start + tokens)[:, None]
        if heads.WINDOW:
            visible &= positions[None, :] > (start + tokens - heads.WINDOW)[:, None]
        state = attend_cached(state, queries, layer, heads, kv_head, positions, end, visible, first_value, 1, SLICE)

    total, peak, weight = state
    slots = (tokens * heads.QUERIES + head) * 4 + tl.program_id(2)
    earlier = tl.load(log_weights + slots, tokens < tl.where(first_key > 0, count, 0), -1e30)
    top = tl.maximum(peak, earlier)
    own_share, earlier_share = tl.exp2(peak - top), tl.exp2(earlier - top)
    weight = tl.maximum(weight * own_share + earlier_share, 1e-30)
    attended = (total * (own_share / weight)[:, None]).to(tl.float16)
    if first_key > 0:
        before = tl.load(out + offsets, live, 0.0).to(tl.float32)
        attended = (attended + before * (earlier_share / weight)[:, None]).to(tl.float16)
    if heads.GATED:  # noqa: SIM102
        if key_limit >= start + count:
            GATE: tl.constexpr = (heads.QUERIES + 2 * heads.KV) * heads.SIZE
            gates = (
                qkv.scaled + tokens[:, None] * (GATE + heads.QUERIES * heads.SIZE) + (head * heads.SIZE + GATE) + lanes
            )
            scales = tl.load(qkv.scales + tokens, tokens < count, 0.0)[:, None]
            attended = (attended * sigmoid(tl.load(gates, live, 0.0).to(tl.float32) * scales)).to(tl.float16)
    tl.debug_barrier()  # every thread has read what another now overwrites
    tl.store(log_weights + slots, top + tl.log2(weight), tokens < count)
    tl.store(out + offsets, attended, live)


def _reference(
    out: torch.Tensor,
    queries: torch.Tensor,
    qkv: Rows,
    layer: AttentionLayer,
    heads: Heads,
    length: torch.Tensor,
    cuts: range,
    scratch: torch.Tensor,
    tile: AttentionTile,
) -> None:
    out.copy_(gate_reference(attention_reference(queries, layer, heads, int(length)), qkv, heads))


@with_reference(_reference)
def prefill_attention(
    out: torch.Tensor,
    queries: torch.Tensor,
    qkv: Rows,
    layer: AttentionLayer,
    heads: Heads,
    length: torch.Tensor,
    cuts: range,
    scratch: torch.Tensor,
    tile: AttentionTile,
) -> None:
    """`queries` follow the first `length` tokens; their own keys are in the cache already. `qkv` holds any output gate.

    A launch begins at about each of the earlier keys in `cuts`. `scratch` is float32 [tokens, heads, MOST_VALUE_PARTS].
    """
    size, span = padded(heads.VALUE_SIZE.value, 16), ceil_div(cuts.step, tile.keys) * tile.keys
    # Several programs share the values of a head that is too wide for one.
    parts = max(size // (_WIDEST_WHOLE_HEAD // 2), 2) if tile.slice else ceil_div(size, _WIDEST_WHOLE_HEAD)
    is_whole = heads.SIZE.value == heads.VALUE_SIZE.value <= _WIDEST_WHOLE_HEAD
    lanes = tile.slice or (0 if is_whole else _USUAL_SLICE)
    grid = (heads.QUERIES.value, ceil_div(len(queries), tile.queries), parts)
    firsts = [0] if heads.WINDOW.value else range(0, cuts.stop, span)
    for first_key, key_limit in zip(firsts, [*firsts[1:], _NO_LIMIT], strict=True):
        arguments = out, scratch, queries, qkv, layer, heads, len(queries), length, first_key, key_limit
        launch(
            _prefill_attention,
            grid,
            *arguments,
            tile.queries,
            tile.keys,
            size // parts,
            lanes,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )


def _vendor_reference(
    out: torch.Tensor, queries: torch.Tensor, qkv: Rows, layer: AttentionLayer, heads: Heads, start: int
) -> None:
    out.copy_(gate_reference(attention_reference(queries, layer, heads, start), qkv, heads))


@with_reference(_vendor_reference)
def vendor_attention(
    out: torch.Tensor, queries: torch.Tensor, qkv: Rows, layer: AttentionLayer, heads: Heads, start: int
) -> None:
    """The same through torch's own fused attention, in one launch: for a float16 cache, with no window or sinks."""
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
    if heads.GATED.value:
        out.copy_(gate_reference(out, qkv, heads))
