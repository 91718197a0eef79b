"""Headers of models here and on the Hub, kept so that each is read once."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from redkiln.engine.common.cached_results import CachedResult
from redkiln.engine.gguf.header import Header, SkippedArray, TensorInfo, part_paths, read_header, require_gguf

_CHECKS_REVISION = 2
"""Increase it when the reader gets stricter, so that files which once passed are read again."""


class _Stored(msgspec.Struct):
    metadata: dict[str, Any]
    tensors: dict[str, tuple[tuple[int, ...], str, int, int | None]]
    file_bytes: int


def local_header(path: Path) -> Header:
    def of_part(part: Path) -> Header:
        require_gguf(part)
        status = part.stat()
        identity = str(part), status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return cached_header(part, identity, lambda: read_header(part))

    return joined([of_part(part) for part in part_paths(path)])


def joined(parts: list[Header]) -> Header:
    return replace(parts[0], known_parts=tuple(parts[1:]))


def cached_header(path: Path, identity: object, read: Callable[[], Header]) -> Header:
    """`identity` changes whenever the file does."""
    cache = CachedResult("headers", _Stored, identity, _CHECKS_REVISION)
    if stored := cache.get():
        # No GGUF value is a mapping, so one stands for an array that was skipped.
        metadata = {key: SkippedArray(**one) if isinstance(one, dict) else one for key, one in stored.metadata.items()}
        return Header(
            path, metadata, {name: TensorInfo(*one) for name, one in stored.tensors.items()}, stored.file_bytes
        )
    header = read()
    tensors = {name: (one.shape, one.format, one.offset, one.size) for name, one in header.tensors.items()}
    cache.put(_Stored(header.metadata, tensors, header.file_bytes))
    return header
