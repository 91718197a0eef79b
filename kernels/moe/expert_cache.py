"""A layer's cache of hot experts. Which stay is decided on the device, and the others are fetched straight from RAM."""

from typing import NamedTuple

import torch
import triton.language as tl

from redkiln.kernels.core.launch import Pointer, Record, ceil_div, jit, launch, padded, with_reference
from redkiln.kernels.moe.routing import Routing
from redkiln.presets.preset import RowTile

ABSENT = -1
_FADING_BITS, _USE_BITS, _EXPERT_BITS = 8, 10, 10
"""Frequency fades by 1/256 a step and gains 1024 a use, so it stays under 2**19 and sorts with an expert's number."""


class Residency(NamedTuple):
    slots: torch.Tensor
    """int32 [experts]: where the cache holds each, or `ABSENT`. The cache is always full."""
    frequency: torch.Tensor
    """int32 [experts]."""
    counts: torch.Tensor
    """int32: how many experts were needed, and how many of those were missing."""
    tail_skip: torch.Tensor
    """float32: the share of its routing weight that a token may lose to experts which are missing."""


class Moves(NamedTuple):
    """int32, of one length. Each expert is to be copied into the slot beside it, unless that is `ABSENT`."""

    experts: torch.Tensor
    slots: torch.Tensor


def no_moves(routing: Routing) -> Moves:
    """With room for all that `routing` can miss."""
    return Moves(*(torch.full_like(routing.experts.flatten(), ABSENT) for _ in Moves._fields))


