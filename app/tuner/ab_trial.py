"""Timing two sets of settings in pairs, in the order off, on, on, off, so that a drift favours neither.

Outside load only ever slows a run. So such a run is repeated, and if no repeat is calm, the fastest stands.
"""

import statistics
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace

from redkiln.app.profiles.trial import Speeds
from redkiln.app.stats.speed import RATES, Decision, Pair, Sample, effect
from redkiln.app.tuner.harness import Harness, Text, TimedRun, Workload
from redkiln.engine.api.events import Loaded, Progress
from redkiln.engine.settings import Overrides, about, spelled, value_of

_MOST_DISTURBED_IN_A_ROW = 3
_MOST_DISTURBED = 12
_SHORT_WARM_UP = Workload(8, 4)
_SLOW_SHARE = 0.87
"""Under this share of its arm's usual rate, a run met some load that no sensor saw."""
_RUNS_TO_SEE_STALLS = 16
_STEADY_AFTER, _STEADY_TRIES = 3, 2
"""After so many runs in a row with no calm repeat, the load is steady, and waiting for its end would be in vain."""


class Disturbed(Exception):
    """The runs cannot be believed. It holds the latest reason."""


class NoOp(Exception):
    """The switch did not engage. It holds how that is known."""


@dataclass(frozen=True)
class RunPlan:
    work: Workload
    texts: tuple[Text, ...] = ("prose",)
    runs_each: int = 1
    """Runs that make one sample. More than one pays where a load is slow."""
    tries: int = 3
    """The most that a run is made while something slows it."""
    text_sets_rate: bool = False
    """As with speculation. Each sample then has every text, and a slow run is no sign of load."""

    def works(self, pair: int) -> list[Workload]:
        """The same for both arms, and new from pair to pair, so that no arm wins by its luck with one text."""
        first = pair * self.runs_each if self.text_sets_rate else pair // 2 * self.runs_each
        numbers = (divmod(number, len(self.texts)) for number in range(first, first + self.runs_each))
        return [replace(self.work, text=self.texts[text], variant=variant) for variant, text in numbers]


