"""Formats of 4 to 8 bits whose codes are plain numbers. A code's bits lie at the top of its byte.

| Plane    | Holds, per group                                                                        |
|----------|-----------------------------------------------------------------------------------------|
| `codes`  | 16 bytes: the top four bits of weight i (low nibble) and of weight 16 + i (high nibble) |
| `extra`  | the one or two bits below those                                                         |
| `scales` | the group's own scale fields                                                            |

Q8_0 keeps its first 16 codes in `codes` and the rest in `extra`. Q4_K and Q5_K have a scale and a minimum of six bits
each: the minimum's top four lie in the block's second word, so that they take no more bytes than in the file.
"""

import torch
import triton.language as tl

from redkiln.kernels.core.launch import GROUP, Block, Record, compile_time, jit
from redkiln.kernels.formats.planes import (
    FOUR_WORDS,
    Decoded,
    Layout,
    Planes,
    bit_fields,
    block_scales,
    group_bytes,
    half_of,
    packed_fields,
)

WITH_OFFSET = ("Q4_1", "Q5_1", "Q4_K", "Q5_K")


def _unpack(format_name: str, blocks: torch.Tensor) -> Planes:
    shared = None
    if format_name == "Q8_0":
        codes, scales = blocks[:, 2:] ^ 0x80, blocks[:, :2]
    elif format_name == "Q6_K":
        low = bit_fields(blocks[:, :128].unflatten(1, (2, 64)), 4).flatten(1)
        high = bit_fields(blocks[:, 128:192].unflatten(1, (2, 32)), 2).flatten(1)
        codes, scales, shared = low | high << 4, blocks[:, 192:208], blocks[:, 208:]
    elif format_name.endswith("_K"):
        codes = bit_fields(blocks[:, -128:].unflatten(1, (4, 32)), 4).flatten(1, 2)
        if format_name == "Q5_K":
            codes |= bit_fields(blocks[:, 16:48], 1) << 4
        # The file spreads each scale and minimum over three bytes, in two ways.
        first = blocks[:, 4:12].unflatten(1, (2, 4))
        last = bit_fields(blocks[:, 12:16], 4) | (first >> 6 << 4)
        scale, minimum = torch.cat([first & 63, last], dim=2).unbind(1)
        tops = minimum[:, 0::2] >> 2 | minimum[:, 1::2] >> 2 << 4
        scales, shared = scale | minimum << 6, torch.cat([blocks[:, :4], tops], dim=1)
    else:
        codes, scales = bit_fields(blocks[:, -16:], 4).flatten(1), blocks[:, : 4 if format_name in WITH_OFFSET else 2]
        if format_name.startswith("Q5"):
            codes |= bit_fields(blocks[:, -20:-16], 1).transpose(1, 2).flatten(1) << 4
    return *_pack_codes(codes.reshape(-1, GROUP), int(format_name[1])), scales, shared


