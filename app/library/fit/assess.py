"""How a model would run here: by the same memory plan and the same choice of engines as a load."""

from contextlib import suppress
from typing import Literal

import msgspec
import psutil
from msgspec.structs import replace

from redkiln.app.config.file import layered_overrides, machine_settings
from redkiln.app.library.fit.speed import estimate_decode
from redkiln.app.library.local.projectors import find_projector, named_projector
from redkiln.app.library.local.store import spellings
from redkiln.app.library.local.suitability import llamacpp_obstacle, other_kind
from redkiln.engine.api.events import DevicePlan
from redkiln.engine.backends.triton.support import check_supported
from redkiln.engine.common.errors import DoesNotFit, RedkilnError
from redkiln.engine.common.units import size
from redkiln.engine.gguf.header import Header
from redkiln.engine.hardware.placement import place
from redkiln.engine.hardware.sensors import Reading, Sensors
from redkiln.engine.memory.needs import Footprint
from redkiln.engine.memory.planner import Choice, choose
from redkiln.engine.memory.projector import FootprintWithProjector
from redkiln.engine.memory.room import measure_room
from redkiln.engine.memory.split import DeviceRoom, SplitFootprint, SplitRoom, card_rooms
from redkiln.engine.memory.split_offer import split_offer
from redkiln.engine.models.refusals import Unsupported
from redkiln.engine.runtimes.installed import installed_runtimes
from redkiln.engine.runtimes.routes import find_routes, lacks_gpu_runtime
from redkiln.engine.settings import EngineName, Overrides, Settings, parse_settings

Verdict = Literal[
    "gpu",
    "experts_in_ram",
    "partly_cpu",
    "cpu",
    "experts_on_disk",
    "too_large",
    "no_engine",
    "not_chat",
    "damaged",
    "unavailable",
    "unknown",
]
RUNNABLE: tuple[Verdict, ...] = ("gpu", "experts_in_ram", "partly_cpu", "cpu", "experts_on_disk")
"""Best first."""
_CONTEXTS = (4096, 8192, 16_384, 32_768, 65_536, 131_072, 262_144)


class AtContext(msgspec.Struct, frozen=True):
    context: int
    verdict: Verdict
    memory_bytes: int | None = None


class Fit(msgspec.Struct, frozen=True):
    verdict: Verdict
    notes: tuple[str, ...] = ()
    engines: tuple[EngineName, ...] = ()
    """With two, a race at the first load decides."""
    context: int | None = None
    """That a load would take."""
    memory_bytes: int | None = None
    """Of the GPU's memory, or of RAM where none is used."""
    estimated_decode_tps: float | None = None
    contexts: tuple[AtContext, ...] = ()
    devices: tuple[DevicePlan, ...] = ()
    """Where it is split over several cards."""

    @property
    def runs(self) -> bool:
        return self.verdict in RUNNABLE


