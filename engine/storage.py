"""Stored files: replaced whole or not at all, and marked with a format version."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from redkiln.engine.errors import RedkilnError

Record = TypeVar("Record")


class _Versioned(msgspec.Struct):
    format_version: int


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a name beside `path` to write to; it becomes `path` only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A stable name, so that what a killed writer left is overwritten by the next one.
    aside = path.with_name(path.name + ".new")
    try:
        yield aside
        with aside.open("rb+") as written:
            os.fsync(written.fileno())
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def write_record(path: Path, record: msgspec.Struct) -> None:
    with replacing(path) as aside:
        aside.write_bytes(msgspec.json.format(msgspec.json.encode(record)) + b"\n")


def read_record(path: Path, kind: type[Record], newest_version: int) -> Record:
    try:
        text = path.read_text(encoding="utf-8-sig")
        check_version(path, msgspec.json.decode(text, type=_Versioned).format_version, newest_version)
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RedkilnError(f"{path} is damaged: {error}.", "Restore it or delete it.") from error


def check_version(path: Path, version: int, newest_version: int) -> None:
    if version > newest_version:
        raise RedkilnError(
            f"{path} has format version {version}; this redkiln reads up to {newest_version}.", "Update redkiln."
        )
