"""Unfinished downloads: what they have put on disk, and who may add to it."""

import glob
import re
import shutil
import threading
import time
from collections.abc import Collection, Generator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

from redkiln.app.library.local.store import (
    DOWNLOAD_RECORD,
    DOWNLOAD_VERSION,
    RECORD,
    delete_files,
    library_roots,
    require_records_not_newer,
)
from redkiln.engine.api.events import Progress
from redkiln.engine.common.errors import RedkilnError, Stopped
from redkiln.engine.common.storage import read_record, write_record

PART_SUFFIX = re.compile(r"\.[0-9a-f]{12}\.part$")
CHECKPOINT = "checkpoint"
_LOCK = ".lock"


class DownloadRecord(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = DOWNLOAD_VERSION
    files: tuple[str, ...] = ()
    """Those that the download makes, by their names in the folder."""
    bytes: int = 0


@dataclass(frozen=True)
class Partial:
    folder: Path
    done: int
    total: int
    """0 where it is not known."""

    @property
    def name(self) -> str:
        return "{}/{}:{}".format(*self.folder.parts[-3:])


def list_partials() -> list[Partial]:
    patterns = {f"*/*/*/{DOWNLOAD_RECORD}": 0, "*/*/*/*.part": 0, f"*/*/*/{CHECKPOINT}/*.part": 1}
    folders = {
        path.parents[depth]
        for root in library_roots()
        for pattern, depth in patterns.items()
        for path in root.glob(pattern)
        if path.name == DOWNLOAD_RECORD or PART_SUFFIX.search(path.name)
    }
    partials = []
    for folder in sorted(folders):
        with suppress(OSError, RedkilnError):  # it finished meanwhile, or the record is another program's
            partials.append(_measure(folder))
    return partials


def read_download(folder: Path) -> DownloadRecord:
    path = folder / DOWNLOAD_RECORD
    return read_record(path, DownloadRecord, DOWNLOAD_VERSION) if path.exists() else DownloadRecord()


def write_download(folder: Path, record: DownloadRecord) -> None:
    write_record(folder / DOWNLOAD_RECORD, record)


def parts_of_others(folder: Path, names: Collection[str]) -> list[str]:
    return [path.name for path in _parts(folder) if PART_SUFFIX.sub("", path.name) not in names]


def claim(folder: Path, stop: threading.Event | None) -> Generator[Progress, None, FileLock]:
    """Two writers would spoil a file, so the second follows the first until that ends."""
    while (lock := _try_lock(folder)) is None:
        with suppress(OSError):
            partial = _measure(folder)
            yield Progress("Being downloaded already", partial.done, partial.total, "bytes")
        time.sleep(0.2)
        if stop and stop.is_set():
            raise Stopped
    return lock


def release(folder: Path, lock: FileLock) -> None:
    """A download that has nothing to go on from leaves nothing."""
    with suppress(OSError, RedkilnError):
        if not _measure(folder).done:
            delete_files(folder, [DOWNLOAD_RECORD, *(path.name for path in _parts(folder))])
    is_over = not (folder / DOWNLOAD_RECORD).exists()
    lock.release()
    if is_over:
        with suppress(OSError):
            delete_files(folder, [_LOCK])


def discard(partial: Partial) -> None:
    require_records_not_newer(folder := partial.folder)
    if (lock := _try_lock(folder)) is None:
        raise RedkilnError(f"{partial.name} is being downloaded.", "Stop that download first.")
    try:
        made = () if (folder / RECORD).exists() else read_download(folder).files
        shutil.rmtree(folder / CHECKPOINT, ignore_errors=True)
        half_made = (path for name in made for path in folder.glob(f"{glob.escape(name)}.*.new"))
        delete_files(folder, [*made, *(path.name for path in (*half_made, *_parts(folder))), DOWNLOAD_RECORD])
    finally:
        release(folder, lock)


def _try_lock(folder: Path) -> FileLock | None:
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / _LOCK, thread_local=False)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        return None
    return lock


def _parts(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*.part") if PART_SUFFIX.search(path.name)]


def _measure(folder: Path) -> Partial:
    record = read_download(folder)
    paths = [*(folder / name for name in record.files), *_parts(folder), *(folder / CHECKPOINT).glob("*")]
    return Partial(folder, sum(path.stat().st_size for path in paths if path.is_file()), record.bytes)
