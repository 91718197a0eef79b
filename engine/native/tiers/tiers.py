"""All layers' caches of experts, with their heat and their counts in one piece each."""

from functools import cached_property

import torch

from redkiln.engine.backend import ExpertTraffic
from redkiln.engine.events import Progress, Report
from redkiln.engine.memory.offload import Offload
from redkiln.engine.native.tiers.layer import ReadExperts, TieredLayer
from redkiln.engine.native.tiers.streaming import Streamer
from redkiln.kernels.expert_cache import Residency
from redkiln.kernels.launch import Runner
from redkiln.presets.preset import RowTile


class Tiers:
    def __init__(self, offload: Offload, experts: int, device: torch.device) -> None:
        self._offload = offload
        self.slots, self.heat = torch.zeros((2, offload.layers, experts), dtype=torch.int32, device=device)
        self._counts = torch.zeros((offload.layers, 4), dtype=torch.int32, device=device)[:, :2]  # aligned rows
        self.tail_skip = torch.zeros(1, dtype=torch.float32, device=device)
        self.layers: list[TieredLayer] = []

    def add_layer(self, read: ReadExperts) -> TieredLayer:
        index = len(self.layers)
        residency = Residency(self.slots[index], self.heat[index], self._counts[index], self.tail_skip)
        self.layers.append(TieredLayer(read, residency, self._offload.slots, index < self._offload.pinned_layers))
        return self.layers[-1]

    @cached_property
    def streamer(self) -> Streamer:
        return Streamer(self.layers, self._offload.staged)

    @property
    def reads_from_disk(self) -> bool:
        """The host then takes part in each step, so no graph can hold one."""
        return self._offload.mapped_layers > 0

    def fill(self, heat: list[list[int]] | None, run: Runner, tile: RowTile, report: Report) -> None:
        """`heat` is an earlier run's."""
        if heat and (len(heat), len(heat[0])) == self.heat.shape:
            self.heat.copy_(torch.tensor(heat))
        for done, layer in enumerate(self.layers):
            report(Progress("Loading the experts", done, len(self.layers)))
            layer.fill(run, tile)

    def take_traffic(self) -> ExpertTraffic:
        needed, missed = self._counts.T.tolist()
        self._counts.zero_()
        sizes = (4 * layer.words * count for layer, count in zip(self.layers, missed, strict=True))
        return ExpertTraffic(sum(needed), sum(missed), sum(sizes), self._offload.slots / self.slots.shape[1])
