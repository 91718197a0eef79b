"""Downloads in the background, one at a time. What was under way when the app ended goes on at its next start."""

import threading
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from redkiln.app.common.display import describe_pace, describe_progress
from redkiln.app.library.hub.obtain import obtain
from redkiln.app.library.local.store import LocalModel, pick
from redkiln.engine.api.events import Progress
from redkiln.engine.common.errors import RedkilnError, Stopped, from_os_error
from redkiln.engine.common.paths import data_dir
from redkiln.engine.common.storage import locked, read_record, write_record
from redkiln.engine.common.units import size

State = Literal["queued", "running", "paused", "failed", "done"]
# Longer than the Hub's window for rate limits.
_PATIENCE_S = 600
_FORMAT_VERSION = 1


class _Queue(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = _FORMAT_VERSION
    specs: tuple[str, ...] = ()


@dataclass(eq=False)
class Download:
    """Written by the downloading thread, and read by any."""

    spec: str
    state: State = "queued"
    done: int = 0
    total: int = 0
    progress: Progress | None = None
    problem: RedkilnError | None = None
    model: LocalModel | None = None
    stop: threading.Event = field(default_factory=threading.Event)

    @property
    def title(self) -> str:
        return self.spec.rpartition("/")[2]

    @property
    def is_active(self) -> bool:
        return self.state in ("queued", "running")


class Downloads:
    def __init__(self) -> None:
        self._downloads: dict[str, Download] = {}
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._is_closed = False

    @property
    def all(self) -> list[Download]:
        with self._lock:
            return list(self._downloads.values())

    def get(self, spec: str) -> Download | None:
        return self._downloads.get(spec.lower())

    def resume_interrupted(self) -> list[Download]:
        return [self.start(spec) for spec in _read_queue()]

    def find_unfinished(self) -> None:
        """List what `pull`, or a pause in an earlier run, left on disk, and no longer what was removed since."""
        from redkiln.app.library.local.partials import list_partials  # kept out of the first paint's imports

        partials = list_partials()
        with self._lock:
            for removed in [one for one in self.all if one.model and not Path(one.model.path).exists()]:
                del self._downloads[removed.spec.lower()]
            for partial in partials:
                # One that was asked for with no quant may be this very one.
                vague = self.get(partial.name.partition(":")[0])
                if not vague or vague.state == "done":
                    paused = Download(partial.name, "paused", partial.done, partial.total)
                    self._downloads.setdefault(partial.name.lower(), paused)

    def start(self, spec: str, total: int = 0) -> Download:
        """Or resume. `total` is shown until the Hub has told."""
        with self._lock:
            earlier = self.get(spec)
            if earlier and earlier.is_active and not earlier.stop.is_set():
                return earlier
            done, total = (earlier.done, earlier.total) if earlier and earlier.state != "done" else (0, total)
            download = self._downloads[spec.lower()] = Download(spec, "queued", done, total)
            self._save()
            if self._thread is None:
                # A daemon, so that quitting never waits for the network.
                self._thread = threading.Thread(target=self._work, daemon=True)
                self._thread.start()
            return download

    def pause(self, download: Download) -> None:
        with self._lock:
            download.stop.set()
            if download.state == "queued":
                download.state = "paused"
            self._save()

    def drop(self, download: Download) -> None:
        """Take it off the list, and delete what it has fetched unless it is finished."""
        from redkiln.app.library.local.partials import discard, list_partials

        if download.is_active:
            raise RedkilnError(f"{download.title} is being downloaded.", "Pause it first.")
        if download.state != "done":
            unclaimed = (one for one in list_partials() if self.get(one.name) in (download, None))
            if partial := pick(download.spec, ((one, one.name) for one in unclaimed)):
                discard(partial)
        with self._lock:
            self._downloads.pop(download.spec.lower(), None)

    def close(self) -> None:
        """Stop, and leave the queue as it is for the next start."""
        with self._lock:
            self._is_closed = True
            for download in self._downloads.values():
                download.stop.set()

    def _work(self) -> None:
        while download := self._next():
            state: State = "failed"
            try:
                for event in obtain(download.spec, download.stop, _PATIENCE_S):
                    if isinstance(event, Progress):
                        download.progress = event
                        if event.unit == "bytes":
                            download.done, download.total = event.done, event.total
                    elif isinstance(event, LocalModel):
                        download.model = event
                state = "done"
            except Stopped:
                state = "done" if download.model else "paused"
            except RedkilnError as problem:
                download.problem = problem
            except OSError as error:
                download.problem = from_os_error(error)
            except Exception as error:  # the queue must go on
                download.problem = RedkilnError(f"The download failed: {error!r}.", "Try again.")
            with self._lock:
                download.state, download.progress = state, None
                self._save()

    def _next(self) -> Download | None:
        with self._lock:
            download = next((one for one in self._downloads.values() if one.state == "queued"), None)
            if download is None or self._is_closed:
                self._thread = None
                return None
            download.state = "running"
            return download

    def _save(self) -> None:
        if self._is_closed:
            return
        wanted = [one.spec for one in self._downloads.values() if one.is_active and not one.stop.is_set()]
        # Unsaved, a download still runs, and can be resumed by hand. The start reports an unreadable queue.
        with suppress(OSError, RedkilnError), locked(_queue_path()):
            of_other_copies = [spec for spec in _read_queue() if not self.get(spec)]
            write_record(_queue_path(), _Queue(specs=(*of_other_copies, *wanted)))


def describe_download(download: Download) -> str:
    amount = f"{size(download.done)} of {size(download.total)}" if download.total else size(download.done)
    if download.state == "running" and download.progress and not download.stop.is_set():
        if download.progress.unit != "bytes":
            return describe_progress(download.progress)
        return ", ".join(filter(None, [amount, describe_pace(download.progress)]))
    if download.state == "running":
        return "pausing…" if download.stop.is_set() else "starting…"
    return {"queued": "queued", "paused": f"paused at {amount}", "failed": "failed", "done": "ready"}[download.state]


def _queue_path() -> Path:
    return data_dir() / "downloads.json"


def _read_queue() -> tuple[str, ...]:
    return read_record(_queue_path(), _Queue, _FORMAT_VERSION, "Delete it.").specs if _queue_path().exists() else ()
