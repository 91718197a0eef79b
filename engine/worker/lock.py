"""One worker at a time may hold the GPU. It leaves a note, so that the next one can say who does."""

import os
import sys
from contextlib import suppress

import msgspec
import psutil
from filelock import FileLock, Timeout

from redkiln.engine.common import paths
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.storage import read_record, write_record
from redkiln.engine.worker.serving import APP_VARIABLE

_PATIENCE_S = 2.0  # a worker that was just killed needs a moment to let go
_FORMAT_VERSION = 1


class _Holder(msgspec.Struct, frozen=True):
    purpose: str
    worker_pid: int
    app_pid: int
    format_version: int = _FORMAT_VERSION


class GpuLock:
    def __init__(self) -> None:
        self._lock = FileLock(paths.worker_lock())
        self._note = paths.worker_lock().with_name("worker.json")

    def take(self, purpose: str) -> None:
        """Held until this process ends. `purpose` is a model's name, or words for another job."""
        try:
            self._lock.acquire(timeout=_PATIENCE_S)
        except Timeout as error:
            fix = "Unload the model there, or quit it. Then try again."
            raise RedkilnError(f"Another redkiln holds the GPU{self._describe_holder()}.", fix) from error
        with suppress(OSError):  # a full disk is no reason to refuse a load
            write_record(self._note, _Holder(purpose, os.getpid(), int(os.environ.get(APP_VARIABLE, os.getppid()))))

    def _describe_holder(self) -> str:
        try:
            holder = read_record(self._note, _Holder, _FORMAT_VERSION)
            app = psutil.Process(holder.app_pid)
            terminal = None
            if sys.platform != "win32":
                terminal = app.terminal()
        except (OSError, RedkilnError, psutil.Error):  # the note is missing, or an earlier holder's
            return ""
        where = f" on {terminal.removeprefix('/dev/')}" if terminal else ""
        return f" for {holder.purpose}: process {holder.app_pid}{where}, whose engine is process {holder.worker_pid}"
