"""Q2_0, Q2_K and Q3_K. `codes` has a word for each half, whose byte b holds two bits of byte b of each of four words.

Q3_K's `extra` holds its sign bits in the same way. `scales` has a byte for each half. Q2_0 has neither: its weight is
one less than its code, times a scale that two groups share.
"""

import torch
import triton.language as tl

from redkiln.kernels.core.launch import Block, Record, jit
from redkiln.kernels.formats.planes import (
    Decoded,
    Layout,
    Planes,
    bit_fields,
    block_scales,
    four_words,
    group_bytes,
    half_of,
    packed_fields,
)


def _unpack(format_name: str, blocks: torch.Tensor) -> Planes:
    if format_name == "Q2_0":
        in_order = bit_fields(blocks[:, 2:].reshape(-1, 4), 2).transpose(1, 2)
        return packed_fields(in_order, 2), None, None, blocks[:, :2]
    at = 16 if format_name == "Q2_K" else 32
    codes = packed_fields(bit_fields(blocks[:, at : at + 64].unflatten(1, (2, 32)), 2).reshape(-1, 4, 4), 2)
    if format_name == "Q2_K":
        return codes, None, blocks[:, :16], blocks[:, 80:]
    signs = packed_fields(bit_fields(~blocks[:, :32], 1).reshape(-1, 8, 4), 1)
    scales = bit_fields(blocks[:, 96:104], 4).flatten(1) | bit_fields(blocks[:, 104:108], 2).flatten(1) << 4
    return codes, signs, scales - 32, blocks[:, 108:]


def _decode_reference(format_name: str, planes: Planes) -> Decoded:
    codes = bit_fields(group_bytes(planes[0], 4), 2).view(-1, 2, 16).to(torch.int8)
    if format_name == "Q2_0":
        scale = block_scales(planes[3], 2)
        return codes, scale, -scale
    fields, shared = group_bytes(planes[2], 2)[..., None], block_scales(planes[3])
    if format_name == "Q2_K":
        return codes, shared[:, :1] * (fields & 15), -shared[:, 1:] * (fields >> 4)
    signs = bit_fields(group_bytes(planes[1], 4), 1).view(-1, 2, 16).to(torch.int8)
    return codes - 4 * signs, shared * fields.view(torch.int8), 0.0


@jit
def _word(packed: Block, signs: Block, WORD: tl.constexpr, FORMAT: tl.constexpr) -> Block:
    codes = (packed >> 2 * (WORD % 4)) & 0x03030303
    if FORMAT == "Q3_K":  # a set bit takes 4 off, which in a signed byte is to set its top six bits
        codes += ((signs >> WORD) & 0x01010101) * 0xFC
    return codes


@jit
def decode_codes(fetched: Record, FORMAT: tl.constexpr) -> tuple[Block, Block]:
    packed, signs, _, _ = fetched
    words: Record = ()
    for word in tl.static_range(8):
        words += (_word((packed >> word // 4 * 32).to(tl.int32), signs, word, FORMAT),)
    return four_words(words[0], words[1], words[2], words[3]), four_words(words[4], words[5], words[6], words[7])


@jit
def decode_scales(fetched: Record, FORMAT: tl.constexpr) -> Record:
    _, _, fields, block = fetched
    if FORMAT == "Q2_0":
        unit = block.to(tl.float32)
        return unit, unit, -unit, -unit
    elif FORMAT == "Q2_K":
        unit, floor = half_of(block, 0), -half_of(block, 1)
        first, second = unit * (fields & 15).to(tl.float32), unit * (fields >> 8 & 15).to(tl.float32)
        return first, second, floor * (fields >> 4 & 15).to(tl.float32), floor * (fields >> 12 & 15).to(tl.float32)
    else:
        unit = block.to(tl.float32)
        none = tl.zeros_like(unit)
        return unit * fields.to(tl.int8).to(tl.float32), unit * (fields >> 8).to(tl.float32), none, none


LAYOUTS = {
    "Q2_0": Layout(torch.int64, None, None, torch.float16, _unpack, _decode_reference, has_offset=True, block_groups=2),
    "Q2_K": Layout(
        torch.int64,
        None,
        torch.int16,
        torch.int32,
        _unpack,
        _decode_reference,
        has_offset=True,
        scales_halves_apart=True,
    ),
    "Q3_K": Layout(
        torch.int64, torch.int32, torch.int16, torch.float16, _unpack, _decode_reference, scales_halves_apart=True
    ),
}
