"""A model that is split over several files, seen as one."""

import dataclasses
from pathlib import Path

from redkiln.engine.gguf.header import Header, part_paths


def joined(header: Header) -> Header:
    """With every part's tensors. An offset counts from the start of the file that `tensor_files` names."""
    if len(header.tensors) >= header.metadata.get("split.tensors.count", 0):
        return header
    parts = header, *header.further_parts()
    return dataclasses.replace(header, tensors={name: one for part in parts for name, one in part.tensors.items()})


def file_stamps(path: Path) -> tuple[tuple[str, int, int, int], ...]:
    """For a cache's key: it changes whenever any part does, even through a copy that keeps the file's date."""
    statuses = ((part, part.stat()) for part in part_paths(path))
    return tuple((str(part), one.st_size, one.st_mtime_ns, one.st_ctime_ns) for part, one in statuses)


def tensor_files(header: Header) -> dict[str, Path]:
    return {name: part.path for part in (header, *header.further_parts()) for name in part.tensors}
