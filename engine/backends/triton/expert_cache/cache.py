"""All layers' caches of experts, with their frequency and their counts in one piece each."""

from contextlib import suppress
from functools import cached_property

import torch
import triton.language as tl

from redkiln.engine.api.events import Progress, Report
from redkiln.engine.api.profiler import ExpertTraffic
from redkiln.engine.backends.triton.expert_cache.layer import CachedExperts, ReadExperts
from redkiln.engine.backends.triton.expert_cache.streaming import Streamer
from redkiln.engine.backends.triton.side_stream import SideStream
from redkiln.engine.common.cached_results import CachedResult
from redkiln.engine.memory.offload import Offload
from redkiln.kernels.core.launch import Runner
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
        self._saved: CachedResult[list[list[int]]] | None = None

    def add_layer(self, read: ReadExperts, layer: int) -> CachedExperts:
        index = len(self.layers)  # `layer` counts the dense ones too
        is_pinned = layer < self._offload.pinned_layers
        own = self.slots[index], self.frequency[index], self._counts[index]
        residency = Residency(*own, self.tail_skip, tl.constexpr(is_pinned and self._offload.swaps))
        self.layers.append(CachedExperts(read, residency, self._offload.slots, is_pinned))
        return self.layers[-1]

    @cached_property
    def streamer(self) -> Streamer:
        return Streamer(self.layers, self._offload.staged, self.link)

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
