"""NVIDIA cards through NVML. They run the same engine, which is how it is measured with no Radeon."""

from collections.abc import Callable
from typing import Any

import pynvml

from redkiln.engine.hardware.gpu import Gpu, GpuReading


def detect() -> list[Gpu]:
    try:
        pynvml.nvmlInit()
        return [_describe(pynvml.nvmlDeviceGetHandleByIndex(index)) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:  # no NVIDIA driver: the usual case
        return []


def _describe(card: Any) -> Gpu:
    place = pynvml.nvmlDeviceGetPciInfo(card)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(card)
    return Gpu(
        name=pynvml.nvmlDeviceGetName(card),
        source="nvml",
        handle=pynvml.nvmlDeviceGetUUID(card),
        gfx=f"sm_{major}{minor}",
        pci=f"{place.domain:04x}:{place.bus:02x}:{place.device:02x}.0",
        vram_bytes=pynvml.nvmlDeviceGetMemoryInfo(card).total,
        gb_per_s=_if_supported(lambda: _rated_gb_per_s(card)),
        driver=pynvml.nvmlSystemGetDriverVersion(),
    )


def _rated_gb_per_s(card: Any) -> int:
    transfers_per_us = 2 * pynvml.nvmlDeviceGetMaxClockInfo(card, pynvml.NVML_CLOCK_MEM)
    return int(transfers_per_us * pynvml.nvmlDeviceGetMemoryBusWidth(card) // 8 // 1000)


def _if_supported(query: Callable[[], Any]) -> Any:
    try:
        return query()
    except pynvml.NVMLError:
        return None


class Sensors:
    def __init__(self, gpu: Gpu) -> None:
        pynvml.nvmlInit()
        self._card = pynvml.nvmlDeviceGetHandleByUUID(gpu.handle)

    def read(self, worker_pid: int | None) -> GpuReading:
        card = self._card
        return GpuReading(
            # The first version of this call counts the driver's own reserve as used.
            vram_used=_if_supported(lambda: pynvml.nvmlDeviceGetMemoryInfo(card, pynvml.nvmlMemory_v2).used),
            worker_vram=self.processes().get(worker_pid) if worker_pid else None,
            load_percent=_if_supported(lambda: pynvml.nvmlDeviceGetUtilizationRates(card).gpu),
            power_watts=_if_supported(lambda: pynvml.nvmlDeviceGetPowerUsage(card) / 1000),
            temperature_celsius=_if_supported(lambda: pynvml.nvmlDeviceGetTemperature(card, 0)),
            core_mhz=_if_supported(lambda: pynvml.nvmlDeviceGetClockInfo(card, pynvml.NVML_CLOCK_SM)),
            memory_mhz=_if_supported(lambda: pynvml.nvmlDeviceGetClockInfo(card, pynvml.NVML_CLOCK_MEM)),
        )

    def processes(self) -> dict[int, int]:
        """VRAM bytes by process id."""
        running = _if_supported(lambda: pynvml.nvmlDeviceGetComputeRunningProcesses(self._card)) or ()
        return {process.pid: process.usedGpuMemory for process in running if process.usedGpuMemory}
