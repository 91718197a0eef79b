"""A weight matrix on the device, still quantised, in the planes of `formats/`. A float format has only `codes`."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl

from redkiln.kernels.formats import codebook, linear, lookup, narrow, ternary
from redkiln.kernels.formats.planes import Decoded
from redkiln.presets.formats import tensor_types

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
LAYOUTS = linear.LAYOUTS | narrow.LAYOUTS | lookup.LAYOUTS | codebook.LAYOUTS | ternary.LAYOUTS


class Matrix(NamedTuple):
    """Passed to kernels whole. The last three fields are `tl.constexpr`.

    The planes of a mixture's experts lie one after the other, and `ROWS` counts one expert's.
    """

    codes: torch.Tensor
    extra: torch.Tensor | None
    scales: torch.Tensor | None
    blocks: torch.Tensor | None
    table: torch.Tensor | None
    FORMAT: Any
    ROWS: Any
    COLUMNS: Any

    @property
    def format(self) -> str:
        return str(self.FORMAT.value)

    @property
    def rows(self) -> int:
        return int(self.ROWS.value)

    @property
    def columns(self) -> int:
        return int(self.COLUMNS.value)

    @property
    def experts(self) -> int:
        return len(self.codes) // self.rows

    @property
    def planes(self) -> tuple[torch.Tensor | None, ...]:
        return self.codes, self.extra, self.scales, self.blocks

    def any_rows(self) -> "Matrix":
        """For a kernel that is told the row count at run time, and so is compiled once for all."""
        return self._replace(ROWS=None)

    @property
    def nbytes(self) -> int:
        return sum(plane.nbytes for plane in self.planes if plane is not None)


def empty_matrix(format_name: str, rows: int, columns: int, device: torch.device | str, experts: int = 1) -> Matrix:
    floats: list[tuple[torch.dtype, int] | None] = [(FLOAT_TYPES.get(format_name, torch.float32), 1), None, None, None]
    codes, extra, scales, blocks = (
        torch.empty((experts * rows, columns // plane[1]), dtype=plane[0], device=device) if plane else None
        for plane in (LAYOUTS[format_name].planes() if format_name in LAYOUTS else floats)
    )
    assert codes is not None
    return Matrix(
        codes, extra, scales, blocks, _table(format_name, device), *map(tl.constexpr, (format_name, rows, columns))
    )


@cache
def _table(format_name: str, device: torch.device | str) -> torch.Tensor | None:
    make = LAYOUTS[format_name].table if format_name in LAYOUTS else None
    return make(format_name).to(device) if make else None


def repack_rows(matrix: Matrix, first_row: int, file_rows: torch.Tensor) -> None:
    """Fill `matrix` from `first_row` on, on whichever device holds `file_rows`: uint8 [rows, bytes per row]."""
    contents: tuple[torch.Tensor | None, ...] = (file_rows,)
    if matrix.format in LAYOUTS:
        block_bytes = tensor_types()[matrix.format].block_bytes
        contents = LAYOUTS[matrix.format].unpack(matrix.format, file_rows.view(-1, block_bytes))
    for plane, content in zip(matrix.planes, contents, strict=False):
        if plane is not None and content is not None:
            plane[first_row : first_row + len(file_rows)].view(torch.uint8).view(content.shape).copy_(content)


def _decoded(matrix: Matrix, rows: torch.Tensor | slice) -> Decoded:
    extra, scales, blocks = (None if plane is None else plane[rows] for plane in matrix.planes[1:])
    return LAYOUTS[matrix.format].decode(matrix.format, (matrix.codes[rows], extra, scales, blocks))


def dequantise_rows(matrix: Matrix, rows: torch.Tensor | slice = slice(None)) -> torch.Tensor:
    """The float32 values of some rows: the reference of the kernels' decoders."""
    if matrix.format in FLOAT_TYPES:
        return matrix.codes[rows].float()
    codes, scale, offset = _decoded(matrix, rows)
    return (codes * scale + offset).view(-1, matrix.columns)


def operand_rows(matrix: Matrix, rows: torch.Tensor | slice = slice(None)) -> torch.Tensor:
    """The same as a matrix product takes them: each group's scale and offset, and then each value, is a float16."""
    if matrix.format in FLOAT_TYPES:
        return matrix.codes[rows].half().float()
    codes, scale, offset = _decoded(matrix, rows)
    values = codes * ((scale * 128).half().float() / 128) + torch.as_tensor(offset).half().float()
    return values.half().float().view(-1, matrix.columns)


def dequantise_expert(matrix: Matrix, expert: int) -> torch.Tensor:
    return dequantise_rows(matrix, slice(expert * matrix.rows, (expert + 1) * matrix.rows))


def matrices_in(arguments: tuple[Any, ...]) -> Iterator[Matrix]:
    """The weights among an operation's arguments."""
    for argument in arguments:
        if isinstance(argument, Matrix):
            yield argument
        elif isinstance(argument, tuple):
            yield from matrices_in(argument)
