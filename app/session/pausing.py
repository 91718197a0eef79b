"""How a measurement gets the GPU from a server. Each leaves a marker file, which counts while its process lives."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import psutil

from redkiln.engine.api.events import Progress
from redkiln.engine.common.paths import data_dir

Activity = Literal["measuring", "serving"]
GRACE_S = 20.0
"""How long a server may go on with the reply that it is writing."""
_STOPPING_S = 15.0
_CLOCK_SLACK_S = 60.0


class Marker:
    def __init__(self, activity: Activity) -> None:
        self._path = _folder() / f"{os.getpid()}.{secrets.token_hex(4)}.{activity}"

    def put(self) -> None:
        with suppress(OSError):  # a full disk is no reason to refuse a job
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch()

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()


def is_anyone(activity: Activity) -> bool:
    return any(map(_is_live, _folder().glob(f"[0-9]*.{activity}")))


def servers_pause() -> Iterator[Progress]:
    """Wait until they have let go of the GPU, and yield now and then. Put a `measuring` marker first."""
    deadline = time.monotonic() + GRACE_S + _STOPPING_S
    while is_anyone("serving") and time.monotonic() < deadline:
        yield Progress("Waiting for the server to pause")
        time.sleep(0.1)


@contextmanager
def measuring() -> Iterator[None]:
    """Keeps servers paused between the workers of one tune or sweep."""
    (marker := Marker("measuring")).put()
    try:
        yield
    finally:
        marker.remove()


def _folder() -> Path:
    return data_dir() / "locks"


def _is_live(path: Path) -> bool:
    with suppress(OSError, ValueError, psutil.Error):
        process = psutil.Process(int(path.name.partition(".")[0]))
        # A process that is younger than the file only has the number of the one that wrote it.
        if process.status() != psutil.STATUS_ZOMBIE and process.create_time() < path.stat().st_mtime + _CLOCK_SLACK_S:
            return True
    with suppress(OSError):
        path.unlink()
    return False
