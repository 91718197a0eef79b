"""Stored files: replaced whole or not at all, and marked with a format version."""

import glob
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.paths import data_dir
from redkiln.engine.common.user_files import LARGEST_TEXT
from redkiln.engine.common.user_files import read_text as read_text

Record = TypeVar("Record")
_HELD_BY_ANOTHER = (5, 32)  # Windows: ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION
_PAUSES_S = (0.01, 0.05, 0.2, 0.5, 1.0, 2.0)
_LONGEST_STEM = 230  # leaves room for the ending in a name of 255 bytes
_LOCK_PATIENCE_S = 10.0


class _Versioned(msgspec.Struct):
    format_version: int


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a name beside `path` to write to; it becomes `path` only if the block ends well.

    A link is followed, and a file keeps its permissions. Of two writers at once, the later wins whole.
    """
    path = Path(os.path.realpath(path)) if path.is_symlink() else path
    path.parent.mkdir(parents=True, exist_ok=True)
    stem = os.fsencode(path.name)[:_LONGEST_STEM].decode(errors="ignore")
    _delete_abandoned(path.parent, stem)
    aside = path.with_name(f"{stem}.{os.getpid()}-{os.urandom(3).hex()}.new")
    try:
        if is_replaced := path.is_file():
            aside.touch(0o600, exist_ok=False)  # the file may be private
        yield aside
        with aside.open("rb+") as written:
            os.fsync(written.fileno())
        if is_replaced:
            with suppress(OSError):  # FAT has no modes
                shutil.copystat(path, aside)
                os.utime(aside)
        move(aside, path)
    finally:
        aside.unlink(missing_ok=True)


def _delete_abandoned(folder: Path, stem: str) -> None:
    """What a killed writer left may be gigabytes."""
    for path in folder.glob(f"{glob.escape(stem)}.*.new"):
        if writer := re.fullmatch(r"\.(\d{1,9})-[0-9a-f]{6}\.new", path.name[len(stem) :]):
            import psutil  # slow to import, and seldom needed

            if not psutil.pid_exists(int(writer[1])):
                path.unlink(missing_ok=True)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold this from reading a stored file until it is written back, or another process's change is lost."""
    from filelock import FileLock, Timeout  # slow to import, and most starts only read

    # Not beside the file, which may be among someone's dotfiles.
    lock = FileLock(data_dir() / "locks" / f"{path.name}.lock")
    try:
        held = lock.acquire(timeout=_LOCK_PATIENCE_S, poll_interval=0.005)
    except Timeout as error:
        raise RedkilnError(f"Another redkiln is changing {path}.", "Let it go on, or quit it.") from error
    with held:
        yield


def move(source: Path, target: Path) -> None:
    """In one step. Windows refuses while either is open elsewhere, as a new file is in the virus scanner."""
    for pause_s in _PAUSES_S:
        try:
            source.replace(target)
            return
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _HELD_BY_ANOTHER:
                raise
        time.sleep(pause_s)
    source.replace(target)


def write_record(path: Path, record: msgspec.Struct) -> None:
    with replacing(path) as aside:
        aside.write_bytes(msgspec.json.format(msgspec.json.encode(record)) + b"\n")


def read_record(
    path: Path,
    kind: type[Record],
    newest_version: int,
    fix: str = "Restore it or delete it.",
    limit: int = LARGEST_TEXT,
) -> Record:
    try:
        text = read_text(path, limit)
        check_version(path, msgspec.json.decode(text, type=_Versioned).format_version, newest_version)
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RedkilnError(f"{path} is damaged: {error}.", fix) from error


def require_not_newer(path: Path, newest_version: int) -> None:
    """Before replacing a file that was not read. One that is missing or damaged may be replaced."""
    version = newest_version
    with suppress(OSError, RedkilnError):
        version = read_record(path, _Versioned, sys.maxsize).format_version if path.is_file() else version
    check_version(path, version, newest_version)


def check_version(path: Path, version: int, newest_version: int) -> None:
    if version > newest_version:
        raise RedkilnError(
            f"{path} has format version {version}; this redkiln reads up to {newest_version}.", "Update redkiln."
        )
