"""How a model would run here: by the same memory plan and the same choice of engines as a load."""

from contextlib import suppress
from typing import Literal

import msgspec
import psutil
from msgspec.structs import replace

from redkiln.app.config.file import layered_overrides, machine_settings
from redkiln.app.library.fit.speed import estimate_decode
from redkiln.app.library.local.store import spellings
from redkiln.app.library.local.suitability import llamacpp_obstacle, other_kind
from redkiln.engine.backends.triton.support import check_supported
from redkiln.engine.common.errors import DoesNotFit, RedkilnError
from redkiln.engine.gguf.header import Header
from redkiln.engine.hardware.placement import place
from redkiln.engine.hardware.sensors import Reading, Sensors
from redkiln.engine.memory.needs import Footprint
from redkiln.engine.memory.planner import Choice, choose
from redkiln.engine.memory.room import measure_room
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

    @property
    def runs(self) -> bool:
        return self.verdict in RUNNABLE


class Machine:
    """The card, and the memory that is free now. A model that we have loaded would make way, so it counts as free."""

    def __init__(self, overrides: Overrides) -> None:
        self._overrides, self._settings = overrides, machine_settings(overrides)
        self._placement = place(self._settings)
        self.lacks_runtime = lacks_gpu_runtime(self._placement.gpu)
        self._reading = Sensors(self._placement.gpu).read(_largest_child())
        roomiest = self._reading_for("llamacpp", self._settings)
        self.gpu = roomiest.gpu
        self.room = measure_room(roomiest, self._settings, self.gpu is not None)

    def _reading_for(self, engine: EngineName, settings: Settings) -> Reading:
        """Vulkan, which setup installs first, can use more of an APU's memory than the other runtimes."""
        builds = {one.build for one in installed_runtimes() if settings.runtime in (None, one.id, one.build)}
        has_vulkan = engine == "llamacpp" and (self.lacks_runtime or "vulkan" in builds)
        return self._reading.seen_by("vulkan") if has_vulkan else self._reading

    def fit(self, header: Header, name: str) -> Fit:
        if kind := other_kind(header):
            return Fit("not_chat", (f"This is not a chat model, but {kind}.",))
        settings = parse_settings(layered_overrides(spellings(name), self._overrides))
        try:
            engines, on_gpu, notes = self._engines(header, settings)
        except RedkilnError as refusal:
            return Fit("no_engine", (refusal.cause,))
        if "tokenizer.chat_template" not in header.metadata:
            notes.append("It has no chat template, so it may be a base model that does not follow instructions.")
        fits = [self._fit_on(header, engine, settings, on_gpu) for engine in engines]
        best = min(fits, key=lambda fit: RUNNABLE.index(fit.verdict) if fit.runs else len(RUNNABLE))
        fitting = tuple(engine for fit in fits if fit.verdict == best.verdict for engine in fit.engines)
        return replace(best, engines=fitting, notes=(*best.notes, *notes))

    def _engines(self, header: Header, settings: Settings) -> tuple[list[EngineName], bool, list[str]]:
        """Those that could load it, whether on the GPU, and what to know of the others."""
        routes, notes = find_routes(header, settings, self._placement), []
        runtimes = routes.contenders or list(filter(None, [routes.last_resort]))
        engines = sorted({runtime.engine for runtime in runtimes})
        if obstacle := llamacpp_obstacle(header):
            if "triton" not in engines:
                raise RedkilnError(obstacle)
            engines, notes = ["triton"], [obstacle]
        if self.gpu and "triton" not in engines and not settings.engine:
            try:
                check_supported(header, settings, self._placement.preset)
                notes += [
                    "The Triton engine would run it too, once `redkiln setup` installs that."
                ] * self.gpu.is_radeon
            except Unsupported as refusal:
                notes.append(refusal.cause)
        # With no runtime yet, the answer is the one that holds after setup, and the views say so.
        return engines, self.gpu is not None and (bool(routes.contenders) or self.lacks_runtime), notes

    def _fit_on(self, header: Header, engine: EngineName, settings: Settings, on_gpu: bool) -> Fit:
        settings, reading = replace(settings, memory_check=True), self._reading_for(engine, settings)
        footprint = Footprint(header, engine, settings, self._placement.preset)

        def at(context: int) -> AtContext:
            with suppress(DoesNotFit):
                chosen = choose(footprint, engine, replace(settings, context=context), reading, on_gpu)
                return AtContext(context, _verdict(chosen, footprint), chosen.plan.total)
            return AtContext(context, "too_large")

        try:
            choice = choose(footprint, engine, settings, reading, on_gpu)
        except DoesNotFit as refusal:
            return Fit("too_large", (refusal.cause,), (engine,))
        longest = footprint.trained_context or choice.context
        contexts = tuple(map(at, sorted({choice.context, *(min(context, longest) for context in _CONTEXTS)})))
        room = measure_room(reading, settings, on_gpu)
        rate = estimate_decode(header, choice, self.gpu if on_gpu else None, room.ram - room.ram_needed(choice.plan))
        return Fit(
            _verdict(choice, footprint), choice.notes, (engine,), choice.context, choice.plan.total, rate, contexts
        )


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
