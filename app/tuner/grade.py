"""Grade a switch's accuracy, off against on: distribution, floor, answers, and an outside reference."""

import math
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Self

import psutil
from msgspec.structs import replace

from redkiln.app.library.hub.obtain import obtain
from redkiln.app.library.local.store import LocalModel
from redkiln.app.measure.arm import Arm
from redkiln.app.session.tuned import TunedSettings
from redkiln.app.stats.distribution import Distance, distance
from redkiln.app.stats.verdict import Answers, Grade, Passes, compare_answers, floor_is_high, judge, passes_at_any_floor
from redkiln.app.tuner.passages import graded_passages, graded_questions, probe_context
from redkiln.app.tuner.relay import relayed
from redkiln.engine.api.events import Event, Loaded, Progress
from redkiln.engine.api.probes import Passage, Probed
from redkiln.engine.common.cached_results import CachedResult, kernels_fingerprint
from redkiln.engine.common.errors import EngineFailure, RedkilnError
from redkiln.engine.common.paths import data_dir
from redkiln.engine.gguf.header import read_header
from redkiln.engine.gguf.parts import file_stamps
from redkiln.engine.hardware.placement import place
from redkiln.engine.runtimes.installed import installed_runtimes
from redkiln.engine.runtimes.race import WorkerStarter
from redkiln.engine.runtimes.routes import start_worker
from redkiln.engine.settings import Overrides, Sampling, parse_settings

_REFERENCE = {
    "profile": False,
    "threads": "auto",
    "engine": "llamacpp",
    "runtime": "app",
    "gpu": "none",
    "remote": "none",
    "kv_type": "f16",
    "flash_attention": "auto",
    "speculation": "off",
}
_REFERENCE_LIMIT_S = 120.0
_PAST_THE_CHUNK = 256
_LENGTHENING = 2


@dataclass(frozen=True)
class Effort:
    steps: int = 72
    """Decode steps in each of the three texts."""
    long_prompt: int = 1024
    cases_each: int = 4
    seeds: int = 5
    """Answers to each question; 0 leaves the questions out."""
    patience_s: float = 300.0


@dataclass(frozen=True)
class _Measured:
    loaded: Loaded
    probed: Probed
    passes: Passes


@dataclass
class _Baseline:
    long_prompt: int
    passages: list[Passage]
    reference_kl: float | None
    notes: tuple[str, ...]
    measured: dict[str, _Measured]
    """By the `repr` of each change to the current settings."""
    floor: Distance | None = None

    @property
    def start(self) -> _Measured:
        return self.measured[repr({})]


