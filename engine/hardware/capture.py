"""A copy of the few sysfs files that redkiln reads, which `REDKILN_SYSFS` replays.

Files and keys are copied by name, so serial numbers and unique ids cannot slip in.
"""

from collections.abc import Iterator
from pathlib import Path

from redkiln.engine.hardware.amdgpu import card_folders, kfd_node_folders
from redkiln.engine.hardware.sysfs import numbered, read_pairs, read_text

_IDENTITY = ("vendor", "device", "revision", "power/runtime_status", "fw_version/mes_fw_version")
_TOTALS = ("mem_info_vram_total", "mem_info_gtt_total", "mem_info_vis_vram_total")
_USAGE = ("mem_info_vram_used", "mem_info_gtt_used", "gpu_busy_percent")
_HWMON = ("power1_average", "power1_input", "temp1_input", "freq1_input", "freq2_input")
_NODE_KEYS = ("gfx_target_version", "simd_count", "simd_per_cu", "location_id", "domain")


def captured_files() -> Iterator[tuple[str, str]]:
    """Each file's path below the sysfs root, and its text."""
    for card in card_folders():
        device, place = card / "device", f"class/drm/{card.name}/device"
        awake = not read_text(device / "power/runtime_status").startswith("suspend")
        names = [*_IDENTITY, *_TOTALS, *(_USAGE if awake else ())]
        for hwmon in numbered(device / "hwmon", "hwmon"):
            names += [f"hwmon/{hwmon.name}/{name}" for name in ("in1_label", *(_HWMON if awake else ()))]
        yield from ((f"{place}/{name}", text) for name in names if (text := read_text(device / name)))
        yield f"{place}/uevent", _only(device / "uevent", "=", ("DRIVER", "PCI_ID", "PCI_SLOT_NAME"))
    for node in kfd_node_folders():
        place = f"class/kfd/kfd/topology/nodes/{node.name}"
        yield f"{place}/properties", _only(node / "properties", " ", _NODE_KEYS)
        for cache in numbered(node / "caches"):
            if read_pairs(cache / "properties", " ").get("level") == "2":
                yield f"{place}/caches/{cache.name}/properties", _only(cache / "properties", " ", ("level", "size"))
                break


def _only(path: Path, separator: str, keys: tuple[str, ...]) -> str:
    return "\n".join(f"{key}{separator}{value}" for key, value in read_pairs(path, separator).items() if key in keys)
