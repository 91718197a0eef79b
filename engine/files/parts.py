"""A model that is split over several files, seen as one."""

import dataclasses
from pathlib import Path

from redkiln.engine.files.header import Header


def joined(header: Header) -> Header:
    """With every part's tensors. An offset counts from the start of the file that `tensor_files` names."""
    if len(header.tensors) >= header.metadata.get("split.tensors.count", 0):
        return header
    parts = header, *header.further_parts()
    return dataclasses.replace(header, tensors={name: one for part in parts for name, one in part.tensors.items()})


def tensor_files(header: Header) -> dict[str, Path]:
    return {name: part.path for part in (header, *header.further_parts()) for name in part.tensors}
