"""Where a model will run: the card, and the preset that goes with it."""

import os
from dataclasses import dataclass

from msgspec.structs import replace

from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.hardware.detection import detect_gpus, select_gpus
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.settings import Settings, nearest
from redkiln.presets.preset import Preset, load_preset, match_preset, preset_files
from redkiln.presets.tiles import with_tiles

PRESET_SETTINGS = ("prefill_chunk", "prefill_gemm", "prefill_attention", "wide_loads", "stagger", "persistent_kernel")
"""The Triton engine's settings that default to the preset's field of the same name."""


@dataclass(frozen=True)
class Placement:
    gpu: Gpu | None
    preset: Preset
    others: tuple[Gpu, ...] = ()
    """The further cards of a split."""

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return (self.gpu, *self.others) if self.gpu else ()


def interpreting() -> bool:
    """Whether Triton will run kernels on the CPU. The spellings are Triton's own."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def preset_name(gpu: Gpu | None) -> str:
    return match_preset(gpu.name, gpu.gfx) if gpu else "interpreter" if interpreting() else "cpu"


def place(settings: Settings) -> Placement:
    gpus = select_gpus(detect_gpus(), settings.gpu)
    gpu = gpus[0] if gpus else None
    if settings.engine == "triton" and interpreting():
        gpu = None
    name = settings.preset or ("generic" if settings.remote and not gpu else preset_name(gpu))
    if name not in preset_files():
        raise RedkilnError(f"There is no preset {name!r}.", f"Did you mean {nearest(name, list(preset_files()))!r}?")
    return Placement(gpu, adjust_preset(load_preset(name), settings, gpu), gpus[1:])


def adjust_preset(preset: Preset, settings: Settings, gpu: Gpu | None = None) -> Preset:
    """Lay the user's settings, and the card's own L2 size, over a preset."""
    changes = {key: getattr(settings, key) for key in PRESET_SETTINGS} | {"l2_mib": gpu and gpu.l2_mib}
    preset = replace(preset, **{key: value for key, value in changes.items() if value is not None})
    return with_tiles(preset, settings.tiles).with_load_switches()
