"""The IQ2 and IQ3 formats: an index chooses 8 or 4 magnitudes from a codebook, and each weight has a sign.

`codes` holds each index's low byte. Byte b of `extra` holds the sign of byte b of each of the group's eight words,
the even words' in its low nibble. Where a file leaves out every eighth sign, as the parity of seven others, the
top nibble of `extra` is free for another field:

| Format           | Top nibble of `extra` | `scales`                                          |
|------------------|-----------------------|---------------------------------------------------|
| IQ2_XXS, IQ3_XXS | the scale             |                                                   |
| IQ2_XS           | the indices' high bit | a nibble for each half                            |
| IQ2_S            | signs                 | a nibble for each half; the indices' two high bits |
| IQ3_S            | signs                 | the scale; the indices' high bit                  |
"""

import numpy as np
import torch
import triton.language as tl
from gguf import quants

from redkiln.kernels.core.launch import Block, Pointer, Record, compile_time, jit
from redkiln.kernels.core.primitives import byte_masks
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

_UNITS = {"IQ2_XXS": 1 / 8, "IQ2_XS": 1 / 8, "IQ2_S": 1 / 8, "IQ3_XXS": 1 / 4, "IQ3_S": 1.0}
"""A scale field f stands for (2 f + 1) of these."""


def _codebook(format_name: str) -> torch.Tensor:
    family = getattr(quants, format_name)
    family.init_grid()
    return torch.from_numpy(family.grid[0, 0].astype(np.int8)).view(
        torch.int32 if "IQ3" in format_name else torch.int64
    )


def _sign_plane(signs: torch.Tensor, spare: torch.Tensor | None = None) -> torch.Tensor:
    """`signs` is [group, 4]: a byte for each 8 weights. `spare` is [group, 4] bits, to replace their eighth."""
    bits = bit_fields(signs if spare is None else (signs & 0x7F) | spare << 7, 1)
    return packed_fields(bits.view(-1, 2, 4, 4).transpose(2, 3).reshape(-1, 8, 4), 1)


def _unpack(format_name: str, blocks: torch.Tensor) -> Planes:
    shared, rest = blocks[:, :2], blocks[:, 2:]
    if format_name == "IQ2_XS":
        low, high = rest[:, :64].reshape(-1, 4, 2).unbind(2)
        return low, _sign_plane(high >> 1, high & 1), rest[:, 64:], shared
    if format_name == "IQ2_S":
        scales = torch.stack([rest[:, 72:], rest[:, 64:72]], dim=2)
        return rest[:, :32], _sign_plane(rest[:, 32:64].reshape(-1, 4)), scales, shared
    if format_name == "IQ3_S":
        scales = torch.stack([bit_fields(rest[:, 104:], 4).transpose(1, 2).flatten(1), rest[:, 64:72]], dim=2)
        return rest[:, :64], _sign_plane(rest[:, 72:104].reshape(-1, 4)), scales, shared
    low, words = rest.reshape(-1, 2, 4).unbind(1) if format_name == "IQ2_XXS" else (rest[:, :64], rest[:, 64:])
    word, places = words.contiguous().view(torch.int32).view(-1, 1), torch.arange(4, device=blocks.device)
    return (
        low,
        _sign_plane((word >> 7 * places).to(torch.uint8), (word >> 28 + places & 1).to(torch.uint8)),
        None,
        shared,
    )


