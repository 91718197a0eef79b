"""The three steps of one trial: screen, confirm, grade. Each is taken on top of the winners so far."""

from collections.abc import Callable, Generator, Sequence
from math import inf

from msgspec.structs import replace

from redkiln.app.profiles.trial import DISTURBED_ENDING, Goal, Speeds, Trial, TrialVerdict
from redkiln.app.stats import speed
from redkiln.app.stats.speed import LIVE, RATES, Decision, Pair, Rate
from redkiln.app.tuner.ab_trial import ABTrial, Disturbed, NoOp
from redkiln.app.tuner.costs import Costs, rule_for
from redkiln.app.tuner.harness import Harness
from redkiln.app.tuner.reasons import speed_reason
from redkiln.app.tuner.relay import relayed
from redkiln.app.tuner.schedule import Request
from redkiln.engine.api.events import Event, Progress
from redkiln.engine.common.errors import EngineFailure, RedkilnError
from redkiln.engine.settings import Overrides, Settings
from redkiln.presets.knob import Knob

Step = Generator[Event, None, Trial]
"""It yields progress and the trial as it fills in. The trial that it returns is `waiting` if it has a next step."""

_MORE_CONTEXT = 1.1
_LONGEST_LIVE_CONFIRM_S = 120.0
"""On a noisy machine, one doubtful knob would otherwise take the whole budget."""


def screens_at_depth(knob: Knob, goal: Goal) -> bool:
    return "long" in (goal, knob.moves)


def gain_of(trial: Trial) -> float:
    return trial.speeds.of(trial.rate).gain if trial.speeds else 0.0