class Grader:
    """Measures the user's current settings once, then grades any number of switches against them."""

    def __init__(
        self,
        model: LocalModel,
        effort: Effort | None = None,
        start: WorkerStarter = start_worker,
        command_line: Overrides | None = None,
        stop: threading.Event | None = None,
        quick: bool = False,
    ) -> None:
        """A `quick` one measures only what could change the verdict, so its grades lack some figures."""
        self._is_quick = quick
        self._model, self._effort, self._start, self._stop = model, effort or Effort(), start, stop
        self._current = command_line or {}
        # With drafts, half the decode steps take other kernels, and a fault in either kind would weigh half as much.
        is_open = parse_settings(TunedSettings(model, self._current).untuned).speculation is None
        self._plain = {"speculation": "off"} if is_open else {}
        self._baselines: dict[int, _Baseline] = {}
        self._scratch = scratch_folder()
        self._files = (Path(self._scratch.name) / f"{number}.npy" for number in count())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._scratch.cleanup()

    def grade(
        self, switch: Overrides, over: Overrides | None = None, reuses: bool = False
    ) -> Generator[Progress, None, Grade]:
        """Both arms have `over`. A switch that is refused is an error; one that crashes or hangs is degraded."""
        if sampling := sorted(switch.keys() & set(Sampling.__struct_fields__)):
            raise RedkilnError(
                f"{sampling[0]} changes how a reply is drawn, not what the model computes, so it has no grade."
            )
        over = over or {}
        baseline = yield from self._baseline_for(over, over | switch)
        off = baseline.measured.get(repr(over)) or (yield from self._measure("Off", over, baseline))
        try:
            known = baseline.measured.get(repr(over | switch)) if reuses else None
            on = known or (yield from self._measure("On", over | switch, baseline))
        except EngineFailure as failure:
            return Grade(verdict="degraded", reason=f"With it on, the run failed. {failure.cause}")
        change, passages = distance(off.probed, on.probed), baseline.passages
        if not baseline.floor and change.is_finite and not passes_at_any_floor(change):
            yield from self._find_floor(baseline)
            if baseline.passages != passages:
                return (yield from self.grade(switch, over))
        answers = self._compared(baseline.start.passes, off.passes, on.passes) if change.is_finite else None
        grade = judge(change, baseline.floor, answers, baseline.reference_kl)
        same = ["The settings that took effect are the same off and on."] * (on.loaded.settings == off.loaded.settings)
        return replace(grade, notes=(*same, *baseline.notes, *grade.notes))

    def reference_kl(self) -> Generator[Progress, None, float | None]:
        """How far the current settings are from llama.cpp on the CPU. It measures what any grade needs first."""
        return (yield from self._baseline_for()).reference_kl

    def _baseline_for(self, *changes: Overrides) -> Generator[Progress, None, _Baseline]:
        long_prompt = max(map(self._long_prompt, ({}, *changes)))
        if long_prompt not in self._baselines:
            self._baselines[long_prompt] = yield from self._measure_baseline(long_prompt)
        return self._baselines[long_prompt]

    def _measure(self, title: str, change: Overrides, baseline: _Baseline) -> Generator[Progress, None, _Measured]:
        start = baseline.start
        elsewhere = dict.fromkeys(("engine", "runtime"), "auto") if change.keys() & {"engine", "runtime", "gpu"} else {}
        with self._arm(title, _pinned(start.loaded) | elsewhere | change) as arm:
            loaded = yield from arm.load()
            if (loaded.settings.context or 0) < baseline.long_prompt:
                raise RedkilnError(f"The grade needs a context of at least {baseline.long_prompt:,} tokens.")
            probed = yield from arm.probe(baseline.passages, next(self._files))
            is_number = distance(start.probed, probed).is_finite
            cases = graded_questions(self._effort.cases_each, baseline.long_prompt, probed) if is_number else []
            # Only what the start always gets right can be lost, and one right answer shows that it is not.
            cases = [case for case in cases if not self._is_quick or all(start.passes.get(case.name, ()))]
            passes = yield from arm.answer(cases, self._effort.seeds, lambda _, so_far: self._is_quick and any(so_far))
        baseline.measured[repr(change)] = _Measured(loaded, probed, passes)
        return baseline.measured[repr(change)]

    def _compared(self, start: Passes, off: Passes, on: Passes) -> Answers | None:
        if self._is_quick:
            is_sure = {name: all(start[name]) and any(off.get(name, ())) for name in start}
            on = {name: [is_sure[name] and any(on[name])] for name in start}
            off = {name: [is_sure[name]] for name in start}
        return compare_answers(off, on) if off else None

    def _arm(self, title: str, overrides: Overrides) -> Arm:
        plain = self._plain if overrides.keys().isdisjoint(("draft_tokens", "draft_model")) else {}
        return Arm(
            title, self._model, self._current | plain | overrides, self._start, self._effort.patience_s, self._stop
        )

    def _long_prompt(self, change: Overrides) -> int:
        """Longer than a chunk, or a switch of the chunk size would never be reached."""
        tuned, chunks = TunedSettings(self._model, self._current | change), []
        for overrides in [layered.overrides for layered in tuned.by_runtime.values()] + [tuned.untuned]:
            settings = parse_settings(overrides)
            preset = place(settings).preset
            chunks.append(settings.prefill_chunk or max(preset.prefill_chunk, preset.llamacpp_prefill_chunk))
        return max(self._effort.long_prompt, max(chunks) + _PAST_THE_CHUNK)

    def _measure_baseline(self, long_prompt: int) -> Generator[Progress, None, _Baseline]:
        context = probe_context(read_header(Path(self._model.path)), long_prompt)
        passages = graded_passages(self._effort.steps, long_prompt)
        with self._arm("Off", {"context": context}) as arm:
            loaded = yield from arm.load()
            probed = yield from arm.probe(passages, next(self._files))
            _require_numbers(distance(probed, probed))
            cases = graded_questions(self._effort.cases_each, long_prompt, probed)
            passes = yield from arm.answer(
                cases, self._effort.seeds, lambda _, so_far: self._is_quick and not all(so_far)
            )
        reference_kl, notes = yield from self._check_against_cpu(loaded, passages[0], probed)
        baseline = _Baseline(long_prompt, passages, reference_kl, notes, {repr({}): _Measured(loaded, probed, passes)})
        if not self._is_quick:
            yield from self._find_floor(baseline)
        return baseline

    def _find_floor(self, baseline: _Baseline) -> Generator[Progress, None, None]:
        """A high one is measured again on longer passages, which then serve all further grades."""
        start, floor = baseline.start, (yield from self._floor(baseline.start, baseline.passages))
        if floor_is_high(floor):
            passages = graded_passages(self._effort.steps * _LENGTHENING, baseline.long_prompt)
            with self._arm("Off", _pinned(start.loaded)) as arm:
                yield from arm.load()
                start = _Measured(start.loaded, (yield from arm.probe(passages, next(self._files))), start.passes)
            floor = yield from self._floor(start, passages)
            baseline.passages, baseline.measured = passages, {repr({}): start}
        baseline.floor = floor

    def _floor(self, start: _Measured, passages: list[Passage]) -> Generator[Progress, None, Distance]:
        with self._arm("Off again", _pinned(start.loaded)) as arm:
            yield from arm.load()
            restarted = yield from arm.probe(passages, next(self._files))
            arm.title = "Other rounding"
            yield from arm.adjust(arm.session.overrides() | other_rounding(start.loaded))
            rounded = yield from arm.probe(passages, next(self._files))
        floor = max((distance(start.probed, other) for other in (restarted, rounded)), key=lambda floor: floor.mean)
        _require_numbers(floor)
        return floor

    def _check_against_cpu(
        self, loaded: Loaded, passage: Passage, probed: Probed
    ) -> Generator[Progress, None, tuple[float | None, tuple[str, ...]]]:
        """Off and on can both be wrong, which only another engine can show."""
        stamps, gpu = file_stamps(Path(self._model.path)), place(loaded.settings).gpu
        machine = gpu and gpu.driver, loaded.device, installed_runtimes(), kernels_fingerprint()
        cache = CachedResult("references", float, stamps, machine, loaded.settings, passage)
        if (divergence := cache.get()) is not None:
            return divergence, ()
        deadline = time.monotonic() + _REFERENCE_LIMIT_S

        def in_time(progress: Progress) -> Progress:
            if time.monotonic() >= deadline:
                raise RedkilnError(f"It took over {_REFERENCE_LIMIT_S:.0f} s.")
            return progress

        try:
            with self._arm("CPU reference", _REFERENCE | {"context": loaded.settings.context}) as arm:
                yield from arm.load()
                reference = yield from relayed(arm.probe([passage], next(self._files)), in_time)
        except RedkilnError as failure:
            return None, (f"The check against llama.cpp on the CPU was skipped. {failure.cause}",)
        if math.isfinite(divergence := distance(reference, probed).mean):
            cache.put(divergence)
        return divergence, ()


