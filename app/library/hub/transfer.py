"""Downloading files so that a kill costs nothing. The Hub's own downloader starts from zero."""

import errno
import hashlib
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from redkiln.app.library.hub.remote import Passing, RemoteFile, Repo, read_span
from redkiln.app.library.local.partials import PART_SUFFIX
from redkiln.app.library.local.store import require_room
from redkiln.engine.api.events import Progress
from redkiln.engine.common.errors import RedkilnError, Stopped
from redkiln.engine.common.storage import move

# The Hub's CDN refuses a request for over 50 GB, and serves such a file in ranges.
LONGEST_REQUEST = 2**30
_TICK_S = 0.1
_PACE_WINDOW_S = 5.0
_HASHED_BYTES = 2**23
_Piece = tuple[int, bytes]


def download(
    repo: Repo, files: list[RemoteFile], folder: Path, spare_bytes: int = 0, stop: threading.Event | None = None
) -> Iterator[Progress]:
    """Fetch what `folder` lacks of `files`, once sure that they and `spare_bytes` more will fit."""
    folder.mkdir(parents=True, exist_ok=True)
    parts = {file: _part(repo, file, folder) for file in files}
    names = {file.name for file in files}
    stale = [path for path in folder.iterdir() if path not in parts.values() and _is_part_of(path, names)]
    for path in stale:
        path.unlink()
    total = sum(file.size for file in files)
    present = sum(max(_size_of(folder / file.name), _size_of(parts[file])) for file in files)
    require_room(repo.id, total - present + spare_bytes, folder)
    stage = "Changed on the Hub, so downloading afresh" if stale else f"Downloading {repo.id.partition('/')[2]}"
    meter = _Meter(stage, total)
    for file, part in parts.items():
        target = folder / file.name
        if not (target.exists() and (yield from is_intact(target, file, stop))):
            target.unlink(missing_ok=True)
            yield from _fetch(repo, file, part, meter, stop)
            if not (yield from is_intact(part, file, stop)):
                part.unlink()
                cause = f"{file.name} arrived damaged: it does not match the Hub's SHA-256, and was thrown away."
                raise RedkilnError(cause, "Try again.")
            move(part, target)
        meter.finished += file.size


def is_intact(path: Path, file: RemoteFile, stop: threading.Event | None) -> Generator[Progress, None, bool]:
    """Reads what the disk holds, not what the network sent."""
    if path.stat().st_size != file.size or file.sha256 is None:
        return path.stat().st_size == file.size
    digest = hashlib.sha256()
    with path.open("rb") as content:
        while piece := content.read(_HASHED_BYTES):
            _raise_if(stop)
            digest.update(piece)
            yield Progress("Checking the SHA-256", content.tell(), file.size)
    return digest.hexdigest() == file.sha256


class _Meter:
    """Progress over all the files, with the speed of the last few seconds."""

    def __init__(self, stage: str, total: int) -> None:
        self.stage, self.finished, self.arrived = stage, 0, 0
        self._total = total
        self._samples: deque[tuple[float, int]] = deque()

    @property
    def is_due(self) -> bool:
        return not self._samples or time.monotonic() - self._samples[-1][0] >= _TICK_S

    def reading(self, received: int) -> Progress:
        now = time.monotonic()
        self._samples.append((now, self.arrived))
        while now - self._samples[0][0] > _PACE_WINDOW_S:
            self._samples.popleft()
        then, arrived_then = self._samples[0]
        is_known = now - then >= (3 * _TICK_S if self.arrived else _PACE_WINDOW_S / 2)
        speed = (self.arrived - arrived_then) / (now - then) if is_known else None
        return Progress(self.stage, self.finished + received, self._total, "bytes", speed)


def _fetch(repo: Repo, file: RemoteFile, part: Path, meter: _Meter, stop: threading.Event | None) -> Iterator[Progress]:
    part.touch()
    received = part.stat().st_size
    yield meter.reading(received)
    with _explained_write(file), part.open("r+b") as output:
        output.seek(received)
        while (start := received) < file.size:
            end = min(start + LONGEST_REQUEST, file.size)
            for arrival in _ticking(partial(read_span, repo, file, start, end), stop):
                if arrival:
                    if arrival[0] != received:
                        meter.stage = "The server cannot resume, so downloading afresh"
                        output.truncate(received := output.seek(0))
                    received += output.write(arrival[1])
                    output.flush()
                    meter.arrived += len(arrival[1])
                if received > file.size:  # not the file that was listed, which the check then says
                    break
                if meter.is_due:
                    yield meter.reading(received)
            if received < end:
                raise Passing(f"The download of {file.name} broke off.", "Try again: it goes on from where it stopped.")
        os.fsync(output.fileno())
    yield meter.reading(received)


def _ticking(read: Callable[[], Iterator[_Piece]], stop: threading.Event | None) -> Iterator[_Piece | None]:
    """Reads on a thread, and yields None while nothing comes: a silent server must not hold up a stop."""
    arrived: queue.Queue[_Piece | Exception] = queue.Queue(maxsize=32)
    abandoned = threading.Event()

    def pump() -> None:
        try:
            for piece in read():
                arrived.put(piece)
                if abandoned.is_set():
                    return
            arrived.put(EOFError())
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=pump, daemon=True).start()
    try:
        while True:
            _raise_if(stop)
            try:
                arrival = arrived.get(timeout=_TICK_S)
            except queue.Empty:
                yield None
                continue
            if isinstance(arrival, EOFError):
                return
            if isinstance(arrival, Exception):
                raise arrival
            yield arrival
    finally:
        abandoned.set()
        with suppress(queue.Empty):
            while True:
                arrived.get_nowait()


@contextmanager
def _explained_write(file: RemoteFile) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.EFBIG:
            cause = f"{file.name} is larger than this drive's file system allows."
            raise RedkilnError(cause, "Set models_dir to a drive that is not FAT32.") from error
        fix = "Free some space or reconnect the drive, and try again: it goes on from where it stopped."
        raise RedkilnError(f"Cannot write {file.name}: {error.strerror}.", fix) from error


def _raise_if(stop: threading.Event | None) -> None:
    if stop and stop.is_set():
        raise Stopped


def _size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _part(repo: Repo, file: RemoteFile, folder: Path) -> Path:
    # Named after the content, so that a file which changed on the Hub starts afresh.
    content = hashlib.sha256((file.sha256 or repo.revision).encode()).hexdigest()[:12]
    return folder / f"{file.name}.{content}.part"


def _is_part_of(path: Path, names: set[str]) -> bool:
    return bool(PART_SUFFIX.search(path.name)) and PART_SUFFIX.sub("", path.name) in names
