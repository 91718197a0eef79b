"""Radeons on Windows, through DXGI. The PCI address comes from the kernel's graphics interface, D3DKMT."""

import ctypes
import re
import uuid
from collections.abc import Iterator
from ctypes import c_int32, c_size_t, c_uint16, c_uint32, c_void_p
from typing import Any

from redkiln.engine.common.units import GIB
from redkiln.engine.hardware.gpu import AMD_VENDOR, Gpu, name_radeon

_FACTORY_1 = uuid.UUID("770aae78-f26f-4dba-a829-253c83d1b387")
_DXGI_DEVICE = uuid.UUID("54ec77fa-1377-44e6-8c32-88fd5f44c84c")
# Places in the COM method tables of IDXGIFactory1 and IDXGIAdapter1.
_RELEASE, _CHECK_INTERFACE_SUPPORT, _GET_DESC_1, _ENUM_ADAPTERS_1 = 2, 9, 10, 12
_QUERY_ADAPTER_ADDRESS = 6
_APU_NAME = re.compile(r"Radeon\S* (\d{3}M\b|(\d{4}S |(RX )?Vega \d+ )?Graphics)")
_CARD_NAME = re.compile(r"\b(RX|Pro|FirePro)\b", re.IGNORECASE)


class Luid(ctypes.Structure):
    _fields_ = (("low", c_uint32), ("high", c_uint32))


class AdapterDescription(ctypes.Structure):
    _fields_ = (
        ("name", c_uint16 * 128),
        *((field, c_uint32) for field in ("vendor", "device", "subsystem", "revision")),
        *((field, c_size_t) for field in ("dedicated_video", "dedicated_system", "shared_system")),
        ("luid", Luid),
        ("flags", c_uint32),
    )


class OpenAdapter(ctypes.Structure):
    _fields_ = (("luid", Luid), ("handle", c_uint32))


class AdapterQuery(ctypes.Structure):
    _fields_ = (("handle", c_uint32), ("kind", c_uint32), ("data", c_void_p), ("size", c_uint32))


def system_library(name: str) -> Any:
    search_system32_only = 0x800
    return getattr(ctypes, "WinDLL")(name, winmode=search_system32_only)  # noqa: B009  (mypy on Linux lacks it)


def _call(interface: c_void_p, place: int, *arguments: Any) -> int:
    """Call a COM method. 64-bit Windows has one calling convention, and passes any argument in a register."""
    table = ctypes.cast(interface, ctypes.POINTER(ctypes.POINTER(c_void_p))).contents
    return int(ctypes.CFUNCTYPE(c_int32, c_void_p, *[c_void_p] * len(arguments))(table[place])(interface, *arguments))


def _adapters() -> Iterator[c_void_p]:
    factory = c_void_p()
    if system_library("dxgi.dll").CreateDXGIFactory1(_FACTORY_1.bytes_le, ctypes.pointer(factory)):
        return
    try:
        index, adapter = 0, c_void_p()
        while not _call(factory, _ENUM_ADAPTERS_1, index, ctypes.byref(adapter)):
            yield adapter
            _call(adapter, _RELEASE)
            index += 1
    finally:
        _call(factory, _RELEASE)


def detect() -> list[Gpu]:
    found: dict[str, Gpu] = {}
    for adapter in _adapters():
        description = AdapterDescription()
        if not _call(adapter, _GET_DESC_1, ctypes.byref(description)) and description.vendor == AMD_VENDOR:
            gpu = _describe(adapter, description)
            # A card is listed once more for each remote or virtual display that it draws.
            found.setdefault(gpu.pci or gpu.handle, gpu)
    return list(found.values())


def _describe(adapter: c_void_p, description: AdapterDescription) -> Gpu:
    version = (c_uint16 * 4)()
    has_version = not _call(adapter, _CHECK_INTERFACE_SUPPORT, _DXGI_DEVICE.bytes_le, ctypes.byref(version))
    name = bytes(description.name).decode("utf-16-le", "replace").partition("\0")[0].removeprefix("AMD ")
    found = Gpu(
        name=name,
        source="dxgi",
        handle=f"luid_0x{description.luid.high:08x}_0x{description.luid.low:08x}",
        pci=_pci_address(description.luid),
        # For a card that is not in our table. An APU's carve-out can be of any size.
        integrated=bool(
            _APU_NAME.match(name) or (description.dedicated_video <= 2 * GIB and not _CARD_NAME.search(name))
        ),
        vram_bytes=description.dedicated_video,
        gtt_bytes=description.shared_system,
        pools_add_up=True,
        driver=".".join(map(str, reversed(version))) if has_version else None,
    )
    return name_radeon(found, description.device, description.revision)


def _pci_address(luid: Luid) -> str | None:
    kernel, opened, address = system_library("gdi32.dll"), OpenAdapter(luid), (c_uint32 * 3)()
    if kernel.D3DKMTOpenAdapterFromLuid(ctypes.pointer(opened)):
        return None
    query = AdapterQuery(opened.handle, _QUERY_ADAPTER_ADDRESS, ctypes.addressof(address), ctypes.sizeof(address))
    failed = kernel.D3DKMTQueryAdapterInfo(ctypes.pointer(query))
    kernel.D3DKMTCloseAdapter(ctypes.pointer(c_uint32(opened.handle)))
    bus, device, function = address
    return None if failed or bus > 0xFF else f"0000:{bus:02x}:{device:02x}.{function}"
