"""Where a model will run: the card, and the preset that goes with it."""

import os
from dataclasses import dataclass

from redkiln.engine.errors import RedkilnError
from redkiln.engine.files.header import Header
from redkiln.engine.hardware.detection import detect_gpus, select_gpu
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.settings import Settings, nearest
from redkiln.presets.preset import Preset, load_preset, match_preset, preset_files

_DEFAULT_CONTEXT = 8192


@dataclass(frozen=True)
class Placement:
    gpu: Gpu | None
    preset: Preset


def interpreting() -> bool:
    """Whether Triton will run kernels on the CPU. The spellings are Triton's own."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def preset_name(gpu: Gpu | None) -> str:
    return match_preset(gpu.name, gpu.gfx) if gpu else "interpreter" if interpreting() else "cpu"


def place(settings: Settings) -> Placement:
    gpu = select_gpu(detect_gpus(), settings.gpu)
    if settings.engine == "triton" and interpreting():
        gpu = None
    name = settings.preset or preset_name(gpu)
    if name not in preset_files():
        raise RedkilnError(f"There is no preset {name!r}.", f"Did you mean {nearest(name, list(preset_files()))!r}?")
    return Placement(gpu, load_preset(name))


def choose_context(header: Header, settings: Settings) -> int:
    trained = header.hyperparameter("context_length") or _DEFAULT_CONTEXT
    return settings.context or min(int(trained), _DEFAULT_CONTEXT)
