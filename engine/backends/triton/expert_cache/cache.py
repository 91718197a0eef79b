"""All layers' caches of experts, with their frequency and their counts in one piece each."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import accumulate, zip_longest

import torch
import triton.language as tl

from redkiln.engine.api.events import Progress, Report
from redkiln.engine.api.profiler import ExpertTraffic
from redkiln.engine.backends.triton.expert_cache.layer import CachedExperts, ReadExperts
from redkiln.engine.backends.triton.expert_cache.streaming import BUFFERS, Streamer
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
        self._lenders = 0
        self._saved: CachedResult[list[list[int]]] | None = None

    def add_layer(self, read: ReadExperts, layer: int) -> CachedExperts:
        offload, index = self._offload, len(self.layers)  # `layer` counts the dense ones too
        is_pinned, may_lend = layer < offload.pinned_layers, layer < offload.loan.layers
        own = self.slots[index], self.frequency[index], self._counts[index]
        residency = Residency(*own, self.tail_skip, tl.constexpr(is_pinned and offload.swaps and not may_lend))
        self._lenders += may_lend and offload.loan.scratch > 0
        self.layers.append(CachedExperts(read, residency, offload.slots, is_pinned))
        return self.layers[-1]

    def allocate(self) -> None:
        """Once all layers are added. The caches of those that lend are one piece."""
        offload, new = self._offload, partial(torch.empty, dtype=torch.int32, device=self.slots.device)
        sizes = [offload.slots * layer.words for layer in self.layers]
        self._lent_from = list(accumulate(sizes[: self._lenders], initial=0))
        words = BUFFERS * offload.staged * max(layer.words for layer in self.layers)
        self._scratch_start = ceil_div(4 * words, BUFFER_ALIGNMENT) * BUFFER_ALIGNMENT
        borrowed = ceil_div(self._scratch_start + offload.loan.scratch, 4) if self._lenders else 0
        # The plan's sizes come from the file's header, so either of these two may be a little larger.
        self._lendable = new(max(self._lent_from.pop(), borrowed))
        for layer, size, start in zip_longest(self.layers, sizes, self._lent_from):
            layer.place(new(size) if start is None else self._lendable[start : start + size])
        buffers = self._lendable[:words] if self._lenders else new(words)
        self.streamer = Streamer(self.layers, offload.staged, self.link, buffers)

    def scratch(self, size: int) -> torch.Tensor | None:
        """So many bytes that are free during `lending`, if the plan has left room for them."""
        if size > self._offload.loan.scratch:
            return None
        return self._lendable.view(torch.uint8).narrow(0, self._scratch_start, size)

    @contextmanager
    def lending(self, scratch: int, run: Runner, tile: RowTile) -> Iterator[None]:
        """For a chunk that streams experts, and uses so many bytes of `scratch`."""
        with ExitStack() as loans:
            for layer, start in zip(self.layers, self._lent_from, strict=False):
                if 4 * start < self._scratch_start + scratch:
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
