"""One side of a comparison: the model under one set of settings, in a fresh worker."""

import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any, Self, TypeVar

from msgspec.structs import replace

from redkiln.app.library.local.store import LocalModel
from redkiln.app.measure.battery import Case
from redkiln.app.measure.timed_texts import Turns
from redkiln.app.session.session import Session
from redkiln.app.stats.verdict import Passes
from redkiln.engine.api.events import Event, Finished, Fragment, Loaded, Progress
from redkiln.engine.api.messages import Message, Request
from redkiln.engine.api.probes import Passage, Probed
from redkiln.engine.common.errors import Stopped
from redkiln.engine.runtimes.race import WorkerStarter
from redkiln.engine.settings import Overrides, Sampling
from redkiln.engine.worker.client import Worker
from redkiln.engine.worker.messages import Adjust, Measure, Probe

Last = TypeVar("Last", bound=Event)

# Answers are sampled: a greedy one would flip for good at a near-tie, and so look like a reliable loss.
_ANSWER_SAMPLING = Sampling(temperature=0.5, max_tokens=512)
_ANSWER_CHARACTERS = 100
_VARIANTS = cycle(range(512))  # shared by all arms, since an expert cache is warm again after a restart


class Arm:
    """A worker that is silent for `patience_s` is ended, and that is a failure."""

    def __init__(
        self,
        title: str,
        model: LocalModel,
        overrides: Overrides,
        start: WorkerStarter,
        patience_s: float,
        stop: threading.Event | None = None,
    ) -> None:
        def start_watched(*arguments: Any) -> Worker:
            worker = start(*arguments)
            worker.patience_s = patience_s
            return worker

        self.title, self._stop = title, stop
        self.session = Session(model, overrides, start_watched)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.session.close()

    def load(self) -> Generator[Progress, None, Loaded]:
        return self._follow(self.session.load(self._stop), Loaded)

    def adjust(self, overrides: Overrides) -> Generator[Progress, None, Loaded]:
        before = self.session.loaded
        assert before
        after = yield from self._follow(self.session.run(Adjust(overrides), self._stop), Loaded)
        self.session.loaded = replace(after, settings=replace(after.settings, runtime=before.settings.runtime))
        return self.session.loaded

    def measure(
        self,
        prompt_tokens: int,
        steps: int,
        depth: int = 0,
        variant: int = 0,
        turns: Callable[[int], Turns] = lambda _: (),
        looks_up: bool = False,
    ) -> Generator[Progress, None, Finished]:
        """Greedy, to the last step whatever the model says. The prompt is prose, and ends in the variant's `turns`."""
        assert self.session.loaded
        variant = next(_VARIANTS) if self.session.loaded.settings.offloads_experts else variant
        sampling = Sampling(temperature=0, max_tokens=steps)
        job = Measure(
            prompt_tokens, sampling, prose=True, depth=depth, variant=variant, turns=turns(variant), looks_up=looks_up
        )
        return self._follow(self.session.run(job, self._stop), Finished)

    def probe(self, passages: Sequence[Passage], path: Path) -> Generator[Progress, None, Probed]:
        return self._follow(self.session.run(Probe(tuple(passages), str(path)), self._stop), Probed)

    def answer(
        self, cases: Sequence[Case], seeds: int, is_settled: Callable[[str, list[bool]], bool] = lambda *_: False
    ) -> Generator[Progress, None, Passes]:
        """A case is asked with one seed after another, until its answers so far show that it `is_settled`."""
        passes: dict[str, list[bool]] = {}
        for done, case in enumerate(cases if seeds else ()):
            yield Progress(f"{self.title}: Asking questions", done, len(cases))
            answers = passes[case.name] = [self._passes(case, 0)]
            while len(answers) < seeds and not is_settled(case.name, answers):
                answers.append(self._passes(case, len(answers)))
        return passes

    def _passes(self, case: Case, seed: int) -> bool:
        self._check_stop()
        job = Request((Message("user", case.question),), replace(_ANSWER_SAMPLING, seed=seed))
        answer, enough = "", threading.Event()
        for event in self.session.run(job, self._stop, enough):
            # Cut by length, not by when the stop arrives, so that a rerun reads the same text.
            if isinstance(event, Fragment) and len(answer := answer + event.answer) >= _ANSWER_CHARACTERS:
                enough.set()
        self._check_stop()
        return case.accepts(answer[:_ANSWER_CHARACTERS])

    def _follow(self, events: Iterable[Event], last: type[Last]) -> Generator[Progress, None, Last]:
        for event in events:
            if isinstance(event, Progress):
                yield replace(event, stage=f"{self.title}: {event.stage}")
        self._check_stop()
        assert isinstance(event, last)
        return event

    def _check_stop(self) -> None:
        if self._stop and self._stop.is_set():
            raise Stopped
