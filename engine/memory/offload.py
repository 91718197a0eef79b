"""Where a mixture's experts go when the GPU cannot hold them all."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate

from redkiln.engine.api.events import MemoryPlan
from redkiln.engine.common.units import MIB, size_rounded_up
from redkiln.engine.memory.room import Room
from redkiln.engine.settings import Settings

LOADING_PIECE = 32 * MIB
"""How much of a file is repacked at once."""
BUFFER_ALIGNMENT = 256
_STAGING_SHARE = 48
"""Buffers that are not lent get a 48th of the budget. Larger ones shrink the cache; smaller ones add waves."""
_LENT_STAGING = 3 / 8
"""Of a layer's slots, for each buffer. A short chunk's scratch then fits beside both, and it borrows only one layer."""
_MOST_LENDERS, _LARGEST_LOAN = 1 / 4, 2**31 - 1
"""Lent experts cross the link twice for each chunk. A Radeon's kernels reach only so far into one allocation."""
_RAM_FOR_A_WHOLE_COPY = 0.75
"""A copy of the cached experts too spares writing them back, but is not worth the last quarter of the RAM."""


@dataclass(frozen=True)
class ExpertSizes:
    count: int
    each_step: int
    """The most that one step, with its draft, can choose in a layer."""
    layer_bytes: tuple[int, ...]
    """Of all of a layer's experts."""

    @property
    def one_of_each_layer(self) -> int:
        return math.ceil(sum(self.layer_bytes) / self.count)

    @property
    def largest(self) -> int:
        return math.ceil(max(self.layer_bytes) / self.count)


@dataclass(frozen=True)
class Loan:
    """A prompt borrows the caches of the first layers, so its scratch and buffers cost a reply no experts."""

    layers: int = 0
    """RAM has all of their experts, from which their caches are filled again."""
    scratch: int = 0
    """The bytes that the buffers leave of those caches."""


@dataclass(frozen=True)
class Offload:
    """The first layers' experts lie in pinned RAM, and those of the next are mapped from disk."""

    pinned_layers: int
    mapped_layers: int
    cache_bytes: int = 0
    slots: int = 0
    """On the Triton engine: how many experts a layer keeps on the GPU."""
    staged: int = 0
    """And how many fit in each of the two buffers that a prompt streams the others through."""
    swaps: bool = False
    """Whether RAM holds only the experts that the GPU does not. One that leaves the cache is then written back."""
    loan: Loan = Loan()

    @property
    def layers(self) -> int:
        return self.pinned_layers + self.mapped_layers

    def describe(self, experts: ExpertSizes) -> str:
        homes = {"in RAM": self.pinned_layers, "read from disk": self.mapped_layers}
        listed = ", and those of ".join(f"{count} layers are {home}" for home, count in homes.items() if count)
        share = self.slots / experts.count or self.cache_bytes / sum(experts.layer_bytes[: self.layers])
        cache = f" A cache of {size_rounded_up(self.cache_bytes)} holds the {min(share, 1):.0%} that are used most."
        return f"The experts of {listed}.{cache if self.cache_bytes else ''}"


PlanWith = Callable[[Offload], MemoryPlan]


def triton_offload(
    experts: ExpertSizes, plan: PlanWith, room: Room, settings: Settings, scratch: int, is_apu: bool
) -> Offload:
    """The Triton engine's: the largest cache that fits, or else the smallest that works. `scratch` is a prompt's."""
    spare = room.spare(plan(Offload(0, len(experts.layer_bytes))))
    # An APU's cache is in RAM already, and a pinned copy would hold those experts twice.
    if not is_apu and (lending := _lending_cache(experts, settings.expert_cache or spare + scratch, scratch)):
        lending = _with_ram(lending, experts, plan, room)
        if lending.pinned_layers >= lending.loan.layers:
            return lending
    offload = _cache_with_buffers(experts, settings.expert_cache or spare)
    return offload if is_apu else _with_ram(offload, experts, plan, room)


def _lending_cache(experts: ExpertSizes, budget: int, scratch: int) -> Offload | None:
    layers, slots = len(experts.layer_bytes), budget // experts.one_of_each_layer
    if not experts.each_step <= slots < experts.count:
        return None
    staged = math.ceil(_LENT_STAGING * slots)
    buffers = 2 * staged * experts.largest + BUFFER_ALIGNMENT
    sizes = accumulate(one // experts.count * slots for one in experts.layer_bytes[: int(_MOST_LENDERS * layers)])
    for lenders, size in enumerate(sizes, 1):
        if buffers + scratch <= size <= _LARGEST_LOAN:
            loan = Loan(lenders, size - buffers)
            return Offload(0, layers, slots * experts.one_of_each_layer, slots, staged, loan=loan)
    return None


def _cache_with_buffers(experts: ExpertSizes, budget: int) -> Offload:
    def with_slots(slots: int) -> Offload:
        spare = min(budget // _STAGING_SHARE, budget - experts.each_step * experts.one_of_each_layer)
        staged = min(max(spare // (2 * experts.largest), 1), experts.count - slots)
        size = slots * experts.one_of_each_layer + 2 * staged * experts.largest
        return Offload(0, len(experts.layer_bytes), size, slots, staged)

    options = [with_slots(slots) for slots in range(experts.each_step, experts.count + 1)]
    return next((option for option in reversed(options) if option.cache_bytes <= budget), options[0])


def _with_ram(offload: Offload, experts: ExpertSizes, plan: PlanWith, room: Room) -> Offload:
    layers = offload.layers
    whole = replace(offload, pinned_layers=layers, mapped_layers=0)
    if room.ram_needed(plan(whole)) <= _RAM_FOR_A_WHOLE_COPY * room.ram:
        return whole
    swapping = replace(offload, swaps=offload.slots < experts.count)
    pinnings = (replace(swapping, pinned_layers=count, mapped_layers=layers - count) for count in range(layers, 0, -1))
    return next((option for option in pinnings if not room.ram_shortfall(plan(option))), offload)


def llamacpp_offload(experts: ExpertSizes, plan: PlanWith, room: Room, settings: Settings, on_gpu: bool) -> Offload:
    """The fewest layers that make it fit; with the expert cache, all layers and the largest cache."""
    most, layers = len(experts.layer_bytes), settings.cpu_expert_layers
    has_cache = on_gpu and bool(settings.expert_cache or settings.expert_offload == "cache")
    cache = (settings.expert_cache or 0) if has_cache else 0
    if layers is None:
        fits = bisect_left(range(most), True, key=lambda count: not room.gpu_shortfall(plan(Offload(count, 0))))
        layers = most if has_cache else fits
    offload = Offload(min(layers, most), 0, cache)
    if has_cache and not cache:
        spare = min(room.spare(plan(offload)), sum(experts.layer_bytes[:layers]))
        offload = replace(offload, cache_bytes=spare if spare >= experts.each_step * experts.one_of_each_layer else 0)
    is_mapped = settings.load_mode == "mmap" or (settings.load_mode is None and room.ram_shortfall(plan(offload)))
    return replace(offload, pinned_layers=0, mapped_layers=offload.layers) if is_mapped else offload
