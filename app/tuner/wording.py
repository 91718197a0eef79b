"""A tune's events as text, for both views."""

from collections.abc import Iterable

from redkiln.app.common.display import describe_devices, duration
from redkiln.app.measure.wording import with_spread
from redkiln.app.profiles.store import describe_change, describe_tuned
from redkiln.app.profiles.trial import DISTURBED_ENDING, Outcome, Planned, TimedText, Trial
from redkiln.app.stats.speed import RATES, Effect
from redkiln.app.stats.verdict import Grade, describe_distance
from redkiln.presets.knob import Knob

COLUMNS = ("Knob", "Rate", "Off", "On", "Gain", "Accuracy", "Verdict")
TEXT_TITLES: dict[TimedText, str] = {
    "mixed": "prose and code editing",
    "prose": "prose",
    "code": "code editing",
    "chats": "your recent chats",
}
_ACCURACY_WORDS = {
    "exact": "It should not change the output.",
    "rounding": "It should change only rounding.",
    "lossy": "It gives up some precision.",
    "unknown": "Its effect on the output is unknown.",
}


def _effect_cells(effect: Effect) -> tuple[str, str, str]:
    off, on, gain = effect.figures
    return with_spread(effect.off, off), with_spread(effect.on, on), f"{gain:+.1%}"


def trial_remark(trial: Trial, knobs: Iterable[Knob]) -> str:
    """What the knob does, in its description's first sentence, and what came of it."""
    description = next((knob.description for knob in knobs if knob.id == trial.knob), "")
    first, stop, _ = description.partition(". ")
    return f"{first}{stop.strip()} {trial.reason}".strip()


def trial_cells(trial: Trial) -> tuple[str, ...]:
    figures = (trial.rate, *_effect_cells(trial.speeds.of(trial.rate))) if trial.speeds else ("", "", "", "")
    verdict = "disturbed" if trial.verdict == "void" else trial.verdict
    return trial.title, *figures, trial.grade.verdict if trial.grade else "", verdict


def describe_grade(grade: Grade) -> str:
    if grade.kl_mean is None or grade.verdict == "identical":
        return grade.verdict
    return f"{grade.verdict}, with {describe_distance(grade.kl_mean, grade.top1 or 0, grade.limit)}"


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
    count = f"about {plan.within_budget} of {waiting}" if plan.within_budget < waiting else str(waiting)
    depth = f" A gain must also hold in a chat that is already {plan.depth:,} tokens long." * bool(plan.depth)
    lines = [
        f"{'Resuming' if plan.resumed else 'Tuning'} {plan.engine}: {count} trial{'s' * (waiting != 1)}, timed on "
        f"{TEXT_TITLES[plan.timed_on]}, in about {duration(plan.estimate_s)}.{depth}",
        *describe_devices(plan.devices),
    ]
    return "\n".join(lines)


def describe_outcome(outcome: Outcome) -> str:
    lines = []
    disturbed = [trial for trial in outcome.trials if trial.verdict == "void"]
    leads = [trial for trial in outcome.trials if trial.verdict == "deferred" and trial.stage != "screen"]
    if result := outcome.result:
        winners = (trial for trial in outcome.trials if trial.label in result.winners)
        lines.append(f"Best: {describe_tuned(result.change, winners)}")
        for name in RATES:
            before, after, gain = _effect_cells(result.speeds.of(name))
            lines.append(f"{name.title()}: {before} tok/s before, {after} after ({gain})")
        lines.append(f"Accuracy: {describe_grade(result.grade)}")
    elif any(trial.verdict == "won" for trial in outcome.trials):
        lines.append("The winners have yet to be graded together with your adopted knobs.")
    elif not leads and (not disturbed or any(trial.speeds and trial.verdict != "void" for trial in outcome.trials)):
        lines.append(f"Nothing{' so far' * bool(outcome.left_over)} was shown to be both faster and as accurate.")
    for lead in leads:
        gain = f"{lead.speeds.of(lead.rate).gain:.0%} " if lead.speeds else ""
        lines.append(f"{lead.title} looks {gain}faster, but is not checked yet. Tune again to finish it.")
    if disturbed:
        count = f"{len(disturbed)} trial{'s' * (len(disturbed) != 1)}"
        cause = disturbed[-1].reason.removesuffix(DISTURBED_ENDING)
        lines.append(f"{count} could not be timed. {cause} Tune again on an idle machine.")
    left = outcome.left_over
    rest = f" {left} {'trial is' if left == 1 else 'trials are'} left for the next tune." * bool(left)
    took = f"{'Cancelled after' if outcome.cancelled else 'It took'} {duration(outcome.elapsed_s)}."
    return "\n".join([*lines, took + rest])
