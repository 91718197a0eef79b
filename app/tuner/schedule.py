"""Which trials a tune takes, in what order, and how many of them fit its budget."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from redkiln.app.config.knobs import changes_of
from redkiln.app.profiles.trial import Goal, TimedText, Trial
from redkiln.app.tuner.costs import Costs
from redkiln.app.tuner.offers import ENGINE_KEYS, Situation, offered_changes, out_of_scope
from redkiln.engine.api.messages import Message
from redkiln.engine.settings import Overrides, spelled
from redkiln.presets.knob import Knob

DEFAULT_BUDGET_S = 15 * 60.0
RECENT_CHATS = 20
_FALSE_LEADS = 0.3
"""The share of trials that pass the screen and then fail to confirm."""
_EXPECTED_WINNERS = 1


@dataclass(frozen=True)
class Request:
    knobs: list[Knob]
    named: bool = False
    """The user chose these knobs, so one that does not apply is listed with the reason."""
    goal: Goal = "balanced"
    budget_s: float | None = DEFAULT_BUDGET_S
    depth: int | None = None
    timed_on: TimedText = "mixed"
    recent_chats: Callable[[], Iterable[Sequence[Message]]] = field(default=tuple)
    """Called only to time `chats`."""
    own_keys: Collection[str] = ()
    """The settings that the user has changed."""
    accepted: Collection[str] = ()
    """Knobs to keep even if they are degraded."""
    consult: Callable[[Knob, list[Trial]], bool] = field(default=lambda *_: True)
    """Asked before each knob."""
    accept: Callable[[Trial], bool] = field(default=lambda _: False)
    """Asked about any other trial that is faster and degraded."""


def plan_trials(request: Request, situation: Situation) -> list[Trial]:
    """The most promising first."""
    trials = []
    for knob in sorted(request.knobs, key=lambda knob: -_promise(knob, request)):
        is_pinned = _keys(knob) & ENGINE_KEYS and not ENGINE_KEYS.isdisjoint(request.own_keys)
        refusal = "Your settings name the engine or the runtime." if is_pinned else out_of_scope(knob, situation)
        changes = [] if refusal else offered_changes(knob, situation)
        if request.named or _serves(knob, request):
            trials += [Trial(knob=knob.id, value=_value_text(knob, change), change=change) for change in changes]
        if request.named and not changes:
            reason = refusal or "It is in effect already."
            trials.append(Trial(knob=knob.id, value="-", change={}, verdict="skipped", reason=reason))
    return trials


def _keys(knob: Knob) -> set[str]:
    return set(changes_of(knob)[0])


def _serves(knob: Knob, request: Request) -> bool:
    return (request.goal, knob.moves) not in (("decode", "prefill"), ("prefill", "decode"), ("prefill", "long"))


def _promise(knob: Knob, request: Request) -> float:
    # A setting that was moved off its default is the likeliest to be wrong.
    was_moved = not _keys(knob).isdisjoint(request.own_keys)
    return knob.promise + (0.5 if was_moved else 0) + (0.25 if knob.moves == request.goal else 0)


def _value_text(knob: Knob, change: Overrides) -> str:
    varied = [key for key in change if len({str(one.get(key)) for one in changes_of(knob)}) > 1]
    if len(change) == 1 or (varied and varied[0] not in ENGINE_KEYS):
        return spelled(change[(varied or list(change))[0]])
    return "off" if set(change.values()) == {"unset"} else "on"


def estimate(
    costs: Costs, trials: Iterable[Trial], at_depth: Callable[[Trial], bool], budget_s: float | None
) -> tuple[float, int]:
    """Seconds, and how many of `trials` they cover."""
    total, covered, finishing = 0.0, 0, 0.0
    for trial in trials:
        cost = costs.screen_s(trial.change, at_depth(trial)) + _FALSE_LEADS * costs.confirm_s(trial.change)
        if covered and budget_s and total + cost + finishing > budget_s:
            break
        finishing = finishing or _EXPECTED_WINNERS * costs.confirm_s(trial.change) + costs.grade_s(with_baseline=True)
        total, covered = total + cost, covered + 1
    return total + finishing, covered
