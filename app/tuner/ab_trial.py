"""Timing two sets of settings in pairs, in the order off, on, on, off, so that a drift favours neither."""

import statistics
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace

from redkiln.app.measure.disturbance import STALL_SHARE
from redkiln.app.profiles.trial import Speeds
from redkiln.app.stats.speed import RATES, Decision, Pair, effect
from redkiln.app.tuner.harness import Harness, TimedRun, Workload
from redkiln.engine.api.events import Loaded, Progress
from redkiln.engine.settings import Overrides, about, spelled, value_of

_MOST_DISTURBED_IN_A_ROW = 3
_MOST_DISTURBED = 12
_SHORT_WARM_UP = Workload(8, 4)


class Disturbed(Exception):
    """Too many runs could not be believed. It holds the latest reason."""


class NoOp(Exception):
    """The switch did not engage. It holds how that is known."""


@dataclass(frozen=True)
class RunPlan:
    work: Workload
    runs_each: int = 1
    """Runs that make one sample. More than one pays where a load is slow."""


class ABTrial:
    def __init__(self, harness: Harness, off: Overrides, change: Overrides, plan: RunPlan) -> None:
        self._harness, self._change, self._plan = harness, change, plan
        self._arms = off, off | change
        self._pairs: list[Pair] = []
        self._disturbed_runs = 0
        self._best_decode = [0.0, 0.0]
        self._latest_arm: int | None = None
        self.loaded: dict[int, Loaded] = {}
        """Off is 0, and on is 1."""

    def speeds(self) -> Speeds:
        effects = effect(self._pairs, "decode"), effect(self._pairs, "prefill")
        return Speeds(*effects, len(self._pairs), self._plan.work.depth, self._disturbed_runs)

    def run(self, decide: Callable[[Sequence[Pair]], Decision | None]) -> Generator[Progress | Speeds, None, Decision]:
        disturbed_in_a_row = 0
        while True:
            runs = {}
            for arm in (1, 0) if len(self._pairs) % 2 else (0, 1):
                runs[arm] = yield from self._sample(arm)
            if reasons := [run.disturbance for run in runs.values() if run.disturbance]:
                self._disturbed_runs, disturbed_in_a_row = self._disturbed_runs + len(reasons), disturbed_in_a_row + 1
                if disturbed_in_a_row >= _MOST_DISTURBED_IN_A_ROW or self._disturbed_runs >= _MOST_DISTURBED + len(
                    self._pairs
                ):
                    raise Disturbed(reasons[-1])
                continue
            disturbed_in_a_row = 0
            self._pairs.append((runs[0].rates, runs[1].rates))
            decision = decide(self._pairs)
            if (decision or len(self._pairs) == 1) and (reason := self._harness.card_in_use()):
                raise Disturbed(reason)
            if len(self._pairs) > 1:
                yield self.speeds()
            if decision:
                return decision

    def _sample(self, arm: int) -> Generator[Progress, None, TimedRun]:
        harness, work = self._harness, self._plan.work
        is_new = (yield from harness.switch(self._arms[arm])) or arm not in self.loaded
        self._note_loaded(arm, harness.situation().loaded)
        if is_new or arm != self._latest_arm:
            yield from harness.time_run(work if is_new else replace(_SHORT_WARM_UP, depth=work.depth))
        self._latest_arm = arm
        runs = []
        for _ in range(self._plan.runs_each):
            runs.append((yield from harness.time_run(work)))
        rates = {rate: statistics.geometric_mean(run.rates[rate] for run in runs) for rate in RATES}
        disturbance = next((run.disturbance for run in runs if run.disturbance), None)
        if not disturbance:
            self._best_decode[arm] = max(self._best_decode[arm], rates["decode"])
        return TimedRun(
            rates, disturbance or ("A run stalled." if rates["decode"] < STALL_SHARE * self._best_decode[arm] else None)
        )

    def _note_loaded(self, arm: int, loaded: Loaded) -> None:
        first = self.loaded.setdefault(arm, loaded)
        others = [first] + ([] if any(about(key).moves_layers for key in self._change) else [self.loaded[0]])
        if any((one.device, one.settings.gpu_layers) != (loaded.device, loaded.settings.gpu_layers) for one in others):
            raise Disturbed("The model was placed differently from one load to the next: free memory is changing.")
        if arm == 1 and first is loaded:
            _check_engaged(self._change, self.loaded[0], loaded)


def _check_engaged(change: Overrides, off: Loaded, on: Loaded) -> None:
    if all(value_of(on.settings, key) == value_of(off.settings, key) for key in change):
        kept = ", ".join(f"{key}={spelled(value_of(on.settings, key))}" for key in change)
        is_variable = all(key.startswith("env.") for key in change)
        raise NoOp("This runtime does not read that variable." if is_variable else f"The engine still reports {kept}.")
    only_kernels = all(about(key).engine == "triton" for key in change)
    if only_kernels and on.launch_digest and on.launch_digest == off.launch_digest:
        raise NoOp("For this model, the very same kernels are launched.")
