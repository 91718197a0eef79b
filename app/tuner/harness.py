"""Where the tuner's measurements come from. The search knows only `Harness`, so tests can simulate timings."""

import threading
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, Protocol, Self

from redkiln.app.library.local.store import LocalModel
from redkiln.app.measure.arm import Arm
from redkiln.app.measure.disturbance import DisturbanceMonitor
from redkiln.app.measure.timed_texts import Turns, code_edit
from redkiln.app.profiles.store import Layered
from redkiln.app.profiles.trial import Trial
from redkiln.app.stats.speed import Sample
from redkiln.app.stats.verdict import Grade
from redkiln.app.tuner.grade import Effort, Grader
from redkiln.app.tuner.offers import ENGINE_KEYS, Situation
from redkiln.engine.api.events import Loaded, Progress
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.gguf.header import read_header
from redkiln.engine.hardware.placement import place
from redkiln.engine.runtimes.installed import installed_runtimes
from redkiln.engine.runtimes.race import WorkerStarter
from redkiln.engine.settings import Overrides, about

Text = Literal["prose", "code", "chats"]


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    steps: int
    depth: int = 0
    text: Text = "prose"
    variant: int = 0
    looks_up: bool = False


@dataclass(frozen=True)
class TimedRun:
    rates: Sample
    disturbance: str | None = None
    """Why it cannot be believed."""
    is_busy: bool = False
    """Other programs ran beside it."""


def needs_reload(one: Overrides, other: Overrides) -> bool:
    differing = (key for key in one.keys() | other.keys() if one.get(key) != other.get(key))
    return not all(about(key).live for key in differing)


class Harness(Protocol):
    """A `change` lies on top of the settings that the tune started from."""

    load_s: float
    adopted: list[Trial]
    """The knobs of earlier tunes, which the start includes."""

    def clock(self) -> float: ...

    def switch(self, change: Overrides) -> Generator[Progress, None, bool]:
        """Return whether that took a new worker."""

    def situation(self) -> Situation: ...

    def time_run(self, work: Workload) -> Generator[Progress, None, TimedRun]: ...

    def card_in_use(self) -> str | None: ...

    def reference_kl(self) -> Generator[Progress, None, float | None]: ...

    def grade(self, change: Overrides, over: Overrides | None) -> Generator[Progress, None, Grade]:
        """With no `over`, it and the adopted knobs against no tuning at all: losses add up from tune to tune."""


class WorkerHarness:
    def __init__(
        self,
        model: LocalModel,
        start: WorkerStarter,
        effort: Effort,
        stop: threading.Event | None,
        own_turns: Sequence[Turns] = (),
    ) -> None:
        """`own_turns` go to the worker and nowhere else."""
        self._own_turns = own_turns
        self._model, self._start, self._effort, self._stop = model, start, effort, stop
        self._header = read_header(Path(model.path))
        self._arm: Arm | None = None
        self._grader: Grader | None = None
        self._change: Overrides = {}
        self.load_s = 0.0
        self.adopted: list[Trial] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self._close_worker()
        if self._grader:
            self._grader.close()

    def open(self, command_line: Overrides) -> Generator[Progress, None, Layered | None]:
        """Load the user's current settings, and pin what that load chose. Return the profile that it used."""
        self._arm, started = self._new_arm(command_line), self.clock()
        loaded = yield from self._arm.load()
        self.load_s = self.clock() - started
        session = self._arm.session
        chosen = {"engine": loaded.engine, "runtime": loaded.settings.runtime, "profile": False}
        self._grader = Grader(self._model, self._effort, self._start, command_line | chosen, self._stop, quick=True)
        knobs = session.tuned.knobs_in_force if session.tuned else []
        self.adopted = [trial for trial in knobs if ENGINE_KEYS.isdisjoint(trial.change)]
        self._origin = session.overrides() | chosen | {"context": loaded.settings.context}
        placement = place(session.settings())
        self._gpu, self._monitor = placement.gpu, DisturbanceMonitor(self._header, placement.gpus)
        return session.tuned

    def clock(self) -> float:
        return time.monotonic()

    def switch(self, change: Overrides) -> Generator[Progress, None, bool]:
        if self._arm and self._arm.session.worker_pid and not needs_reload(change, self._change):
            if change != self._change:
                yield from self._arm.adjust(self._origin | change)
                self._change = change
            return False
        self._close_worker()
        self._arm, self._change, started = self._new_arm(self._origin | change), change, self.clock()
        yield from self._arm.load()
        self.load_s = min(self.load_s, self.clock() - started)  # the first may have held a race or a compile
        return True

    def situation(self) -> Situation:
        assert self._arm and self._arm.session.runtime
        return Situation(self._loaded, self._arm.session.runtime, installed_runtimes(), self._gpu, self._header)

    def time_run(self, work: Workload) -> Generator[Progress, None, TimedRun]:
        assert self._arm
        pid = self._arm.session.worker_pid
        turns, before = partial(self._turns, work.text), self._monitor.now(pid)
        finished = yield from self._arm.measure(
            work.prompt_tokens, work.steps, work.depth, work.variant, turns, work.looks_up
        )
        if not (finished.decode_tps and finished.prefill_tps):
            raise RedkilnError("The context is too short to time anything.", "Raise the setting context.")
        disturbance = self._monitor.since(before, pid, self._loaded, finished.steps_per_s)
        rates: Sample = {"decode": finished.decode_tps, "prefill": finished.prefill_tps}
        if disturbance and not disturbance.is_outside_load:
            return TimedRun(rates, disturbance.cause)
        return TimedRun(rates, is_busy=bool(disturbance))

    def card_in_use(self) -> str | None:
        return self._monitor.card_in_use(self._loaded)

    def grade(self, change: Overrides, over: Overrides | None) -> Generator[Progress, None, Grade]:
        assert self._grader
        self._close_worker()
        tuned = {key: value for trial in self.adopted for key, value in trial.change.items()}
        if over is None:  # the latest winner's own grade has run these very settings
            return self._grader.grade(tuned | change, reuses=True)
        return self._grader.grade(change, tuned | over)

    def reference_kl(self) -> Generator[Progress, None, float | None]:
        assert self._grader
        self._close_worker()
        return self._grader.reference_kl()

    @property
    def _loaded(self) -> Loaded:
        assert self._arm and self._arm.session.loaded
        return self._arm.session.loaded

    def _turns(self, text: Text, variant: int) -> Turns:
        if text == "chats":
            return self._own_turns[variant % len(self._own_turns)]
        return code_edit(variant) if text == "code" else ()

    def _new_arm(self, overrides: Overrides) -> Arm:
        return Arm("Timing", self._model, overrides, self._start, self._effort.patience_s, self._stop)

    def _close_worker(self) -> None:
        if self._arm:
            self._arm.session.close()
