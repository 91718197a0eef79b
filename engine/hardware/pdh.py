"""A card's memory and load on Windows, from performance counters. Its other sensors need AMD's own library."""

import ctypes
import weakref
from collections import Counter
from ctypes import c_double, c_uint32, c_void_p, c_wchar_p

from redkiln.engine.hardware import dxgi
from redkiln.engine.hardware.gpu import Gpu, GpuReading

DEDICATED, SHARED = (rf"\GPU Adapter Memory(*)\{pool} Usage" for pool in ("Dedicated", "Shared"))
PROCESS_DEDICATED, PROCESS_SHARED = (rf"\GPU Process Memory(*)\{pool} Usage" for pool in ("Dedicated", "Shared"))
LOAD = r"\GPU Engine(*)\Utilization Percentage"
_AS_DOUBLE = 0x200
_VALID_STATUSES = (0, 1)


class CounterItem(ctypes.Structure):
    _fields_ = (("name", c_wchar_p), ("status", c_uint32), ("value", c_double))


class Sensors:
    def __init__(self, gpu: Gpu) -> None:
        self._luid = gpu.handle
        self._pdh = dxgi.system_library("pdh.dll")
        self._query = c_void_p()
        self._counters: dict[str, c_void_p] = {}
        if self._pdh.PdhOpenQueryW(None, None, ctypes.pointer(self._query)):
            return
        weakref.finalize(self, self._pdh.PdhCloseQuery, self._query)
        for path in (DEDICATED, SHARED, PROCESS_DEDICATED, PROCESS_SHARED, LOAD):
            counter = c_void_p()
            # Counter names are translated in other languages' Windows, except through this call.
            if not self._pdh.PdhAddEnglishCounterW(self._query, path, None, ctypes.pointer(counter)):
                self._counters[path] = counter
        self._pdh.PdhCollectQueryData(self._query)  # load is a difference between two samples

    def read(self, worker_pid: int | None) -> GpuReading:
        if not self._counters or self._pdh.PdhCollectQueryData(self._query):
            return GpuReading()
        engines: Counter[str] = Counter()
        for name, share in self._values(LOAD).items():
            engines[name.partition("_eng_")[2]] += round(share)
        return GpuReading(
            vram_used=self._total(DEDICATED),
            gtt_used=self._total(SHARED),
            worker_vram=self._total(PROCESS_DEDICATED, f"pid_{worker_pid}_") if worker_pid else None,
            worker_gtt=self._total(PROCESS_SHARED, f"pid_{worker_pid}_") if worker_pid else None,
            load_percent=min(max(engines.values()), 100) if engines else None,  # the busiest, as Task Manager shows
        )

    def processes(self) -> dict[int, int]:
        """VRAM bytes by process id."""
        return {int(name.split("_")[1]): int(used) for name, used in self._values(PROCESS_DEDICATED).items()}

    def _total(self, path: str, prefix: str = "") -> int | None:
        amounts = [amount for name, amount in self._values(path).items() if name.startswith(prefix)]
        return int(sum(amounts)) if amounts else None

    def _values(self, path: str) -> dict[str, float]:
        """This card's instances of a counter."""
        if path not in self._counters:
            return {}
        size, count = c_uint32(), c_uint32()
        arguments = self._counters[path], _AS_DOUBLE, ctypes.pointer(size), ctypes.pointer(count)
        self._pdh.PdhGetFormattedCounterArrayW(*arguments, None)  # asks for the size
        buffer = ctypes.create_string_buffer(size.value)
        if not size.value or self._pdh.PdhGetFormattedCounterArrayW(*arguments, buffer):
            return {}
        items = (CounterItem * count.value).from_buffer(buffer)
        values = {item.name.lower(): item.value for item in items if item.status in _VALID_STATUSES}
        return {name: value for name, value in values.items() if self._luid in name}
