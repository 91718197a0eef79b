"""The rates sweep. Its record is saved after every run, so a cancel or a crash loses none."""

import threading
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from redkiln.app.common.display import NOT_RECORDED
from redkiln.app.config.file import layered_overrides
from redkiln.app.library.local.store import LocalModel, spellings
from redkiln.app.measure.arm import Arm
from redkiln.app.measure.disturbance import DisturbanceMonitor
from redkiln.app.rates.compare import Difference, differences
from redkiln.app.rates.describing import describe_model, describe_setup
from redkiln.app.rates.forecast import Forecast
from redkiln.app.rates.keeping import RecordFile
from redkiln.app.rates.record import Record, Run, read_rates
from redkiln.app.rates.tiers import CLEAN_RUNS, GENERATED_TOKENS, STANDARD_TIERS, tier_tokens
from redkiln.app.session.pausing import measuring
from redkiln.engine.api.events import Event, Finished, Loaded, Progress
from redkiln.engine.common.errors import DoesNotFit, RedkilnError, Stopped
from redkiln.engine.gguf.header import read_header
from redkiln.engine.hardware.placement import place
from redkiln.engine.memory.traffic import token_traffic
from redkiln.engine.runtimes.race import WorkerStarter
from redkiln.engine.runtimes.routes import start_worker
from redkiln.engine.settings import Overrides, parse_settings

DEFAULT_BUDGET_S = 15 * 60.0
_MOST_RUNS = 2 * CLEAN_RUNS
_FIRST_CONTEXT = 4096 + GENERATED_TOKENS
_WARM_UP_S = 0.7
_PATIENCE_S = 900.0
_NO_TIME = "not run, for time"


class SweepPlan(Event, frozen=True):
    setup: Record
    loaded: Loaded
    tiers: tuple[str, ...]
    estimate_s: float


class Swept(Event, frozen=True):
    """The record so far. The last event is one of these."""

    record: Record
    path: str | None
    """None until a run has been saved."""
    news: str = ""
    is_failure: bool = False
    unsaved_because: str = ""
    failed_tiers: tuple[str, ...] = ()
    """Those that an error ended in this sweep. One that does not fit counts only if it was asked for by name."""


@dataclass(frozen=True)
class SweepRequest:
    tiers: list[str] | None = None
    """None takes the standard tiers that fit the budget."""
    budget_s: float = DEFAULT_BUDGET_S
    extends: tuple[Path, Record] | None = None


