"""Choose a context and an offload that fit, or refuse with the numbers."""

import math
import os
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from msgspec import structs

from redkiln.engine.api.events import MemoryPlan
from redkiln.engine.common.errors import DoesNotFit
from redkiln.engine.common.units import MIB, size
from redkiln.engine.gguf.header import Header, read_header
from redkiln.engine.gguf.projectors import least_chunk
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.hardware.health import raise_gtt_advice
from redkiln.engine.hardware.placement import adjust_preset
from redkiln.engine.hardware.sensors import Reading, Sensors
from redkiln.engine.memory.needs import Footprint
from redkiln.engine.memory.offload import Offload, llamacpp_offload, triton_offload
from redkiln.engine.memory.projector import FootprintWithProjector
from redkiln.engine.memory.room import Room, measure_room
from redkiln.engine.memory.split import DeviceRoom, SplitFootprint, SplitRoom
from redkiln.engine.models.drafters import ways_to_speculate
from redkiln.engine.settings import EngineName, Settings
from redkiln.presets.preset import Preset

# Past these, few chats would use the memory. A CPU would take minutes to fill even the smaller one.
_ROOMY_CONTEXT_ON_GPU, _ROOMY_CONTEXT_ON_CPU = 32_768, 8192
_SMALL_CONTEXT = 4096
_CONTEXT_STEP = 256
_CONTEXT_SHARE, _CHUNK_SHARE = 8, 16
_DRAFTS: dict[str | None, str] = {
    "lookup": "drafts",
    "mtp": "the draft layer's drafts",
    "model": "the draft model's drafts",
}
_OFFLOAD_CHUNKS = {"triton": 4096, "llamacpp": 2048}


@dataclass(frozen=True)
class Choice:
    context: int
    gpu_layers: int | None
    """None where no GPU is used."""
    plan: MemoryPlan
    notes: tuple[str, ...] = ()
    offload: Offload | None = None
    prefill_chunk: int | None = None
    """Where the plan counts on another than the preset's."""

    def with_chunk(self, settings: Settings) -> Settings:
        return structs.replace(settings, prefill_chunk=settings.prefill_chunk or self.prefill_chunk)

    def places_as_much_as(self, other: "Choice") -> bool:
        """Whether it has that one's context, and no less of the model on the GPU or in RAM."""
        mapped = [one.offload.mapped_layers if one.offload else 0 for one in (self, other)]
        is_alike = (self.context, self.gpu_layers) == (other.context, other.gpu_layers)
        return is_alike and self.plan.offloaded_experts <= other.plan.offloaded_experts and mapped[0] <= mapped[1]


