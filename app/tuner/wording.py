"""A tune's events as text, for both views."""

from redkiln.app.common.display import duration
from redkiln.app.measure.wording import with_spread
from redkiln.app.profiles.store import describe_change
from redkiln.app.profiles.trial import DISTURBED_ENDING, Outcome, Planned, Trial
from redkiln.app.stats.speed import RATES, Effect
from redkiln.app.stats.verdict import Grade
from redkiln.presets.knob import Knob

COLUMNS = ("Knob", "Rate", "Off", "On", "Gain", "Accuracy", "Verdict")
_ACCURACY_WORDS = {
    "exact": "It should not change the output.",
    "rounding": "It should change only rounding.",
    "lossy": "It gives up some precision.",
    "unknown": "Its effect on the output is unknown.",
}


def _effect_cells(effect: Effect) -> tuple[str, str, str]:
    off, on, gain = effect.figures
    return with_spread(effect.off, off), with_spread(effect.on, on), f"{gain:+.1%}"


def trial_cells(trial: Trial) -> tuple[str, ...]:
    figures = (trial.rate, *_effect_cells(trial.speeds.of(trial.rate))) if trial.speeds else ("", "", "", "")
    verdict = "disturbed" if trial.verdict == "void" else trial.verdict
    return trial.label, *figures, trial.grade.verdict if trial.grade else "", verdict


def describe_grade(grade: Grade) -> str:
    if grade.kl_mean is None or grade.verdict == "identical":
        return grade.verdict
    return f"{grade.verdict} (KL {grade.kl_mean:.2g}, limit {grade.limit:.2g}, same top token {grade.top1:.1%})"


def describe_knob(knob: Knob, trials: list[Trial]) -> str:
    changes = "; ".join(describe_change(trial.change) for trial in trials if trial.change)
    lines = [
        f"{knob.id}: {knob.description or 'One of your own knobs.'} {_ACCURACY_WORDS[knob.accuracy]}",
        f"Tries: {changes}" if changes else f"Tries nothing here. {' '.join(trial.reason for trial in trials)}",
        f"Danger: {knob.danger}" if knob.danger else "",
        f"Source: {knob.source}" if knob.source else "",
    ]
    return "\n".join(filter(None, lines))


def describe_plan(plan: Planned) -> str:
    waiting = sum(trial.verdict == "waiting" for trial in plan.trials)
    count = f"{plan.within_budget} of {waiting}" if plan.within_budget < waiting else str(waiting)
    return (
        f"{'Resuming' if plan.resumed else 'Tuning'} {plan.engine}: {count} trial{'s' * (waiting != 1)}, "
        f"about {duration(plan.estimate_s)} if one wins. Winners are confirmed {plan.depth:,} tokens into the context."
    )


def describe_outcome(outcome: Outcome) -> str:
    lines = []
    disturbed = [trial for trial in outcome.trials if trial.verdict == "void"]
    if result := outcome.result:
        lines.append(f"Best: {describe_change(result.change)}")
        for name in RATES:
            before, after, gain = _effect_cells(result.speeds.of(name))
            lines.append(f"{name.title()}: {before} before, {after} after ({gain})")
        lines.append(f"Accuracy: {describe_grade(result.grade)}")
    elif any(trial.verdict == "won" for trial in outcome.trials):
        lines.append("The winners have yet to be graded together with your adopted knobs.")
    elif not disturbed or any(trial.speeds and trial.verdict != "void" for trial in outcome.trials):
        lines.append("Nothing was shown to be both faster and as accurate.")
    if disturbed:
        count = f"{len(disturbed)} trial{'s' * (len(disturbed) != 1)}"
        cause = disturbed[-1].reason.removesuffix(DISTURBED_ENDING)
        lines.append(f"{count} could not be timed. {cause} Tune again on an idle machine.")
    left = f" {outcome.left_over} left for the next tune." if outcome.left_over else ""
    took = f"{'Cancelled after' if outcome.cancelled else 'It took'} {duration(outcome.elapsed_s)}."
    return "\n".join([*lines, took + left])
