"""A prompt needs nearly every expert. Those that the cache lacks stream through two buffers, in waves.

As soon as a wave has been multiplied, a second stream refills its buffer, perhaps for the next layer. So both are full
when that layer's attention ends.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import torch

from redkiln.engine.backends.triton.expert_cache.layer import CachedExperts
from redkiln.engine.backends.triton.expert_cache.planes import laid_out
from redkiln.engine.backends.triton.side_stream import SideStream
from redkiln.kernels.core.launch import Runner
from redkiln.kernels.moe.expert_cache import ABSENT, Moves
from redkiln.kernels.moe.routing import Experts, Sorted
from redkiln.presets.preset import RowTile

BUFFERS = 2
_FEW_CHOICES = 4
"""With fewer than this many choices an expert, it pays to wait for the routing and copy only what it names."""


class Wave(NamedTuple):
    experts: Experts
    slots: torch.Tensor
    """int32: where `experts` holds each of the layer's. One that it lacks is below zero."""


class _Transfer(NamedTuple):
    layer: CachedExperts
    buffer: Experts
    moves: Moves
    await_arrival: Callable[[], None]


class Streamer:
    def __init__(self, layers: Sequence[CachedExperts], staged: int, link: SideStream, memory: torch.Tensor) -> None:
        self._layers, self._staged, self._link = list(layers), staged, link
        self.memory, halves = memory, memory.tensor_split(BUFFERS)
        self._buffers = {layer: [laid_out(layer.cache, staged, half) for half in halves] for layer in layers if staged}
        self._turn, self._is_short = 0, False
        self._planned: Iterator[tuple[CachedExperts, Moves]] = iter(())
        self._under_way: deque[_Transfer] = deque()

    def begin(self, choices: int, run: Runner, tile: RowTile) -> None:
        """For a chunk whose tokens make so many choices in a layer."""
        self._is_short = choices < _FEW_CHOICES * len(self._layers[0].residency.slots)
        self._planned = _missing_experts([] if self._is_short else self._layers, self._staged, None)
        self._under_way.clear()
        self._refill(run, tile)

    def waves(self, layer: CachedExperts, by_expert: Sorted, run: Runner, tile: RowTile) -> Iterator[Wave]:
        """Between them they hold each chosen expert once. Finish with one before asking for the next."""
        if self._is_short:
            self._planned = _missing_experts([layer], self._staged, by_expert)
            self._refill(run, tile)
        else:  # the cached experts take longest, so they come when the link has both buffers to fill
            yield from self._streamed(layer, BUFFERS, run, tile)
        if layer.held:
            yield Wave(layer.cache, layer.residency.slots)
        yield from self._streamed(layer, len(by_expert.counts), run, tile)

    def _streamed(self, layer: CachedExperts, most: int, run: Runner, tile: RowTile) -> Iterator[Wave]:
        for _ in range(most):
            if not (self._under_way and self._under_way[0].layer is layer):
                return
            transfer = self._under_way.popleft()
            transfer.await_arrival()
            yield Wave(transfer.buffer, transfer.moves.slots)
            self._refill(run, tile)

    def _refill(self, run: Runner, tile: RowTile) -> None:
        for layer, moves in islice(self._planned, BUFFERS - len(self._under_way)):
            self._turn = (self._turn + 1) % BUFFERS
            with self._link.beside():
                layer.fetch(buffer := self._buffers[layer][self._turn], moves, run, tile)
            self._under_way.append(_Transfer(layer, buffer, moves, self._link.mark()))


def _missing_experts(
    layers: Sequence[CachedExperts], staged: int, chosen: Sorted | None
) -> Iterator[tuple[CachedExperts, Moves]]:
    """A buffer's worth at a time: all of them, or those that were `chosen`."""
    for layer in layers:
        records = -1 - layer.residency.slots
        missing, most = records >= 0, len(records) - layer.held
        if chosen:
            missing, most = missing & (chosen.counts > 0), min(most, len(chosen.order))
        places = torch.where(missing, missing.cumsum(0, dtype=torch.int32) - 1, ABSENT)
        for first in range(0, most, max(staged, 1)):
            slots = torch.where(places < first + staged, (places - first).clamp(min=ABSENT), ABSENT)
            yield layer, Moves(records, slots)
