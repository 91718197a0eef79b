"""One layer's experts: the GPU's cache of them, and where a missing one comes from."""

import mmap
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from redkiln.engine.backends.triton.expert_cache.planes import as_words, laid_out, words_each
from redkiln.engine.backends.triton.recording import on_host
from redkiln.engine.backends.triton.side_stream import SideStream
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.units import size
from redkiln.engine.memory.offload import LOADING_PIECE
from redkiln.kernels.core.launch import Runner
from redkiln.kernels.moe.expert_cache import ABSENT, Moves, Residency
from redkiln.kernels.moe.expert_fetch import fetch_experts, swap_experts
from redkiln.kernels.moe.routing import Experts
from redkiln.presets.preset import RowTile

ReadExperts = Callable[[Sequence[int]], Experts]
"""Those experts, from the file, repacked on the device."""
_PORTABLE_AND_MAPPED = 3


class CachedExperts:
    cache: Experts

    def __init__(self, read: ReadExperts, residency: Residency, slots: int, is_pinned: bool) -> None:
        self._read, self.residency, self.device = read, residency, residency.slots.device
        self.words = words_each(read([0]))
        self.held = slots
        """How many experts the cache holds now."""
        self._swaps: bool = residency.SWAPS.value
        self._under_way: list[Callable[[], None]] = []
        count = len(residency.slots) - slots * self._swaps
        self.records = _pinned((count, self.words), self.device) if is_pinned else None
        if self.records is not None and self.device.type == "cuda":
            weakref.finalize(self, _unpin, self.records).atexit = False

    def place(self, memory: torch.Tensor) -> None:
        self.cache = laid_out(self._read([0]), self.held, memory)

    def fill(self, run: Runner, tile: RowTile) -> None:
        """Load the pinned copy, and the cache with the hottest experts."""
        everyone = torch.arange(len(self.residency.slots), dtype=torch.int32, device=self.device)
        ranks = self.residency.frequency.argsort(descending=True, stable=True).argsort()
        is_held = ranks < self.cache.gate.experts
        has_record = ~is_held if self._swaps else torch.ones_like(is_held)
        self.residency.slots.copy_(torch.where(is_held, ranks, -has_record.cumsum(0)))
        if self.records is not None:
            done = 0
            for experts in self._pieces(everyone[has_record].tolist()):
                self.records[done : done + len(experts)] = torch.cat(as_words(self._read(experts)), 1)
                done += len(experts)
        hottest = Moves(everyone, self.residency.slots.clamp(min=ABSENT))
        if self._swaps:
            self._read_from_file(self.cache, hottest)
        else:
            self.fetch(self.cache, hottest, run, tile)

    @contextmanager
    def emptied(self, run: Runner, tile: RowTile) -> Iterator[None]:
        """Its cache's memory is free for other uses, and then gets the same experts back."""
        assert not self._swaps
        everyone = torch.arange(len(self.residency.slots), dtype=torch.int32, device=self.device)
        slots, held = self.residency.slots.clone(), self.held
        try:
            self.held = 0
            self.residency.slots.copy_(-1 - everyone)
            yield
        finally:
            self.held = held
            self.residency.slots.copy_(slots)
            self.fetch(self.cache, Moves(everyone, slots.clamp(min=ABSENT)), run, tile)

    def admit(self, moves: Moves, run: Runner, tile: RowTile) -> None:
        """Bring into the cache what has been given a slot there."""
        while self._under_way:
            self._under_way.pop()()
        if self._swaps and self.records is not None:
            run(swap_experts, as_words(self.cache), self.records, moves, tile)
        else:
            self.fetch(self.cache, moves, run, tile)

    def admit_beside(self, link: SideStream, moves: Moves, run: Runner, tile: RowTile) -> None:
        """The same, while other kernels run. The next `admit` waits for it."""
        with link.beside():
            self.admit(moves, run, tile)
        self._under_way.append(link.mark())

    def fetch(self, into: Experts, moves: Moves, run: Runner, tile: RowTile) -> None:
        """From RAM this is a launch like any other. From disk the host has to wait, to learn what is missing."""
        if self.records is None:
            on_host(partial(self._read_from_file, into, moves), self.device)
        else:
            run(fetch_experts, as_words(into), self.records, moves, tile)

    def _read_from_file(self, into: Experts, moves: Moves) -> None:
        """There, an expert's record has the expert's own number."""
        slot_of = {expert: slot for expert, slot in zip(*torch.stack(moves).tolist(), strict=True) if slot != ABSENT}
        for experts in self._pieces(list(slot_of)):
            slots = torch.tensor([slot_of[expert] for expert in experts], device=self.device)
            for plane, arrived in zip(as_words(into), as_words(self._read(experts)), strict=True):
                plane[slots] = arrived

    def _pieces(self, experts: list[int]) -> Iterator[list[int]]:
        step = max(LOADING_PIECE // (4 * self.words), 1)
        return (experts[start : start + step] for start in range(0, len(experts), step))


def _pinned(shape: tuple[int, int], device: torch.device) -> torch.Tensor:
    """Registered by hand: torch's own pinned memory is rounded up to a power of two, which no budget would survive."""
    if device.type == "meta":
        return torch.empty(shape, dtype=torch.int32, device=device)
    # Windows would charge a copy-on-write view twice.
    access = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY
    records = torch.frombuffer(mmap.mmap(-1, 4 * shape[0] * shape[1], access=access), dtype=torch.int32)
    if device.type == "cuda" and int(
        torch.cuda.cudart().cudaHostRegister(records.data_ptr(), records.nbytes, _PORTABLE_AND_MAPPED)
    ):
        cause = f"The driver would not pin a further {size(records.nbytes)} of RAM for experts."
        raise RedkilnError(cause, "Lower ram_budget: the rest is then read from disk.")
    return records.view(shape)


def _unpin(records: torch.Tensor) -> None:
    """Before the memory is freed, or the driver would go on reading it at that address."""
    torch.cuda.synchronize()
    torch.cuda.cudart().cudaHostUnregister(records.data_ptr())
