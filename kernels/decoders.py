"""The device side of `matrix.py`: one small decoder per format, shared by every kernel that reads weights.

A decoder takes a flat block of group indices, counted through the whole matrix.
"""

import triton.language as tl

from redkiln.kernels.launch import Block, Record, compile_time, jit
from redkiln.kernels.matrix import FLOAT_TYPES, LAYOUTS
from redkiln.kernels.primitives import signed_byte


@compile_time
def is_float(format_name: str) -> bool:
    return format_name in FLOAT_TYPES


@compile_time
def has_offset(format_name: str) -> bool:
    return format_name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")


@compile_time
def scales_halves_apart(format_name: str) -> bool:
    return format_name == "Q6_K"


@compile_time
def _bits(format_name: str) -> int:
    return LAYOUTS[format_name].bits


@jit
def fetch(matrix: Record, index: Block) -> Record:
    """The groups' entries of each plane, undecoded. A plane that the format lacks repeats `scales`."""
    BITS: tl.constexpr = _bits(matrix.FORMAT)
    words = index[:, None] * 4 + tl.arange(0, 4)[None, :]
    codes, scales = tl.load(matrix.codes + words), tl.load(matrix.scales + index)
    extra = scales if BITS == 4 else tl.load(matrix.extra + (words if BITS == 8 else index))
    blocks = scales if matrix.blocks is None else tl.load(matrix.blocks + (index >> 3))
    return codes, extra, scales, blocks


@jit
def decode_codes(fetched: Record, FORMAT: tl.constexpr) -> tuple[Block, Block]:
    """Each group's first and second 16 codes, as four words of four signed bytes: [groups, 4]."""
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
def _half(words: Block, INDEX: tl.constexpr) -> Block:
    return (words >> 16 * INDEX).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@jit
def decode_scales(fetched: Record, FORMAT: tl.constexpr) -> tuple[Block, Block, Block]:
    """The scale of each group's first half, that of its second half, and its offset."""
    STEP: tl.constexpr = 1.0 / (256 >> _bits(FORMAT))
    _, _, fields, block = fetched
    if FORMAT == "Q6_K":
        unit = block.to(tl.float32) * STEP
        first, second = unit * fields.to(tl.int8).to(tl.float32), unit * (fields >> 8).to(tl.float32)
        offset = tl.zeros_like(first)
    elif FORMAT == "Q4_K" or FORMAT == "Q5_K":
        first = _half(block, 0) * STEP * (fields & 63).to(tl.float32)
        second, offset = first, 128.0 * first - _half(block, 1) * (fields >> 8).to(tl.float32)
    elif has_offset(FORMAT):
        first = _half(fields, 0) * STEP
        second, offset = first, 128.0 * first + _half(fields, 1)
    else:
        first = fields.to(tl.float32) * STEP
        second, offset = first, tl.zeros_like(first)
    return first, second, offset


@jit
def _expand(words: Block, scale: Block, offset: Block, TYPE: tl.constexpr, OFFSET: tl.constexpr) -> Block:
    even = tl.join(signed_byte(words, 0), signed_byte(words, 2))
    odd = tl.join(signed_byte(words, 1), signed_byte(words, 3))
    values = tl.reshape(tl.join(even, odd), (words.shape[0], 16)).to(tl.float32) * scale[:, None]
    if OFFSET:
        values += offset[:, None]
    return values.to(TYPE)


@jit
def load_values(matrix: Record, rows: Block, groups: Block, TYPE: tl.constexpr) -> Block:
    """Dequantise [rows, 32 * groups] weights in registers."""
    if is_float(matrix.FORMAT):
        columns = groups[None, :, None] * 32 + tl.arange(0, 32)[None, None, :]
        values = tl.load(matrix.codes + rows[:, None, None] * matrix.COLUMNS + columns).to(tl.float32).to(TYPE)
    else:
        index = tl.reshape(rows[:, None] * (matrix.COLUMNS // 32) + groups[None, :], (rows.shape[0] * groups.shape[0],))
        fetched = fetch(matrix, index)
        first, second = decode_codes(fetched, matrix.FORMAT)
        first_scale, second_scale, offset = decode_scales(fetched, matrix.FORMAT)
        OFFSET: tl.constexpr = has_offset(matrix.FORMAT)
        halves = tl.join(
            _expand(first, first_scale, offset, TYPE, OFFSET), _expand(second, second_scale, offset, TYPE, OFFSET)
        )
        values = tl.permute(halves, (0, 2, 1))
    return tl.reshape(values, (rows.shape[0], groups.shape[0] * 32))
