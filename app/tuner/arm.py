"""One side of a comparison: the model under one set of settings, in a fresh worker."""

import threading
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Self

import msgspec

from redkiln.app.chat.runner import ModelRunner
from redkiln.app.tuner.battery import Case
from redkiln.app.tuner.verdict import Passes
from redkiln.engine.errors import RedkilnError
from redkiln.engine.events import Event, Finished, Fragment, Loaded, Progress
from redkiln.engine.passages import Passage, Probed
from redkiln.engine.settings import Sampling
from redkiln.engine.text.turns import Turn
from redkiln.engine.worker.messages import Chat, Probe

# Answers are sampled: a greedy one would flip for good at a near-tie, and so look like a reliable loss.
_ANSWER_SAMPLING = Sampling(temperature=0.5, max_tokens=512)
_ANSWER_CHARACTERS = 100


class Arm:
    def __init__(self, title: str, runner: ModelRunner, patience_s: float) -> None:
        self._title, self._runner, self._patience_s = title, runner, patience_s

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self._runner.close()

    def load(self) -> Generator[Progress, None, Loaded]:
        for event in self._runner.load():
            if isinstance(event, Progress):
                yield self._titled(event)
        assert self._runner.loaded
        return self._runner.loaded

    def probe(self, passages: Sequence[Passage], path: Path) -> Generator[Progress, None, Probed]:
        for event in self._patiently(self._runner.run(Probe(tuple(passages), str(path)))):
            if isinstance(event, Progress):
                yield self._titled(event)
        assert isinstance(event, Probed)
        return event

    def answer(self, cases: Sequence[Case], seeds: int) -> Generator[Progress, None, Passes]:
        passes = {}
        for done, case in enumerate(cases):
            yield self._titled(Progress("Asking questions", done, len(cases)))
            passes[case.name] = [self._passes(case, seed) for seed in range(seeds)]
        return passes

    def _passes(self, case: Case, seed: int) -> bool:
        job = Chat((Turn("user", case.question),), msgspec.structs.replace(_ANSWER_SAMPLING, seed=seed))
        answer, enough = "", threading.Event()
        for event in self._patiently(self._runner.run(job, enough)):
            # Cut by length, not by when the stop arrives, so that a rerun reads the same text.
            if isinstance(event, Fragment) and len(answer := answer + event.answer) >= _ANSWER_CHARACTERS:
                enough.set()
        assert isinstance(event, Finished)
        return case.accepts(answer[:_ANSWER_CHARACTERS])

    def _titled(self, progress: Progress) -> Progress:
        return msgspec.structs.replace(progress, stage=f"{self._title}: {progress.stage}")

    def _patiently(self, events: Iterator[Event]) -> Iterator[Event]:
        """A worker that goes silent is ended, and that is a failure."""
        heard, hung = threading.Event(), threading.Event()
        finished = False

        def watch() -> None:
            while heard.wait(self._patience_s):
                heard.clear()
                if finished:
                    return
            hung.set()
            self._runner.close()

        threading.Thread(target=watch, daemon=True).start()
        try:
            for event in events:
                heard.set()
                yield event
        except RedkilnError as error:
            raise (RedkilnError(f"The engine hung for {self._patience_s:.0f} s.") if hung.is_set() else error) from None
        finally:
            finished = True
            heard.set()