class ABTrial:
    def __init__(self, harness: Harness, off: Overrides, change: Overrides, plan: RunPlan) -> None:
        self._harness, self._change, self._plan = harness, change, plan
        self._arms = off, off | change
        self._pairs: list[Pair] = []
        self._disturbed_runs = self._busy_pairs = self._never_calm = self._repeats = 0
        self._seen: tuple[list[Sample], list[Sample]] = [], []
        self._hiccups = [0, 0]
        self._latest_arm: int | None = None
        self.loaded: dict[int, Loaded] = {}
        """Off is 0, and on is 1."""

    def speeds(self) -> Speeds:
        effects = effect(self._pairs, "decode"), effect(self._pairs, "prefill")
        return Speeds(*effects, len(self._pairs), self._plan.work.depth, self._disturbed_runs, self._busy_pairs)

    @property
    def has_met_load(self) -> bool:
        return bool(self._repeats)

    @property
    def is_erratic(self) -> bool:
        """Whether the knob itself seems to cause slow runs, which the repeats would hide."""
        off, on = self._hiccups
        return on >= max(3 * (off + 1), len(self._pairs) * self._plan.runs_each / 5)

    @property
    def may_be_erratic(self) -> bool:
        """Too few pairs have run to tell."""
        return self._hiccups[1] > self._hiccups[0] and len(self._pairs) * self._plan.runs_each < _RUNS_TO_SEE_STALLS

    def run(self, decide: Callable[[Sequence[Pair]], Decision | None]) -> Generator[Progress | Speeds, None, Decision]:
        disturbed_in_a_row = 0
        while True:
            runs = {}
            for arm in (1, 0) if len(self._pairs) % 2 else (0, 1):
                runs[arm] = yield from self._sample(arm)
            if reasons := [run.disturbance for run in runs.values() if run.disturbance]:
                self._disturbed_runs, disturbed_in_a_row = self._disturbed_runs + len(reasons), disturbed_in_a_row + 1
                is_too_often = self._disturbed_runs >= _MOST_DISTURBED + len(self._pairs)
                if disturbed_in_a_row >= _MOST_DISTURBED_IN_A_ROW or is_too_often:
                    raise Disturbed(reasons[-1])
                continue
            disturbed_in_a_row = 0
            self._pairs.append((runs[0].rates, runs[1].rates))
            decision = decide(self._pairs)
            is_busy = any(run.is_busy for run in runs.values())
            self._busy_pairs += is_busy or bool(decision and self._harness.card_in_use())
            if len(self._pairs) > 1:
                yield self.speeds()
            if decision:
                return decision

    def _sample(self, arm: int) -> Generator[Progress, None, TimedRun]:
        harness, work = self._harness, self._plan.work
        is_new = (yield from harness.switch(self._arms[arm])) or arm not in self.loaded
        self._note_loaded(arm, harness.situation().loaded)
        if is_new:
            self._seen[arm].append((yield from harness.time_run(work)).rates)
        elif arm != self._latest_arm:
            yield from harness.time_run(replace(_SHORT_WARM_UP, depth=work.depth))
        self._latest_arm = arm
        runs = []
        for work in self._plan.works(len(self._pairs)):
            runs.append((yield from self._calm_run(arm, work)))
        rates = {rate: statistics.geometric_mean(run.rates[rate] for run in runs) for rate in RATES}
        disturbance = next((run.disturbance for run in runs if run.disturbance), None)
        return TimedRun(rates, disturbance, any(run.is_busy for run in runs))

    def _calm_run(self, arm: int, work: Workload) -> Generator[Progress, None, TimedRun]:
        tried: list[TimedRun] = []
        for _ in range(_STEADY_TRIES if self._never_calm >= _STEADY_AFTER else self._plan.tries):
            run = yield from self._harness.time_run(work)
            if run.disturbance:
                return run
            if not (run.is_busy or self._is_slow(arm, run.rates)):
                self._never_calm = 0
                break
            tried.append(run)
            self._repeats += 1
        else:
            run = TimedRun({rate: max(one.rates[rate] for one in tried) for rate in RATES}, None, True)
            self._never_calm += 1
        self._hiccups[arm] += bool(tried) and not any(one.is_busy for one in tried)
        self._seen[arm].append(run.rates)
        return run

    def _is_slow(self, arm: int, rates: Sample) -> bool:
        return not self._plan.text_sets_rate and any(
            rates[rate] < _SLOW_SHARE * statistics.median_high(one[rate] for one in self._seen[arm][-9:])
            for rate in RATES
        )

    def _note_loaded(self, arm: int, loaded: Loaded) -> None:
        first = self.loaded.setdefault(arm, loaded)
        others = [first] + ([] if any(about(key).moves_layers for key in self._change) else [self.loaded[0]])
        if any(_placement(one) != _placement(loaded) for one in others):
            raise Disturbed("The model was placed differently from one load to the next: free memory is changing.")
        if arm == 1 and first is loaded:
            _check_engaged(self._change, self.loaded[0], loaded)


def _placement(loaded: Loaded) -> object:
    devices = loaded.memory_plan.devices if loaded.memory_plan else ()
    return loaded.device, loaded.settings.gpu_layers, [one.layers for one in devices]


def _check_engaged(change: Overrides, off: Loaded, on: Loaded) -> None:
    if all(value_of(on.settings, key) == value_of(off.settings, key) for key in change):
        kept = ", ".join(f"{key}={spelled(value_of(on.settings, key))}" for key in change)
        is_variable = all(key.startswith("env.") for key in change)
        raise NoOp("This runtime does not read that variable." if is_variable else f"The engine still reports {kept}.")
    only_kernels = all(about(key).engine == "triton" for key in change)
    if only_kernels and on.launch_digest and on.launch_digest == off.launch_digest:
        raise NoOp("For this model, the very same kernels are launched.")
