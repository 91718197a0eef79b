"""The tune itself: each knob to its end, on top of the winners so far, and at last all winners against the start.

Stacking matters: while a decode is bound by its launches, no tile can show a gain.
"""

from collections.abc import Callable, Generator, Iterator
from math import inf
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from redkiln.app.common.display import ENGINE_TITLES
from redkiln.app.profiles.trial import UNDECIDED, Outcome, Planned, Result, Trial, TrialVerdict
from redkiln.app.stats.verdict import REFERENCE_LIMIT, far_from_the_cpu
from redkiln.app.tuner.costs import calibrate
from redkiln.app.tuner.evaluator import Step, TrialEvaluator, gain_of, screens_at_depth
from redkiln.app.tuner.harness import Harness
from redkiln.app.tuner.journal import Journal, as_fatal
from redkiln.app.tuner.offers import ENGINE_KEYS
from redkiln.app.tuner.relay import relayed
from redkiln.app.tuner.schedule import Request, estimate, plan_trials
from redkiln.engine.api.events import Event, Progress
from redkiln.engine.common.errors import RedkilnError, Stopped
from redkiln.engine.settings import Overrides

Answer = TypeVar("Answer")
_LARGE_GAIN = 0.3
"""After a win of this much, the trials are sized again."""
_CLEAR_LEAD = 0.08
_OVERTIME = 1.1
_ROUNDS = 3
"""Time that is left after the last knob goes to those that noise kept open."""
_STAGE_WORDS = {"screen": "Timing", "confirm": "Confirming", "grade": "Checking the accuracy of"}


