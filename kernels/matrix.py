"""A weight matrix on the device, still quantised, in planes that load as aligned words.

Every quantised format is held as `value = scale * code + offset`, in groups of 32 weights. A code is
a signed byte with the format's bits at its top, so one int8 dot product serves all formats.

| Plane    | Holds, per group                                                                       |
|----------|----------------------------------------------------------------------------------------|
| `codes`  | 16 bytes: the top four bits of weight i (low nibble) and of weight 16 + i (high nibble) |
| `extra`  | the one or two bits below those                                                        |
| `scales` | the group's own scale fields, as the file has them                                     |
| `blocks` | per 256 weights, the K formats' fp16 scales                                            |

Q8_0 keeps its first 16 codes in `codes` and the rest in `extra`. Float formats have only `codes`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl

from redkiln.kernels.launch import GROUP


@dataclass(frozen=True)
class Layout:
    bits: int
    scales: torch.dtype
    blocks: torch.dtype | None = None

    def planes(self) -> list[tuple[torch.dtype, int] | None]:
        """Each plane's element, and the number of weights that one covers."""
        extra = {4: None, 5: (torch.int32, GROUP), 6: (torch.int64, GROUP), 8: (torch.int32, 8)}[self.bits]
        return [(torch.int32, 8), extra, (self.scales, GROUP), (self.blocks, 256) if self.blocks else None]


FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
LAYOUTS = {
    "Q8_0": Layout(8, torch.float16),
    "Q4_0": Layout(4, torch.float16),
    "Q5_0": Layout(5, torch.float16),
    "Q4_1": Layout(4, torch.int32),
    "Q5_1": Layout(5, torch.int32),
    "Q4_K": Layout(4, torch.int16, torch.int32),
    "Q5_K": Layout(5, torch.int16, torch.int32),
    "Q6_K": Layout(6, torch.int16, torch.float16),
}


class Matrix(NamedTuple):
    """Passed to kernels whole. The last three fields are `tl.constexpr`."""

    codes: torch.Tensor
    extra: torch.Tensor | None
    scales: torch.Tensor | None
    blocks: torch.Tensor | None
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
    def planes(self) -> tuple[torch.Tensor | None, ...]:
        return self.codes, self.extra, self.scales, self.blocks

    def any_rows(self) -> "Matrix":
        """For a kernel that is told the row count at run time, and so is compiled once for all."""
        return self._replace(ROWS=None)

    @property
    def nbytes(self) -> int:
        return sum(plane.nbytes for plane in self.planes if plane is not None)


def empty_matrix(format_name: str, rows: int, columns: int, device: torch.device | str) -> Matrix:
    floats: list[tuple[torch.dtype, int] | None] = [(FLOAT_TYPES.get(format_name, torch.float32), 1), None, None, None]
    codes, extra, scales, blocks = (
        torch.empty((rows, columns // plane[1]), dtype=plane[0], device=device) if plane else None
        for plane in (LAYOUTS[format_name].planes() if format_name in LAYOUTS else floats)
    )
    assert codes is not None
    return Matrix(codes, extra, scales, blocks, *map(tl.constexpr, (format_name, rows, columns)))


def dequantise_rows(matrix: Matrix, rows: torch.Tensor | slice = slice(None)) -> torch.Tensor:
    """The float32 values of some rows: the twin of the kernels' decoders."""
    codes, extra, scales, blocks = (None if plane is None else plane[rows] for plane in matrix.planes)
    assert codes is not None
    if matrix.format in FLOAT_TYPES:
        return codes.float()
    assert scales is not None
    scale, offset = _scales_and_offsets(matrix.format, scales, blocks)
    return (_signed_codes(LAYOUTS[matrix.format].bits, codes, extra) * scale + offset).view(-1, matrix.columns)


def extra_bit_shifts(bits: int, device: torch.device) -> torch.Tensor:
    """Where in its byte of `extra` a weight's low bits lie, by [half, word, byte]. A half has four words."""
    shifts = torch.arange(8, device=device) if bits == 5 else torch.arange(8, device=device) % 4 * 2
    return shifts.view(2, 4, 1).to(torch.uint8)


def _signed_codes(bits: int, codes: torch.Tensor, extra: torch.Tensor | None) -> torch.Tensor:
    """As [group, half, 16]."""
    packed = codes.view(torch.uint8).view(-1, 16)
    if extra is None:
        return torch.stack([packed << 4, packed & 0xF0], dim=1).view(torch.int8)
    if bits == 8:
        return torch.stack([packed, extra.view(torch.uint8).view(-1, 16)], dim=1).view(torch.int8)
    fields = extra.view(torch.uint8).view(-1, bits - 4, 1, 4) >> extra_bit_shifts(bits, codes.device)
    low_bits = (fields & ((1 << bits - 4) - 1)) << (8 - bits)
    return _signed_codes(4, codes, None) | low_bits.view(-1, 2, 16).view(torch.int8)


def _scales_and_offsets(
    format_name: str, scales: torch.Tensor, blocks: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | float]:
    step = 2.0 ** (LAYOUTS[format_name].bits - 8)
    if blocks is None:
        fields = scales.view(torch.float16).view(scales.numel(), -1, 1).float()
    else:
        per_block = blocks.view(torch.float16).view(blocks.numel(), 1, -1).float()
        fields = (scales.view(torch.int8).view(-1, 8, 2) * per_block).view(-1, 2, 1)
    if format_name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K"):
        scale, minimum = fields[:, :1] * step, fields[:, 1:]
        return scale, 128 * scale + (minimum if blocks is None else -minimum)
    return fields * step, 0.0


def matrices_in(arguments: tuple[Any, ...]) -> Iterator[Matrix]:
    """The weights among an operation's arguments."""
    for argument in arguments:
        if isinstance(argument, Matrix):
            yield argument
        elif isinstance(argument, tuple):
            yield from matrices_in(argument)
