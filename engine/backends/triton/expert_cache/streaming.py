"""A prompt needs nearly every expert. Those that the cache lacks stream through two buffers, in waves.

As soon as a wave has been multiplied, a second stream refills its buffer, perhaps for the next layer. So both are full
when that layer's attention ends.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import torch

from redkiln.engine.backends.triton.expert_cache.layer import CachedExperts
from redkiln.engine.backends.triton.expert_cache.planes import laid_out
from redkiln.engine.backends.triton.side_stream import SideStream
from redkiln.kernels.core.launch import Runner, ceil_div
from redkiln.kernels.moe.expert_cache import ABSENT, Moves
from redkiln.kernels.moe.routing import Experts, Sorted
from redkiln.presets.preset import RowTile

_BUFFERS = 2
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
        self.memory = torch.empty((_BUFFERS, words), dtype=torch.int32, device=device)
        self._buffers = {
            layer: [laid_out(layer.cache, staged, half) for half in self.memory] for layer in layers if staged
        }
        self._tables, self._records = torch.zeros((2, _BUFFERS, self._experts), dtype=torch.int32, device=device)
        self._turn = 0
        self._planned: deque[tuple[CachedExperts, int]] = deque()
        self._under_way: deque[tuple[Wave, Callable[[], None]]] = deque()

    def waves(self, layer: CachedExperts, by_expert: Sorted, run: Runner, tile: RowTile) -> Iterator[Wave]:
        """Between them they hold each chosen expert once. Finish with one before asking for the next."""
        choices = len(by_expert.order)
        is_short = choices < _FEW_CHOICES * self._experts
        wanted = by_expert.counts > 0 if is_short else None
        count = ceil_div(min(self._uncached, choices), self._staged) if self._uncached else 0
        if is_short or layer is self._layers[0]:
            self._planned = deque(product([layer] if is_short else self._layers, range(count)))
            self._under_way.clear()
        self._refill(wanted, run, tile)
        # The cached experts take longest, so they come when the link has both buffers to fill, or has just begun.
        cached_at = 0 if is_short or layer is self._layers[0] else min(_BUFFERS, count)
        for turn in range(count + 1):
            if turn == cached_at:
                yield Wave(layer.cache, layer.residency.slots)
                continue
            wave, await_arrival = self._under_way.popleft()
            await_arrival()
            yield wave
            self._refill(wanted, run, tile)

    def _refill(self, wanted: torch.Tensor | None, run: Runner, tile: RowTile) -> None:
        while self._planned and len(self._under_way) < _BUFFERS:
            with self._link.beside():
                wave = self._start(*self._planned.popleft(), wanted, run, tile)
            self._under_way.append((wave, self._link.mark()))

    def _start(self, layer: CachedExperts, wave: int, wanted: torch.Tensor | None, run: Runner, tile: RowTile) -> Wave:
        self._turn = (self._turn + 1) % _BUFFERS
        experts, table, records = self._buffers[layer][self._turn], self._tables[self._turn], self._records[self._turn]
        missing = layer.residency.slots < 0 if wanted is None else (layer.residency.slots < 0) & wanted
        places = missing.cumsum(0) - (1 + wave * self._staged)
        table.copy_(torch.where(missing & (places >= 0) & (places < self._staged), places, ABSENT))
        torch.bitwise_not(layer.residency.slots, out=records)  # -1 less each
        layer.fetch(experts, Moves(records, table), run, tile)
        return Wave(experts, table)
