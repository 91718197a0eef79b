"""Grade quants of one model against a better file of it: accuracy, speed, and the context that fits."""

import statistics
import threading
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from redkiln.app.library.fit.quant_families import difference, quant_title
from redkiln.app.library.local.headers import local_header
from redkiln.app.library.local.store import LocalModel
from redkiln.app.measure.arm import Arm
from redkiln.app.measure.disturbance import Disturbance, DisturbanceMonitor
from redkiln.app.session.pausing import measuring
from redkiln.app.stats.distribution import Distance, distance
from redkiln.app.stats.verdict import Passes, Verdict, judge
from redkiln.app.tuner.grade import Effort, other_rounding, scratch_folder
from redkiln.app.tuner.passages import graded_passages, graded_questions, probe_context
from redkiln.engine.api.events import Event, Finished, Progress
from redkiln.engine.api.probes import Probed
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.hardware.placement import place
from redkiln.engine.runtimes.race import WorkerStarter
from redkiln.engine.runtimes.routes import start_worker
from redkiln.engine.settings import Overrides

_UNRELATED_TOP1 = 0.1
_PHASE_S, _RUNS, _MOST_RUNS = 0.5, 3, 6
_FIX = "Give two quants of one model, such as its Q4_K_M and its Q8_0."


class QuantGrade(Event, frozen=True, kw_only=True):
    """Of the better file itself, too: that one has no `verdict`."""

    model: str
    path: str
    quant: str
    bytes: int
    verdict: Verdict | None = None
    kl_mean: float | None = None
    top1: float | None = None
    limit: float | None = None
    """The KL up to which it counts as equivalent."""
    questions: int = 0
    answers_lost: tuple[str, ...] = ()
    answers_gained: tuple[str, ...] = ()
    engine: str | None = None
    prefill_tps: float | None = None
    decode_tps: float | None = None
    disturbance: str | None = None
    longest_context: int | None = None
    gpu_layers: int | None = None
    layers: int | None = None
    problem: str | None = None
    """Why it has no figures."""


@dataclass(frozen=True)
class _Reference:
    probed: Probed
    floor: Distance
    passes: Passes