class Sweep:
    def __init__(
        self, model: LocalModel, overrides: Overrides, request: SweepRequest, start: WorkerStarter = start_worker
    ) -> None:
        self._model, self._overrides, self._request, self._start = model, overrides, request, start
        self._header = read_header(Path(model.path))
        settings = parse_settings(layered_overrides(spellings(model.name), overrides))
        self._limit: int = settings.context or self._header.hyperparameter("context_length", _FIRST_CONTEXT)
        if self._limit < 2 * GENERATED_TOKENS:
            raise RedkilnError(
                f"A context of {self._limit} is too short for a rates row.", "Raise the setting context."
            )
        self._first_context = min(self._limit, max(_FIRST_CONTEXT, settings.prefill_chunk or 0))
        self._monitor = DisturbanceMonitor(self._header, place(settings).gpus)
        self._file = RecordFile(request.extends[0] if request.extends else None)
        self._arm: Arm | None = None
        self._failed: list[str] = []

    def run(self, stop: threading.Event | None = None) -> Iterator[Event]:
        """Yield progress, the `SweepPlan`, and a `Swept` after each run. A stop after the plan is no error."""
        with measuring():
            yield from self._run(stop)

    def _run(self, stop: threading.Event | None) -> Iterator[Event]:
        self._stop, self._started = stop, time.monotonic()
        try:
            plan = yield from self._plan()
            yield plan
            try:
                yield from self._run_tiers(plan)
            except Stopped:
                self._leave_out([tier for tier in plan.tiers if not self._record.runs_of(tier)], "cancelled")
            yield self._saved()
        finally:
            self._close()

    def _plan(self) -> Generator[Event, None, SweepPlan]:
        request = self._request
        model = yield from describe_model(self._model, self._stop)
        loaded = yield from self._load(self._first_context)
        assert self._arm and loaded.memory_plan and loaded.settings.context
        self._record = describe_setup(self._arm.session, model)
        self._overrides = self._overrides | {"engine": loaded.engine, "runtime": loaded.settings.runtime}
        if request.extends:
            # Read again now that we hold the GPU: another sweep may have added to it since.
            latest = read_rates(request.extends[0])
            _require_same_setup(request.extends[0], differences(latest, self._record))
            self._record = latest
        cache_per_token = loaded.memory_plan.cache / loaded.settings.context
        on_gpu = bool(loaded.settings.gpu_layers)
        self._forecast = Forecast(token_traffic(self._header), cache_per_token, on_gpu, (yield from self._warm_up()))

        wanted = [tier for tier in request.tiers or STANDARD_TIERS if len(self._record.clean_runs(tier)) < CLEAN_RUNS]
        tiers: list[str] = []
        total_s = time.monotonic() - self._started
        for tier in wanted:
            tier_s = self._forecast.tier_s(self._prompt_tokens(tier))
            if tier_tokens(tier) > self._limit:
                self._leave_out([tier], f"past the context of {self._limit:,}")
            elif tiers and not request.tiers and total_s + tier_s > request.budget_s:
                self._leave_out([tier], _NO_TIME)
            else:
                tiers.append(tier)
                total_s += tier_s
        return SweepPlan(self._record, loaded, tuple(tiers), total_s)

    def _run_tiers(self, plan: SweepPlan) -> Generator[Event, None, None]:
        needs = {tier: self._prompt_tokens(tier) + GENERATED_TOKENS for tier in plan.tiers}
        # One load serves all tiers that leave the same layers on the GPU; a longer one must not slow them.
        shared = max((need for need in needs.values() if need <= (plan.loaded.longest_context or 0)), default=0)
        for tier in plan.tiers:
            ends_at = time.monotonic() - self._started + self._forecast.tier_s(self._prompt_tokens(tier))
            if not self._request.tiers and tier != plan.tiers[0] and ends_at > 1.25 * self._request.budget_s:
                self._leave_out([tier], _NO_TIME)
                continue
            try:
                loaded = self._arm.session.loaded if self._arm and self._arm.session.worker_pid else None
                if not loaded or (loaded.settings.context or 0) < needs[tier]:
                    yield from self._load(max(shared, needs[tier]))
                    yield from self._warm_up()
                yield from self._run_tier(tier)
            except RedkilnError as failure:  # its text may name a path, so it stays out of the record
                self._failed += [tier] if self._request.tiers or not isinstance(failure, DoesNotFit) else []
                if not self._record.runs_of(tier):
                    self._leave_out([tier], "does not fit" if isinstance(failure, DoesNotFit) else "the engine failed")
                yield msgspec.structs.replace(self._saved(f"{tier}: {failure.cause}"), is_failure=True)

    def _run_tier(self, tier: str) -> Generator[Event, None, None]:
        assert self._arm and self._arm.session.loaded
        session, loaded = self._arm.session, self._arm.session.loaded
        for _ in range(_MOST_RUNS):
            if (clean := len(self._record.clean_runs(tier))) >= CLEAN_RUNS:
                return
            self._arm.title = f"{tier}, run {clean + 1} of {CLEAN_RUNS}"
            card_in_use, before = self._monitor.card_in_use(loaded), self._monitor.now(session.worker_pid)
            finished = yield from self._arm.measure(self._prompt_tokens(tier), GENERATED_TOKENS)
            assert finished.prefill_tps and finished.decode_tps
            disturbance = self._monitor.since(before, session.worker_pid, loaded, finished.steps_per_s)
            run = Run(
                tier=tier,
                prefill_tps=float(f"{finished.prefill_tps:.6g}"),
                decode_tps=float(f"{finished.decode_tps:.6g}"),
                prompt_tokens=finished.prompt_tokens,
                gpu_layers=loaded.settings.gpu_layers,
                disturbance=card_in_use or (disturbance.cause if disturbance else None),
                tokens_per_step=finished.tokens_per_step if loaded.settings.has_drafter else None,
                draft_acceptance=finished.draft_acceptance,
                expert_hit_rate=finished.expert_hit_rate,
                device_layers=tuple(one.layers for one in loaded.memory_plan.devices) if loaded.memory_plan else (),
            )
            self._record = self._record.with_run(run)
            if self._record.runs[-1].stall:
                remark = "It stalled, and is left out."
            else:
                remark, self._forecast = run.disturbance or "", replace(self._forecast, known=finished)
            yield self._saved(
                f"{tier}: prefill {run.prefill_tps:,.0f}, decode {run.decode_tps:.1f} tok/s. {remark}".strip()
            )

    def _prompt_tokens(self, tier: str) -> int:
        return min(tier_tokens(tier), self._limit - GENERATED_TOKENS)

    def _load(self, context: int) -> Generator[Progress, None, Loaded]:
        self._close()
        self._arm = Arm(
            "Measuring", self._model, self._overrides | {"context": context}, self._start, _PATIENCE_S, self._stop
        )
        return self._arm.load()

    def _warm_up(self) -> Generator[Progress, None, Finished]:
        """Ever longer prompts, so that no run pays for a runtime's first meeting with a shape."""
        assert self._arm
        self._arm.title, tokens = "Warming up", 32
        while True:
            finished = yield from self._arm.measure(tokens, 16)
            if (finished.ttft_s or 0) > _WARM_UP_S or 2 * tokens + 16 > self._first_context:
                return (yield from self._arm.measure(tokens, 16))
            tokens *= 2

    def _leave_out(self, tiers: list[str], why: str) -> None:
        left_out = self._record.left_out | {tier: why for tier in tiers if not self._record.runs_of(tier)}
        self._record = msgspec.structs.replace(self._record, left_out=left_out)

    def _saved(self, news: str = "") -> Swept:
        if self._record.runs:
            self._file.save(self._record)
        path = self._file.path
        return Swept(self._record, str(path) if path else None, news, False, self._file.problem, tuple(self._failed))

    def _close(self) -> None:
        if self._arm:
            self._arm.session.close()


def _require_same_setup(path: Path, found: list[Difference]) -> None:
    # The plan sizes these by the memory that is free, and by the tier.
    found = [one for one in found if one.what not in ("settings.expert_cache", "settings.cpu_expert_layers")]
    # A setting that is newer than the record cannot have been changed since.
    if found := [one for one in found if not (one.what.startswith("settings.") and one.first == NOT_RECORDED)]:
        first = f"{found[0].what} was {found[0].first} and is {found[0].second}"
        raise RedkilnError(f"Tiers cannot be added to {path.name}: {first}.", "Measure a new row.")
