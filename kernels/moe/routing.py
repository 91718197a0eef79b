"""Choosing each token's experts on the device, and for prefill, sorting the choices by expert."""

from typing import Any, NamedTuple

import torch
import triton.language as tl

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
from redkiln.kernels.core.primitives import log2_up
from redkiln.kernels.elementwise.gating import sigmoid
from redkiln.kernels.elementwise.rows import Rows
from redkiln.kernels.formats.matrix import Matrix
from redkiln.kernels.matmul.router_scores import LateNorm, late_factor, late_factor_reference
from redkiln.presets.preset import RowTile


class Routing(NamedTuple):
    experts: torch.Tensor
    """int32 [tokens, used], the likeliest first."""
    weights: torch.Tensor
    """float32 [tokens, used]."""
    shared_weights: torch.Tensor | None
    """float32 [tokens]."""


class Router(NamedTuple):
    """The inputs of routing. `scores` are float32, and the capitals are `tl.constexpr`."""

    scores: Rows
    bias: torch.Tensor | None
    uses: torch.Tensor | None
    """Counts each expert's choices."""
    expert_scales: torch.Tensor | None = None
    """A factor on each expert's weight."""
    SIGMOID: Any = tl.constexpr(False)
    """In place of a softmax. The bias then only chooses, and is no part of the weights."""
    GATES_SHARED: Any = tl.constexpr(True)
    """Whether a shared expert's gate follows the scores. If not, that expert weighs 1."""
    late_norm: LateNorm | None = None
    """With this, the scores are `Scores.sums`, and there is no bias and no sigmoid."""


class Experts(NamedTuple):
    """Biases are float32 [experts, rows]. `GATING` is a `tl.constexpr`."""

    gate: Matrix
    up: Matrix
    down: Matrix
    gate_bias: torch.Tensor | None
    up_bias: torch.Tensor | None
    down_bias: torch.Tensor | None
    GATING: Any


class Sorted(NamedTuple):
    order: torch.Tensor
    """int32 places in the flattened `Routing.experts`, by expert and then by token."""
    counts: torch.Tensor
    """int32 [experts]."""
    slots: torch.Tensor | None = None
    """int32 [experts]: where the weights hold each, if they hold only some. One at -1 is left for another launch."""


