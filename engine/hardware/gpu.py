"""What we know of a card, and what its sensors say."""

from typing import Literal

import msgspec

from redkiln.engine.common.units import GIB
from redkiln.presets.devices import known_devices

AMD_VENDOR = 0x1002


class Gpu(msgspec.Struct, frozen=True, kw_only=True):
    """None is what the system does not tell."""

    name: str
    source: Literal["sysfs", "dxgi", "nvml"]
    handle: str
    """How `source` knows the card: its folder, LUID or UUID."""
    gfx: str | None = None
    pci: str | None = None
    integrated: bool = False
    vram_bytes: int | None = None
    least_vram_bytes: int | None = None
    """Where `vram_bytes` is unknown: that of the smallest card that it may be. To plan with, never to show."""
    visible_vram_bytes: int | None = None
    """What the CPU can address of it."""
    gtt_bytes: int | None = None
    pools_add_up: bool = False
    """An APU's carve-out and GTT serve together: on Windows, and through Vulkan. ROCm on Linux takes the larger."""
    compute_units: int | None = None
    l2_mib: int | None = None
    gb_per_s: int | None = None
    """The rated bandwidth of its memory."""
    driver: str | None = None
    rocm_index: int | None = None
    """Its place among the cards that ROCm lists."""

    @property
    def is_radeon(self) -> bool:
        return self.source != "nvml"

    @property
    def lacks_resizable_bar(self) -> bool:
        visible, whole = self.visible_vram_bytes, self.vram_bytes
        return bool(not self.integrated and visible and whole and visible < whole // 2)

    @property
    def uses_system_ram(self) -> bool:
        """Whether it allocates from GTT, which is ordinary RAM."""
        return self.integrated and (self.gtt_bytes or 0) > (0 if self.pools_add_up else self.vram_bytes or 0)

    def in_its_pools(self, vram: int | None, gtt: int | None) -> int | None:
        """Of two amounts, what lies in the pools that it allocates from."""
        if not self.uses_system_ram:
            return vram
        return gtt + (vram or 0) if self.pools_add_up and gtt is not None else gtt

    @property
    def memory_budget_bytes(self) -> int | None:
        return self.in_its_pools(self.vram_bytes, self.gtt_bytes)

    def seen_by(self, build: str | None) -> "Gpu":
        """As a runtime of that build can use it. Detection gives what holds for all of them."""
        is_vulkan = (build or "").lower() == "vulkan"
        return msgspec.structs.replace(self, pools_add_up=True) if self.integrated and is_vulkan else self


class GpuReading(msgspec.Struct, frozen=True, kw_only=True):
    """None is a sensor that is missing, never a zero."""

    asleep: bool = False
    vram_used: int | None = None
    gtt_used: int | None = None
    worker_vram: int | None = None
    worker_gtt: int | None = None
    load_percent: float | None = None
    power_watts: float | None = None
    temperature_celsius: float | None = None
    core_mhz: float | None = None
    memory_mhz: float | None = None


def name_radeon(found: Gpu, device_id: int, revision: int | None) -> Gpu:
    """Fill `found` from the table of known cards. What the system reported wins, but for the name."""
    family = [device for device in known_devices() if device.id == device_id]
    if not family:
        return found
    matches = [
        device
        for device in family
        if (revision is None or not device.revisions or revision in device.revisions)
        and (not found.compute_units or device.compute_units in (None, found.compute_units))
        and (not found.vram_bytes or device.vram_gib in (None, round(found.vram_bytes / GIB)))
    ]
    found = msgspec.structs.replace(found, gfx=found.gfx or family[0].gfx, integrated=family[0].integrated)
    if not matches:
        return found
    best, *others = matches
    # With no revision to tell them apart, say so rather than pick one.
    doubt = f" (or {', '.join(other.name.removeprefix('Radeon ') for other in others)})" if others else ""
    sizes = [(device.vram_gib or 0) * GIB or None for device in matches]
    return msgspec.structs.replace(
        found,
        name=best.name + doubt,
        vram_bytes=found.vram_bytes or _agreed(sizes),
        least_vram_bytes=min(filter(None, sizes), default=None),
        compute_units=found.compute_units or _agreed([device.compute_units for device in matches]),
        l2_mib=found.l2_mib or _agreed([device.l2_mib for device in matches]),
        gb_per_s=_agreed([device.gb_per_s for device in matches]),
    )


def _agreed(values: list[int | None]) -> int | None:
    """A figure from the table is a fact only if it holds for each card that this may be."""
    return values[0] if len(set(values)) == 1 else None
