"""Choose a context and an offload that fit, or refuse with the numbers."""

import os
from bisect import bisect_left
from dataclasses import dataclass

from redkiln.engine.errors import RedkilnError
from redkiln.engine.events import MemoryPlan
from redkiln.engine.files.header import Header
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.hardware.health import raise_gtt_advice
from redkiln.engine.hardware.sensors import Reading, Sensors
from redkiln.engine.memory.needs import Footprint
from redkiln.engine.memory.room import Room, measure_room
from redkiln.engine.settings import EngineName, Settings
from redkiln.engine.units import size
from redkiln.presets.preset import Preset

# Past these, few chats would use the memory. A CPU would take minutes to fill even the smaller one.
_ROOMY_CONTEXT_ON_GPU, _ROOMY_CONTEXT_ON_CPU = 32_768, 8192
_SMALL_CONTEXT = 4096
_CONTEXT_STEP = 256


class DoesNotFit(RedkilnError):
    pass


@dataclass(frozen=True)
class Choice:
    context: int
    gpu_layers: int | None
    """None where no GPU is used."""
    plan: MemoryPlan
    notes: tuple[str, ...] = ()


class Planner:
    """Reads the sensors once, before the load: later, not every driver could tell our memory from others'."""

    def __init__(self, header: Header, engine: EngineName, gpu: Gpu | None, on_gpu: bool) -> None:
        self._header, self._engine, self._on_gpu = header, engine, on_gpu
        self._reading = Sensors(gpu if on_gpu else None).read(os.getpid())

    def choose(self, settings: Settings, preset: Preset) -> Choice:
        footprint = Footprint(self._header, self._engine, settings, preset)
        return choose(footprint, self._engine, settings, self._reading, self._on_gpu)

    def longest_context(self, settings: Settings, preset: Preset, choice: Choice) -> int:
        footprint = Footprint(self._header, self._engine, settings, preset)
        room = measure_room(self._reading, settings, self._on_gpu)
        return _longest_fitting(footprint, room, footprint.trained_context or choice.context, choice.gpu_layers)


def choose(footprint: Footprint, engine: EngineName, settings: Settings, reading: Reading, on_gpu: bool) -> Choice:
    """Give up context before layers: a layer on the CPU costs more speed than a short context costs use."""
    room = measure_room(reading, settings, on_gpu)
    contexts = _contexts(footprint, settings, on_gpu)
    most_layers = (
        footprint.all_layers if settings.gpu_layers is None else min(settings.gpu_layers, footprint.all_layers)
    )
    options = [(context, most_layers if on_gpu else None) for context in contexts]
    whole = Choice(*options[-1], footprint.plan(*options[-1]))
    if on_gpu and engine == "llamacpp" and settings.gpu_layers is None:
        options += [(contexts[-1], layers) for layers in reversed(range(most_layers))]
    gtt_advice = _gtt_advice(reading.gpu, room, whole.plan, settings)
    for context, layers in options:
        if room.holds(plan := footprint.plan(context, layers)):
            notes = [f"The context is {context:,} tokens, because more would not fit."] if context < contexts[0] else []
            if layers != whole.gpu_layers:
                notes += [f"{_shortage(room, whole.plan)} So some layers run on the CPU, which is slower.", gtt_advice]
            return Choice(context, layers, plan, tuple(filter(None, notes)))
    if not settings.memory_check:
        return Choice(whole.context, whole.gpu_layers, whole.plan, (f"{_shortage(room, whole.plan)} Loading anyway.",))
    remedy = gtt_advice or _what_would_fit(footprint, room, whole)
    raise DoesNotFit(_shortage(room, whole.plan), f"{remedy} To try anyway, use --set memory_check=off.")


def _contexts(footprint: Footprint, settings: Settings, on_gpu: bool) -> list[int]:
    if settings.context:
        return [settings.context]
    roomy = _ROOMY_CONTEXT_ON_GPU if on_gpu else _ROOMY_CONTEXT_ON_CPU
    contexts = [min(footprint.trained_context or roomy, roomy)]
    while contexts[-1] > _SMALL_CONTEXT:
        contexts.append(max(contexts[-1] // 2, _SMALL_CONTEXT))
    return contexts


def _shortage(room: Room, plan: MemoryPlan) -> str:
    parts = {"weights": plan.weights, "cache": plan.cache, "state": plan.recurrent_state, "scratch": plan.scratch}
    parts["runtime"] = plan.runtime
    if room.gpu_shortfall(plan):
        pool, needed, available = "GPU memory", plan.total, room.gpu
    else:
        pool, needed, available = "RAM", room.ram_needed(plan), room.ram
        parts = (parts if room.gpu_is_ram else {}) | {"the worker": plan.host}
    listed = ", ".join(f"{name} {size(amount)}" for name, amount in parts.items() if amount)
    return f"The model needs {size(needed)} of {pool} ({listed}), and {size(available)} is available."


def _longest_fitting(footprint: Footprint, room: Room, at_most: int, gpu_layers: int | None) -> int:
    contexts = [*range(_CONTEXT_STEP, at_most, _CONTEXT_STEP), at_most]
    fitting = bisect_left(contexts, True, key=lambda context: not room.holds(footprint.plan(context, gpu_layers)))
    return contexts[fitting - 1] if fitting else 0


def _what_would_fit(footprint: Footprint, room: Room, whole: Choice) -> str:
    if context := _longest_fitting(footprint, room, whole.context, whole.gpu_layers):
        return f"It would fit with --set context={context}."
    smaller = whole.plan.weights - max(room.gpu_shortfall(whole.plan), room.ram_shortfall(whole.plan))
    return f"A model of up to {size(smaller)} would fit." if smaller > 0 else "Close other programs."


def _gtt_advice(gpu: Gpu | None, room: Room, plan: MemoryPlan, settings: Settings) -> str:
    """Empty unless the GTT limit is all that stands in the way."""
    if not (gpu and gpu.integrated and gpu.gtt_bytes and room.gpu_shortfall(plan)) or settings.vram_budget:
        return ""
    if plan.host + plan.total > room.ram:
        return ""
    return raise_gtt_advice(gpu, (gpu.memory_budget_bytes or 0) + room.gpu_shortfall(plan))