class Machine:
    """The card, and the memory that is free now. A model that we have loaded would make way, so it counts as free."""

    def __init__(self, overrides: Overrides) -> None:
        self._overrides, self._settings = overrides, machine_settings(overrides)
        self._placement = place(self._settings)
        self.lacks_runtime = lacks_gpu_runtime(self._placement.gpu)
        self._worker_pid = _largest_child()
        self._reading = Sensors(self._placement.gpu).read(self._worker_pid)
        self.cards = self._cards_for(self._settings)
        roomiest = self._reading_for("llamacpp", self._settings)
        self.gpu = roomiest.gpu
        self.room = measure_room(roomiest, self._settings, self.gpu is not None)

    def _cards_for(self, settings: Settings) -> tuple[DeviceRoom, ...]:
        """Empty, unless the model is to be split."""
        gpus = place(settings).gpus if settings.is_split else ()
        return card_rooms(gpus, settings, self._worker_pid) if len(gpus) > 1 else ()

    def _reading_for(self, engine: EngineName, settings: Settings) -> Reading:
        """Vulkan, which setup installs first, can use more of an APU's memory than the other runtimes."""
        builds = {one.build for one in installed_runtimes() if settings.runtime in (None, one.id, one.build)}
        has_vulkan = engine == "llamacpp" and (self.lacks_runtime or "vulkan" in builds)
        return self._reading.seen_by("vulkan") if has_vulkan else self._reading

    def fit(self, header: Header, name: str) -> Fit:
        if kind := other_kind(header):
            return Fit("not_chat", (f"This is not a chat model, but {kind}.",))
        settings = parse_settings(layered_overrides(spellings(name), self._overrides))
        has_remotes, settings = bool(settings.remote), replace(settings, remote=())
        seeing = replace(settings, vision=True) if settings.vision is None and settings.engine != "triton" else None
        try:
            settings = replace(settings, projector=_projector_of(header, settings))
            engines, on_gpu, notes = self._engines(header, settings)
        except RedkilnError as refusal:
            return Fit("no_engine", (refusal.cause,))
        if "tokenizer.chat_template" not in header.metadata:
            notes.append("It has no chat template, so it may be a base model that does not follow instructions.")
        fits = [self._fit_on(header, engine, settings, on_gpu) for engine in engines]
        best = min(fits, key=lambda fit: RUNNABLE.index(fit.verdict) if fit.runs else len(RUNNABLE))
        if on_gpu and best.verdict != "gpu" and (offer := split_offer(header, settings)):
            notes.insert(0, offer)
        notes += ["This is for this PC alone. The PCs in the setting remote are asked only at a load."] * has_remotes
        if settings.vision and not settings.projector:
            notes.append("No projector of it is on this PC, so the memory for reading images is not counted.")
        if seeing and best.runs and (with_images := self._with_images(header, seeing, on_gpu)):
            notes.append(with_images)
        fitting = tuple(engine for fit in fits if fit.verdict == best.verdict for engine in fit.engines)
        return replace(best, engines=fitting, notes=(*best.notes, *notes))

    def _with_images(self, header: Header, settings: Settings, on_gpu: bool) -> str:
        """What the first image would change. Empty for a model with no projector."""
        with suppress(RedkilnError):  # the first image reports it
            if projector := _projector_of(header, settings):
                fit = self._fit_on(header, "llamacpp", replace(settings, projector=projector), on_gpu)
                if not fit.runs:
                    return "It has vision, but the memory has no room for reading images."
                spill = ", and is not all on the GPU" * (on_gpu and fit.verdict != "gpu")
                return f"To read images, it takes {size(fit.memory_bytes)} with a context of {fit.context:,}{spill}."
        return ""

    def _engines(self, header: Header, settings: Settings) -> tuple[list[EngineName], bool, list[str]]:
        """Those that could load it, whether on the GPU, and what to know of the others."""
        if settings.is_split and self.lacks_runtime:
            settings = replace(settings, gpu=None, engine=settings.engine or "llamacpp")
        routes, notes = find_routes(header, settings, place(settings) if settings.is_split else self._placement), []
        runtimes = routes.contenders or list(filter(None, [routes.last_resort]))
        engines = sorted({runtime.engine for runtime in runtimes})
        if obstacle := llamacpp_obstacle(header):
            if "triton" not in engines:
                raise RedkilnError(obstacle)
            engines, notes = ["triton"], [obstacle]
        if self.gpu and "triton" not in engines and not settings.engine and not settings.is_split:
            try:
                check_supported(header, settings, self._placement.preset)
                notes += [
                    "The Triton engine would run it too. Run `redkiln setup` to install that."
                ] * self.gpu.is_radeon
            except Unsupported as refusal:
                notes.append(refusal.cause)
        # With no runtime yet, the answer is the one that holds after setup, and the views say so.
        return engines, self.gpu is not None and (bool(routes.contenders) or self.lacks_runtime), notes

    def _fit_on(self, header: Header, engine: EngineName, settings: Settings, on_gpu: bool) -> Fit:
        settings, reading = replace(settings, memory_check=True), self._reading_for(engine, settings)
        preset, room = self._placement.preset, measure_room(reading, settings, on_gpu)
        if cards := self._cards_for(settings):
            try:
                footprint: Footprint = SplitFootprint(header, settings, preset, cards)
            except RedkilnError as conflict:
                return Fit("no_engine", (conflict.cause, conflict.fix))
            room = SplitRoom.of(cards, room.ram)
        else:
            footprint = FootprintWithProjector(header, engine, settings, preset)

        def at(context: int) -> AtContext:
            with suppress(DoesNotFit):
                chosen = choose(footprint, engine, replace(settings, context=context), reading, on_gpu, room)
                return AtContext(context, _verdict(chosen, footprint), chosen.plan.total)
            return AtContext(context, "too_large")

        try:
            choice = choose(footprint, engine, settings, reading, on_gpu, room)
        except DoesNotFit as refusal:
            return Fit("too_large", (refusal.cause,), (engine,))
        longest = footprint.trained_context or choice.context
        contexts = tuple(map(at, sorted({choice.context, *(min(context, longest) for context in _CONTEXTS)})))
        plan, gpus = choice.plan, place(settings).gpus if cards else [self.gpu] if self.gpu and on_gpu else []
        rate = estimate_decode(header, choice, gpus, room.ram - room.ram_needed(plan))
        verdict = _verdict(choice, footprint)
        return Fit(verdict, choice.notes, (engine,), choice.context, plan.total, rate, contexts, plan.devices)


def _projector_of(header: Header, settings: Settings) -> str | None:
    if not (settings.vision and header.path.is_file()):
        return None
    found = named_projector(header.path, settings.projector) if settings.projector else find_projector(header.path)
    return str(found) if found else None


def _verdict(choice: Choice, footprint: Footprint) -> Verdict:
    if choice.offload and choice.offload.mapped_layers:
        return "experts_on_disk"
    if not choice.gpu_layers:
        return "cpu"
    if choice.gpu_layers < footprint.all_layers:
        return "partly_cpu"
    return "experts_in_ram" if choice.plan.offloaded_experts else "gpu"


def _largest_child() -> int | None:
    """The worker, if a model is loaded."""
    sizes = {}
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            sizes[child.pid] = child.memory_info().rss
    return max(sizes, key=sizes.__getitem__, default=None)
