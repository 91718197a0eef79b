"""IQ1_M: an 11-bit index chooses 8 of -1, 0 and 1 from a codebook, and a bit moves all 8 up or down by 1/8.

`codes` holds the low byte of each of the group's four indices. `extra` has a nibble for each: its three high bits,
and then the bit that moves down. `scales` has three bits for each half.

A weight's code is 4 (weight + 9/8), which fits a nibble. A codebook entry is so one word: the first four weights in
its low nibbles and the others in its high ones, all moved up.
"""

import torch
import triton.language as tl
from gguf import quants

from redkiln.kernels.core.launch import Block, Pointer, Record, jit
from redkiln.kernels.formats.planes import (
    Decoded,
    Layout,
    Planes,
    bit_fields,
    block_scales,
    four_words,
    group_bytes,
    packed_fields,
)


def _codebook(format_name: str) -> torch.Tensor:
    family = getattr(quants, format_name)
    family.init_grid()
    codes = (4 * torch.from_numpy(family.grid[0, 0]) + 5).to(torch.uint8)
    return packed_fields(codes.view(-1, 2, 4), 4).view(torch.int32).flatten()


def _unpack(format_name: str, blocks: torch.Tensor) -> Planes:
    """A block ends in four 16-bit words. Each has two groups' scales, and on top a nibble of the float16 scale."""
    low, high = blocks[:, 48:].reshape(-1, 4, 2).unbind(2)
    scales = torch.stack([low & 63, low >> 6 | (high & 15) << 2], dim=2)
    return blocks[:, :32], blocks[:, 32:48], scales, high[:, ::2] >> 4 | high[:, 1::2] & 0xF0


def _decode_reference(format_name: str, planes: Planes) -> Decoded:
    codes, extra, scales, blocks = planes
    nibbles = bit_fields(group_bytes(extra, 2), 4).transpose(1, 2).reshape(-1, 4)
    entries = _codebook(format_name).to(codes.device)[group_bytes(codes, 4).int() | (nibbles.int() & 7) << 8]
    moved = bit_fields(group_bytes(entries, 4), 4).view(-1, 4, 8) - (nibbles >> 3)[..., None]
    fields = group_bytes(scales, 1)
    scale = block_scales(blocks) * (2 * torch.stack([fields & 7, fields >> 3], dim=1) + 1) / 4
    return moved.view(-1, 2, 16), scale, -4.5 * scale


@jit
def decode_codes(fetched: Record, table: Pointer) -> tuple[Block, Block]:
    low, nibbles = fetched[0], fetched[1].to(tl.int32)
    words: Record = ()
    for entry in tl.static_range(4):
        nibble = nibbles >> 4 * entry
        codes = tl.load(table + ((low >> 8 * entry) & 0xFF | (nibble & 7) << 8))
        codes -= (nibble >> 3 & 1) * 0x11111111  # every nibble is odd, so none borrows
        words += (codes & 0x0F0F0F0F, codes >> 4 & 0x0F0F0F0F)
    return four_words(words[0], words[1], words[2], words[3]), four_words(words[4], words[5], words[6], words[7])


@jit
def decode_scales(fetched: Record) -> Record:
    _, _, fields, block = fetched
    unit = block.to(tl.float32) * 0.25
    first, second = unit * (2 * (fields & 7) + 1).to(tl.float32), unit * (2 * (fields >> 3) + 1).to(tl.float32)
    return first, second, -4.5 * first, -4.5 * second


LAYOUTS = {
    "IQ1_M": Layout(
        torch.int32,
        torch.int16,
        torch.uint8,
        torch.float16,
        _unpack,
        _decode_reference,
        _codebook,
        has_offset=True,
        scales_halves_apart=True,
    )
}
