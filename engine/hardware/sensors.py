"""One reading of the card, the machine's RAM and our worker."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

import psutil

from redkiln.engine.hardware import amdgpu, nvidia, pdh
from redkiln.engine.hardware.gpu import Gpu, GpuReading


class _CardSensors(Protocol):
    def read(self, worker_pid: int | None) -> GpuReading: ...

    def processes(self) -> dict[int, int]: ...


_SOURCES: dict[str, Callable[[Gpu], _CardSensors]] = {
    "sysfs": amdgpu.Sensors,
    "dxgi": pdh.Sensors,
    "nvml": nvidia.Sensors,
}


@dataclass(frozen=True)
class Reading:
    gpu: Gpu | None
    card: GpuReading
    ram_total: int
    ram_available: int
    """File cache counts as available."""
    worker_ram: int | None = None
    others: tuple["Reading", ...] = ()
    """Of the further cards of a split."""

    @property
    def each_card(self) -> tuple["Reading", ...]:
        return (self, *self.others)

    @property
    def ram_used(self) -> int:
        return self.ram_total - self.ram_available

    @property
    def gpu_memory_used(self) -> int | None:
        """Of the pools that `Gpu.memory_budget_bytes` measures."""
        return self.gpu.in_its_pools(self.card.vram_used, self.card.gtt_used) if self.gpu else self.card.vram_used

    def seen_by(self, build: str | None) -> "Reading":
        others = tuple(other.seen_by(build) for other in self.others)
        return replace(self, gpu=self.gpu.seen_by(build), others=others) if self.gpu else self


class Sensors:
    def __init__(self, gpu: Gpu | None, others: Sequence[Gpu] = ()) -> None:
        self._gpu, self._others = gpu, [Sensors(other) for other in others]
        self._card = _SOURCES[gpu.source](gpu) if gpu else None

    def read(self, worker_pid: int | None = None) -> Reading:
        ram = psutil.virtual_memory()
        card = self._card.read(worker_pid) if self._card else GpuReading()
        others = tuple(other.read(worker_pid) for other in self._others)
        return Reading(self._gpu, card, ram.total, ram.available, _resident_bytes(worker_pid), others)

    def holders(self) -> dict[str, int]:
        """GPU memory by program, as far as this user may see. Slow: it may look at every process."""
        held = {}
        for pid, amount in (self._card.processes() if self._card else {}).items():
            with suppress(psutil.Error):
                held[f"{psutil.Process(pid).name()} (process {pid})"] = amount
        return held


def _resident_bytes(pid: int | None) -> int | None:
    try:
        return int(psutil.Process(pid).memory_info().rss) if pid else None
    except psutil.Error:
        return None
