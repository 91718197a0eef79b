"""A tune of one model, as both views use it: run it, adopt what won, undo."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from datetime import date

import msgspec
from filelock import FileLock, Timeout

from redkiln.app.config import layered_overrides
from redkiln.app.library.store import LocalModel, spellings
from redkiln.app.tuner.catalogue import knob_for
from redkiln.app.tuner.grade import Effort
from redkiln.app.tuner.journal import Journal, open_journal
from redkiln.app.tuner.lab import WorkerLab
from redkiln.app.tuner.offers import ENGINE_KEYS
from redkiln.app.tuner.profiles import Profile, ProfileStore, software_of
from redkiln.app.tuner.schedule import Request, plan_trials
from redkiln.app.tuner.search import Search
from redkiln.app.tuner.trial import UNDECIDED, Outcome, Trial
from redkiln.engine.cache import kernels_fingerprint
from redkiln.engine.errors import RedkilnError
from redkiln.engine.events import Event
from redkiln.engine.paths import data_dir
from redkiln.engine.placement import place
from redkiln.engine.runtimes.installed import Runtime, installed_runtimes
from redkiln.engine.runtimes.race import WorkerStarter
from redkiln.engine.runtimes.routes import start_worker
from redkiln.engine.settings import Overrides, parse_settings

_LAB_PATIENCE_S = 180.0


@dataclass(frozen=True)
class _Run:
    journal: Journal
    runtime: Runtime
    started_from: Profile | None
    outcome: Outcome


class Tuning:
    def __init__(
        self,
        model: LocalModel,
        command_line: Overrides,
        start: WorkerStarter = start_worker,
        effort: Effort | None = None,
    ) -> None:
        self.model, self._command_line, self._start = model, command_line, start
        self._effort = effort or Effort(patience_s=_LAB_PATIENCE_S)
        self._config = layered_overrides(spellings(model.name), {})
        self._settings = parse_settings(self._config, command_line)
        self._gpu = place(self._settings).gpu
        self.profiles = ProfileStore(model, self._gpu)
        self._journal_path = self.profiles.path.with_suffix(".tune.json")
        self._latest: _Run | None = None

    def run(self, request: Request, stop: threading.Event | None = None, start_over: bool = False) -> Iterator[Event]:
        """Yield what `Search.run` does. Nothing is adopted yet."""
        return self._run(request, self._command_line, stop, start_over)

    def recheck(self, request: Request, stop: threading.Event | None = None) -> Iterator[Event]:
        """Try only the latest profile's own knobs, from the settings under it."""
        profile = self.latest_profile()
        own = [trial for trial in profile.knobs if ENGINE_KEYS.isdisjoint(trial.change)]
        knobs = [knob_for(trial.knob, trial.change, request.knobs) for trial in own]
        untuned = {"engine": profile.engine, "runtime": profile.runtime, **self._command_line, "profile": False}
        return self._run(replace(request, knobs=knobs, named=True), untuned, stop, start_over=False)

    def offers(self, request: Request) -> Iterator[Event]:
        """Yield progress, then each `Trial` that a tune would take."""
        with WorkerLab(self.model, self._start, self._effort, None) as lab:
            yield from lab.open(self._command_line)
            yield from plan_trials(self._with_own_keys(request), lab.situation())

    def latest_profile(self) -> Profile:
        if not (history := self.profiles.history()):
            raise RedkilnError(f"{self.model.name} has no tuned profile here.", "Make one with `redkiln tune MODEL`.")
        return history[-1]

    def is_stale(self, profile: Profile) -> bool:
        runtime = next(filter(profile.runs_on, installed_runtimes()), None)
        return runtime is None or bool(profile.updated_since(self._gpu, runtime))

    def config_to_replace(self, change: Overrides) -> Overrides:
        """What the config file says about keys that won."""
        return {key: self._config[key] for key in change if key in self._config and key not in ENGINE_KEYS}

    def adopt(self) -> tuple[Trial, ...]:
        """Make the latest run's result the profile. Return its trials, with the winners marked."""
        run = self._latest
        assert run, "run() comes first"
        result, before = run.outcome.result, run.started_from
        change = result.change if result else {}
        engine, runtime_id = (change.get(key) for key in ("engine", "runtime"))
        runtime = next(
            (one for one in installed_runtimes() if (one.engine, one.id) == (engine, runtime_id)), run.runtime
        )
        for label in result.winners if result else ():
            run.journal.trials[label] = msgspec.structs.replace(run.journal.trials[label], verdict="adopted")
        trials = tuple(run.journal.trials.values())
        winners = [run.journal.trials[label] for label in (result.winners if result else ())]
        kept = [trial for trial in (before.knobs if before else ()) if change.keys().isdisjoint(trial.change)]
        self.profiles.adopt(
            Profile(
                created=date.today().isoformat(),
                engine=runtime.engine,
                runtime=runtime.id,
                chooses_engine=self._settings.engine is None and self._settings.runtime is None,
                software=software_of(self._gpu, runtime),
                settings=(before.settings if before else {})
                | {k: v for k, v in change.items() if k not in ENGINE_KEYS},
                replaces=(before.replaces if before else {}) | self.config_to_replace(change),
                knobs=(*kept, *winners),
                refused=tuple(trial for trial in trials if trial.verdict not in (*UNDECIDED, "won", "adopted")),
                result=result,
            )
        )
        run.journal.results, run.journal.combined = run.journal.results[len(winners) :], None
        run.journal.save(self._journal_path)
        return trials

    def undo(self) -> Profile:
        profile = self.latest_profile()
        self._journal_path.unlink(missing_ok=True)  # its trials stood on that profile
        self.profiles.undo()
        return profile

    def _with_own_keys(self, request: Request) -> Request:
        own = self._config | self._command_line
        return replace(request, own_keys=[key for key, value in own.items() if value != "auto"])

    def _run(
        self, request: Request, command_line: Overrides, stop: threading.Event | None, start_over: bool
    ) -> Iterator[Event]:
        request = self._with_own_keys(request)
        with _only_tune(), WorkerLab(self.model, self._start, self._effort, stop) as lab:
            tuned = yield from lab.open(command_line)
            runtime = lab.situation().runtime
            software = _digest(self._gpu and self._gpu.driver, installed_runtimes(), kernels_fingerprint())
            question = _digest(self._config, command_line, request.knobs, request.goal, request.depth)
            journal = open_journal(self._journal_path, software, question, start_over)
            for event in Search(lab, request, journal, self._journal_path).run():
                if isinstance(event, Outcome):
                    self._latest = _Run(journal, runtime, tuned.profile if tuned else None, event)
                yield event


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def _only_tune() -> AbstractContextManager[object]:
    """Between two of its workers, a tune does not hold the model's lock."""
    lock = FileLock(data_dir() / "tune.lock", thread_local=False)
    try:
        return lock.acquire(timeout=0)
    except Timeout as error:
        raise RedkilnError("Another redkiln is tuning.", "Wait for it, or stop it.") from error
