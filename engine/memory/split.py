"""The plan for a model that is split by layers, over several cards or other PCs."""

import os
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate

from msgspec.structs import replace

from redkiln.engine.api.events import DevicePlan, MemoryPlan
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.gguf.header import Header
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.hardware.sensors import Sensors
from redkiln.engine.memory.offload import Offload
from redkiln.engine.memory.projector import FootprintWithProjector
from redkiln.engine.memory.room import DESKTOP_RESERVE, Room, measure_room
from redkiln.engine.settings import Settings
from redkiln.presets.preset import Preset


@dataclass(frozen=True)
class DeviceRoom:
    name: str
    pci: str | None
    available: int
    reserved: int | None = None
    """For an APU: beyond so much, its share comes out of this PC's RAM."""
    is_remote: bool = False


def card_rooms(gpus: Sequence[Gpu], settings: Settings, pid: int | None = None) -> tuple[DeviceRoom, ...]:
    """What this process holds counts as free, or else what `pid` holds."""
    rooms = []
    for gpu in gpus:
        room = measure_room(Sensors(gpu).read(pid or os.getpid()), settings, on_gpu=True)
        if room.for_gpu is None:
            cause = f"The memory of the {gpu.name} is unknown, so no split can be planned."
            raise RedkilnError(cause, "Give its size with --set vram_budget=N.")
        rooms.append(DeviceRoom(gpu.name, gpu.pci, room.for_gpu, room.reserved if room.gpu_is_ram else None))
    return tuple(rooms)


def reported_room(name: str, free: int, settings: Settings, is_remote: bool) -> DeviceRoom:
    """Of a device that only llama.cpp sees."""
    available = max(free - DESKTOP_RESERVE, 0)
    return DeviceRoom(name, None, min(available, settings.vram_budget or available), is_remote=is_remote)


@dataclass(frozen=True)
class SplitRoom(Room):
    """A plan fits only if each device holds its own part."""

    devices: tuple[DeviceRoom, ...] = ()

    @classmethod
    def of(cls, devices: tuple[DeviceRoom, ...], ram: int) -> "SplitRoom":
        return cls(sum(device.available for device in devices), ram, gpu_is_ram=False, devices=devices)

    def gpu_shortfall(self, plan: MemoryPlan) -> int:
        return sum(max(part.needed - part.available, 0) for part in plan.devices)

    def ram_needed(self, plan: MemoryPlan) -> int:
        parts = zip(self.devices, plan.devices, strict=False)
        return plan.host + sum(max(part.needed - one.reserved, 0) for one, part in parts if one.reserved is not None)


class SplitFootprint(FootprintWithProjector):
    """The first device takes the last layers, and with them the output, any drafter and the projector."""

    def __init__(
        self,
        header: Header,
        settings: Settings,
        preset: Preset,
        devices: tuple[DeviceRoom, ...],
        kept: Sequence[DevicePlan] = (),
    ) -> None:
        """With `kept`, the layers stay where that plan has put them."""
        super().__init__(header, "llamacpp", settings, preset)
        if self.experts and (settings.expert_cache or settings.expert_offload == "cache"):
            fix = "Use --set expert_cache=auto and --set expert_offload=auto."
            raise RedkilnError("A model that is split cannot have a cache of experts.", fix)
        self._devices, self.projector_in_ram = devices, devices[0].is_remote
        self._kept_ends = list(accumulate(part.layers for part in kept))

    def plan(self, context: int, gpu_layers: int | None, offload: Offload | None = None) -> MemoryPlan:
        """Each device is filled to about the same share."""
        on_one = super().plan
        whole = on_one(context, gpu_layers, offload)
        if not gpu_layers:
            return whole
        overhead, parts, placed = whole.scratch + whole.runtime, list[DevicePlan](), 0

        @cache
        def last(count: int) -> int:
            return on_one(context, count, offload).total - overhead if count else 0

        for at, device in enumerate(self._devices):
            later = self._devices[at + 1 :]

            def needed(end: int, start: int = placed) -> int:
                return last(end) - last(start) + overhead if end > start else 0

            def fills(end: int, own: DeviceRoom = device, later: Sequence[DeviceRoom] = later) -> tuple[float, float]:
                rest = last(gpu_layers) - last(end) + overhead * min(len(later), gpu_layers - end)
                return needed(end) / max(own.available, 1), rest / max(sum(one.available for one in later), 1)

            ends = range(max(placed, 1) if later else gpu_layers, gpu_layers + 1)
            ends = range(self._kept_ends[at], self._kept_ends[at] + 1) if self._kept_ends else ends
            even = bisect_left(ends, True, key=lambda end: fills(end)[0] >= fills(end)[1])
            end = min(ends[max(even - 1, 0) : even + 1], key=lambda end: max(fills(end)))
            parts.append(DevicePlan(device.name, device.pci, end - placed, needed(end), device.available))
            placed = end
        used = sum(bool(part.layers) for part in parts)
        return replace(whole, scratch=used * whole.scratch, runtime=used * whole.runtime, devices=tuple(parts))
