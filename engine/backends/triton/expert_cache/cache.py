"""All layers' caches of experts, with their frequency and their counts in one piece each."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial

import torch
import triton.language as tl

from redkiln.engine.api.events import Progress, Report
from redkiln.engine.api.profiler import ExpertTraffic
from redkiln.engine.backends.triton.expert_cache.layer import CachedExperts, ReadExperts
from redkiln.engine.backends.triton.expert_cache.streaming import Streamer
from redkiln.engine.backends.triton.side_stream import SideStream
from redkiln.engine.common.cached_results import CachedResult
from redkiln.engine.memory.offload import BUFFER_ALIGNMENT, Offload
from redkiln.kernels.core.launch import Runner, ceil_div
from redkiln.kernels.moe.expert_cache import Residency
from redkiln.presets.preset import RowTile


class ExpertCache:
    def __init__(self, offload: Offload, experts: int, device: torch.device) -> None:
        self._offload = offload
        self.slots, self.frequency = torch.zeros((2, offload.layers, experts), dtype=torch.int32, device=device)
        self._counts = torch.zeros((offload.layers, 4), dtype=torch.int32, device=device)[:, :3]  # aligned rows
        self.tail_skip = torch.zeros(1, dtype=torch.float32, device=device)
        self.guesses = 0
        """The most experts that a step fetches ahead, for each layer and token."""
        self.link = SideStream(device)
        self.layers: list[CachedExperts] = []
        self._lendable, self._lent_from = self._new_words(offload.loan.size // 4), [0]
        """The first layers' caches in one piece, and the word at which each begins."""
        self._saved: CachedResult[list[list[int]]] | None = None

    def add_layer(self, read: ReadExperts, layer: int) -> CachedExperts:
        offload, index = self._offload, len(self.layers)  # `layer` counts the dense ones too
        is_pinned, may_lend = layer < offload.pinned_layers, layer < offload.loan.layers
        own = self.slots[index], self.frequency[index], self._counts[index]
        residency = Residency(*own, self.tail_skip, tl.constexpr(is_pinned and offload.swaps and not may_lend))
        allocate = self._lendable_words if may_lend and offload.loan.size else self._new_words
        self.layers.append(CachedExperts(read, residency, offload.slots, is_pinned, allocate))
        return self.layers[-1]

    def _new_words(self, count: int) -> torch.Tensor:
        return torch.empty(count, dtype=torch.int32, device=self.slots.device)

    def _lendable_words(self, count: int) -> torch.Tensor:
        start = self._lent_from[-1]
        self._lent_from.append(start + count)
        return self._lendable.narrow(0, start, count)

    @cached_property
    def streamer(self) -> Streamer:
        allocate = partial(self._lendable.narrow, 0, 0) if self._offload.loan.size else self._new_words
        return Streamer(self.layers, self._offload.staged, self.link, allocate)

    def scratch(self, size: int) -> torch.Tensor | None:
        """So many bytes that are free during `lending`, if the plan has left room for them."""
        if size > self._offload.loan.scratch:
            return None
        start = ceil_div(self.streamer.memory.nbytes, BUFFER_ALIGNMENT) * BUFFER_ALIGNMENT
        return self._lendable.view(torch.uint8).narrow(0, start, size)

    @contextmanager
    def lending(self, scratch: int, run: Runner, tile: RowTile) -> Iterator[None]:
        """For a chunk that streams experts, and uses so many bytes of `scratch`."""
        end = self.streamer.memory.nbytes + BUFFER_ALIGNMENT + scratch
        with ExitStack() as loans:
            for layer, start in zip(self.layers, self._lent_from[:-1], strict=False):
                if 4 * start < end:
                    loans.enter_context(layer.emptied(run, tile))
            loans.callback(self.link.join)  # a chunk that failed may have left a wave under way
            yield

    def fill(self, saved: CachedResult[list[list[int]]] | None, run: Runner, tile: RowTile, report: Report) -> None:
        """It starts with the experts that an earlier run used most."""
        self._saved, frequency = saved, saved.get() if saved else None
        if frequency and (len(frequency), len(frequency[0])) == self.frequency.shape:
            self.frequency.copy_(torch.tensor(frequency))
        for done, layer in enumerate(self.layers):
            report(Progress("Loading the experts", done, len(self.layers)))
            layer.fill(run, tile)

    def save_frequencies(self) -> None:
        if self._saved:
            with suppress(OSError):  # a full disk only costs the next load its warm start
                self._saved.put(self.frequency.tolist())

    def take_traffic(self) -> ExpertTraffic:
        needed, missed, guessed = self._counts.T.tolist()
        self._counts.zero_()
        sizes = (4 * layer.words * sum(fetched) for layer, *fetched in zip(self.layers, missed, guessed, strict=False))
        return ExpertTraffic(sum(needed), sum(missed), sum(sizes), self._offload.slots / self.slots.shape[1])
