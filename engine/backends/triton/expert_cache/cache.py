"""All layers' caches of experts, with their frequency and their counts in one piece each."""

from contextlib import suppress
from functools import cached_property

import torch

from redkiln.engine.api.events import Progress, Report
from redkiln.engine.api.profiler import ExpertTraffic
from redkiln.engine.backends.triton.expert_cache.layer import CachedExperts, ReadExperts
from redkiln.engine.backends.triton.expert_cache.streaming import Streamer
from redkiln.engine.common.cached_results import CachedResult
from redkiln.engine.memory.offload import Offload
from redkiln.kernels.core.launch import Runner
from redkiln.kernels.moe.expert_cache import Residency
from redkiln.presets.preset import RowTile


class ExpertCache:
    def __init__(self, offload: Offload, experts: int, device: torch.device) -> None:
        self._offload = offload
        self.slots, self.frequency = torch.zeros((2, offload.layers, experts), dtype=torch.int32, device=device)
        self._counts = torch.zeros((offload.layers, 4), dtype=torch.int32, device=device)[:, :2]  # aligned rows
        self.tail_skip = torch.zeros(1, dtype=torch.float32, device=device)
        self.layers: list[CachedExperts] = []
        self._saved: CachedResult[list[list[int]]] | None = None

    def add_layer(self, read: ReadExperts, layer: int) -> CachedExperts:
        index = len(self.layers)  # `layer` counts the dense ones too
        residency = Residency(self.slots[index], self.frequency[index], self._counts[index], self.tail_skip)
        self.layers.append(CachedExperts(read, residency, self._offload.slots, layer < self._offload.pinned_layers))
        return self.layers[-1]

    @cached_property
    def streamer(self) -> Streamer:
        return Streamer(self.layers, self._offload.staged)

    @property
    def reads_from_disk(self) -> bool:
        """The host then takes part in each step, so no graph can hold one."""
        return self._offload.mapped_layers > 0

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
        needed, missed = self._counts.T.tolist()
        self._counts.zero_()
        sizes = (4 * layer.words * count for layer, count in zip(self.layers, missed, strict=False))
        return ExpertTraffic(sum(needed), sum(missed), sum(sizes), self._offload.slots / self.slots.shape[1])
