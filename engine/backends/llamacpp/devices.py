"""The GPUs that this build of llama.cpp can use."""

import ctypes
import re
from dataclasses import dataclass

from redkiln.engine.backends.llamacpp.library import ggml_function
from redkiln.engine.hardware.gpu import Gpu

_TYPE_CPU, _TYPE_GPU, _TYPE_INTEGRATED_GPU = 0, 1, 2


class _Properties(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("description", ctypes.c_char_p),
        ("memory_free", ctypes.c_size_t),
        ("memory_total", ctypes.c_size_t),
        ("type", ctypes.c_int),
        ("device_id", ctypes.c_char_p),
        ("capabilities", ctypes.c_bool * 64),  # more than ggml has: it fills what it knows
    )


@dataclass(frozen=True)
class Device:
    handle: int
    api: str
    description: str
    pci: str | None
    integrated: bool
    free_bytes: int = 0

    @property
    def is_remote(self) -> bool:
        return self.api == "RPC"

    @property
    def title(self) -> str:
        return self.description if self.is_remote or self.api == "CPU" else f"{self.description} ({self.api})"


def gpu_devices() -> list[Device]:
    count = ggml_function("ggml_backend_dev_count", ctypes.c_size_t)
    get = ggml_function("ggml_backend_dev_get", ctypes.c_void_p, ctypes.c_size_t)
    kind = ggml_function("ggml_backend_dev_type", ctypes.c_int, ctypes.c_void_p)
    return [described(one) for one in map(get, range(count())) if kind(one) in (_TYPE_GPU, _TYPE_INTEGRATED_GPU)]


def cpu_device() -> Device:
    return described(ggml_function("ggml_backend_dev_by_type", ctypes.c_void_p, ctypes.c_int)(_TYPE_CPU))


def described(handle: int) -> Device:
    found = _Properties()
    ggml_function("ggml_backend_dev_get_props", None, ctypes.c_void_p, ctypes.POINTER(_Properties))(handle, found)
    api, pci = found.name.decode().rstrip("0123456789"), found.device_id.decode() if found.device_id else None
    return Device(handle, api, found.description.decode(), pci, found.type == _TYPE_INTEGRATED_GPU, found.memory_free)


def device_of(gpu: Gpu, devices: list[Device]) -> Device | None:
    """Each API numbers cards its own way. Where a driver tells no PCI address, as on Windows, the name has to do."""
    placed = [device for device in devices if device.pci and device.pci == gpu.pci]
    unplaced = [device for device in devices if not (device.pci and gpu.pci)]
    named = [device for device in unplaced if _words(gpu.name) <= _words(device.description)]
    alike = [
        device
        for device in unplaced
        if device.integrated == gpu.integrated and bool({"amd", "radeon"} & _words(device.description)) == gpu.is_radeon
    ]
    # The shortest name: an RX 9070 is not the RX 9070 XT beside it.
    return next(iter(placed or sorted(named, key=lambda device: len(device.description)) or alike), None)


def _words(name: str) -> set[str]:
    return set(re.findall(r"\w+", name.lower()))
