"""A layer's cache of hot experts. Which stay is decided on the device."""

from typing import Any, NamedTuple

import torch
import triton.language as tl

from redkiln.kernels.core.launch import Block, Pointer, Record, jit, launch, padded, with_reference
from redkiln.kernels.core.primitives import log2_up
from redkiln.kernels.moe.routing import Routing
from redkiln.presets.preset import RowTile

ABSENT = -1
_FADING_BITS, _USE_BITS, _EXPERT_BITS = 8, 10, 10
"""Frequency fades by 1/256 a step and gains 1024 a use, so it stays under 2**19 and sorts with an expert's number."""
_EXPERTS_A_WARP = 128
"""With more, a draft's choices would not fit in its registers."""


class Residency(NamedTuple):
    slots: torch.Tensor
    """int32 [experts]: where the cache holds each, or else -1 less its record's number. The cache is always full."""
    frequency: torch.Tensor
    """int32 [experts]."""
    counts: torch.Tensor
    """int32: how many experts were needed, how many of those were missing, and how many were fetched on a guess."""
    tail_skip: torch.Tensor
    """float32: the share of its routing weight that a token may lose to experts which are missing."""
    SWAPS: Any = tl.constexpr(False)
    """Whether an expert that leaves the cache takes the record of the one that comes. If not, each has its own."""


class Moves(NamedTuple):
    """int32, of one length. Each record is to be copied into the slot beside it, unless that is `ABSENT`."""

    records: torch.Tensor
    slots: torch.Tensor


def no_moves(room: int, device: torch.device) -> Moves:
    return Moves(*(torch.full((room,), ABSENT, dtype=torch.int32, device=device) for _ in Moves._fields))


@jit
def _make_room(
    cache: Record, slots: Block, frequency: Block, needed: Block, ranks: Block, MOST: tl.constexpr, BITS: tl.constexpr
) -> tuple[Block, Block, Block, Block]:
    """Each expert's new place, the record and the slot of each move, and how many moves there are.

    If more than `MOST` are missing, those of the lowest rank come.
    """
    lanes, places = tl.arange(0, slots.shape[0]), tl.arange(0, 1 << log2_up(MOST))
    misses = tl.minimum(tl.sum((needed & (slots < 0)).to(tl.int32)), MOST)
    records, targets = tl.zeros_like(places), tl.full(places.shape, -1, tl.int32)
    for move in range(misses):
        arrival = tl.min(tl.where(needed & (slots < 0), (ranks << BITS) | lanes, 2**30)) & ((1 << BITS) - 1)
        coldest = tl.min(tl.where((slots >= 0) & ~needed, (frequency << BITS) | lanes, 2**30)) & ((1 << BITS) - 1)
        target, record, vacated = tl.sum(tl.where(lanes == coldest, slots, 0)), arrival, coldest
        if cache.SWAPS:
            record = -1 - tl.sum(tl.where(lanes == arrival, slots, 0))
            vacated = record
        slots = tl.where(lanes == arrival, target, tl.where(lanes == coldest, -1 - vacated, slots))
        records, targets = tl.where(places == move, record, records), tl.where(places == move, target, targets)
    return slots, records, targets, misses


def _make_room_reference(moves: Moves, cache: Residency, needed: list[int]) -> int:
    slots, frequency = cache.slots.tolist(), cache.frequency.tolist()
    arrivals = [expert for expert in needed if slots[expert] < 0][: len(moves.slots)]
    spare = (expert for expert, slot in enumerate(slots) if slot >= 0 and expert not in needed)
    moves.records.zero_()
    moves.slots.fill_(ABSENT)
    for move, (arrival, coldest) in enumerate(zip(arrivals, sorted(spare, key=frequency.__getitem__), strict=False)):
        moves.records[move], moves.slots[move] = -1 - slots[arrival], slots[coldest]
        cache.slots[arrival], cache.slots[coldest] = (
            slots[coldest],
            slots[arrival] if cache.SWAPS.value else -1 - coldest,
        )
    return len(arrivals)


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

    places = tl.arange(0, PADDED[2])
    slots, records, targets, misses = _make_room(cache, slots, frequency, needed, 0, TOKENS * USED, BITS[2])
    counts = tl.load(cache.counts) + tl.sum(needed.to(tl.int32)), tl.load(cache.counts + 1) + misses
    tl.debug_barrier()  # every thread has read what is overwritten below
    for token in tl.static_range(TOKENS):
        experts, weights = tokens[token]
        held_in = tl.sum(tl.where(experts[:, None] == lanes[None, :], slots[None, :], 0), 1)
        tl.store(routing.experts + token * USED + ranks, held_in, live)
        tl.store(routing.weights + token * USED + ranks, weights, live)
    tl.store(moves.records + places, records, places < TOKENS * USED)
    tl.store(moves.slots + places, targets, places < TOKENS * USED)
    tl.store(cache.slots + lanes, slots, lanes < EXPERTS)
    tl.store(cache.frequency + lanes, frequency, lanes < EXPERTS)
    tl.store(cache.counts, counts[0])
    tl.store(cache.counts + 1, counts[1])


