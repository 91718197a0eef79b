"""Streams a file's tensors to the device and repacks them there. The model is never held twice."""

from typing import Protocol

import torch

from redkiln.engine.errors import RedkilnError
from redkiln.engine.events import Progress, Report
from redkiln.engine.files.header import Header
from redkiln.kernels.matrix import Matrix, empty_matrix
from redkiln.kernels.repack import repack_rows

_PIECE_BYTES = 32 * 2**20


class WeightSource(Protocol):
    device: torch.device

    def matrix(self, name: str) -> Matrix: ...

    def vector(self, name: str) -> torch.Tensor: ...

    def __contains__(self, name: str) -> bool: ...


class FileWeights:
    """Hands out empty tensors, and `fill` reads them all. Allocated first, they lie together with no gaps."""

    def __init__(self, header: Header, device: torch.device) -> None:
        self.device = device
        self._header = header
        self._matrices: dict[str, Matrix] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._header.tensors

    def matrix(self, name: str) -> Matrix:
        tensor = self._header.tensors[name]
        rows, columns = tensor.shape
        self._matrices[name] = empty_matrix(tensor.format, rows, columns, self.device)
        return self._matrices[name]

    def vector(self, name: str) -> torch.Tensor:
        tensor = self._header.tensors[name]
        values = torch.empty(tensor.shape, dtype=torch.float32)
        self._read(values.view(torch.uint8), tensor.offset)
        return values.to(self.device)

    def fill(self, report: Report) -> None:
        tensors = {name: self._header.tensors[name] for name in self._matrices}
        total, done = sum(tensor.size or 0 for tensor in tensors.values()), 0
        staging = torch.empty(_PIECE_BYTES, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        for name, tensor in sorted(tensors.items(), key=lambda entry: entry[1].offset):
            matrix = self._matrices[name]
            row_bytes = (tensor.size or 0) // matrix.rows
            rows_each = _PIECE_BYTES // row_bytes
            for row in range(0, matrix.rows, rows_each):
                piece = staging[: min(rows_each, matrix.rows - row) * row_bytes]
                self._read(piece, tensor.offset + row * row_bytes)
                repack_rows(matrix, row, piece.to(self.device).view(-1, row_bytes))
                done += len(piece)
                report(Progress("Loading the model", done, total, "bytes"))

    def _read(self, into: torch.Tensor, offset: int) -> None:
        with self._header.path.open("rb") as file:
            file.seek(offset)
            if file.readinto(into.numpy().data) != len(into):
                raise RedkilnError(f"{self._header.path} changed while it was being loaded.", "Try again.")
