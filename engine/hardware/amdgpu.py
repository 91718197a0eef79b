"""Radeons on Linux, from sysfs and KFD. No ROCm tool is needed, and `HSA_OVERRIDE_GFX_VERSION` changes neither."""

import platform
import re
from pathlib import Path

from redkiln.engine.hardware.gpu import AMD_VENDOR, Gpu, GpuReading, name_radeon
from redkiln.engine.hardware.sysfs import is_replay, numbered, read_number, read_pairs, read_text, sysfs_root

_UNITS = {"": 1, "KiB": 2**10, "MiB": 2**20}
_DEVICE_FILES = Path("/dev/dri")


def card_folders() -> list[Path]:
    root = sysfs_root()
    return numbered(root / "class/drm", "card") or numbered(root, "card")


def kfd_node_folders() -> list[Path]:
    root = sysfs_root()
    return numbered(root / "class/kfd/kfd/topology/nodes") or numbered(root / "kfd/topology/nodes")


def detect() -> list[Gpu]:
    nodes = _kfd_gpus()
    devices = [card / "device" for card in card_folders()]
    here = [one for one in devices if all(_is_passed_in(node.name) for node in numbered(one / "drm", "renderD"))]
    return [gpu for device in here if (gpu := _describe(device, nodes))]


def _is_passed_in(render_node: str) -> bool:
    """A container's /sys has all of the host's cards. ROCm neither lists nor counts one without its device file."""
    return is_replay() or (_DEVICE_FILES / render_node).exists()


def _kfd_gpus() -> dict[str, dict[str, int]]:
    """KFD's properties by PCI address, in ROCm's order."""
    nodes = {}
    for folder in kfd_node_folders():
        node = {key: int(value) for key, value in read_pairs(folder / "properties", " ").items() if value.isdigit()}
        if node.get("gfx_target_version") and _is_passed_in(f"renderD{node.get('drm_render_minor')}"):
            caches = (read_pairs(cache / "properties", " ") for cache in numbered(folder / "caches"))
            node["l2_kib"] = next((int(cache["size"]) for cache in caches if cache.get("level") == "2"), 0)
            place = node.get("location_id", 0)
            nodes[f"{node.get('domain', 0):04x}:{place >> 8:02x}:{place >> 3 & 31:02x}.{place & 7}"] = node
    return nodes


def _describe(device: Path, nodes: dict[str, dict[str, int]]) -> Gpu | None:
    uevent = read_pairs(device / "uevent", "=")
    ids = re.fullmatch(r"(\w{4}):(\w{4})", uevent.get("PCI_ID", ""))
    vendor = int(ids[1], 16) if ids else read_number(device / "vendor", 16)
    device_id = (int(ids[2], 16) if ids else read_number(device / "device", 16)) or 0
    if vendor != AMD_VENDOR:
        return None
    pci = uevent.get("PCI_SLOT_NAME")
    node = nodes.get(pci or "", {})
    version = node.get("gfx_target_version")
    found = Gpu(
        name=f"Radeon (device {device_id:04X})",
        source="sysfs",
        handle=str(device),
        gfx=f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else None,
        pci=pci,
        # For a card that is not in our table: only APUs have a northbridge voltage.
        integrated=any(read_text(folder / "in1_label") == "vddnb" for folder in numbered(device / "hwmon", "hwmon")),
        vram_bytes=read_number(device / "mem_info_vram_total"),
        visible_vram_bytes=read_number(device / "mem_info_vis_vram_total"),
        gtt_bytes=read_number(device / "mem_info_gtt_total"),
        compute_units=node.get("simd_count", 0) // (node.get("simd_per_cu") or 1) or None,
        l2_mib=node.get("l2_kib", 0) // 1024 or None,
        driver=f"amdgpu on Linux {platform.release()}",
        rocm_index=list(nodes).index(pci) if pci in nodes else None,
    )
    return name_radeon(found, device_id, read_number(device / "revision", 16))


class Sensors:
    def __init__(self, gpu: Gpu) -> None:
        self._pci = gpu.pci
        self._device = Path(gpu.handle)
        self._hwmon = next(iter(numbered(self._device / "hwmon", "hwmon")), self._device / "hwmon")

    def read(self, worker_pid: int | None) -> GpuReading:
        # On some kernels, reading a sensor wakes the card.
        if read_text(self._device / "power/runtime_status") in ("suspended", "suspending"):
            return GpuReading(asleep=True)
        owned = process_memory(Path(f"/proc/{worker_pid}"), self._pci) if worker_pid and not is_replay() else {}
        power = self._scaled("power1_average", 1e6)
        return GpuReading(
            vram_used=read_number(self._device / "mem_info_vram_used"),
            gtt_used=read_number(self._device / "mem_info_gtt_used"),
            worker_vram=owned.get("vram"),
            worker_gtt=owned.get("gtt"),
            load_percent=read_number(self._device / "gpu_busy_percent"),
            power_watts=self._scaled("power1_input", 1e6) if power is None else power,
            temperature_celsius=self._scaled("temp1_input", 1e3),
            core_mhz=self._scaled("freq1_input", 1e6),
            memory_mhz=self._scaled("freq2_input", 1e6),
        )

    def processes(self) -> dict[int, int]:
        """GPU memory by process id."""
        processes = [] if is_replay() else numbered(Path("/proc"))
        held = {int(process.name): sum(process_memory(process, self._pci).values()) for process in processes}
        return {pid: amount for pid, amount in held.items() if amount}

    def _scaled(self, name: str, per_unit: float) -> float | None:
        number = read_number(self._hwmon / name)
        return None if number is None else number / per_unit


def process_memory(process: Path, pci: str | None) -> dict[str, int]:
    """Bytes of "vram" and "gtt" that the process at /proc/PID holds on one card."""
    # One client shows up under every descriptor that was duplicated from it.
    clients = {
        info.get("drm-client-id"): info
        for entry in numbered(process / "fdinfo")
        if "drm-pdev" in (info := read_pairs(entry, ":")) and info["drm-pdev"] == pci
    }
    totals: dict[str, int] = {}
    for info in clients.values():
        for pool in ("vram", "gtt"):
            amount = info.get(f"drm-resident-{pool}") or info.get(f"drm-memory-{pool}", "")
            if match := re.fullmatch(r"(\d+) ?(|KiB|MiB)", amount):
                totals[pool] = totals.get(pool, 0) + int(match[1]) * _UNITS[match[2]]
    return totals
