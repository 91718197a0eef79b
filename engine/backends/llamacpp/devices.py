"""The GPUs that this build of llama.cpp can use."""

import ctypes
import re
from dataclasses import dataclass

from redkiln.engine.backends.llamacpp.library import ggml_function
from redkiln.engine.hardware.gpu import Gpu

_TYPE_GPU, _TYPE_INTEGRATED_GPU = 1, 2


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


def gpu_devices() -> list[Device]:
    count = ggml_function("ggml_backend_dev_count", ctypes.c_size_t)
    get = ggml_function("ggml_backend_dev_get", ctypes.c_void_p, ctypes.c_size_t)
    get_properties = ggml_function("ggml_backend_dev_get_props", None, ctypes.c_void_p, ctypes.POINTER(_Properties))
    devices = []
    for handle in map(get, range(count())):
        found = _Properties()
        get_properties(handle, found)
        if found.type in (_TYPE_GPU, _TYPE_INTEGRATED_GPU):
            api = found.name.decode().rstrip("0123456789")
            pci = found.device_id.decode() if found.device_id else None
            devices.append(Device(handle, api, found.description.decode(), pci, found.type == _TYPE_INTEGRATED_GPU))
    return devices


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
