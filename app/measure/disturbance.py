"""Whether a timed run can be believed: what else went on around it, and whether its rate is possible."""

import ctypes
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

from redkiln.app.measure.telemetry import spilled_bytes
from redkiln.engine.api.events import Loaded
from redkiln.engine.common.units import MIB, size
from redkiln.engine.gguf.header import Header
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.hardware.sensors import Reading, Sensors
from redkiln.engine.memory.traffic import token_traffic

STALL_SHARE = 0.4
"""A run whose decode rate is under this share of its fellows' best has stalled."""
_LEAST_RAM, _LEAST_VRAM = 512 * MIB, 64 * MIB
_LARGEST_CACHE = 128 * MIB
_IDLE_PERCENT = 25
_SETTLING_S = 2.5  # a load sensor lags by up to a second
_SLEEP_S = 2.0
_GPU_RUN_THREADS = 2


@dataclass(frozen=True)
class Moment:
    wall_s: float
    awake_s: float
    others_cpu_s: float


def _awake_s() -> float:
    if sys.platform == "win32":  # there the monotonic clock runs on through a sleep
        ticks = ctypes.c_ulonglong()
        ctypes.windll.kernel32.QueryUnbiasedInterruptTime(ctypes.byref(ticks))
        return ticks.value / 1e7
    return time.monotonic()


class DisturbanceMonitor:
    """Each check returns a sentence on what is wrong, or None."""

    def __init__(self, header: Header, gpu: Gpu | None) -> None:
        self._gpu, self._sensors = gpu, Sensors(gpu)
        self._weight_bytes = token_traffic(header).weight_bytes
        self._layers = header.hyperparameter("block_count", 0)
        logical = psutil.cpu_count() or 1
        self._cpus = list(range(logical)) if sys.platform == "darwin" else psutil.Process().cpu_affinity()
        self._cores = len(self._cpus) * (psutil.cpu_count(logical=False) or logical) / logical

    def now(self, worker_pid: int | None) -> Moment:
        times = psutil.cpu_times(percpu=True)
        busy = sum(
            getattr(times[cpu], kind, 0.0)
            for cpu in self._cpus
            if cpu < len(times)
            for kind in ("user", "nice", "system", "steal")
        )
        for pid in (None, worker_pid) if worker_pid else (None,):
            with suppress(psutil.Error):
                busy -= sum(psutil.Process(pid).cpu_times()[:2])
        return Moment(time.time(), _awake_s(), busy)

    def since(self, start: Moment, worker_pid: int | None, loaded: Loaded, decode_tps: float) -> str | None:
        end = self.now(worker_pid)
        return self.judge(start, end, self._sensors.read(worker_pid), loaded, decode_tps)

    def judge(self, start: Moment, end: Moment, reading: Reading, loaded: Loaded, decode_tps: float) -> str | None:
        elapsed_s, settings = end.awake_s - start.awake_s, loaded.settings
        if end.wall_s - start.wall_s - elapsed_s > _SLEEP_S:
            return "The machine slept."
        all_on_gpu = (settings.gpu_layers or 0) > self._layers
        spare_cores = max(self._cores - (_GPU_RUN_THREADS if all_on_gpu else settings.threads or 1), 0)
        # The kernel counts in ticks of 10 ms, so a very short run says little.
        others = (end.others_cpu_s - start.others_cpu_s - 0.03) / max(elapsed_s, 0.01)
        if others > 0.2 + 0.05 * self._cores + spare_cores / 2:
            return f"Other programs kept {others:.1f} CPU cores busy."
        if reading.ram_available < _LEAST_RAM:
            return f"Only {size(reading.ram_available)} of RAM was left."
        if not (gpu := self._gpu) or not settings.gpu_layers:
            return None
        build = "vulkan" if loaded.device.endswith("(Vulkan)") else None
        budget, used = gpu.seen_by(build).memory_budget_bytes, reading.seen_by(build).gpu_memory_used
        if budget and used and budget - used < _LEAST_VRAM:
            return "The GPU's memory was full."
        if loaded.memory_plan and (spilled := spilled_bytes(reading, loaded.memory_plan)):
            return f"About {size(spilled)} of the model had spilled from VRAM into RAM."
        gb_per_s = decode_tps * (self._weight_bytes - _LARGEST_CACHE) / 1e9
        if gpu.gb_per_s and all_on_gpu and gb_per_s > 1.1 * gpu.gb_per_s:
            return f"That rate would read {gb_per_s:,.0f} GB/s, and the card has {gpu.gb_per_s:,}: work was skipped."
        return None

    def card_in_use(self, loaded: Loaded) -> str | None:
        """Ask while our worker rests: no sensor tells our load from another program's."""
        deadline = time.monotonic() + _SETTLING_S
        while loaded.settings.gpu_layers and (load := self._sensors.read().card.load_percent or 0) > _IDLE_PERCENT:
            if time.monotonic() > deadline:
                return f"Another program kept the GPU {load:.0f}% busy."
            time.sleep(0.05)
        return None
