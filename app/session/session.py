"""One model, kept ready: obtained, loaded in a worker, and loaded again if that worker dies."""

import threading
from collections.abc import Iterable, Iterator
from typing import Self

from redkiln.app.config.file import layered_overrides
from redkiln.app.library.hub.obtain import obtain
from redkiln.app.library.local.store import LocalModel, spellings
from redkiln.app.profiles.store import Layered, identify_if_tuned
from redkiln.app.session.remembered import find_again
from redkiln.app.session.tuned import TunedSettings
from redkiln.engine.api.events import Event, Loaded, Progress
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.runtimes.installed import Runtime
from redkiln.engine.runtimes.race import Launch, WorkerStarter
from redkiln.engine.runtimes.routes import start_worker
from redkiln.engine.settings import Overrides, Settings, parse_settings, without_sampling
from redkiln.engine.worker.messages import ModelJob


class Session:
    """Use it from one thread at a time; `close` and `worker_pid` may come from any."""

    def __init__(self, spec: str | LocalModel, overrides: Overrides, start: WorkerStarter = start_worker) -> None:
        self._given = spec
        self.spec = spec if isinstance(spec, str) else spec.name
        self.model = None if isinstance(spec, str) else spec
        self.loaded: Loaded | None = None
        self.runtime: Runtime | None = None
        self.tuned: Layered | None = None
        """The profile that the load used."""
        self.recommended_sampling: Overrides = {}
        """The model's own. Known from its first load on."""
        self.command_line = overrides
        self.start = start
        self._launch: Launch | None = None
        self._asked: Overrides = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    @property
    def worker_pid(self) -> int | None:
        worker = self._launch and self._launch.worker
        return worker.pid if worker and worker.alive else None

    def for_model(self, spec: str, path: str = "") -> "Session":
        """One like this for another model, or this one. `path` is where that model last was."""
        if self.model and path == self.model.path:
            return self
        if self.model and self.worker_pid and not path and spec in (self.spec, self.model.name, self.model.path):
            return self
        session = Session(spec, self.command_line, self.start)
        session.model = LocalModel(spec, path, 0) if path else None
        return session

    def settings(self) -> Settings:
        """What the user asked for. What took effect is in `loaded`."""
        return parse_settings(self.overrides())

    def overrides(self) -> Overrides:
        """Once a model has loaded, with its tuned profile."""
        if self.tuned:
            return self.tuned.overrides
        return layered_overrides(spellings(self.model.name if self.model else self.spec), self.command_line)

    def load(self, stop: threading.Event | None = None) -> Iterator[Event]:
        """Yield nothing if the model is loaded; else progress, the `LocalModel` and at last `Loaded`."""
        is_running = self.loaded and self.worker_pid and self._launch and not self._launch.is_outdated()
        if is_running and not self._has_new_settings():
            return
        if self.loaded and not self.worker_pid:
            yield Progress("The engine's process had ended; loading the model again")
        self.close()
        for event in self._obtain(stop):
            if isinstance(event, LocalModel):
                self.model = event
            yield event
        assert self.model
        yield from identify_if_tuned(self.model, self.command_line, stop)
        settings = TunedSettings(self.model, self.command_line)
        self._asked = without_sampling(settings.untuned)
        tuned = {runtime: layered.overrides for runtime, layered in settings.by_runtime.items()}
        try:
            self._launch = Launch(self.model.path, settings.untuned | settings.choice, self.start, tuned)
            for event in self._launch.run(stop):
                if isinstance(event, Loaded) and (runtime := self._launch.runtime):
                    self.runtime, self.tuned = runtime, settings.by_runtime.get(runtime)
                    self.recommended_sampling = dict(event.recommended_sampling)
                    event = self.loaded = settings.explained(event, runtime)
                yield event
        except RedkilnError as error:
            if tuned:
                error.fix = f"{error.fix} The model has a tuned profile, which --set profile=off leaves out.".strip()
            raise

    def _has_new_settings(self) -> bool:
        assert self.model
        return without_sampling(layered_overrides(spellings(self.model.name), self.command_line)) != self._asked

    def _obtain(self, stop: threading.Event | None) -> Iterable[Event]:
        if not isinstance(self._given, str):
            return [self._given]
        # A model that was here once is not downloaded again unasked.
        return [find_again(self.model.name, self.model.path)] if self.model else obtain(self._given, stop)

    def run(
        self, job: ModelJob, stop: threading.Event | None = None, enough: threading.Event | None = None
    ) -> Iterator[Event]:
        assert self._launch and self._launch.worker, "load() comes first"
        return self._launch.worker.run(job, stop, enough)

    def close(self) -> None:
        self.loaded = None
        if self._launch:
            self._launch.close()
