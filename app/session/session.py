"""One model, kept ready: obtained, loaded in a worker, and loaded again if that worker dies."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import ClassVar, Literal, Self

from redkiln.app.config.file import layered_overrides
from redkiln.app.library.hub.obtain import find_local, obtain
from redkiln.app.library.local.store import LocalModel, spellings
from redkiln.app.profiles.store import Layered, identify_if_tuned
from redkiln.app.session.pausing import Marker, servers_pause
from redkiln.app.session.remembered import find_again
from redkiln.app.session.sharing import Borrowed, Lender, borrow
from redkiln.app.session.tuned import TunedSettings
from redkiln.app.session.vision import describe_reload, require_vision, vision_overrides
from redkiln.engine.api.errors import NoVision
from redkiln.engine.api.events import Event, Loaded, Progress
from redkiln.engine.common.errors import EngineFailure, RedkilnError, Stopped
from redkiln.engine.hardware.peers import PeerLost, named_peers
from redkiln.engine.runtimes.installed import Runtime
from redkiln.engine.runtimes.race import Launch, WorkerStarter
from redkiln.engine.runtimes.routes import start_worker
from redkiln.engine.settings import Overrides, Settings, parse_settings, without_sampling
from redkiln.engine.worker.messages import ModelJob

Sharing = Literal["alone", "borrows", "lends"]
"""A measurement is alone, and pauses servers. One that borrows uses a worker that holds its model already. One that
lends does so too, and otherwise offers its own."""
_POLL_S = 0.05


class Session:
    """Any thread may use it."""

    _holder: ClassVar["Session | None"] = None
    """Of this process's sessions that lend, the last to start a worker. It makes way for the next."""

    def __init__(
        self,
        spec: str | LocalModel,
        overrides: Overrides,
        start: WorkerStarter = start_worker,
        sharing: Sharing = "alone",
    ) -> None:
        self._given, self._sharing = spec, sharing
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
        self._has_met_images = False
        self._borrowed: Borrowed | None = None
        self._lender: Lender | None = None
        self._measuring = Marker("measuring")
        self._loading = threading.Lock()
        self._jobs: set[object] = set()
        self._used_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    @property
    def worker_pid(self) -> int | None:
        worker = self._borrowed or (self._launch and self._launch.worker)
        return worker.pid if worker and worker.alive else None

    @property
    def is_busy(self) -> bool:
        return bool(self._jobs)

    @property
    def idle_s(self) -> float:
        """Since the last job, whoever sent it."""
        return 0.0 if self._jobs else time.monotonic() - self._used_at

    def for_model(self, spec: str, path: str = "") -> "Session":
        """One like this for another model, or this one. `path` is where that model last was."""
        if self.model and path == self.model.path:
            return self
        if self.model and self.worker_pid and not path and spec in (self.spec, self.model.name, self.model.path):
            return self
        session = Session(spec, self.command_line, self.start, self._sharing)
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

    def require_vision(self) -> None:
        """Raise `NoVision` if an image would be refused. It loads nothing, and passes a model that is not here yet."""
        loaded = self.loaded if self.worker_pid else None
        if loaded and loaded.settings.vision:
            return
        if model := self.model or find_local(self.spec):
            require_vision(model, layered_overrides(spellings(model.name), self.command_line))
        if loaded and self._borrowed:
            cause = "The redkiln that holds this model has loaded it without vision."
            raise NoVision(cause, "Send an image there first, or turn its setting vision on.")

    def load(self, stop: threading.Event | None = None, images: bool = False) -> Iterator[Event]:
        """Yield nothing if the model is loaded; else progress, the `LocalModel` and at last `Loaded`.

        A model that has to be loaded anew for `images` then yields `ReloadedForImages`, and keeps its vision.
        """
        while not self._loading.acquire(timeout=_POLL_S):
            _check(stop)
        try:
            before = self.loaded if self.worker_pid and self.loaded and (self._borrowed or self._is_current()) else None
            if images:
                self.require_vision()
            if not before or (images and not before.settings.vision):
                had_images, self._has_met_images = self._has_met_images, False  # so that text outlives a failure
                yield from self._load(stop, images or (had_images and self.may_see()))
                self._has_met_images = had_images
                if images:  # of a model that turned out to be another redkiln's
                    self.require_vision()
                if before and self.loaded:
                    yield describe_reload(before, self.loaded)
            self._has_met_images |= images
        finally:
            self._loading.release()

    def _load(self, stop: threading.Event | None, images: bool) -> Iterator[Event]:
        if self.loaded and not self.worker_pid and not self._borrowed:
            yield Progress("The engine's process had ended; loading the model again")
        yield from self._close_when_idle(stop)
        for event in self._obtain(stop):
            if isinstance(event, LocalModel):
                self.model = event
            yield event
        assert self.model
        if self._sharing != "alone" and (borrowed := borrow(self.model, self.command_line)):
            self._borrowed, self.loaded, self.runtime, self.tuned = borrowed, borrowed.loaded, None, None
            self.recommended_sampling = dict(borrowed.loaded.recommended_sampling)
            yield borrowed.loaded
            return
        try:
            yield from self._claim_gpu(stop)
            yield from self._start_worker(stop, images)
        finally:
            if not self.loaded:
                self._measuring.remove()

    def _claim_gpu(self, stop: threading.Event | None) -> Iterator[Progress]:
        if self._sharing == "alone":
            self._measuring.put()
            for progress in servers_pause():
                _check(stop)
                yield progress
        elif self._sharing == "lends":
            if (holder := Session._holder) and holder is not self:
                yield from holder._close_when_idle(stop)
            Session._holder = self

    def _close_when_idle(self, stop: threading.Event | None) -> Iterator[Progress]:
        if is_lent := bool(self._lender and self._jobs):
            yield Progress("Waiting for the reply to another program")
        while is_lent and self._jobs and self.worker_pid:
            _check(stop)
            time.sleep(_POLL_S)
        self.close()

    def _start_worker(self, stop: threading.Event | None, images: bool) -> Iterator[Event]:
        assert self.model
        yield from identify_if_tuned(self.model, self.command_line, stop)
        self._asked = self._load_settings()
        vision = vision_overrides(self.model, self._asked, images, may_come=self._sharing != "alone")
        settings = TunedSettings(self.model, self.command_line, vision)
        tuned = {runtime: layered.overrides for runtime, layered in settings.by_runtime.items()}
        try:
            self._launch = Launch(self.model.path, settings.untuned | settings.choice, self.start, tuned)
            for event in self._launch.run(stop):
                if isinstance(event, Loaded) and (runtime := self._launch.runtime):
                    self.runtime, self.tuned = runtime, settings.by_runtime.get(runtime)
                    self.recommended_sampling = dict(event.recommended_sampling)
                    event = self.loaded = settings.explained(event, runtime)
                    if self._sharing == "lends" and (pid := self.worker_pid):
                        with suppress(OSError):  # a full disk is no reason to refuse a load
                            self._lender = Lender(self.model, parse_settings(self._asked), event, pid, self.run)
                yield event
        except RedkilnError as error:
            if tuned:
                error.fix = f"{error.fix} The model has a tuned profile, which --set profile=off leaves out.".strip()
            raise

    def may_see(self) -> bool:
        with suppress(NoVision):
            self.require_vision()
            return True
        return False

    def _is_current(self) -> bool:
        assert self._launch
        return self._load_settings() == self._asked and not self._launch.is_outdated()

    def _load_settings(self) -> Overrides:
        assert self.model
        return without_sampling(layered_overrides(spellings(self.model.name), self.command_line))

    def _obtain(self, stop: threading.Event | None) -> Iterable[Event]:
        if not isinstance(self._given, str):
            return [self._given]
        # A model that was here once is not downloaded again unasked.
        return [find_again(self.model.name, self.model.path)] if self.model else obtain(self._given, stop)

    def run(
        self, job: ModelJob, stop: threading.Event | None = None, enough: threading.Event | None = None
    ) -> Iterator[Event]:
        worker = self._borrowed or (self._launch and self._launch.worker)
        if not (worker and self.loaded):  # by another thread, since `load`
            raise EngineFailure("The model was unloaded.", "Try again to reload it.")
        self._jobs.add(ticket := object())
        remote = self.loaded.settings.remote
        try:
            yield from worker.run(job, stop, enough)
        except PeerLost as failure:
            raise named_peers(failure, remote) from failure
        finally:
            self._used_at = time.monotonic()
            self._jobs.discard(ticket)

    def close(self) -> None:
        lender, self._lender, self._borrowed, self.loaded = self._lender, None, None, None
        if lender:
            lender.close()
        if self._launch:
            self._launch.close()
        self._measuring.remove()


def _check(stop: threading.Event | None) -> None:
    if stop and stop.is_set():
        raise Stopped
