"""A tune of one model, as both views use it: run it, adopt what won, undo."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from redkiln.app.config.file import layered_overrides
from redkiln.app.config.knobs import knob_for
from redkiln.app.library.local.store import LocalModel, spellings
from redkiln.app.measure.timed_texts import Turns, own_turns
from redkiln.app.profiles.store import Profile, ProfileStore, software_of
from redkiln.app.profiles.trial import UNDECIDED, Outcome, Trial
from redkiln.app.session.pausing import measuring
from redkiln.app.tuner.grade import Effort
from redkiln.app.tuner.harness import WorkerHarness
from redkiln.app.tuner.journal import Journal, forget_trials, open_journal, require_readable
from redkiln.app.tuner.offers import ENGINE_KEYS, acts_on
from redkiln.app.tuner.schedule import Request, plan_trials
from redkiln.app.tuner.search import Search
from redkiln.engine.api.events import Event
from redkiln.engine.common.cached_results import kernels_fingerprint
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.paths import data_dir
from redkiln.engine.hardware.placement import place
from redkiln.engine.runtimes.installed import Runtime, installed_runtimes
from redkiln.engine.runtimes.race import WorkerStarter
from redkiln.engine.runtimes.routes import start_worker
from redkiln.engine.settings import Overrides, parse_settings, without_sampling

_HARNESS_PATIENCE_S = 180.0


@dataclass(frozen=True)
class _Run:
    request: Request
    journal: Journal
    runtime: Runtime
    started_from: Profile | None
    rechecked: Profile | None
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
        self._effort = effort or Effort(patience_s=_HARNESS_PATIENCE_S)
        self._config = layered_overrides(spellings(model.name), {})
        self._settings = parse_settings(self._config, command_line)
        self._gpu = place(self._settings).gpu
        self.profiles = ProfileStore.for_settings(model, self._settings)
        self._latest: _Run | None = None

    @property
    def _journal_path(self) -> Path:
        return self.profiles.path.with_suffix(".tune.json")

    def run(self, request: Request, stop: threading.Event | None = None, start_over: bool = False) -> Iterator[Event]:
        """Yield what `Search.run` does. Nothing is adopted yet."""
        return self._run(request, self._command_line, stop, start_over, None)

    def recheck(self, request: Request, stop: threading.Event | None = None) -> Iterator[Event]:
        """Try only the profile's own knobs, from the settings under it, and for the goal that it was made for."""
        profile = self.profile_in_use()
        own = [trial for trial in profile.knobs if ENGINE_KEYS.isdisjoint(trial.change)]
        again = replace(
            request,
            knobs=[knob_for(trial.knob, trial.change, request.knobs) for trial in own],
            named=True,
            goal=profile.goal if request.goal == "balanced" else request.goal,
            timed_on=profile.timed_on if request.timed_on == "mixed" else request.timed_on,
            depth=profile.depth if request.depth is None else request.depth,
            accepted=(*request.accepted, *(trial.knob for trial in own if trial.harm_was_accepted)),
        )
        untuned = {"engine": profile.engine, "runtime": profile.runtime, **self._command_line, "profile": False}
        return self._run(again, untuned, stop, False, profile)

    def offers(self, request: Request) -> Iterator[Event]:
        """Yield progress, then each `Trial` that a tune would take."""
        with WorkerHarness(self.model, self._start, self._effort, None) as harness:
            yield from harness.open(self._command_line)
            yield from plan_trials(self._with_own_keys(request), harness.situation())

    def profile_in_use(self) -> Profile:
        """That of the engine and runtime which the settings name, or else of those which a tune chose."""
        engine, runtime = self._settings.engine, self._settings.runtime
        history = [
            one for one in self.profiles.history() if engine in (None, one.engine) and runtime in (None, one.runtime)
        ]
        if not history:
            raise RedkilnError(f"{self.model.name} has no tuned profile here.", "Make one with `redkiln tune MODEL`.")
        chosen = [one for one in history if one.chooses_engine] or history
        return [one for one in history if (one.engine, one.runtime) == (chosen[-1].engine, chosen[-1].runtime)][-1]

    def is_stale(self, profile: Profile) -> bool:
        runtime = next(filter(profile.runs_on, installed_runtimes()), None)
        return runtime is None or bool(profile.updated_since(self._gpu, runtime))

    @property
    def has_offer(self) -> bool:
        """A recheck's result is the whole new profile, so it may be empty, and must be complete."""
        run = self._latest
        return bool(run and (not run.outcome.left_over if run.rechecked else run.outcome.result))

    def config_to_replace(self, change: Overrides) -> Overrides:
        """What the config file says about keys that won."""
        return {key: self._config[key] for key in change if key in self._config and key not in ENGINE_KEYS}

    def adopt(self) -> tuple[Trial, ...]:
        """Make the latest run's result the profile. Return its trials, with the winners marked."""
        run = self._latest
        assert run and self.has_offer, "run() comes first"
        journal, labels = run.journal, run.outcome.result.winners if run.outcome.result else ()
        marked = {label: msgspec.structs.replace(journal.trials[label], verdict="adopted") for label in labels}
        self.profiles.adopt(self._profile_from(run, list(marked.values())))
        trials, results = journal.trials | marked, journal.results[len(labels) :]
        after = msgspec.structs.replace(journal, trials=trials, results=results, combined=None, others=[])
        after.save_over(journal, self._journal_path)
        self._latest = None
        return tuple(trials.values())

    def undo(self) -> Profile:
        if may_exist := self.profiles.may_exist:
            require_readable(self._journal_path)  # or else only half would be undone
        if not may_exist or (profile := self.profiles.undo()) is None:
            raise RedkilnError(f"{self.model.name} has no tuned profile here, so there is nothing to undo.")
        forget_trials(self._journal_path)  # they stood on that profile
        self._latest = None
        return profile

    def _profile_from(self, run: _Run, winners: list[Trial]) -> Profile:
        result, before, rechecked = run.outcome.result, run.started_from, run.rechecked
        change, trials = result.change if result else {}, run.outcome.trials
        won = change.get("engine"), change.get("runtime")
        runtime = next((one for one in installed_runtimes() if (one.engine, one.id) == won), run.runtime)
        settings = (before.settings if before else {}) | change
        settings = {key: value for key, value in settings.items() if key not in ENGINE_KEYS and acts_on(key, runtime)}
        kept = [
            trial
            for trial in (before.knobs if before else ())
            if trial.change.keys() <= settings.keys() - change.keys()
        ]
        earlier = before or rechecked
        engine_trials = [
            trial
            for trial in (earlier.knobs if earlier and runtime == run.runtime else ())
            if ENGINE_KEYS & trial.change.keys()
        ]
        compared_engines = any(ENGINE_KEYS & trial.change.keys() and trial.speeds for trial in trials)
        return Profile(
            created=date.today().isoformat(),
            engine=runtime.engine,
            runtime=runtime.id,
            chooses_engine=compared_engines
            or bool(earlier and earlier.chooses_engine and self._is_the_choice(earlier)),
            software=software_of(self._gpu, runtime),
            settings=settings,
            replaces=(before.replaces if before else {}) | self.config_to_replace(change),
            goal=before.goal if before and run.request.goal == "balanced" else run.request.goal,
            depth=run.request.depth,
            timed_on=run.request.timed_on,
            knobs=(*engine_trials, *kept, *winners),
            refused=tuple(trial for trial in trials if trial.verdict not in (*UNDECIDED, "won", "adopted")),
            result=result,
        )

    def _is_the_choice(self, profile: Profile) -> bool:
        return [one for one in self.profiles.history() if one.chooses_engine][-1:] == [profile]

    def _with_own_keys(self, request: Request) -> Request:
        own = self._config | self._command_line
        return replace(request, own_keys=[key for key, value in own.items() if value != "auto"])

    def _own_turns(self, request: Request) -> list[Turns]:
        if request.timed_on != "chats":
            return []
        if not (turns := own_turns(request.recent_chats())):
            raise RedkilnError("There are no saved chats to time.", "Chat a little first, or time prose and code.")
        return turns

    def _run(
        self,
        request: Request,
        command_line: Overrides,
        stop: threading.Event | None,
        start_over: bool,
        rechecked: Profile | None,
    ) -> Iterator[Event]:
        request, self._latest = self._with_own_keys(request), None
        turns = self._own_turns(request)
        with _only_tune(), measuring(), WorkerHarness(self.model, self._start, self._effort, stop, turns) as harness:
            yield from self.profiles.identify(stop)
            tuned = yield from harness.open(command_line)
            runtime = harness.situation().runtime
            software = _digest(self._gpu and self._gpu.driver, installed_runtimes(), kernels_fingerprint())
            setup = sorted(without_sampling(self._config | command_line).items())
            text = [] if request.timed_on == "mixed" else [request.timed_on]
            question = _digest(setup, request.knobs, request.goal, request.depth, *text)
            journal = open_journal(self._journal_path, software, question, start_over)
            for event in Search(harness, request, journal, self._journal_path).run():
                if isinstance(event, Outcome):
                    self._latest = _Run(request, journal, runtime, tuned.profile if tuned else None, rechecked, event)
                yield event


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def _only_tune() -> AbstractContextManager[object]:
    """A lock of its own: between two of its workers, a tune does not hold the model's."""
    lock = FileLock(data_dir() / "tune.lock", thread_local=False)
    try:
        return lock.acquire(timeout=0)
    except Timeout as error:
        raise RedkilnError("Another redkiln is tuning.", "Wait for it, or stop it.") from error
