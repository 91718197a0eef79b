"""Choosing each token's experts on the device, and for prefill, sorting the choices by expert."""

from typing import Any, NamedTuple

import torch
import triton.language as tl

from redkiln.kernels.gating import sigmoid
from redkiln.kernels.launch import Pointer, Record, Scalar, ceil_div, jit_any_length, launch, padded, with_twin
from redkiln.kernels.matrix import Matrix
from redkiln.kernels.rows import Rows
from redkiln.presets.preset import RowTile


class Routing(NamedTuple):
    experts: torch.Tensor
    """int32 [tokens, used], the likeliest first."""
    weights: torch.Tensor
    """float32 [tokens, used]; a token's add up to 1."""
    shared_weights: torch.Tensor | None
    """float32 [tokens]."""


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


@jit_any_length("count")
def _route(
    out: Record,
    scores: Record,
    bias: Pointer,
    uses: Pointer,
    count: Scalar,
    EXPERTS: tl.constexpr,
    USED: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PADDED_USED: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    places = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    tokens, lanes = tl.minimum(places, count - 1), tl.arange(0, PADDED_EXPERTS)[None, :]
    scale = 1.0 if scores.scales is None else tl.load(scores.scales + tokens)
    logits = tl.load(scores.scaled + tokens * WIDTH + lanes, lanes < EXPERTS, 0.0) * scale
    if bias is not None:
        logits += tl.load(bias + lanes, lanes < EXPERTS, 0.0)
    if out.shared_weights is not None:
        shared = tl.load(scores.scaled + tokens * WIDTH + EXPERTS) * scale
        tl.store(out.shared_weights + places, sigmoid(shared), places < count)
    logits = tl.where(lanes < EXPERTS, logits, float("-inf"))

    slots = tl.arange(0, PADDED_USED)[None, :]
    chosen, best = tl.zeros((TOKENS, PADDED_USED), tl.int32), tl.full((TOKENS, PADDED_USED), float("-inf"), tl.float32)
    for slot in tl.static_range(USED):
        peak = tl.max(logits, 1, keep_dims=True)
        # Even logits that are not numbers must choose an expert that exists.
        expert = tl.min(tl.where(logits == peak, lanes, EXPERTS - 1), 1, keep_dims=True)
        chosen, best = tl.where(slots == slot, expert, chosen), tl.where(slots == slot, peak, best)
        logits = tl.where(lanes == expert, float("-inf"), logits)
    weights = tl.exp(best - tl.max(best, 1, keep_dims=True))
    live = (places < count) & (slots < USED)
    tl.store(out.experts + places * USED + slots, chosen, live)
    tl.store(out.weights + places * USED + slots, weights / tl.sum(weights, 1, keep_dims=True), live)
    if uses is not None:
        tl.atomic_add(uses + chosen, 1, live, sem="relaxed")


def _route_twin(
    out: Routing, scores: Rows, bias: torch.Tensor | None, uses: torch.Tensor | None, tile: RowTile
) -> None:
    # In float64, which rounds as the kernel's fused multiply-add does: a near-tie must fall the same way.
    logits = scores.scaled.double() * (1.0 if scores.scales is None else scores.scales[:, None])
    if out.shared_weights is not None:
        out.shared_weights.copy_(logits[:, -1].sigmoid())
        logits = logits[:, :-1]
    best, chosen = (logits if bias is None else logits + bias).float().sort(dim=1, descending=True, stable=True)
    out.experts.copy_(chosen[:, : out.experts.shape[1]])
    out.weights.copy_(best[:, : out.experts.shape[1]].softmax(1))
    if uses is not None:
        uses += out.experts.flatten().bincount(minlength=len(uses)).int()


@with_twin(_route_twin)
def route(out: Routing, scores: Rows, bias: torch.Tensor | None, uses: torch.Tensor | None, tile: RowTile) -> None:
    """`scores` are float32: the router's, and then the shared expert's gate. `uses` counts each expert's choices."""
    (count, width), used = scores.scaled.shape, out.experts.shape[1]
    experts = width - (out.shared_weights is not None)
    sizes = experts, used, width, padded(experts), padded(used), tile.rows
    launch(_route, (ceil_div(count, tile.rows),), out, scores, bias, uses, count, *sizes, num_warps=tile.warps)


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


def _sort_twin(out: Sorted, choices: torch.Tensor, tile: RowTile) -> None:
    out.order.copy_(choices.flatten().argsort(stable=True))
    out.counts.copy_(choices.flatten().bincount(minlength=len(out.counts)))


@with_twin(_sort_twin)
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