@jit
def _ordered(bits: Block) -> Block:
    """Between a float's bits and an integer that sorts as the float does, either way."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@jit
def choose_experts(
    router: Record, tokens: Block, EXPERTS: tl.constexpr, USED: tl.constexpr, SHARED: tl.constexpr
) -> tuple[Record, Record, Block]:
    """Each slot's expert, each slot's weight, and the shared expert's. `tokens` is one, or a column of them.

    An expert's number takes the place of its score's last bits, so one reduction finds both, and even scores that
    are not numbers choose experts that exist.
    """
    NUMBER: tl.constexpr = (1 << log2_up(EXPERTS)) - 1
    LOWEST: tl.constexpr = -(2**31)
    GATED: tl.constexpr = SHARED and router.GATES_SHARED
    row = router.scores.scaled + tokens * (EXPERTS + GATED)
    scale = 1.0 if router.scores.scales is None else tl.load(router.scores.scales + tokens)
    late = 1.0 if router.late_norm is None else late_factor(router.late_norm, tokens)
    shared = sigmoid(tl.load(row + EXPERTS).to(tl.float32) * scale * late) if GATED else 1.0
    keys: Record = ()
    for start in tl.static_range(0, EXPERTS, 32):  # a block of 32 lies in one warp, where a reduction needs no barrier
        lanes = start + tl.arange(0, 32)
        logits = tl.load(row + lanes, lanes < EXPERTS, 0).to(tl.float32) * scale
        if router.SIGMOID:  # in float64, or a near-tie could fall otherwise than in the reference
            logits = (1.0 / (1.0 + tl.exp(-logits.to(tl.float64)))).to(tl.float32)
        if router.bias is not None:
            logits += tl.load(router.bias + lanes, lanes < EXPERTS, 0.0)
        keys += (tl.where(lanes < EXPERTS, (_ordered(logits.to(tl.int32, bitcast=True)) | NUMBER) - lanes, LOWEST),)
    experts: Record = ()
    best: Record = ()
    key = 2**31 - 1
    for _ in tl.static_range(USED):
        untaken = tl.full(keys[0].shape, LOWEST, tl.int32)
        for part in tl.static_range(len(keys)):
            untaken = tl.maximum(untaken, tl.where(keys[part] < key, keys[part], LOWEST))
        key = tl.max(untaken, -1, keep_dims=len(untaken.shape) > 1)
        experts += (tl.minimum(~key & NUMBER, EXPERTS - 1),)
        best += ((_ordered(key) & ~NUMBER).to(tl.float32, bitcast=True),)
    total = 0.0
    shares: Record = ()
    for slot in tl.static_range(USED):  # in one order, whatever the launch
        if router.SIGMOID:
            shares += (sigmoid(tl.load(row + experts[slot]) * scale),)
        else:
            shares += (tl.exp((best[slot] - best[0]) * late),)
        total += shares[slot]
    weights: Record = ()
    for slot in tl.static_range(USED):
        factor = 1.0 if router.expert_scales is None else tl.load(router.expert_scales + experts[slot])
        weights += (shares[slot] / total * factor,)
    return experts, weights, shared


@jit
def store_routing(out: Record, choices: Record, uses: Pointer, tokens: Block, live: Block) -> None:
    experts, weights, shared = choices
    slots = tl.arange(0, 1 << log2_up(len(experts)))
    chosen, shares = experts[0], weights[0]
    for slot in tl.static_range(len(experts)):
        chosen, shares = tl.where(slots == slot, experts[slot], chosen), tl.where(slots == slot, weights[slot], shares)
    is_used = live & (slots < len(experts))
    tl.store(out.experts + tokens * len(experts) + slots, chosen, is_used)
    tl.store(out.weights + tokens * len(experts) + slots, shares, is_used)
    if uses is not None:
        tl.atomic_add(uses + chosen, 1, is_used, sem="relaxed")
    if out.shared_weights is not None:
        tl.store(out.shared_weights + tokens, shared, live)


@jit_any_length("count")
def _route(
    out: Record,
    router: Record,
    count: Scalar,
    filled: Pointer,
    EXPERTS: tl.constexpr,
    USED: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) if TOKENS == 1 else tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    last = (count if filled is None else tl.load(filled)) - 1
    choices = choose_experts(router, tl.minimum(tokens, last), EXPERTS, USED, out.shared_weights is not None)
    store_routing(out, choices, router.uses, tokens, tokens < count)


def _route_reference(out: Routing, router: Router, tile: RowTile, filled: torch.Tensor | None = None) -> None:
    scores, used = router.scores, out.experts.shape[1]
    # In float64, which rounds as the kernel's fused multiply-add does: a near-tie must fall the same way.
    logits = scores.scaled.double() * (1.0 if scores.scales is None else scores.scales[:, None])
    late = late_factor_reference(router.late_norm) if router.late_norm else 1.0
    if filled is not None:
        logits[int(filled) :] = logits[int(filled) - 1]
    if out.shared_weights is not None:
        out.shared_weights[:] = (logits * late)[:, -1].sigmoid() if router.GATES_SHARED.value else 1.0
        logits = logits[:, : logits.shape[1] - router.GATES_SHARED.value]
    logits = logits.float().double().sigmoid().float() if router.SIGMOID.value else logits
    biased = (logits if router.bias is None else logits + router.bias).float()
    shortened = (biased.view(torch.int32) & -padded(logits.shape[1])).view(torch.float32)
    best, chosen = (part[:, :used] for part in shortened.sort(dim=1, descending=True, stable=True))
    shares = logits.gather(1, chosen) if router.SIGMOID.value else (best * late).softmax(1)
    out.experts.copy_(chosen)
    out.weights.copy_(shares / shares.sum(1, keepdim=True) if router.SIGMOID.value else shares)
    if router.expert_scales is not None:
        out.weights.mul_(router.expert_scales[chosen])
    if router.uses is not None:
        router.uses.add_(out.experts.flatten().bincount(minlength=len(router.uses)).int())


@with_reference(_route_reference)
def route(out: Routing, router: Router, tile: RowTile, filled: torch.Tensor | None = None) -> None:
    """Tokens past the first `filled` are padding. They choose as the last one does, so no further expert is read."""
    (count, width), used = router.scores.scaled.shape, out.experts.shape[1]
    sizes = width - (out.shared_weights is not None and router.GATES_SHARED.value), used, tile.rows
    launch(_route, (ceil_div(count, tile.rows),), out, router, count, filled, *sizes, num_warps=tile.warps)


@jit_any_length("count")
def _sort_choices(out: Record, choices: Pointer, count: Scalar, STEP: tl.constexpr) -> None:
    expert, lanes = tl.program_id(0), tl.arange(0, STEP)
    earlier = tl.zeros((STEP,), tl.int32)
    for start in range(0, count, STEP):
        earlier += (tl.load(choices + start + lanes, start + lanes < count, expert) < expert).to(tl.int32)
    first = tl.sum(earlier)
    end = first
    for start in range(0, count, STEP):
        is_ours = tl.load(choices + start + lanes, start + lanes < count, -1) == expert
        tl.store(out.order + end + tl.cumsum(is_ours.to(tl.int32)) - 1, start + lanes, is_ours)
        end += tl.sum(is_ours.to(tl.int32))
    tl.store(out.counts + expert, end - first)


def _sort_reference(out: Sorted, choices: torch.Tensor, tile: RowTile) -> None:
    out.order.copy_(choices.flatten().argsort(stable=True))
    out.counts.copy_(choices.flatten().bincount(minlength=len(out.counts)))


@with_reference(_sort_reference)
def sort_choices(out: Sorted, choices: torch.Tensor, tile: RowTile) -> None:
    """With no atomics, so that a prompt is read the same way every time."""
    launch(
        _sort_choices,
        (len(out.counts),),
        out,
        choices,
        choices.numel(),
        tile.columns,
        num_warps=tile.warps,
        num_stages=1,
    )
