"""Which engines may run a model, and why. A worker's race and the Python API both start from this."""

from collections.abc import Collection
from typing import NamedTuple

from redkiln.engine.api.errors import NoVision
from redkiln.engine.backends.triton.support import check_supported
from redkiln.engine.common.errors import DoesNotFit, RedkilnError
from redkiln.engine.gguf.header import Header
from redkiln.engine.hardware.facts import is_wsl
from redkiln.engine.hardware.masks import vulkan_index
from redkiln.engine.hardware.placement import Placement
from redkiln.engine.models.refusals import Unsupported
from redkiln.engine.settings import EngineName, Settings

_BOTH: tuple[EngineName, ...] = ("triton", "llamacpp")


class EngineChoice(NamedTuple):
    engines: tuple[EngineName, ...]
    """In the order to try them. One that the user named stands alone, and is never swapped for the other."""
    reason: str
    """Empty where both may run."""


def choose_engines(
    header: Header, settings: Settings, placement: Placement, in_runtime: Collection[EngineName] = _BOTH
) -> EngineChoice:
    """`in_runtime` are the engines of the runtime that the settings name."""
    named = settings.engine or (next(iter(in_runtime)) if settings.runtime and len(in_runtime) == 1 else None)
    if named:
        given = [key for key in ("engine", "runtime") if getattr(settings, key)]
        keys = ", ".join(f"{key}={getattr(settings, key)}" for key in given)
        fix = f"Use {' and '.join(f'--set {key}=auto' for key in given)}."
        if named == "triton" and settings.vision:
            raise NoVision(f"Only llama.cpp reads images, and the settings have {keys}.", fix)
        if named == "triton" and settings.is_split:
            cause = f"Only llama.cpp splits a model over cards or PCs, and the settings have {keys}."
            raise RedkilnError(cause, fix)
        if named == "triton":
            check_supported(header, settings, placement.preset)
        return EngineChoice((named,), f"chosen by the setting {keys}")
    if settings.is_split:
        return EngineChoice(("llamacpp",), "only llama.cpp splits a model")
    if settings.vision:
        return EngineChoice(("llamacpp",), "only llama.cpp reads images")
    if placement.gpu is None or vulkan_index(settings.gpu) is not None:
        unseen = "WSL hides a Radeon from redkiln" if is_wsl() else "no Radeon or NVIDIA card was found"
        return EngineChoice(("llamacpp",), f"chosen by the setting gpu={settings.gpu}" if settings.gpu else unseen)
    try:
        check_supported(header, settings, placement.preset)
    except Unsupported as refusal:
        return without_triton(refusal)
    return EngineChoice(_BOTH, "")


def without_triton(refusal: Unsupported | DoesNotFit) -> EngineChoice:
    lack = refusal.lack if isinstance(refusal, Unsupported) else f"has no room: {refusal.cause}"
    return EngineChoice(("llamacpp",), f"the Triton engine {lack}")
