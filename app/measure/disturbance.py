"""Whether a timed run can be believed: what else went on around it, and whether its rate is possible."""

import ctypes
import sys
import time
from collections.abc import Sequence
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


@dataclass(frozen=True)
class Disturbance:
    cause: str
    is_outside_load: bool = False
    """The run was slowed, but is a true run of the model as it was loaded."""


def _awake_s() -> float:
    if sys.platform == "win32":  # there the monotonic clock runs on through a sleep
        ticks = ctypes.c_ulonglong()
        ctypes.windll.kernel32.QueryUnbiasedInterruptTime(ctypes.byref(ticks))
        return ticks.value / 1e7
    return time.monotonic()


class DisturbanceMonitor:
    def __init__(self, header: Header, gpus: Sequence[Gpu]) -> None:
        self._sensors = [Sensors(gpu) for gpu in gpus] or [Sensors(None)]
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

    def since(self, start: Moment, worker_pid: int | None, loaded: Loaded, decode_tps: float) -> Disturbance | None:
        end = self.now(worker_pid)
        return self.judge(start, end, [one.read(worker_pid) for one in self._sensors], loaded, decode_tps)

    def judge(
        self, start: Moment, end: Moment, readings: Sequence[Reading], loaded: Loaded, decode_tps: float
    ) -> Disturbance | None:
        elapsed_s = end.awake_s - start.awake_s
        if end.wall_s - start.wall_s - elapsed_s > _SLEEP_S:
            return Disturbance("The machine slept.")
        troubles = (_memory_trouble(reading, loaded) for reading in readings)
        if cause := next(filter(None, troubles), None) or self._impossible_rate(readings, loaded, decode_tps):
            return Disturbance(cause)
        threads = _GPU_RUN_THREADS if self._is_all_on_gpu(loaded) else loaded.settings.threads or 1
        # The kernel counts in ticks of 10 ms, so a very short run says little.
        others = (end.others_cpu_s - start.others_cpu_s - 0.03) / max(elapsed_s, 0.01)
        if others > 0.2 + 0.05 * self._cores + max(self._cores - threads, 0) / 2:
            return Disturbance(f"Other programs kept {others:.1f} CPU cores busy.", is_outside_load=True)
        return None

    def _is_all_on_gpu(self, loaded: Loaded) -> bool:
        return bool((loaded.settings.gpu_layers or 0) > self._layers)

    def _impossible_rate(self, readings: Sequence[Reading], loaded: Loaded, decode_tps: float) -> str | None:
        rated = [reading.gpu.gb_per_s if reading.gpu else None for reading in readings]
        if not all(rated) or loaded.settings.remote or not self._is_all_on_gpu(loaded):
            return None
        most = max(filter(None, rated))
        gb_per_s = decode_tps * (self._weight_bytes - len(rated) * _LARGEST_CACHE) / 1e9
        if gb_per_s > 1.1 * most:
            return f"That rate would read {gb_per_s:,.0f} GB/s, and the card has {most:,}: work was skipped."
        return None

    def card_in_use(self, loaded: Loaded) -> str | None:
        """Ask while our worker rests: no sensor tells our load from another program's."""
        deadline = time.monotonic() + _SETTLING_S
        while loaded.settings.gpu_layers and (load := self._highest_load()) > _IDLE_PERCENT:
            if time.monotonic() > deadline:
                return f"Another program kept the GPU {load:.0f}% busy."
            time.sleep(0.05)
        return None

    def _highest_load(self) -> float:
        return max(one.read().card.load_percent or 0 for one in self._sensors)


def _memory_trouble(reading: Reading, loaded: Loaded) -> str | None:
    if reading.ram_available < _LEAST_RAM:
        return f"Only {size(reading.ram_available)} of RAM was left."
    if not (gpu := reading.gpu) or not loaded.settings.gpu_layers:
        return None
    build = "vulkan" if loaded.device.endswith("(Vulkan)") else None
    budget, used = gpu.seen_by(build).memory_budget_bytes, reading.seen_by(build).gpu_memory_used
    if budget and used and budget - used < _LEAST_VRAM:
        return "The GPU's memory was full."
    if loaded.memory_plan and (spilled := spilled_bytes(reading, loaded.memory_plan)):
        return f"About {size(spilled)} of the model had spilled from VRAM into RAM."
    return None