class Planner:
    """Reads the sensors once, before the load: later, not every driver could tell our memory from others'."""

    def __init__(
        self, header: Header, engine: EngineName, gpu: Gpu | None, on_gpu: bool, devices: tuple[DeviceRoom, ...] = ()
    ) -> None:
        """With `devices`, the model is split over them."""
        self._header, self._engine, self._on_gpu, self._devices = header, engine, on_gpu, devices
        self._reading = Sensors(gpu if on_gpu else None).read(os.getpid())

    def settle(self, settings: Settings, preset: Preset) -> tuple[Settings, Choice]:
        """Choose speculation and vision too. Left to `auto`, each gets only memory that the model has no use for."""
        if self._engine != "llamacpp" or settings.vision is False or not settings.projector:
            return self._settle_speculation(settings, preset)
        asked, least = settings.prefill_chunk, least_chunk(read_header(Path(settings.projector)))
        if settings.vision and (asked or preset.llamacpp_prefill_chunk) < least:
            settings, choice = self._settle_speculation(structs.replace(settings, prefill_chunk=least), preset)
            notes = [f"prefill_chunk is {least}, because this model reads an image at once."] * bool(asked)
            return settings, replace(choice, prefill_chunk=least, notes=(*choice.notes, *notes))
        settings, choice = self._settle_speculation(settings, preset)
        if settings.vision is None and (settings.prefill_chunk or preset.llamacpp_prefill_chunk) >= least:
            seeing = structs.replace(settings, vision=True)
            with suppress(DoesNotFit):
                return seeing, self.check_kept(structs.replace(seeing, memory_check=True), preset, choice)
        return settings, choice

    def _settle_speculation(self, settings: Settings, preset: Preset) -> tuple[Settings, Choice]:
        (*ways, last), notes = ways_to_speculate(self._header, settings, self._engine)
        choice, room = self.choose(last, preset), self._room(settings)
        for way in ways:
            with suppress(DoesNotFit):
                drafting = self.choose(way, preset)
                is_affordable = room.holds(drafting.plan) or drafting.plan == choice.plan
                if is_affordable and drafting.places_as_much_as(choice):
                    last, choice = way, drafting
                    break
        if ways and last != ways[0]:
            outcome = "Speculation is off" if last.speculation == "off" else "Speculation uses lookup"
            fix = f"To have them anyway, use --set speculation={ways[0].speculation}."
            notes.append(f"{outcome}: {_DRAFTS[ways[0].speculation]} would take memory that the model needs. {fix}")
        return choice.with_chunk(last), replace(choice, notes=(*notes, *choice.notes))

    def choose(self, settings: Settings, preset: Preset) -> Choice:
        choice = self._choose(settings, preset)
        if choice.offload and self._on_gpu and settings.prefill_chunk is None:
            # Each chunk of a prompt takes the offloaded experts across the link once, so a long one is worth some VRAM.
            longer = structs.replace(settings, prefill_chunk=_OFFLOAD_CHUNKS[self._engine])
            with suppress(DoesNotFit):
                roomy = self._choose(longer, adjust_preset(preset, longer))
                lost = roomy.plan.offloaded_experts - choice.plan.offloaded_experts
                is_alike = (roomy.context, roomy.gpu_layers) == (choice.context, choice.gpu_layers)
                if is_alike and lost * _CHUNK_SHARE <= choice.plan.total:
                    return replace(roomy, prefill_chunk=longer.prefill_chunk)
        return choice

    def _choose(self, settings: Settings, preset: Preset) -> Choice:
        footprint = self._footprint(settings, preset)
        return choose(footprint, self._engine, settings, self._reading, self._on_gpu, self._room(settings))

    def _footprint(self, settings: Settings, preset: Preset, kept: Choice | None = None) -> Footprint:
        if self._devices:
            return SplitFootprint(self._header, settings, preset, self._devices, kept.plan.devices if kept else ())
        return FootprintWithProjector(self._header, self._engine, settings, preset)

    def _room(self, settings: Settings) -> Room:
        room = measure_room(self._reading, settings, self._on_gpu)
        return SplitRoom.of(self._devices, room.ram) if self._devices else room

    def check_kept(self, settings: Settings, preset: Preset, choice: Choice) -> Choice:
        """The plan for other live settings, over weights that stay where `choice` put them."""
        footprint = self._footprint(settings, preset, choice)
        room = self._room(settings)
        kept = replace(choice, plan=footprint.plan(choice.context, choice.gpu_layers, choice.offload))
        if settings.memory_check and not room.holds(kept.plan):
            raise DoesNotFit(_shortage(room, kept.plan), _what_would_fit(footprint, room, kept))
        return kept

    def longest_context(self, settings: Settings, preset: Preset, choice: Choice) -> int:
        footprint = self._footprint(settings, preset)
        room = self._room(settings)
        return _longest_fitting(footprint, room, footprint.trained_context or choice.context, choice)


def choose(
    footprint: Footprint,
    engine: EngineName,
    settings: Settings,
    reading: Reading,
    on_gpu: bool,
    room: Room | None = None,
) -> Choice:
    """Give up context, then experts, then layers: each costs more speed than the one before."""
    room = room or measure_room(reading, settings, on_gpu)
    contexts = _contexts(footprint, settings, on_gpu)
    most_layers = (
        footprint.all_layers if settings.gpu_layers is None else min(settings.gpu_layers, footprint.all_layers)
    )
    layers = most_layers if on_gpu else None
    whole = Choice(contexts[-1], layers, footprint.plan(contexts[-1], layers))
    gtt_advice = "" if whole.plan.devices else _gtt_advice(reading.gpu, room, whole.plan, settings)
    is_apu = bool(on_gpu and reading.gpu and reading.gpu.integrated)
    options = _Options(footprint, engine, settings, room, is_apu)
    for option in options.best_first(contexts, layers):
        if room.holds(option.plan):
            notes = [f"The context is {option.context:,} tokens, because more would not fit."]
            notes *= option.context < contexts[0]
            if option.gpu_layers != layers:
                notes.append(f"{_shortage(room, whole.plan)} So some layers run on the CPU, which is slower.")
            elif option.offload and not room.holds(whole.plan):
                notes.append(_shortage(room, whole.plan))
            if option.offload and footprint.experts:
                notes.append(option.offload.describe(footprint.experts))
            return replace(option, notes=tuple(filter(None, [*notes, gtt_advice])))
    whole = options.offloaded(whole.context, layers) if options.must_offload else whole
    if not settings.memory_check:
        return replace(whole, notes=(f"{_shortage(room, whole.plan)} Loading anyway.",))
    remedy = gtt_advice or _what_would_fit(footprint, room, whole)
    raise DoesNotFit(_shortage(room, whole.plan), f"{remedy} To try anyway, use --set memory_check=off.")


