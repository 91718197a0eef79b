"""The GPUs that this build of llama.cpp can use."""

import ctypes
from dataclasses import dataclass

from redkiln.engine.llamacpp.library import ggml_function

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