def _pack_codes(unsigned: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    signed = (unsigned << (8 - bits)) ^ 0x80
    first, second = signed[:, :16], signed[:, 16:]
    if bits == 8:
        return first, second
    nibbles = (first >> 4) | (second & 0xF0)
    if bits == 4:
        return nibbles, None
    # Byte b of a word of `extra` holds the low bits of byte b of each word of codes.
    low_bits = (unsigned & ((1 << bits - 4) - 1)).view(len(unsigned), bits - 4, -1, 4)
    return nibbles, packed_fields(low_bits, bits - 4)


def _decode_reference(format_name: str, planes: Planes) -> Decoded:
    codes, extra, scales, blocks = planes
    bits, packed = int(format_name[1]), group_bytes(codes, 16)
    halves = torch.stack([packed, group_bytes(extra, 16)] if bits == 8 else [packed << 4, packed & 0xF0], dim=1)
    if bits in (5, 6):
        low_bits = bit_fields(group_bytes(extra, 4), bits - 4) << (8 - bits)
        halves |= low_bits.view(-1, 2, 16)
    assert scales is not None
    if blocks is None:
        fields = scales.view(torch.float16).view(scales.numel(), -1, 1).float()
    elif format_name == "Q6_K":
        fields = scales.view(torch.int8).view(-1, 2, 1) * block_scales(blocks)
    else:
        own, tops = scales.flatten(), bit_fields(group_bytes(blocks, 8)[:, 4:], 4).transpose(1, 2).flatten()
        fields = torch.stack([own & 63, own >> 6 | tops << 2], dim=1)[..., None] * block_scales(blocks)[:, :2]
    step = 2.0 ** (bits - 8)
    if format_name not in WITH_OFFSET:
        return halves.view(torch.int8), fields * step, 0.0
    scale, minimum = fields[:, :1] * step, fields[:, 1:]
    return halves.view(torch.int8), scale, 128 * scale + (minimum if blocks is None else -minimum)


@compile_time
def _bits(format_name: str) -> int:
    return int(format_name[1])


@jit
def decode_codes(fetched: Record, FORMAT: tl.constexpr) -> tuple[Block, Block]:
    BITS: tl.constexpr = _bits(FORMAT)
    TOP_NIBBLES: tl.constexpr = -0x0F0F0F10
    packed, extra, _, _ = fetched
    word = tl.arange(0, 4)[None, :]
    if BITS == 8:
        first, second = packed, extra
    else:
        first, second = (packed << 4) & TOP_NIBBLES, packed & TOP_NIBBLES
    if BITS == 5:
        first |= (extra[:, None] >> word << 3) & 0x08080808
        second |= (extra[:, None] >> (word + 1)) & 0x08080808
    if BITS == 6:
        first |= (extra.to(tl.int32)[:, None] >> 2 * word << 2) & 0x0C0C0C0C
        second |= ((extra >> 32).to(tl.int32)[:, None] >> 2 * word << 2) & 0x0C0C0C0C
    return first, second


@jit
def decode_scales(fetched: Record, groups: Block, FORMAT: tl.constexpr) -> Record:
    STEP: tl.constexpr = 1.0 / (256 >> _bits(FORMAT))
    _, _, fields, block = fetched
    if FORMAT == "Q6_K":
        unit = block.to(tl.float32) * STEP
        first, second = unit * fields.to(tl.int8).to(tl.float32), unit * (fields >> 8).to(tl.float32)
        offset = tl.zeros_like(first)
    elif FORMAT == "Q4_K" or FORMAT == "Q5_K":
        first = half_of(block.to(tl.int32), 0) * STEP * (fields & 63).to(tl.float32)
        minimum = fields >> 6 | ((block >> 32).to(tl.int32) >> 4 * (groups & 7) & 15) << 2
        second, offset = first, 128.0 * first - half_of(block.to(tl.int32), 1) * minimum.to(tl.float32)
    elif FORMAT == "Q4_1" or FORMAT == "Q5_1":
        first = half_of(fields, 0) * STEP
        second, offset = first, 128.0 * first + half_of(fields, 1)
    else:
        first = fields.to(tl.float32) * STEP
        second, offset = first, tl.zeros_like(first)
    return first, second, offset, offset


LAYOUTS = {
    name: Layout(
        FOUR_WORDS,
        extra,
        scales,
        blocks,
        _unpack,
        _decode_reference,
        has_offset=name in WITH_OFFSET,
        scales_halves_apart=name == "Q6_K",
    )
    for name, (extra, scales, blocks) in {
        "Q8_0": (FOUR_WORDS, torch.float16, None),
        "Q4_0": (None, torch.float16, None),
        "Q5_0": (torch.int32, torch.float16, None),
        "Q4_1": (None, torch.int32, None),
        "Q5_1": (torch.int32, torch.int32, None),
        "Q4_K": (None, torch.uint8, torch.int64),
        "Q5_K": (torch.int32, torch.uint8, torch.int64),
        "Q6_K": (torch.int64, torch.int16, torch.float16),
    }.items()
}
