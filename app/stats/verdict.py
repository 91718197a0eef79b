"""From measurements to a verdict. Nothing here runs a model."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal

import msgspec

from redkiln.engine.api.events import Event
from redkiln.engine.api.probes import Phase

if TYPE_CHECKING:  # it imports numpy, which the chat's first paint should not wait for
    from redkiln.app.stats.distribution import Distance

Verdict = Literal["identical", "equivalent", "degraded", "inconclusive"]
Passes = Mapping[str, Sequence[bool]]
"""For each case, whether each of its seeded answers was right."""

LOWEST_LIMIT, HIGHEST_LIMIT = 0.01, 0.03
REFERENCE_LIMIT = 0.1
# One phase has few positions, so its mean is noisier than the whole probe's.
_PHASE_ALLOWANCE = 2
_STANDARD_ERRORS = 3
_FEWEST_TELLING_CASES = 3


class Answers(msgspec.Struct, frozen=True):
    cases: int
    passed_off: int
    passed_on: int
    lost: tuple[str, ...]
    """Always right with the switch off, and never with it on."""
    gained: tuple[str, ...]
    wavering: tuple[str, ...]
    """Sometimes right in both arms: the model's own flakiness."""


class Grade(Event, frozen=True, kw_only=True):
    verdict: Verdict
    reason: str
    kl_mean: float | None = None
    top1: float | None = None
    kl_by_phase: dict[Phase, float] = msgspec.field(default_factory=dict)
    floor: float | None = None
    limit: float | None = None
    answers: Answers | None = None
    reference_kl: float | None = None
    notes: tuple[str, ...] = ()


def compare_answers(off: Passes, on: Passes) -> Answers:
    def wavers(passes: Sequence[bool]) -> bool:
        return any(passes) and not all(passes)

    return Answers(
        cases=len(off),
        passed_off=sum(map(all, off.values())),
        passed_on=sum(map(all, on.values())),
        lost=tuple(name for name in off if all(off[name]) and not any(on[name])),
        gained=tuple(name for name in off if all(on[name]) and not any(off[name])),
        wavering=tuple(name for name in off if wavers(off[name]) and wavers(on[name])),
    )


def floor_is_high(floor: "Distance") -> bool:
    return 2 * floor.mean > HIGHEST_LIMIT


def passes_at_any_floor(change: "Distance") -> bool:
    return not _is_past(change, LOWEST_LIMIT)


def _is_past(change: "Distance", limit: float) -> bool:
    return change.mean > limit or max(change.by_phase().values()) > _PHASE_ALLOWANCE * limit


def judge(change: "Distance", floor: "Distance | None", answers: Answers | None, reference_kl: float | None) -> Grade:
    """`change` is on against off, and `floor` the larger of what a restart and a change of rounding do."""
    if not change.is_finite:
        phase = next(phase for phase, kl in change.by_phase().items() if not math.isfinite(kl))
        return Grade(verdict="degraded", reason=f"With it on, the model's output is not a number in the {phase} phase.")
    limit = max(2 * floor.mean if floor else 0, LOWEST_LIMIT)
    if floor and floor_is_high(floor):  # twice such a floor would let real harm through, so its spread sets the limit
        spread = math.hypot(floor.standard_error, min(change.standard_error, floor.standard_error))
        limit = max(floor.mean + _STANDARD_ERRORS * spread, HIGHEST_LIMIT)
    notes = []
    if answers and answers.passed_off < _FEWEST_TELLING_CASES:
        notes.append(f"The model is sure of only {answers.passed_off} of the questions, so the answers tell little.")
    verdict, reason = _decide(change, limit, answers, reference_kl)
    return Grade(
        verdict=verdict,
        reason=reason,
        kl_mean=change.mean,
        top1=change.top1,
        kl_by_phase=change.by_phase(),
        floor=floor.mean if floor else None,
        limit=limit,
        answers=answers,
        reference_kl=reference_kl,
        notes=tuple(notes),
    )


def _decide(
    change: "Distance", limit: float, answers: Answers | None, reference_kl: float | None
) -> tuple[Verdict, str]:
    if reference_kl is not None and reference_kl > REFERENCE_LIMIT:
        return "inconclusive", f"Even with it off, {far_from_the_cpu(reference_kl)}"
    if _is_past(change, limit):
        worst = max(change.by_phase().items(), key=lambda entry: entry[1])[0]
        figures = describe_distance(change.mean, change.top1, limit)
        return "degraded", f"It changes what the model predicts, most in the {worst} phase: {figures}."
    if answers and answers.lost:
        return "degraded", f"It loses answers that are always right without it: {', '.join(answers.lost)}."
    if change.identical:
        return "identical", "The model predicts exactly the same."
    if limit > 2 * HIGHEST_LIMIT:
        return "inconclusive", f"Rounding alone moves this model so much that harm would not show (KL {limit:.2g})."
    figures = describe_distance(change.mean, change.top1, limit)
    return "equivalent", f"It changes no more than rounding could: {figures}."


def describe_distance(kl_mean: float, top1: float, limit: float | None = None) -> str:
    harmless = "" if limit is None else f", where up to {limit:.2g} is harmless"
    return f"the same next token {top1:.1%} of the time, and a difference (KL) of {kl_mean:.2g}{harmless}"


def far_from_the_cpu(reference_kl: float) -> str:
    figures = f"a difference (KL) of {reference_kl:.2g}, where up to {REFERENCE_LIMIT} is normal"
    return f"the model's predictions are far from llama.cpp on the CPU: {figures}."
