"""A prompt needs nearly every expert. Those that the cache lacks stream through two buffers, in waves.

While one wave is multiplied, a second stream copies the next, which may be the next layer's.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from redkiln.engine.backends.triton.expert_cache.layer import CachedExperts
from redkiln.engine.backends.triton.expert_cache.planes import laid_out
from redkiln.engine.backends.triton.side_stream import SideStream
from redkiln.kernels.core.launch import Runner, ceil_div
from redkiln.kernels.moe.expert_cache import ABSENT, Moves
from redkiln.kernels.moe.routing import Experts, Sorted
from redkiln.presets.preset import RowTile

_FEW_CHOICES = 4
"""With fewer than this many choices an expert, it pays to wait for the routing and copy only what it names."""


class Wave(NamedTuple):
    experts: Experts
    slots: torch.Tensor
    """int32: where `experts` holds each of the layer's. One that it lacks is below zero."""


class Streamer:
    def __init__(self, layers: Sequence[CachedExperts], staged: int, link: SideStream) -> None:
        self._layers, self._staged, device = list(layers), staged, layers[0].device
        self._experts, self._link = len(layers[0].residency.slots), link
        self._uncached = self._experts - layers[0].cache.gate.experts
        words = staged * max(layer.words for layer in layers)
        self.memory = torch.empty((2, words), dtype=torch.int32, device=device)
        self._buffers = {
            layer: [laid_out(layer.cache, staged, half) for half in self.memory] for layer in layers if staged
        }
        self._tables, self._records = torch.zeros((2, 2, self._experts), dtype=torch.int32, device=device)
        self._turn = 0
        self._ahead: Wave | None = None

    def waves(self, layer: CachedExperts, by_expert: Sorted, run: Runner, tile: RowTile) -> Iterator[Wave]:
        """Between them they hold each chosen expert once. Finish with one before asking for the next."""
        choices, index = len(by_expert.order), self._layers.index(layer)
        is_short = choices < _FEW_CHOICES * self._experts
        wanted = by_expert.counts > 0 if is_short else None
        count = ceil_div(min(self._uncached, choices), self._staged) if self._uncached else 0
        if count and (is_short or index == 0):
            self._ahead = self._start(layer, 0, wanted, run, tile)
        yield Wave(layer.cache, layer.residency.slots)
        for wave in range(1, count + 1):
            self._link.join()
            arrived = self._ahead
            assert arrived
            if wave < count:
                self._ahead = self._start(layer, wave, wanted, run, tile)
            elif not is_short and index + 1 < len(self._layers):
                self._ahead = self._start(self._layers[index + 1], 0, None, run, tile)
            yield arrived

    def _start(self, layer: CachedExperts, wave: int, wanted: torch.Tensor | None, run: Runner, tile: RowTile) -> Wave:
        self._turn = 1 - self._turn
        experts, table, records = self._buffers[layer][self._turn], self._tables[self._turn], self._records[self._turn]
        missing = layer.residency.slots < 0 if wanted is None else (layer.residency.slots < 0) & wanted
        places = missing.cumsum(0) - (1 + wave * self._staged)
        table.copy_(torch.where(missing & (places >= 0) & (places < self._staged), places, ABSENT))
        torch.bitwise_not(layer.residency.slots, out=records)  # -1 less each
        with self._link.beside():
            layer.fetch(experts, Moves(records, table), run, tile)
        return Wave(experts, table)
