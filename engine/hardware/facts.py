"""What the doctor needs to know of a machine beyond its cards. None of it is private, so a report can hold it."""

import os
import platform
import sys
from pathlib import Path

import msgspec
import psutil

from redkiln.engine.common.storage import read_record
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.hardware.masks import OVERRIDE
from redkiln.engine.hardware.prerequisites import missing_prerequisites
from redkiln.engine.hardware.sensors import Sensors
from redkiln.engine.hardware.sysfs import is_replay, sysfs_root

FACTS_FILE = "facts.json"
_FORMAT_VERSION = 1


class Facts(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = _FORMAT_VERSION
    system: str
    kernel: str
    ram_bytes: int
    gfx_override: str | None = None
    denied_devices: tuple[str, ...] = ()
    has_c_compiler: bool = True
    torch_build: str | None = None
    """Of the torch that the Triton engine would use: `rocm`, `cuda` or `cpu`."""
    has_gpu_llamacpp: bool = False
    other_vram_bytes: int | None = None
    """What other programs hold of the selected card."""
    dropped_masks: tuple[str, ...] = ()
    """Names only: a value may be a card's unique id."""
    is_wsl: bool = False
    missing: tuple[str, ...] = ()
    """Of the prerequisites in presets/runtimes.toml."""


def is_wsl() -> bool:
    return sys.platform == "linux" and "microsoft" in platform.release().lower()


def gather_facts(
    gpu: Gpu | None, torch_build: str | None, has_gpu_llamacpp: bool, dropped_masks: tuple[str, ...] = ()
) -> Facts:
    """This machine's, or those that a replayed report holds."""
    if is_replay() and (sysfs_root() / FACTS_FILE).exists():
        return read_record(sysfs_root() / FACTS_FILE, Facts, _FORMAT_VERSION)
    devices = [] if is_replay() else [*Path("/dev").glob("kfd"), *sorted(Path("/dev/dri").glob("renderD*"))]
    missing = missing_prerequisites()
    return Facts(
        system=sys.platform,
        kernel=platform.release().partition("-")[0].partition("+")[0],  # a local suffix can name its builder
        ram_bytes=psutil.virtual_memory().total,
        gfx_override=os.environ.get(OVERRIDE),
        denied_devices=tuple(str(device) for device in devices if not os.access(device, os.R_OK | os.W_OK)),
        has_c_compiler={"c-compiler", "build-tools"}.isdisjoint(missing),
        torch_build=torch_build,
        has_gpu_llamacpp=has_gpu_llamacpp,
        other_vram_bytes=Sensors(gpu).read().gpu_memory_used,
        dropped_masks=dropped_masks,
        is_wsl=is_wsl(),
        missing=missing,
    )
