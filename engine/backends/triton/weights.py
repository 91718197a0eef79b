"""Streams a file's tensors to the device and repacks them there. The model is never held twice."""

import math
import os
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from redkiln.engine.api.events import Progress, Report
from redkiln.engine.backends.triton.disk_table import DiskTable, Table
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.gguf.header import Header, TensorInfo
from redkiln.engine.gguf.parts import tensor_files
from redkiln.engine.memory.offload import LOADING_PIECE
from redkiln.engine.models.reading import unmerged
from redkiln.kernels.formats.matrix import FLOAT_TYPES, Matrix, empty_matrix, repack_rows

_READERS = 4


@dataclass(frozen=True)
class Half:
    """Of a tensor whose rows belong to two matrices in turn, `run` rows at a time."""

    index: int
    run: int


class _Piece(NamedTuple):
    name: str
    row: int
    row_bytes: int
    size: int


class WeightSource(Protocol):
    device: torch.device

    def matrix(self, name: str, half: Half | None = None) -> Matrix: ...
    def floats(self, name: str) -> torch.Tensor: ...
    def experts(self, name: str, half: Half | None, which: Sequence[int]) -> Matrix: ...
    def table(self, name: str) -> Table: ...


def matrix_sizes(tensor: TensorInfo, half: Half | None) -> tuple[int, int, int]:
    """Experts, rows and columns."""
    experts, rows, columns = (1, 1, *tensor.shape)[-3:]
    return experts, rows // 2 if half else rows, columns


class FileWeights:
    """Hands out empty tensors, and `fill` reads them all. Allocated first, they lie together with no gaps."""

    def __init__(self, header: Header, device: torch.device, keeps_pages: bool = True) -> None:
        """Where the GPU's memory is RAM, the system should not also keep the file's pages."""
        self.device, self._keeps_pages = device, keeps_pages
        self._header, files = unmerged(header), tensor_files(header)
        self._files = {name: files[tensor.within or name] for name, tensor in self._header.tensors.items()}
        self._matrices: defaultdict[str, list[tuple[Matrix, Half | None]]] = defaultdict(list)

    def matrix(self, name: str, half: Half | None = None) -> Matrix:
        tensor = self._header.tensors[name]
        experts, rows, columns = matrix_sizes(tensor, half)
        matrix = empty_matrix(tensor.format, rows, columns, self.device, experts)
        self._matrices[name].append((matrix, half))
        return matrix

    def floats(self, name: str) -> torch.Tensor:
        tensor = self._header.tensors[name]
        values = torch.empty(tensor.shape, dtype=FLOAT_TYPES[tensor.format])
        self._read(values.view(torch.uint8).view(-1), name, 0)
        return values.to(self.device, torch.float32)

    def table(self, name: str) -> Table:
        return DiskTable(self._files[name], self._header.tensors[name])

    def experts(self, name: str, half: Half | None, which: Sequence[int]) -> Matrix:
        """Read at once."""
        tensor = self._header.tensors[name]
        count, rows, columns = matrix_sizes(tensor, half)
        stored = torch.empty((len(which), (tensor.size or 0) // count), dtype=torch.uint8)
        for expert, piece in zip(which, stored, strict=True):
            self._read(piece, name, expert * len(piece))
        own = stored.view(len(which), 2, -1)[:, half.index] if half else stored
        matrix = empty_matrix(tensor.format, rows, columns, self.device, len(which))
        repack_rows(matrix, 0, own.contiguous().to(self.device).view(len(which) * rows, -1))
        return matrix

    def fill(self, report: Report) -> None:
        """Threads read the next pieces while one is repacked."""
        pieces, done = list(self._pieces()), 0
        total, longest = sum(piece.size for piece in pieces), max((piece.size for piece in pieces), default=0)
        staging = [
            torch.empty(longest, dtype=torch.uint8, pin_memory=self.device.type == "cuda") for _ in range(_READERS)
        ]

        def read(index: int) -> torch.Tensor:
            piece = pieces[index]
            self._read(stored := staging[index % _READERS][: piece.size], piece.name, piece.row * piece.row_bytes)
            return stored

        with ThreadPoolExecutor(_READERS) as readers:
            reading = deque(readers.submit(read, index) for index in range(min(_READERS, len(pieces))))
            for following, (name, row, row_bytes, size) in enumerate(pieces, _READERS):
                arrived = reading.popleft().result().to(self.device)
                for matrix, half in self._matrices[name]:
                    own = arrived.view(-1, 2, half.run * row_bytes)[:, half.index] if half else arrived
                    repack_rows(matrix, row // 2 if half else row, own.contiguous().view(-1, row_bytes))
                if following < len(pieces):
                    reading.append(readers.submit(read, following))
                report(Progress("Loading the model", done := done + size, total, "bytes"))

    def _pieces(self) -> Iterator[_Piece]:
        for name in sorted(self._matrices, key=lambda name: (self._files[name], self._header.tensors[name].offset)):
            tensor, (_, any_half) = self._header.tensors[name], self._matrices[name][0]
            rows, period = math.prod(tensor.shape[:-1]), 2 * any_half.run if any_half else 1
            row_bytes = (tensor.size or 0) // rows
            rows_each = max(LOADING_PIECE // (row_bytes * period), 1) * period
            for row in range(0, rows, rows_each):
                yield _Piece(name, row, row_bytes, min(rows_each, rows - row) * row_bytes)

    def _read(self, into: torch.Tensor, name: str, start: int) -> None:
        with self._files[name].open("rb") as file:
            file.seek(offset := self._header.tensors[name].offset + start)
            if file.readinto(into.numpy().data) != len(into):
                raise RedkilnError(f"{self._files[name]} changed while it was being read.", "Try again.")
            if not self._keeps_pages and sys.platform == "linux":
                os.posix_fadvise(file.fileno(), offset, len(into), os.POSIX_FADV_DONTNEED)
