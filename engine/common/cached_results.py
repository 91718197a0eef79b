"""Results that are slow to get and safe to lose, such as a self-check or a race, kept under what they depend on."""

import hashlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.paths import data_dir
from redkiln.engine.common.storage import read_record, write_record

Result = TypeVar("Result")
_FORMAT_VERSION = 1


class _Entry(msgspec.Struct):
    format_version: int
    result: msgspec.Raw


@cache
def kernels_fingerprint() -> str:
    """Changes with any edit to a kernel, a preset or the code that drives them."""
    root = Path(__file__).parents[2]
    patterns = ("kernels/**/*.py", "engine/backends/triton/**/*.py", "engine/models/*.py", "presets/cards/*.toml")
    sources = [path.read_bytes() for pattern in patterns for path in sorted(root.glob(pattern))]
    return hashlib.sha256(b"".join(sources)).hexdigest()


class CachedResult(Generic[Result]):
    def __init__(self, folder: str, kind: type[Result], *depends_on: object) -> None:
        key = hashlib.sha256(ascii(depends_on).encode()).hexdigest()[:24]
        self._path = data_dir() / "cache" / folder / f"{key}.json"
        self._kind = kind

    def get(self) -> Result | None:
        try:
            return msgspec.json.decode(read_record(self._path, _Entry, _FORMAT_VERSION).result, type=self._kind)
        except (OSError, RedkilnError, msgspec.DecodeError):  # missing or unreadable: the work is done again
            return None

    def put(self, result: Result) -> None:
        with suppress(OSError):  # a full or read-only disk is no reason to lose the job that found the result
            write_record(self._path, _Entry(_FORMAT_VERSION, msgspec.Raw(msgspec.json.encode(result))))