@dataclass(frozen=True)
class _Options:
    footprint: Footprint
    engine: EngineName
    settings: Settings
    room: Room
    is_apu: bool

    @property
    def must_offload(self) -> bool:
        by_layer = self.engine == "llamacpp" and self.settings.cpu_expert_layers is not None
        return bool(self.footprint.experts and (self.settings.expert_cache or by_layer))

    def best_first(self, contexts: list[int], layers: int | None) -> Iterator[Choice]:
        if not self.must_offload:
            yield from (Choice(context, layers, self.footprint.plan(context, layers)) for context in contexts)
        may_offload = self.footprint.experts and (self.must_offload or layers is not None)
        for context in contexts if may_offload else ():
            # What the context takes, the experts lose.
            is_modest = self.footprint.plan(context, layers).cache * _CONTEXT_SHARE <= (self.room.gpu or self.room.ram)
            if is_modest or context == contexts[-1]:
                yield self.offloaded(context, layers)
        if layers and self.engine == "llamacpp" and self.settings.gpu_layers is None:
            for fewer in reversed(range(layers)):
                plain = Choice(contexts[-1], fewer, self.footprint.plan(contexts[-1], fewer))
                yield self.offloaded(contexts[-1], fewer) if may_offload else plain

    def offloaded(self, context: int, layers: int | None) -> Choice:
        experts, plan = self.footprint.experts, partial(self.footprint.plan, context, layers)
        assert experts
        if self.engine == "triton":
            scratch = self.footprint.prompt_scratch(context)
            offload = triton_offload(experts, plan, self.room, self.settings, scratch, self.is_apu)
            if (asked := self.settings.expert_cache) and offload.cache_bytes > asked:
                cause = f"An expert_cache of {asked / MIB:g} MiB cannot hold one step's experts."
                raise DoesNotFit(cause, f"It needs {math.ceil(offload.cache_bytes / MIB)}MiB at least.")
        else:
            offload = llamacpp_offload(experts, plan, self.room, self.settings, layers is not None)
        return Choice(context, layers, plan(offload), offload=offload if offload.layers else None)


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
    parts |= {"projector": plan.projector, "runtime": plan.runtime}
    if room.gpu_shortfall(plan):
        pool, needed, available = "GPU memory", plan.total, room.describe(room.gpu)
    else:
        reserved = min(plan.total, room.reserved)
        pool, needed, available = "RAM", room.ram_needed(plan) + reserved, size(room.ram + reserved)
        parts = (parts if room.gpu_is_ram else {}) | {"the engine": plan.host}
    listed = ", ".join(f"{name} {size(amount)}" for name, amount in parts.items() if amount)
    short = (part for part in plan.devices if part.needed > part.available)
    each = "".join(f" On {part.name} it needs {size(part.needed)} of {size(part.available)}." for part in short)
    return f"The model needs {size(needed)} of {pool} ({listed}), and {available} is available.{each}"


def _longest_fitting(footprint: Footprint, room: Room, at_most: int, choice: Choice) -> int:
    plan = partial(footprint.plan, gpu_layers=choice.gpu_layers, offload=choice.offload)
    contexts = [*range(_CONTEXT_STEP, at_most, _CONTEXT_STEP), at_most]
    fitting = bisect_left(contexts, True, key=lambda context: not room.holds(plan(context)))
    return contexts[fitting - 1] if fitting else 0


def _what_would_fit(footprint: Footprint, room: Room, whole: Choice) -> str:
    if context := _longest_fitting(footprint, room, whole.context, whole):
        return f"It would fit with --set context={context}."
    smaller = whole.plan.weights - max(room.gpu_shortfall(whole.plan), room.ram_shortfall(whole.plan))
    return f"A model of up to {size(smaller)} would fit." if smaller > 0 else "Close other programs."


def _gtt_advice(gpu: Gpu | None, room: Room, plan: MemoryPlan, settings: Settings) -> str:
    """Empty unless the GTT limit is all that stands in the way."""
    if not (gpu and gpu.integrated and gpu.gtt_bytes and room.gpu_shortfall(plan)) or settings.vram_budget:
        return ""
    if plan.host + plan.total - room.reserved > room.ram:
        return ""
    return raise_gtt_advice(gpu, (gpu.memory_budget_bytes or 0) + room.gpu_shortfall(plan))
