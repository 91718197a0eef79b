"""What a tune reports, and keeps as evidence."""

from typing import Literal

import msgspec

from redkiln.app.stats.speed import Effect, Rate
from redkiln.app.stats.verdict import Grade
from redkiln.engine.api.events import DevicePlan, Event
from redkiln.engine.settings import Overrides, Settings

Goal = Literal["balanced", "decode", "prefill", "long"]
TimedText = Literal["mixed", "prose", "code", "chats"]
"""`mixed` is prose and code editing."""
Stage = Literal["screen", "confirm", "grade"]
TrialVerdict = Literal[
    "waiting",
    "running",
    "won",
    "adopted",
    "no gain",
    "slower",
    "trade-off",
    "inconclusive",
    "degraded",
    "failed",
    "no-op",
    "void",
    "skipped",
    "deferred",
]
UNDECIDED = ("waiting", "running", "void", "deferred")
_SWITCH_WORDS = {"1": "on", "0": "off", "unset": "off"}
DISTURBED_ENDING = " It will be tried again."
"""Follows the cause in the reason of a trial whose runs were disturbed. Its verdict is `void` in JSON."""


class Speeds(msgspec.Struct, frozen=True):
    decode: Effect
    prefill: Effect
    pairs: int
    depth: int
    disturbed_runs: int = msgspec.field(default=0, name="void_cells")
    """Those that were discarded."""
    busy_pairs: int = 0
    """Of `pairs`, those that were timed beside other programs' load."""

    def of(self, rate: Rate) -> Effect:
        return self.decode if rate == "decode" else self.prefill


class Trial(Event, frozen=True, kw_only=True):
    """One value of one knob. It is sent again whenever it changes."""

    knob: str
    value: str
    change: Overrides
    verdict: TrialVerdict = "waiting"
    reason: str = ""
    stage: Stage = "screen"
    """The step that comes next, or that decided."""
    rate: Rate = "decode"
    speeds: Speeds | None = None
    grade: Grade | None = None
    engaged: Literal["confirmed", "unconfirmed"] | None = None
    fits_more_context: bool = False

    @property
    def harm_was_accepted(self) -> bool:
        return self.verdict in ("won", "adopted") and self.grade is not None and self.grade.verdict == "degraded"

    @property
    def label(self) -> str:
        return f"{self.knob}={self.value}"

    @property
    def title(self) -> str:
        """A variable's raw `1` would tell a reader nothing."""
        if any(key.startswith("env.") for key in self.change) and self.value in _SWITCH_WORDS:
            return f"{self.knob}={_SWITCH_WORDS[self.value]}"
        return self.label if self.change else self.knob


class Result(msgspec.Struct, frozen=True):
    """Winners together: their speed against the tune's start, and their accuracy against no tuning at all."""

    winners: tuple[str, ...]
    change: Overrides
    speeds: Speeds
    grade: Grade
    effective: Settings


class Planned(Event, frozen=True):
    """Sent first, and again if another engine wins."""

    engine: str
    trials: tuple[Trial, ...]
    depth: int
    estimate_s: float
    within_budget: int
    """How many of the undecided trials the estimate covers."""
    resumed: bool
    timed_on: TimedText = "mixed"
    devices: tuple[DevicePlan, ...] = ()
    """Where the model is split."""


class Outcome(Event, frozen=True):
    trials: tuple[Trial, ...]
    result: Result | None
    """None where nothing won."""
    elapsed_s: float
    estimate_s: float
    cancelled: bool

    @property
    def left_over(self) -> int:
        return sum(trial.verdict in UNDECIDED for trial in self.trials)