class Search:
    def __init__(self, harness: Harness, request: Request, journal: Journal, path: Path | None = None) -> None:
        """`path` is where the journal is kept."""
        self._harness, self._request, self._journal, self._path = harness, request, journal, path
        self._knobs = {knob.id: knob for knob in request.knobs}
        self._started = harness.clock() - harness.load_s
        self._steps_taken, self._has_graded, self._estimate_s = 0, False, 0.0
        self._engines_run: list[Overrides] = []
        self._unsettled: list[str] = []

    def run(self) -> Iterator[Event]:
        """Yield `Planned`, then progress and each `Trial` as it changes, and at last the `Outcome`."""
        cancelled = False
        try:
            yield from self._try_knobs()
            yield from self._combine()
        except Stopped:
            cancelled = True
            yield from self._defer(self._open_trials(), "You stopped the tune. The next one goes on from here.")
        journal = self._journal
        journal.running = None
        journal.save(self._path)
        # Until they are combined, only the very first winner is known to hold.
        result = journal.combined or (None if self._harness.adopted else next(iter(journal.results), None))
        yield Outcome(tuple(journal.trials.values()), result, self._elapsed_s, self._estimate_s, cancelled)

    @property
    def _elapsed_s(self) -> float:
        return self._harness.clock() - self._started

    @property
    def _budget_s(self) -> float:
        return self._request.budget_s or inf

    @property
    def _base(self) -> Overrides:
        return {key: value for result in self._journal.results for key, value in result.change.items()}

    def _open_trials(self) -> list[Trial]:
        return [trial for trial in self._journal.trials.values() if trial.verdict in UNDECIDED]

    def _screens_at_depth(self, trial: Trial) -> bool:
        return screens_at_depth(self._knobs[trial.knob], self._request.goal)

    def _plan(self) -> Generator[Event, None, None]:
        journal, request = self._journal, self._request
        resumed = bool(journal.trials) and not self._steps_taken
        yield Progress("Estimating the time")
        self._costs = yield from calibrate(self._harness, self._base, request.goal, request.depth, request.timed_on)
        situation = self._harness.situation()
        earlier = {label: _reopened(trial, request) for label, trial in journal.trials.items()}
        settled = {trial.knob for trial in earlier.values() if trial.verdict in ("won", "adopted")}
        journal.trials = {label: trial for label, trial in earlier.items() if trial.verdict not in UNDECIDED}
        self._engines_run.append({"engine": situation.runtime.engine, "runtime": situation.runtime.id})
        for trial in plan_trials(request, situation):
            if trial.change in self._engines_run:
                continue
            if trial.label in earlier and trial.label not in journal.trials:
                journal.trials[trial.label] = replace(earlier[trial.label], verdict="waiting")
            elif trial.knob not in settled and trial.label not in journal.trials:
                is_barred = trial.label in journal.fatal and not request.named
                journal.trials[trial.label] = as_fatal(trial) if is_barred else trial

        left_s = request.budget_s and max(request.budget_s - self._elapsed_s, 1.0)
        seconds, covered = estimate(self._costs, self._open_trials(), self._screens_at_depth, left_s)
        self._estimate_s = self._estimate_s or self._elapsed_s + seconds
        loaded, engine = situation.loaded, f"{situation.runtime.title} on {situation.loaded.device}"
        engine = engine if loaded.settings.gpu_layers else f"{ENGINE_TITLES[loaded.engine]} on the CPU"
        trials = tuple(journal.trials.values())
        plan = Planned(engine, trials, self._costs.work.depth, self._elapsed_s + seconds, covered, resumed)
        memory = loaded.memory_plan
        yield replace(plan, timed_on=request.timed_on, devices=memory.devices if memory else ())

    def _check_the_start(self) -> Generator[Event, None, None]:
        """If the current settings already compute wrongly, no knob could be graded. Where it is cheap, ask first."""
        baseline_s = self._costs.grade_s(with_baseline=True) - self._costs.grade_s(with_baseline=False)
        if self._request.named or not self._open_trials() or baseline_s > self._budget_s / 5:
            return
        divergence, self._has_graded = (yield from self._harness.reference_kl()), True
        if divergence is not None and divergence > REFERENCE_LIMIT:
            cause = f"With the current settings, {far_from_the_cpu(divergence)}"
            raise RedkilnError(cause, "Change the setting engine or runtime, or see `redkiln doctor`.")

    def _try_knobs(self) -> Generator[Event, None, None]:
        yield from self._plan()
        yield from self._check_the_start()
        for _ in range(_ROUNDS):
            yield from self._reopen_unsettled()
            while waiting := self._waiting():
                # A lead that an earlier tune left is the most promising of all.
                winner = yield from self._try_knob(min(waiting, key=lambda trial: trial.stage == "screen").knob)
                if winner and ENGINE_KEYS & winner.change.keys():
                    yield from self._plan()
                elif winner and gain_of(winner) > _LARGE_GAIN and self._waiting():
                    goal, depth, timed_on = self._request.goal, self._costs.work.depth, self._request.timed_on
                    self._costs = yield from calibrate(self._harness, self._base, goal, depth, timed_on)

    def _waiting(self, knob_id: str | None = None) -> list[Trial]:
        return [one for one in self._open_trials() if one.verdict == "waiting" and knob_id in (None, one.knob)]

    def _reopen_unsettled(self) -> Iterator[Trial]:
        trials, labels, self._unsettled = self._journal.trials, self._unsettled, []
        won = {trial.knob for trial in trials.values() if trial.verdict == "won"}
        for trial in (trials[label] for label in labels if label in trials):
            if trial.knob not in won and self._elapsed_s < self._budget_s and self._has_time_for(trial):
                yield from self._record(replace(trial, verdict="waiting"))

    def _try_knob(self, knob_id: str) -> Generator[Event, None, Trial | None]:
        waiting = self._waiting(knob_id)
        if any(map(self._has_time_for, waiting)) and not self._off_the_clock(
            lambda: self._request.consult(self._knobs[knob_id], waiting)
        ):
            yield from self._close(waiting, "skipped", "You chose to leave it out.")
        # All values are screened; then the best is taken to its end, and the next best if that fails.
        while trials := sorted(self._waiting(knob_id), key=lambda trial: (trial.stage != "screen", -gain_of(trial))):
            if not self._has_time_for(trials[0]):
                yield from self._defer(trials[:1], "There was no time left for it. The next tune goes on from here.")
            elif (trial := (yield from self._take_step(trials[0]))).verdict == "won":
                others = [one for one in self._open_trials() if one.knob == knob_id]
                yield from self._close(others, "skipped", f"The value {trial.value} has won.")
                return trial
        return None

    def _take_step(self, trial: Trial) -> Step:
        journal, deadline = self._journal, self._started + _OVERTIME * self._budget_s
        evaluator = TrialEvaluator(self._harness, self._costs, self._request, self._base, deadline)
        overtime = ", past the budget, so that its gain is not lost" * (self._elapsed_s > self._budget_s)
        running = replace(trial, verdict="running", reason=f"{_STAGE_WORDS[trial.stage]} it{overtime}…")
        journal.running = trial.label
        journal.save(self._path)
        yield from (running, Progress(f"{_STAGE_WORDS[trial.stage]} {trial.label}{overtime}"))
        after = yield from evaluator.take_step(trial if trial.stage == "grade" else running, self._knobs[trial.knob])
        self._steps_taken, self._has_graded = self._steps_taken + 1, self._has_graded or trial.stage == "grade"
        journal.running = None
        if evaluator.effective:
            journal.effective[trial.label] = evaluator.effective
        request = self._request
        if after.verdict == "degraded" and (
            after.knob in request.accepted or self._off_the_clock(lambda: request.accept(after))
        ):
            after = replace(after, verdict="won", reason=f"{trial.reason} You accepted the harm. {after.reason}")
        if after.verdict == "won":
            assert after.speeds and after.grade
            effective = journal.effective[trial.label]
            journal.results.append(Result((after.label,), after.change, after.speeds, after.grade, effective))
            journal.combined = None
        if after.verdict == "void" or (after.verdict, after.stage) == ("inconclusive", "confirm"):
            self._unsettled.append(after.label)
        yield from self._record(after)
        return after

    def _combine(self) -> Generator[Event, None, None]:
        """Gains need not add up, and harm does. The latest winner is dropped until the rest hold together."""
        journal = self._journal
        while journal.results and len(journal.results) + len(self._harness.adopted) > 1 and not journal.combined:
            winners = [journal.trials[result.winners[0]] for result in journal.results]
            together = Trial(
                knob="together",
                value=f"{len(winners)} winners",
                change=self._base,
                verdict="running",
                reason="Measuring all winners against the start…",
                rate=winners[0].rate,
                speeds=winners[0].speeds if len(winners) == 1 else None,
                fits_more_context=any(winner.fits_more_context for winner in winners),
            )
            journal.running = winners[-1].label
            journal.save(self._path)
            yield Progress(together.reason.rstrip("…"))
            evaluator = TrialEvaluator(self._harness, self._costs, self._request, {})
            steps = evaluator.guarded(evaluator.combine(together), together)
            together = yield from relayed(steps, lambda event: event if isinstance(event, Progress) else None)
            journal.running = None
            if together.verdict == "won" or _within_accepted_harm(together, [*self._harness.adopted, *winners]):
                assert together.speeds and together.grade
                labels = tuple(winner.label for winner in winners)
                journal.combined = Result(
                    labels, together.change, together.speeds, together.grade, journal.results[-1].effective
                )
            else:
                journal.results.pop()
                reason = f"Together with the other winners: {together.reason}"
                yield from self._record(replace(winners[-1], verdict=together.verdict, reason=reason))

    def _has_time_for(self, trial: Trial) -> bool:
        """The budget limits what is begun. A confirmed gain is always graded, and every tune takes a first step."""
        if trial.stage == "grade" or not self._steps_taken:
            return True
        costs, change, winners = self._costs, trial.change, len(self._journal.results)
        left_s = self._budget_s - self._elapsed_s
        if trial.stage == "screen":
            combining_s = costs.confirm_s(self._base) if winners > 1 and not self._journal.combined else 0
            return costs.screen_s(change, self._screens_at_depth(trial)) + combining_s <= left_s
        if not winners:  # to stop here would leave a tune that has seen a gain with nothing to offer
            return gain_of(trial) >= _CLEAR_LEAD or costs.confirm_s(change) <= left_s
        rest_s = costs.confirm_s(change) + costs.grade_s(not self._has_graded) + costs.confirm_s(self._base | change)
        return self._elapsed_s + rest_s <= _OVERTIME * self._budget_s

    def _off_the_clock(self, ask: Callable[[], Answer]) -> Answer:
        self._journal.save(self._path)
        asked_at, answer = self._harness.clock(), ask()
        self._started += self._harness.clock() - asked_at
        return answer

    def _defer(self, trials: list[Trial], reason: str) -> Iterator[Trial]:
        for trial in trials:
            if trial.verdict == "waiting":  # a confirmed trial keeps the sentence that its grade will add to
                yield from self._record(
                    replace(trial, verdict="deferred", reason=trial.reason if trial.stage == "grade" else reason)
                )

    def _close(self, trials: list[Trial], verdict: TrialVerdict, reason: str) -> Iterator[Trial]:
        for trial in trials:
            yield from self._record(replace(trial, verdict=verdict, reason=reason))

    def _record(self, trial: Trial) -> Iterator[Trial]:
        self._journal.trials[trial.label] = trial
        self._journal.save(self._path)
        yield trial


def _reopened(trial: Trial, request: Request) -> Trial:
    """Waiting again, if this request could decide it differently."""
    may_add_pairs = (trial.verdict, trial.stage) == ("inconclusive", "confirm") and request.budget_s is None
    is_accepted = trial.verdict == "degraded" and trial.knob in request.accepted
    return replace(trial, verdict="waiting", reason="") if may_add_pairs or is_accepted else trial


def _within_accepted_harm(together: Trial, winners: list[Trial]) -> bool:
    accepted = [one.grade.kl_mean or 0 for one in winners if one.grade and one.harm_was_accepted]
    grade = together.grade if together.verdict == "degraded" else None
    return bool(accepted and grade and (grade.kl_mean or 0) <= sum(accepted) + (grade.limit or 0))
