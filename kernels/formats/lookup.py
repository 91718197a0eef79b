"""IQ4_NL, IQ4_XS and MXFP4: four bits choose one of 16 levels. The levels stay in registers."""

import torch
import triton.language as tl
from gguf import quants

from redkiln.kernels.core.launch import Block, Record, compile_time, jit
from redkiln.kernels.core.primitives import choose_bytes
from redkiln.kernels.formats.planes import FOUR_WORDS, Decoded, Layout, Planes, bit_fields, block_scales, group_bytes

_LEVELS = {"IQ4_NL": quants.IQ4_NL.kvalues, "IQ4_XS": quants.IQ4_NL.kvalues, "MXFP4": quants.MXFP4.kvalues}


def _unpack(format_name: str, blocks: torch.Tensor) -> Planes:
    if format_name != "IQ4_XS":
        return blocks[:, -16:], None, blocks[:, :-16], None
    low, high = (
        bit_fields(blocks[:, at], width).transpose(1, 2).flatten(1)
        for at, width in ((slice(4, 8), 4), (slice(2, 4), 2))
    )
    return blocks[:, 8:], None, (low | high << 4) - 32, blocks[:, :2]


def _decode_reference(format_name: str, planes: Planes) -> Decoded:
    codes, _, scales, blocks = planes
    assert scales is not None
    levels = torch.tensor(_LEVELS[format_name], dtype=torch.int8, device=codes.device)
    scale = scales.view(-1, 1, 1).float()
    if format_name == "MXFP4":
        scale = torch.exp2(scale.double() - 128).float()
    return (
        levels[bit_fields(group_bytes(codes, 16), 4).int()],
        scale if blocks is None else scale * block_scales(blocks),
        0.0,
    )


@compile_time
def _level_word(format_name: str, index: int) -> int:
    return int.from_bytes(bytes(level & 0xFF for level in _LEVELS[format_name][4 * index :][:4]), "little", signed=True)


@jit
def _look_up(nibbles: Block, FORMAT: tl.constexpr) -> Block:
    """The low nibble of each byte."""
    places = nibbles & 0x07070707
    lower = choose_bytes(places, _level_word(FORMAT, 0), _level_word(FORMAT, 1))
    upper = choose_bytes(places, _level_word(FORMAT, 2), _level_word(FORMAT, 3))
    return lower ^ ((lower ^ upper) & ((nibbles >> 3) & 0x01010101) * 255)


@jit
def decode_codes(fetched: Record, FORMAT: tl.constexpr) -> tuple[Block, Block]:
    return _look_up(fetched[0], FORMAT), _look_up(fetched[0] >> 4, FORMAT)


@jit
def decode_scales(fetched: Record, FORMAT: tl.constexpr) -> Record:
    _, _, field, block = fetched
    if FORMAT == "MXFP4":  # half a power of two, since the levels are doubled; the lowest two are subnormal
        scale = tl.where(field < 2, (field + 1) << 21, (field - 1) << 23).to(tl.float32, bitcast=True)
    elif FORMAT == "IQ4_XS":
        scale = field.to(tl.float32) * block.to(tl.float32)
    else:
        scale = field.to(tl.float32)
    none = tl.zeros_like(scale)
    return scale, scale, none, none


LAYOUTS = {
    "IQ4_NL": Layout(FOUR_WORDS, None, torch.float16, None, _unpack, _decode_reference),
    "IQ4_XS": Layout(FOUR_WORDS, None, torch.int8, torch.float16, _unpack, _decode_reference),
    "MXFP4": Layout(FOUR_WORDS, None, torch.uint8, None, _unpack, _decode_reference),
}