@jit
def _admit(
    routing: Record,
    moves: Record,
    cache: Record,
    TOKENS: tl.constexpr,
    USED: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    lanes, ranks = tl.arange(0, PADDED[0]), tl.arange(0, PADDED[1])
    slots, frequency = (
        tl.load(cache.slots + lanes, lanes < EXPERTS, -1),
        tl.load(cache.frequency + lanes, lanes < EXPERTS, 0),
    )
    tail_skip, live = tl.load(cache.tail_skip), ranks < USED
    chosen, needed = lanes < 0, lanes < 0
    tokens: Record = ()
    for token in tl.static_range(TOKENS):
        experts = tl.load(routing.experts + token * USED + ranks, live, -1)
        weights = tl.load(routing.weights + token * USED + ranks, live, 0.0)
        total = tl.sum(weights)
        in_tail = live & (ranks > 0) & (tl.cumsum(weights, 0, reverse=True) < tail_skip * total)
        skipped = in_tail & (tl.load(cache.slots + experts, live, 0) < 0)
        chosen |= tl.max((experts[:, None] == lanes[None, :]).to(tl.int32), 0) > 0
        # A skipped choice weighs nothing, and points at the first, which is read in any case.
        experts = tl.where(skipped, tl.load(routing.experts + token * USED), experts)
        needed |= tl.max((experts[:, None] == lanes[None, :]).to(tl.int32), 0) > 0
        lost = tl.sum(tl.where(skipped, weights, 0.0)) / total
        tokens += ((experts, tl.where(skipped, 0.0, tl.where(lost > 0, weights / (1.0 - lost), weights))),)
    frequency += (chosen.to(tl.int32) << BITS[1]) - ((frequency + ((1 << BITS[0]) - 1)) >> BITS[0])

    missing, places = needed & (slots < 0), tl.arange(0, PADDED[2])
    misses = tl.sum(missing.to(tl.int32))
    arrivals, targets = tl.zeros_like(places), tl.full(places.shape, -1, tl.int32)
    for move in range(misses):
        arrival = tl.min(tl.where(needed & (slots < 0), lanes, EXPERTS))
        coldest = tl.min(tl.where((slots >= 0) & ~needed, (frequency << BITS[2]) | lanes, 2**30)) & ((1 << BITS[2]) - 1)
        target = tl.sum(tl.where(lanes == coldest, slots, 0))
        slots = tl.where(lanes == arrival, target, tl.where(lanes == coldest, -1, slots))
        arrivals, targets = tl.where(places == move, arrival, arrivals), tl.where(places == move, target, targets)

    counts = tl.load(cache.counts) + tl.sum(needed.to(tl.int32)), tl.load(cache.counts + 1) + misses
    tl.debug_barrier()  # every thread has read what is overwritten below
    for token in tl.static_range(TOKENS):
        experts, weights = tokens[token]
        held_in = tl.sum(tl.where(experts[:, None] == lanes[None, :], slots[None, :], 0), 1)
        tl.store(routing.experts + token * USED + ranks, held_in, live)
        tl.store(routing.weights + token * USED + ranks, weights, live)
    tl.store(moves.experts + places, arrivals, places < TOKENS * USED)
    tl.store(moves.slots + places, targets, places < TOKENS * USED)
    tl.store(cache.slots + lanes, slots, lanes < EXPERTS)
    tl.store(cache.frequency + lanes, frequency, lanes < EXPERTS)
    tl.store(cache.counts, counts[0])
    tl.store(cache.counts + 1, counts[1])


def _admit_reference(routing: Routing, moves: Moves, cache: Residency, tile: RowTile) -> None:
    chosen, weights = routing.experts.long(), routing.weights
    in_tail = weights.flip(1).cumsum(1).flip(1) < cache.tail_skip * weights.sum(1, keepdim=True)
    in_tail[:, 0] = False
    skipped = in_tail & (cache.slots[chosen] == ABSENT)
    cache.frequency.sub_((cache.frequency + (1 << _FADING_BITS) - 1) >> _FADING_BITS)
    cache.frequency[chosen.unique()] += 1 << _USE_BITS
    weights.copy_(
        weights.masked_fill(skipped, 0) / (1 - (weights * skipped).sum(1, keepdim=True) / weights.sum(1, keepdim=True))
    )
    kept = torch.where(skipped, chosen[:, :1], chosen)

    needed, slots, frequency = kept.unique().tolist(), cache.slots.tolist(), cache.frequency.tolist()
    arrivals = [expert for expert in needed if slots[expert] == ABSENT]
    spare = (expert for expert, slot in enumerate(slots) if slot != ABSENT and expert not in needed)
    moves.experts.zero_()
    moves.slots.fill_(ABSENT)
    for move, (arrival, coldest) in enumerate(zip(arrivals, sorted(spare, key=frequency.__getitem__), strict=False)):
        moves.experts[move], moves.slots[move] = arrival, slots[coldest]
        cache.slots[arrival], cache.slots[coldest] = slots[coldest], ABSENT
    cache.counts.add_(cache.counts.new_tensor([len(needed), len(arrivals)]))
    routing.experts.copy_(cache.slots[kept])


@with_reference(_admit_reference)
def admit_experts(routing: Routing, moves: Moves, cache: Residency, tile: RowTile) -> None:
    """Give each chosen expert that is missing the coldest one's slot. `routing` then names slots, not experts."""
    (tokens, used), experts = routing.experts.shape, len(cache.slots)
    sizes = (padded(experts), padded(used), padded(tokens * used)), (_FADING_BITS, _USE_BITS, _EXPERT_BITS)
    launch(_admit, (1,), routing, moves, cache, tokens, used, experts, *sizes, num_warps=tile.warps, num_stages=1)


@jit
def _fetch_experts(
    planes: Record, records: Pointer, moves: Record, COUNT: tl.constexpr, WORDS: tl.constexpr, STEP: tl.constexpr
) -> None:
    """`WORDS` has each plane's length, and then a record's."""
    for move in range(tl.program_id(1), COUNT, tl.num_programs(1)):
        slot = tl.load(moves.slots + move).to(tl.int64)
        if slot >= 0:
            piece, source = tl.program_id(0), records + tl.load(moves.experts + move).to(tl.int64) * WORDS[len(planes)]
            for index in tl.static_range(len(planes)):
                pieces = (WORDS[index] + (STEP - 1)) // STEP
                if piece >= 0 and piece < pieces:
                    words = piece * STEP + tl.arange(0, STEP)
                    values = tl.load(source + words, words < WORDS[index])
                    tl.store(planes[index] + slot * WORDS[index] + words, values, words < WORDS[index])
                piece -= pieces
                source += WORDS[index]


def _fetch_reference(planes: tuple[torch.Tensor, ...], records: torch.Tensor, moves: Moves, tile: RowTile) -> None:
    for expert, slot in zip(moves.experts.tolist(), moves.slots.tolist(), strict=True):
        if slot != ABSENT:
            for plane, part in zip(planes, records[expert].split([one.shape[1] for one in planes]), strict=True):
                plane[slot] = part


@with_reference(_fetch_reference)
def fetch_experts(planes: tuple[torch.Tensor, ...], records: torch.Tensor, moves: Moves, tile: RowTile) -> None:
    """`planes` are int32 [slots, words]. A row of `records`, in pinned RAM, has an expert's planes end to end.

    `tile.rows` experts are under way at once: few programs fill the link, and leave the GPU to other work.
    """
    words = tuple(plane.shape[1] for plane in planes)
    grid = (sum(ceil_div(count, tile.columns) for count in words), min(tile.rows, len(moves.slots)))
    sizes = len(moves.slots), (*words, sum(words)), tile.columns
    launch(_fetch_experts, grid, planes, records, moves, *sizes, num_warps=tile.warps, num_stages=1)
