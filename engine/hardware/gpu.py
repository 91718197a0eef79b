"""What we know of a card, and what its sensors say."""

from typing import Literal

import msgspec

from redkiln.engine.units import GIB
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
    gtt_bytes: int | None = None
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
    def uses_system_ram(self) -> bool:
        """An APU allocates from the larger of its carve-out and GTT, and GTT is ordinary RAM."""
        return self.integrated and (self.gtt_bytes or 0) > (self.vram_bytes or 0)

    @property
    def memory_budget_bytes(self) -> int | None:
        return self.gtt_bytes if self.uses_system_ram else self.vram_bytes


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
        and found.compute_units in (None, device.compute_units)
        and (not found.vram_bytes or device.vram_gib in (None, round(found.vram_bytes / GIB)))
    ]
    found = msgspec.structs.replace(found, gfx=found.gfx or family[0].gfx, integrated=family[0].integrated)
    if not matches:
        return found
    best, *others = matches
    # With no revision to tell them apart, say so rather than pick one.
    doubt = f" (or {', '.join(other.name.removeprefix('Radeon ') for other in others)})" if others else ""
    return msgspec.structs.replace(
        found,
        name=best.name + doubt,
        vram_bytes=found.vram_bytes or min(device.vram_gib or 0 for device in matches) * GIB or None,
        compute_units=found.compute_units or (None if others else best.compute_units),
        l2_mib=found.l2_mib or best.l2_mib,
        gb_per_s=max(device.gb_per_s or 0 for device in matches) or None,
    )
