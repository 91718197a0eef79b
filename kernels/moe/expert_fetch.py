"""Copying experts between the cache and pinned RAM, by a kernel that reads across the link."""

import torch
import triton.language as tl

from redkiln.kernels.core.launch import Pointer, Record, Scalar, ceil_div, jit, launch, with_reference
from redkiln.kernels.moe.expert_cache import Moves
from redkiln.presets.preset import RowTile


@jit
def _fetch_piece(
    planes: Record,
    source: Pointer,
    slot: Scalar,
    piece: Scalar,
    WORDS: tl.constexpr,
    STEP: tl.constexpr,
    SWAPS: tl.constexpr,
) -> None:
    for index in tl.static_range(len(planes)):
        pieces = (WORDS[index] + (STEP - 1)) // STEP
        if piece >= 0 and piece < pieces:
            words = piece * STEP + tl.arange(0, STEP)
            values = tl.load(source + words, words < WORDS[index])
            place = planes[index] + slot * WORDS[index] + words
            if SWAPS:
                leaving = tl.load(place, words < WORDS[index])
                tl.debug_barrier()  # every thread has read what is overwritten below
                tl.store(source + words, leaving, words < WORDS[index])
            tl.store(place, values, words < WORDS[index])
        piece -= pieces
        source += WORDS[index]


@jit
def _fetch_experts(
    planes: Record,
    records: Pointer,
    moves: Record,
    COUNT: tl.constexpr,
    PIECES: tl.constexpr,
    WORDS: tl.constexpr,
    STEP: tl.constexpr,
    SWAPS: tl.constexpr,
) -> None:
    """`WORDS` has each plane's length, and then a record's."""
    for move in range(COUNT):
        slot = tl.load(moves.slots + move).to(tl.int64)
        if slot >= 0:
            source = records + tl.load(moves.records + move).to(tl.int64) * WORDS[len(planes)]
            for piece in range(tl.program_id(0), PIECES, tl.num_programs(0)):
                _fetch_piece(planes, source, slot, piece, WORDS, STEP, SWAPS)


def _launch_fetch(
    planes: tuple[torch.Tensor, ...], records: torch.Tensor, moves: Moves, tile: RowTile, swaps: bool
) -> None:
    words = tuple(plane.shape[1] for plane in planes)
    pieces = sum(ceil_div(count, tile.columns) for count in words)
    grid, sizes = (min(tile.rows, pieces),), (len(moves.slots), pieces, (*words, sum(words)), tile.columns)
    launch(_fetch_experts, grid, planes, records, moves, *sizes, swaps, num_warps=tile.warps, num_stages=1)


def _fetch_reference(planes: tuple[torch.Tensor, ...], records: torch.Tensor, moves: Moves, tile: RowTile) -> None:
    for record, slot in zip(moves.records.tolist(), moves.slots.tolist(), strict=True):
        if slot >= 0:
            for plane, part in zip(planes, records[record].split([one.shape[1] for one in planes]), strict=True):
                plane[slot] = part


@with_reference(_fetch_reference)
def fetch_experts(planes: tuple[torch.Tensor, ...], records: torch.Tensor, moves: Moves, tile: RowTile) -> None:
    """`planes` are int32 [slots, words]. A row of `records`, in pinned RAM, has an expert's planes end to end.

    `tile.rows` pieces are under way at once. More than fill the link would only make other kernels' loads queue.
    """
    _launch_fetch(planes, records, moves, tile, swaps=False)


def _swap_reference(planes: tuple[torch.Tensor, ...], in_ram: torch.Tensor, moves: Moves, tile: RowTile) -> None:
    live = moves.slots >= 0
    leaving = torch.cat([plane[moves.slots[live]] for plane in planes], 1).to(in_ram.device)
    _fetch_reference(planes, in_ram, moves, tile)
    in_ram[moves.records[live].to(in_ram.device)] = leaving


@with_reference(_swap_reference)
def swap_experts(planes: tuple[torch.Tensor, ...], in_ram: torch.Tensor, moves: Moves, tile: RowTile) -> None:
    """As `fetch_experts`, and each record gets the expert that had the slot. The link carries both ways at once."""
    _launch_fetch(planes, in_ram, moves, tile, swaps=True)
