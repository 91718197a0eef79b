"""A model's hash, by which two records, or a profile and a load, are known to be of the same weights."""

import hashlib
import threading
from collections.abc import Generator
from pathlib import Path

from redkiln.engine.api.events import Progress
from redkiln.engine.common.cached_results import CachedResult
from redkiln.engine.common.errors import Stopped
from redkiln.engine.gguf.header import part_paths
from redkiln.engine.gguf.parts import file_stamps

_HASH_STEP = 16 * 2**20
_found: dict[object, str] = {}
"""For when the cache cannot be written."""


def sha256_of(path: Path, stop: threading.Event | None = None) -> Generator[Progress, None, str]:
    """Of a split model's parts, one after the other."""
    cache = CachedResult("hashes", str, stamps := file_stamps(path))
    if known := _found.get(stamps) or cache.get():
        return known
    digest, done, total = hashlib.sha256(), 0, sum(part.stat().st_size for part in part_paths(path))
    for part in part_paths(path):
        with part.open("rb") as file:
            while data := file.read(_HASH_STEP):
                if stop and stop.is_set():
                    raise Stopped
                digest.update(data)
                yield Progress("Hashing the model", done := done + len(data), total, "bytes")
    _found[stamps] = digest.hexdigest()
    cache.put(_found[stamps])
    return _found[stamps]