def grade_switch(spec: str, switch: Overrides) -> Iterator[Event]:
    """Yield progress, and at last the `Grade`."""
    for event in obtain(spec):
        yield event
    assert isinstance(event, LocalModel)
    with Grader(event) as grader:
        yield (yield from grader.grade(switch))


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Not the system's temporary folder, which may be in RAM: logits are a megabyte a position."""
    data_dir().mkdir(parents=True, exist_ok=True)
    for folder in data_dir().glob("grade-*-*"):
        if (owner := folder.name.split("-")[1]).isdecimal() and not psutil.pid_exists(int(owner)):
            shutil.rmtree(folder, ignore_errors=True)  # left by a grade that was killed
    return tempfile.TemporaryDirectory(prefix=f"grade-{os.getpid()}-", dir=data_dir(), ignore_cleanup_errors=True)


def _require_numbers(measured: Distance) -> None:
    if not measured.is_finite:
        raise RedkilnError("With the current settings, the model's output is not a number.", "Check the file.")


def _pinned(loaded: Loaded) -> Overrides:
    """What a load chose by itself, so that the arms differ in the switch alone."""
    return {"engine": loaded.engine, "runtime": loaded.settings.runtime, "context": loaded.settings.context}


def other_rounding(loaded: Loaded) -> Overrides:
    settings = loaded.settings
    if loaded.engine == "triton":
        return {"prefill_gemm": "triton" if settings.prefill_gemm == "vendor" else "vendor", "prefill_chunk": 100}
    # A quantised cache works only with flash attention.
    return {"prefill_chunk": 100} | (
        {} if settings.kv_type.startswith("q") else {"flash_attention": not settings.flash_attention}
    )
