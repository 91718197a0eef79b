"""Find this machine's cards and choose one."""

import os
import sys
from collections.abc import Sequence

from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.hardware import amdgpu, dxgi, nvidia
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.hardware.masks import vulkan_index
from redkiln.engine.hardware.sysfs import is_replay, sysfs_root

NO_GPU = ("none", "cpu")


def detect_gpus() -> list[Gpu]:
    if is_replay():
        if not sysfs_root().is_dir():
            raise RedkilnError(f"REDKILN_SYSFS names {os.environ['REDKILN_SYSFS']}, which is not a folder.")
        return amdgpu.detect()
    radeons = dxgi.detect() if sys.platform == "win32" else amdgpu.detect()
    return radeons + nvidia.detect()


def select_gpus(gpus: Sequence[Gpu], wanted: str | None) -> tuple[Gpu, ...]:
    """`wanted` is the `gpu` setting, which may name several with commas between."""
    if wanted is None or "," not in wanted:
        return tuple(filter(None, [_select_one(gpus, wanted)]))
    named = [_select_one(gpus, one.strip() or "none") for one in wanted.split(",")]
    if len(cards := tuple(dict.fromkeys(filter(None, named)))) < len(named):
        raise RedkilnError(f"The setting gpu={wanted} does not name different cards.", "Give their numbers, as in 0,1.")
    return cards


def select_gpu(gpus: Sequence[Gpu], wanted: str | None) -> Gpu | None:
    """Of several, the first."""
    return next(iter(select_gpus(gpus, wanted)), None)


def _select_one(gpus: Sequence[Gpu], wanted: str | None) -> Gpu | None:
    """By a number from `doctor`, a PCI address or part of a name."""
    if wanted is None:
        return max(
            gpus,
            key=lambda gpu: (not gpu.integrated, gpu.memory_budget_bytes or gpu.least_vram_bytes or 0),
            default=None,
        )
    if wanted in NO_GPU or vulkan_index(wanted) is not None:
        return None
    matches = [gpu for index, gpu in enumerate(gpus) if wanted in (str(index), gpu.pci, (gpu.pci or "")[5:])]
    if len(wanted) > 1:
        matches = matches or [gpu for gpu in gpus if wanted in f"{gpu.name} {gpu.gfx}".lower()]
    if len(matches) != 1:
        choices = [f"{index} ({gpu.name})" for index, gpu in enumerate(gpus)]
        cause = f"The setting gpu={wanted} matches {'several cards' if matches else 'no card here'}."
        raise RedkilnError(cause, f"Use one of: {', '.join([*choices, 'none', 'auto'])}.")
    return matches[0]
