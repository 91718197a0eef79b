"""A table that is too large for RAM, read from the file a row at a time."""

import mmap
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from redkiln.engine.gguf.header import TensorInfo

_READS_IN_FLIGHT = 64
_MOST_ADVISED = 1024
"""Advice costs one thread a system call for each row, which a long prompt would wait for."""


class Table(Protocol):
    format: str
    row_bytes: int

    def read(self, rows: NDArray[np.int64], out: NDArray[np.uint8]) -> None: ...


class DiskTable:
    """An SSD answers many reads in the time of one, so all of a step's rows are asked for before any is awaited."""

    def __init__(self, path: Path, tensor: TensorInfo) -> None:
        assert tensor.size
        self.format, self.row_bytes, self._offset = tensor.format, tensor.size // tensor.shape[0], tensor.offset
        with path.open("rb") as file:
            self._file = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._rows = np.frombuffer(self._file, np.uint8, tensor.size, tensor.offset).reshape(-1, self.row_bytes)
        self._readers = ThreadPoolExecutor(_READS_IN_FLIGHT)
        if sys.platform != "win32":
            self._file.madvise(mmap.MADV_RANDOM)

    def read(self, rows: NDArray[np.int64], out: NDArray[np.uint8]) -> None:
        if sys.platform == "win32" or len(rows) > _MOST_ADVISED:  # Windows takes no advice
            shares = np.array_split(rows, min(_READS_IN_FLIGHT, len(rows)))
            np.concatenate(list(self._readers.map(lambda own: self._rows.take(own, 0), shares)), out=out)
        else:
            for start in (self._offset + np.unique(rows) * self.row_bytes).tolist():
                before = start % mmap.PAGESIZE
                self._file.madvise(mmap.MADV_WILLNEED, start - before, before + self.row_bytes)
            self._rows.take(rows, 0, out)
