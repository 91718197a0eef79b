"""From a GGUF file's blocks to the planes of `matrix.py`, on whichever device holds the bytes."""

from collections.abc import Callable
from functools import partial

import torch

from redkiln.kernels.launch import GROUP
from redkiln.kernels.matrix import LAYOUTS, Matrix, extra_bit_shifts

Unpacked = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]
"""Unsigned codes in weight order, the bytes of `scales`, and the bytes of `blocks`."""


def _bit_fields(packed: torch.Tensor, width: int) -> torch.Tensor:
    """Split [..., bytes] into [..., fields per byte, bytes], lowest field first."""
    shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=packed.device)
    return (packed.unsqueeze(-2) >> shifts[:, None]) & ((1 << width) - 1)


def _unpack_q8(blocks: torch.Tensor) -> Unpacked:
    return blocks[:, 2:] ^ 0x80, blocks[:, :2], None


def _unpack_legacy(scale_bytes: int, blocks: torch.Tensor) -> Unpacked:
    codes, fifth_bits = _bit_fields(blocks[:, -16:], 4).flatten(1), blocks[:, scale_bytes:-16]
    if fifth_bits.numel():
        codes |= _bit_fields(fifth_bits, 1).transpose(1, 2).flatten(1) << 4
    return codes, blocks[:, :scale_bytes], None


def _unpack_k(blocks: torch.Tensor) -> Unpacked:
    codes, fifth_bits = _bit_fields(blocks[:, -128:].unflatten(1, (4, 32)), 4).flatten(1, 2), blocks[:, 16:-128]
    if fifth_bits.numel():
        codes |= _bit_fields(fifth_bits, 1) << 4
    # Twelve bytes hold eight six-bit scales and eight six-bit minimums; a byte each is cheaper to decode.
    first = blocks[:, 4:12].unflatten(1, (2, 4))
    last = _bit_fields(blocks[:, 12:16], 4) | (first >> 6 << 4)
    return codes, torch.cat([first & 63, last], dim=2).transpose(1, 2), blocks[:, :4]


def _unpack_q6_k(blocks: torch.Tensor) -> Unpacked:
    low = _bit_fields(blocks[:, :128].unflatten(1, (2, 64)), 4).flatten(1)
    high = _bit_fields(blocks[:, 128:192].unflatten(1, (2, 32)), 2).flatten(1)
    return low | high << 4, blocks[:, 192:208], blocks[:, 208:]


_FILE_BLOCKS: dict[str, tuple[int, Callable[[torch.Tensor], Unpacked]]] = {
    "Q8_0": (34, _unpack_q8),
    "Q4_0": (18, partial(_unpack_legacy, 2)),
    "Q5_0": (22, partial(_unpack_legacy, 2)),
    "Q4_1": (20, partial(_unpack_legacy, 4)),
    "Q5_1": (24, partial(_unpack_legacy, 4)),
    "Q4_K": (144, _unpack_k),
    "Q5_K": (176, _unpack_k),
    "Q6_K": (210, _unpack_q6_k),
}


def repack_rows(matrix: Matrix, first_row: int, file_rows: torch.Tensor) -> None:
    """Fill `matrix` from `first_row` on. `file_rows` is uint8, [rows, bytes per row]."""
    contents: tuple[torch.Tensor | None, ...] = (file_rows,)
    if matrix.format in LAYOUTS:
        block_bytes, unpack = _FILE_BLOCKS[matrix.format]
        codes, scales, blocks = unpack(file_rows.view(-1, block_bytes))
        contents = (*_pack_codes(codes.reshape(-1, GROUP), LAYOUTS[matrix.format].bits), scales, blocks)
    for plane, content in zip(matrix.planes, contents, strict=False):
        if plane is not None and content is not None:
            plane[first_row : first_row + len(file_rows)].view(torch.uint8).view(content.shape).copy_(content)


def _pack_codes(unsigned: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    signed = (unsigned << (8 - bits)) ^ 0x80
    first, second = signed[:, :16], signed[:, 16:]
    if bits == 8:
        return first, second
    nibbles = (first >> 4) | (second & 0xF0)
    if bits == 4:
        return nibbles, None
    fields = (unsigned & ((1 << bits - 4) - 1)).view(-1, 2, 4, 4) << extra_bit_shifts(bits, unsigned.device)
    return nibbles, fields.view(len(fields), bits - 4, -1, 4).sum(dim=2, dtype=torch.uint8)
