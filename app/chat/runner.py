"""One model, kept ready: obtained, loaded in a worker, and loaded again if that worker dies."""

import threading
from collections.abc import Iterator
from typing import Self

from redkiln.app.config import layered_overrides
from redkiln.app.library.obtain import obtain
from redkiln.app.library.store import LocalModel, spellings
from redkiln.engine.events import Event, Loaded, Progress
from redkiln.engine.runtimes.race import Launch, WorkerStarter
from redkiln.engine.runtimes.routes import start_worker
from redkiln.engine.settings import Overrides, Settings, parse_settings
from redkiln.engine.worker.messages import Chat, Measure, Probe


class ModelRunner:
    """Use it from one thread at a time; `close` and `worker_pid` may come from any."""

    def __init__(self, spec: str, overrides: Overrides, start: WorkerStarter = start_worker) -> None:
        self.spec = spec
        self.model: LocalModel | None = None
        self.loaded: Loaded | None = None
        self._overrides = overrides
        self._start = start
        self._launch: Launch | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    @property
    def worker_pid(self) -> int | None:
        worker = self._launch and self._launch.worker
        return worker.pid if worker and worker.alive else None

    def settings(self) -> Settings:
        """What the user asked for. What took effect is in `loaded`."""
        return parse_settings(self._layered_overrides())

    def _layered_overrides(self) -> Overrides:
        return layered_overrides(spellings(self.model.name if self.model else self.spec), self._overrides)

    def load(self, stop: threading.Event | None = None) -> Iterator[Event]:
        """Yield nothing if the model is loaded; else progress, the `LocalModel` and at last `Loaded`."""
        if self.loaded and self.worker_pid and self._launch and not self._launch.is_outdated():
            return
        if self.loaded and not self.worker_pid:
            yield Progress("The engine's process had ended; loading the model again")
        self.close()
        for event in obtain(self.spec, stop):
            if isinstance(event, LocalModel):
                self.model = event
            yield event
        assert self.model
        self._launch = Launch(self.model.path, self._layered_overrides(), self._start)
        for event in self._launch.run(stop):
            if isinstance(event, Loaded):
                self.loaded = event
            yield event

    def run(self, job: Chat | Measure | Probe, stop: threading.Event | None = None) -> Iterator[Event]:
        assert self._launch and self._launch.worker, "load() comes first"
        return self._launch.worker.run(job, stop)

    def close(self) -> None:
        self.loaded = None
        if self._launch:
            self._launch.close()
