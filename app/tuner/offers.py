"""Which knobs apply to a loaded model, and which of their values are worth a trial."""

import sys
from dataclasses import dataclass

import psutil

from redkiln.app.config.knobs import changes_of
from redkiln.engine.api.events import Loaded
from redkiln.engine.gguf.header import Header
from redkiln.engine.hardware.cpu import usable_cores
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.models.drafters import has_draft_layer
from redkiln.engine.runtimes.installed import Runtime
from redkiln.engine.runtimes.routes import drives
from redkiln.engine.settings import Overrides, about, parse_settings, value_of
from redkiln.presets.knob import Knob
from redkiln.presets.preset import load_preset
from redkiln.presets.tiles import tile_texts
from redkiln.presets.variables import UNSET, allowed_variables

ENGINE_KEYS = frozenset({"engine", "runtime"})
_NO_VISIBLE_VRAM = "GGML_VK_DISABLE_HOST_VISIBLE_VIDMEM"


@dataclass(frozen=True)
class Situation:
    loaded: Loaded
    runtime: Runtime
    installed: list[Runtime]
    gpu: Gpu | None
    header: Header

    @property
    def has_cpu_layers(self) -> bool:
        settings, layers = self.loaded.settings, int(self.header.hyperparameter("block_count", 0))
        return (settings.gpu_layers or 0) <= layers or bool(settings.cpu_expert_layers)

    @property
    def is_split(self) -> bool:
        return bool(self.loaded.memory_plan and self.loaded.memory_plan.devices)

    def facts(self) -> dict[str, set[str]]:
        """What holds here, under the names of a knob's scope."""
        gpu = self.gpu if self.loaded.settings.gpu_layers else None
        is_mixture, is_hybrid = (self.header.hyperparameter(key) for key in ("expert_count", "ssm.state_size"))
        settings = self.loaded.settings
        kinds = {"moe": is_mixture, "dense": not is_mixture, "hybrid": is_hybrid}
        kinds |= {"offloaded": settings.offloads_experts, "speculating": settings.has_drafter}
        return {
            "engine": {self.loaded.engine},
            "runtime": {self.runtime.build if self.loaded.settings.gpu_layers else "cpu"},
            "gfx": {gpu.gfx[:length] for length in range(len(gpu.gfx) + 1)} if gpu and gpu.gfx else set(),
            "device": ({"integrated" if gpu.integrated else "discrete"} if gpu else set())
            | ({"cpu"} if self.has_cpu_layers else set()),
            "system": {"windows" if sys.platform == "win32" else "linux"},
            "model": {kind for kind, holds in kinds.items() if holds},
        }


def acts_on(key: str, runtime: Runtime) -> bool:
    group, _, member = key.partition(".")
    if group == "env":
        return runtime.build in allowed_variables()[member].builds
    return about(key).engine in (None, runtime.engine)


def out_of_scope(knob: Knob, situation: Situation) -> str | None:
    """Why the knob does not apply here, if it does not."""
    facts = situation.facts()
    limits = [(field, getattr(knob.applies, field)) for field in facts]
    limits += [("runtime", allowed_variables()[name].builds) for name in knob.env]
    limits += [("engine", ("triton",)) for key in knob.settings if about(key).engine == "triton"]
    for field, allowed in limits:
        if allowed and facts[field].isdisjoint(allowed):
            return f"It applies only where the {field} is {' or '.join(allowed)}."
    for name in knob.env:
        if (driver := allowed_variables()[name].driver) not in situation.loaded.device:
            return f"Only the Vulkan driver {driver} reads {name}."
    if _NO_VISIBLE_VRAM in knob.env and situation.gpu and situation.gpu.lacks_resizable_bar:
        return "Resizable BAR is off, so llama.cpp does this by itself."
    if not any(_resolved(change, situation) for change in changes_of(knob)):
        lacks_layer = ENGINE_KEYS.isdisjoint(knob.settings)
        return "The file has no draft layer." if lacks_layer else "No installed runtime of that kind can use this card."
    return None


def offered_changes(knob: Knob, situation: Situation) -> list[Overrides]:
    """Those that would alter something. A variable that is on already is tried the other way."""
    settings = situation.loaded.settings
    changes = [resolved for change in changes_of(knob) if (resolved := _resolved(change, situation))]
    offered = []
    for change in changes:
        if all(value_of(settings, key) == value for key, value in change.items()):
            change = {key: UNSET for key in change if key.startswith("env.")}
        is_too_long = isinstance(chunk := change.get("prefill_chunk"), int) and chunk > (settings.context or 0) // 2
        if change and change not in offered and not is_too_long:
            offered.append(change)
    return offered


def _resolved(change: Overrides, situation: Situation) -> Overrides | None:
    """With typed values, and with words such as `cores` replaced by what they mean here."""
    change, cores = dict(change), usable_cores()
    siblings = (psutil.cpu_count() or 1) // (psutil.cpu_count(logical=False) or psutil.cpu_count() or 1)
    threads = {"cores": cores, "half-cores": max(cores // 2, 1), "all-threads": cores * siblings}
    if change.get("threads") in threads:
        change["threads"] = threads[change["threads"]]
    settings = parse_settings(change)
    typed = {key: value_of(settings, key) for key in change}
    for key in typed:
        if key.startswith("tiles.") and typed[key] is None:
            typed[key] = tile_texts(load_preset(situation.loaded.settings.preset or "generic"))[key.partition(".")[2]]
    typed = {key: "auto" if value is None else value for key, value in typed.items()}
    if settings.speculation == "mtp" and not (
        situation.loaded.settings.has_drafter or has_draft_layer(situation.header)
    ):
        return None
    if ENGINE_KEYS.isdisjoint(change):
        return typed
    for runtime in situation.installed:
        usable = drives(runtime, situation.gpu) or (settings.runtime in (None, "app", "cpu") and not situation.gpu)
        if (
            usable
            and not (situation.is_split and runtime.engine == "triton")
            and settings.engine in (None, runtime.engine)
            and settings.runtime in (None, runtime.id, runtime.build)
        ):
            return typed | {"engine": runtime.engine, "runtime": runtime.id}
    return None