def _admit_reference(routing: Routing, moves: Moves, cache: Residency, tile: RowTile) -> None:
    chosen, weights = routing.experts.long(), routing.weights
    in_tail = weights.flip(1).cumsum(1).flip(1) < cache.tail_skip * weights.sum(1, keepdim=True)
    in_tail[:, 0] = False
    skipped = in_tail & (cache.slots[chosen] < 0)
    cache.frequency.sub_((cache.frequency + (1 << _FADING_BITS) - 1) >> _FADING_BITS)
    cache.frequency[chosen.unique()] += 1 << _USE_BITS
    weights.copy_(
        weights.masked_fill(skipped, 0) / (1 - (weights * skipped).sum(1, keepdim=True) / weights.sum(1, keepdim=True))
    )
    kept = torch.where(skipped, chosen[:, :1], chosen)

    needed = kept.unique().tolist()
    cache.counts[:2] += cache.counts.new_tensor([len(needed), _make_room_reference(moves, cache, needed)])
    routing.experts.copy_(cache.slots[kept])


def _warps(cache: Residency, tile: RowTile) -> int:
    return max(tile.warps, padded(len(cache.slots)) // _EXPERTS_A_WARP)


@with_reference(_admit_reference)
def admit_experts(routing: Routing, moves: Moves, cache: Residency, tile: RowTile) -> None:
    """Give each chosen expert that is missing the coldest one's slot. `routing` then names slots, not experts."""
    (tokens, used), experts = routing.experts.shape, len(cache.slots)
    sizes = (padded(experts), padded(used), padded(tokens * used)), (_FADING_BITS, _USE_BITS, _EXPERT_BITS)
    launch(
        _admit, (1,), routing, moves, cache, tokens, used, experts, *sizes, num_warps=_warps(cache, tile), num_stages=1
    )


@jit
def _admit_guesses(
    guesses: Pointer,
    moves: Record,
    cache: Record,
    TOKENS: tl.constexpr,
    USED: tl.constexpr,
    EXPERTS: tl.constexpr,
    MOST: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    lanes, places = tl.arange(0, 1 << log2_up(EXPERTS)), tl.arange(0, 1 << log2_up(MOST))
    slots, ranks = tl.load(cache.slots + lanes, lanes < EXPERTS, -1), tl.full(lanes.shape, USED, tl.int32)
    frequency = tl.load(cache.frequency + lanes, lanes < EXPERTS, 0)
    for rank in tl.static_range(USED - 1, -1, -1):
        for token in tl.static_range(TOKENS):
            ranks = tl.where(lanes == tl.load(guesses + token * USED + rank), rank, ranks)
    slots, records, targets, misses = _make_room(cache, slots, frequency, ranks < USED, ranks, MOST, BITS)
    fetched = tl.load(cache.counts + 2) + misses
    tl.debug_barrier()  # every thread has read what is overwritten below
    tl.store(moves.records + places, records, places < MOST)
    tl.store(moves.slots + places, targets, places < MOST)
    tl.store(cache.slots + lanes, slots, lanes < EXPERTS)
    tl.store(cache.counts + 2, fetched)


def _guesses_reference(guesses: torch.Tensor, moves: Moves, cache: Residency, tile: RowTile) -> None:
    likeliest_first = dict.fromkeys(guesses.T.sort().values.flatten().tolist())
    cache.counts[2] += _make_room_reference(moves, cache, list(likeliest_first))


@with_reference(_guesses_reference)
def admit_guesses(guesses: torch.Tensor, moves: Moves, cache: Residency, tile: RowTile) -> None:
    """The same for the likeliest of the missing `guesses`, as many as `moves` has room for.

    `guesses` is like `Routing.experts`. A guess is no use, so it raises no frequency.
    """
    sizes = *guesses.shape, len(cache.slots), len(moves.slots), _EXPERT_BITS
    launch(_admit_guesses, (1,), guesses, moves, cache, *sizes, num_warps=_warps(cache, tile), num_stages=1)