class QuantGrader:
    """One file is loaded at a time. All run with no tuned profile and no speculation, and are timed on equal work."""

    def __init__(
        self,
        better: LocalModel,
        overrides: Overrides,
        start: WorkerStarter = start_worker,
        stop: threading.Event | None = None,
        effort: Effort | None = None,
    ) -> None:
        self._better, self._start, self._stop, self._effort = better, start, stop, effort or Effort()
        context = probe_context(local_header(Path(better.path)), self._effort.long_prompt)
        self._overrides = {"profile": False, "speculation": "off"} | overrides | {"context": context}
        self._passages = graded_passages(self._effort.steps, self._effort.long_prompt)
        self._work: tuple[int, int] | None = None

    def run(self, models: Sequence[LocalModel]) -> Iterator[Event]:
        """Yield progress, and a `QuantGrade` for each file, the better one first. One that fails has its `problem`."""
        for model in models:
            if why := difference(model, self._better):
                raise RedkilnError(f"{model.name} and {self._better.name} are not the same model: {why}.", _FIX)
        with measuring(), scratch_folder() as folder:
            reference = yield from self._run_better(Path(folder))
            for model in models:
                try:
                    yield (yield from self._grade(model, reference, Path(folder) / "quant.npy"))
                except RedkilnError as failure:
                    yield replace(described(model), problem=str(failure))

    def _run_better(self, folder: Path) -> Generator[Event, None, _Reference]:
        with self._arm(self._better) as arm:
            loaded = yield from arm.load()
            row = yield from self._timed(arm, self._better)
            probed = yield from arm.probe(self._passages, folder / "better.npy")
            cases = graded_questions(self._effort.cases_each, self._effort.long_prompt, probed)
            passes = yield from arm.answer(cases, self._effort.seeds, lambda _, so_far: len(set(so_far)) > 1)
            yield from arm.adjust(arm.session.overrides() | other_rounding(loaded))
            floor = distance(probed, (yield from arm.probe(self._passages, folder / "quant.npy")))
        if not floor.is_finite:
            raise RedkilnError(f"The output of {self._better.name} is not a number.", "Get that file again.")
        # A question on which the better file wavers shows nothing about another.
        sure = {name: answers for name, answers in passes.items() if len(set(answers)) == 1}
        yield replace(row, questions=len(sure))
        return _Reference(probed, floor, sure)

    def _grade(self, model: LocalModel, better: _Reference, path: Path) -> Generator[Progress, None, QuantGrade]:
        with self._arm(model) as arm:
            yield from arm.load()
            row = yield from self._timed(arm, model)
            change = self._distance(model, better.probed, (yield from arm.probe(self._passages, path)))
            cases = graded_questions(self._effort.cases_each, self._effort.long_prompt, better.probed)
            passes = yield from arm.answer(
                [case for case in cases if case.name in better.passes],
                self._effort.seeds,
                lambda name, so_far: so_far[-1] == better.passes[name][0],
            )
        changed = [name for name, answers in passes.items() if answers[-1] != better.passes[name][0]]
        lost = tuple(name for name in changed if better.passes[name][0])
        grade = judge(change, better.floor, None, None)
        return replace(
            row,
            verdict="degraded" if lost else grade.verdict,
            kl_mean=grade.kl_mean,
            top1=grade.top1,
            limit=grade.limit,
            questions=len(passes),
            answers_lost=lost,
            answers_gained=tuple(name for name in changed if name not in lost),
        )

    def _distance(self, model: LocalModel, better: Probed, probed: Probed) -> Distance:
        names = f"{model.name} and {self._better.name}"
        if probed.tokens_digest != better.tokens_digest:
            raise RedkilnError(f"{names} do not have the same vocabulary: they cut a text into other tokens.", _FIX)
        if not (change := distance(better, probed)).is_finite:
            raise RedkilnError(f"The output of {model.name} is not a number.", "Get that file again.")
        if change.top1 < _UNRELATED_TOP1:
            cause = (
                f"{names} agree on only {change.top1:.0%} of tokens: they are not the same model, or one is damaged."
            )
            raise RedkilnError(cause, _FIX)
        return change

    def _timed(self, arm: Arm, model: LocalModel) -> Generator[Progress, None, QuantGrade]:
        loaded, pid, header = arm.session.loaded, arm.session.worker_pid, local_header(Path(model.path))
        assert loaded
        work = self._work or (32, 8)
        for _ in range(1 if self._work else 3):  # these warm up; a short prompt understates a GPU's rate
            finished = yield from arm.measure(*work)
            prompt, steps = (round(_PHASE_S * (rate or 0)) for rate in (finished.prefill_tps, finished.decode_tps))
            work = self._work or (min(max(prompt, 64), 1024), min(max(steps, 16), 128))
        self._work, runs = work, list[tuple[Disturbance | None, Finished]]()
        monitor = DisturbanceMonitor(header, place(arm.session.settings()).gpus)
        while len(runs) < _MOST_RUNS and sum(not disturbance for disturbance, _ in runs) < _RUNS:
            yield Progress(f"{arm.title}: Timing", len(runs), _MOST_RUNS)
            before = monitor.now(pid)
            finished = yield from arm.measure(*work)
            runs.append((monitor.since(before, pid, loaded, finished.steps_per_s), finished))
        best = sorted(runs, key=lambda run: (bool(run[0]), -(run[1].decode_tps or 0)))[:_RUNS]
        return replace(
            described(model),
            engine=loaded.engine,
            prefill_tps=statistics.median(finished.prefill_tps or 0 for _, finished in best),
            decode_tps=statistics.median(finished.decode_tps or 0 for _, finished in best),
            disturbance=next((one.cause for one, _ in best if one), None) or monitor.card_in_use(loaded),
            longest_context=loaded.longest_context,
            gpu_layers=loaded.settings.gpu_layers or 0,
            layers=header.hyperparameter("block_count", 0) + 1,
        )

    def _arm(self, model: LocalModel) -> Arm:
        return Arm(described(model).quant, model, self._overrides, self._start, self._effort.patience_s, self._stop)


def described(model: LocalModel) -> QuantGrade:
    """With no figures yet."""
    quant = quant_title(model.name, local_header(Path(model.path)))
    return QuantGrade(model=model.name, path=model.path, quant=quant, bytes=model.bytes)