def _decode_reference(format_name: str, planes: Planes) -> Decoded:
    codes, extra, scales, blocks = planes
    indices = group_bytes(codes, codes.element_size()).int()
    signs = bit_fields(group_bytes(extra, 4), 1).view(-1, 2, 4, 4).transpose(1, 2).reshape(-1, 4, 8).int()
    spare = signs[..., 7].clone()
    if not format_name.endswith("_S"):
        signs[..., 7] = signs[..., :7].sum(-1) & 1
    if scales is None:
        fields = (spare << torch.arange(4, device=codes.device)).sum(1).view(-1, 1, 1)
    else:
        own = group_bytes(scales, scales.element_size())
        fields = own[:, :1, None] if format_name == "IQ3_S" else bit_fields(own[:, :1], 4)
        indices |= (
            spare if format_name == "IQ2_XS" else bit_fields(own[:, 1:], 8 // indices.shape[1])[..., 0].int()
        ) << 8
    magnitudes = _codebook(format_name).to(codes.device)[indices].view(torch.int8).view(-1, 2, 16)
    return (
        magnitudes * (1 - 2 * signs.view(-1, 2, 16)),
        block_scales(blocks) * (2 * fields + 1) * _UNITS[format_name],
        0.0,
    )


@compile_time
def _unit(format_name: str) -> float:
    return _UNITS[format_name]


@jit
def _magnitudes(fetched: Record, table: Pointer, FORMAT: tl.constexpr) -> Record:
    """Eight words. The look-ups are flat, so that each stays in its group's thread."""
    low, signs, fields, _ = fetched
    words: Record = ()
    if FORMAT == "IQ3_S" or FORMAT == "IQ3_XXS":
        for entry in tl.static_range(8):
            index = ((low >> entry // 4 * 32).to(tl.int32) >> entry % 4 * 8) & 0xFF
            if FORMAT == "IQ3_S":
                index |= (fields.to(tl.int32) >> entry) & 0x100
            words += (tl.load(table + index),)
    else:
        for entry in tl.static_range(4):
            index = (low >> entry * 8) & 0xFF
            if FORMAT == "IQ2_XS":
                index |= (signs >> 20 + entry) & 0x100
            if FORMAT == "IQ2_S":
                index |= (fields.to(tl.int32) >> 2 * entry) & 0x300
            both = tl.load(table + index)
            words += (both.to(tl.int32), (both >> 32).to(tl.int32))
    return words


@jit
def decode_codes(fetched: Record, table: Pointer, FORMAT: tl.constexpr) -> tuple[Block, Block]:
    magnitudes, signs = _magnitudes(fetched, table, FORMAT), fetched[1]
    if FORMAT != "IQ2_S" and FORMAT != "IQ3_S":
        signs &= 0x0FFFFFFF
        parity = signs ^ (signs >> 16)
        parity ^= parity >> 8
        signs |= (parity ^ (parity >> 4)) << 28
    words: Record = ()
    for word in tl.static_range(8):
        # No magnitude is zero, so negating a byte never carries into the next.
        negative = (signs >> word // 2 + word % 2 * 4) & 0x01010101
        words += ((magnitudes[word] ^ byte_masks(negative)) + negative,)
    return four_words(words[0], words[1], words[2], words[3]), four_words(words[4], words[5], words[6], words[7])


@jit
def decode_scales(fetched: Record, FORMAT: tl.constexpr) -> Record:
    _, signs, fields, block = fetched
    unit = block.to(tl.float32) * _unit(FORMAT)
    if FORMAT == "IQ2_XXS" or FORMAT == "IQ3_XXS":
        fields = signs >> 28
    first = unit * (2 * (fields & 15) + 1).to(tl.float32)
    second = first
    if FORMAT == "IQ2_XS" or FORMAT == "IQ2_S":
        second = unit * (2 * (fields >> 4 & 15) + 1).to(tl.float32)
    none = tl.zeros_like(first)
    return first, second, none, none


LAYOUTS = {
    name: Layout(
        codes,
        torch.int32,
        scales,
        torch.float16,
        _unpack,
        _decode_reference,
        _codebook,
        scales_halves_apart=name in ("IQ2_XS", "IQ2_S"),
    )
    for name, (codes, scales) in {
        "IQ3_S": (torch.int64, torch.int16),
        "IQ3_XXS": (torch.int64, None),
        "IQ2_S": (torch.int32, torch.int16),
        "IQ2_XS": (torch.int32, torch.uint8),
        "IQ2_XXS": (torch.int32, None),
    }.items()
}