class TrialEvaluator:
    def __init__(
        self, harness: Harness, costs: Costs, request: Request, base: Overrides, deadline: float = inf
    ) -> None:
        """Past the harness's `deadline`, a knob that is still in doubt gets no more pairs."""
        self._deadline = deadline
        self._harness, self._costs, self._goal, self._base = harness, costs, request.goal, base
        self._is_thorough = request.budget_s is None
        self.effective: Settings | None = None
        """What took effect in the latest arm that was on."""

    def take_step(self, trial: Trial, knob: Knob) -> Step:
        steps = {"screen": self._screen, "confirm": self._confirm, "grade": self._grade}
        return self.guarded(steps[trial.stage](trial, knob), trial)

    def guarded(self, step: Step, trial: Trial) -> Step:
        """Turn whatever stops a step into its verdict."""
        verdict: TrialVerdict
        try:
            return (yield from step)
        except Disturbed as disturbed:
            verdict, reason = "void", f"{disturbed}{DISTURBED_ENDING}"
        except NoOp as no_op:
            verdict, reason = "no-op", f"It did not engage, so nothing changed. {no_op}"
        except EngineFailure as failure:
            verdict, reason = "failed", failure.cause
        except RedkilnError as refusal:
            verdict, reason = "skipped", refusal.cause
        return replace(trial, verdict=verdict, reason=reason)

    def _rates_for(self, knob: Knob) -> Sequence[Rate]:
        for wish in (self._goal, knob.moves):
            if wish in ("decode", "long"):
                return ("decode",)
            if wish == "prefill":
                return ("prefill",)
        return RATES

    @property
    def _guards_other_rate(self) -> bool:
        return self._goal not in RATES

    def _screen(self, trial: Trial, knob: Knob) -> Step:
        rule, rates = rule_for(trial.change), self._rates_for(knob)
        plan = self._costs.run_plan(trial.change, screens_at_depth(knob, self._goal))
        ab_trial = ABTrial(self._harness, self._base, trial.change, plan)

        def decide(pairs: Sequence[Pair]) -> Decision | None:
            """Beside load the first look is passed over, unless time is up and it is clear."""
            looks = [look for look in rule.screen_looks if look <= len(pairs)]
            if not (looks and ab_trial.has_met_load and self._harness.clock() > self._deadline):
                is_too_early = ab_trial.has_met_load and len(looks) < 2
                return None if is_too_early else speed.screen(pairs, rule, rates, self._guards_other_rate)
            decision = speed.screen(pairs[: looks[-1]], rule, rates, self._guards_other_rate)
            if decision and (decision.finding in ("faster", "slower") or len(looks) > 1):
                return decision
            raise Disturbed("Other programs slowed so many runs that the time ran out.")

        trial = yield from self._timed(replace(trial, rate=rates[0]), ab_trial, decide)
        trial = replace(
            trial, engaged="unconfirmed" if any(key.startswith("env.") for key in trial.change) else "confirmed"
        )
        off, on = (ab_trial.loaded[arm].longest_context or 0 for arm in (0, 1))
        if self._goal == "long" and on > _MORE_CONTEXT * off:
            reason = f"A context of {on:,} fits, not {off:,}. {trial.reason}"
            return replace(trial, verdict="waiting", stage="grade", reason=reason, fits_more_context=True)
        if trial.verdict == "waiting":
            return replace(
                trial, stage="confirm", reason=f"It looks {gain_of(trial):.0%} faster, which fresh runs must confirm."
            )
        return trial

    def _confirm(self, trial: Trial, _knob: Knob | None = None) -> Step:
        rule, rate = rule_for(trial.change), trial.rate
        ab_trial = ABTrial(self._harness, self._base, trial.change, self._costs.run_plan(trial.change, True))
        started = self._harness.clock()

        def decide(pairs: Sequence[Pair]) -> Decision | None:
            next_look = min((look for look in rule.confirm_looks if look > len(pairs)), default=len(pairs))
            length_s = (self._harness.clock() - started) * next_look / len(pairs)
            is_too_long = started + length_s > self._deadline or (rule is LIVE and length_s > _LONGEST_LIVE_CONFIRM_S)
            gives_up = is_too_long and len(pairs) >= 2 * min(rule.confirm_looks) and not self._is_thorough
            decision = speed.confirm(pairs, rule, rate, self._guards_other_rate, gives_up)
            is_hasty = decision and decision.finding == "faster" and ab_trial.may_be_erratic and not gives_up
            return None if is_hasty else decision

        trial = yield from self._timed(trial, ab_trial, decide)
        if trial.verdict == "waiting" and ab_trial.is_erratic:
            return replace(trial, verdict="inconclusive", reason="It is often faster, but some runs are much slower.")
        return replace(trial, stage="grade") if trial.verdict == "waiting" else trial

    def _grade(self, trial: Trial, knob: Knob | None = None) -> Step:
        grade = yield from self._harness.grade(trial.change, self._base if knob else None)
        if grade.verdict in ("identical", "equivalent"):
            unseen = " No driver says whether it obeyed the variable." if trial.engaged == "unconfirmed" else ""
            return replace(trial, verdict="won", grade=grade, reason=f"{trial.reason} {grade.reason}{unseen}")
        verdict: TrialVerdict = "inconclusive" if grade.verdict == "inconclusive" else "degraded"
        return replace(trial, verdict="failed" if grade.kl_mean is None else verdict, grade=grade, reason=grade.reason)

    def combine(self, together: Trial) -> Step:
        """Measure winners as one trial, unless it has its speeds, and grade them with those of earlier tunes."""
        timed = replace(together, verdict="waiting") if together.speeds else (yield from self._confirm(together))
        if timed.verdict != "waiting" and not together.fits_more_context:
            return timed
        return (yield from self._grade(timed))

    def _timed(self, trial: Trial, ab_trial: ABTrial, decide: Callable[[Sequence[Pair]], Decision | None]) -> Step:
        def shown_as(event: Progress | Speeds) -> Event | None:
            if isinstance(event, Speeds):
                return replace(trial, speeds=event)
            return None if "Reading the prompt" in event.stage else event

        decision = yield from relayed(ab_trial.run(decide), shown_as)
        self.effective = ab_trial.loaded[1].settings
        _check_threads_had_cores(ab_trial, decision)
        return replace(
            trial,
            verdict="waiting" if decision.finding == "faster" else decision.finding,
            reason=speed_reason(decision, ab_trial.speeds(), rule_for(trial.change)),
            rate=decision.rate,
            speeds=ab_trial.speeds(),
        )


def _check_threads_had_cores(ab_trial: ABTrial, decision: Decision) -> None:
    """Pairing cannot cancel load that favours one arm. Only a finding that goes against it still holds."""
    off, on = (ab_trial.loaded[arm].settings.threads or 0 for arm in (0, 1))
    speeds = ab_trial.speeds()
    if on != off and 2 * speeds.busy_pairs > speeds.pairs and (decision.finding == "faster") == (on < off):
        raise Disturbed("Other programs kept the CPU busy, which favours fewer threads.")
