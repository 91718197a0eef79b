"""How every kernel reads weights, whatever their format. Indices count groups through the whole matrix."""

import triton.language as tl

from redkiln.kernels.core.launch import Block, Pointer, Record, compile_time, jit
from redkiln.kernels.core.primitives import after_products, cache_modifier, computed_once, scaled_pair, signed_byte
from redkiln.kernels.formats import codebook, linear, lookup, narrow, ternary
from redkiln.kernels.formats.matrix import FLOAT_TYPES, LAYOUTS
from redkiln.kernels.formats.planes import FOUR_WORDS


@compile_time
def is_float(format_name: str) -> bool:
    return format_name in FLOAT_TYPES


@compile_time
def has_offset(format_name: str) -> bool:
    return format_name in LAYOUTS and LAYOUTS[format_name].has_offset


@compile_time
def scales_halves_apart(format_name: str) -> bool:
    return format_name in LAYOUTS and LAYOUTS[format_name].scales_halves_apart


@compile_time
def _family(format_name: str) -> str:
    return LAYOUTS[format_name].decode.__module__.rpartition(".")[2]


@compile_time
def _has_four_words(format_name: str, plane: int) -> bool:
    return LAYOUTS[format_name].planes()[plane] == FOUR_WORDS


@compile_time
def _block_shift(format_name: str) -> int:
    return LAYOUTS[format_name].block_groups.bit_length() - 1


@jit
def fetch(matrix: Record, index: Block, CACHE: tl.constexpr) -> Record:
    """The groups' entries of each plane, undecoded. A plane that the format lacks repeats another."""
    words = index[:, None] * 4 + tl.arange(0, 4)[None, :]
    codes = tl.load(matrix.codes + (words if _has_four_words(matrix.FORMAT, 0) else index), cache_modifier=CACHE)
    if matrix.scales is None:
        extra = codes if matrix.extra is None else tl.load(matrix.extra + index)
        scales = extra
    else:
        scales = tl.load(matrix.scales + index)
        if scales.dtype.primitive_bitwidth == 8:  # AMD has no register for a byte
            scales = scales.to(tl.int32)
        extra = scales
        if matrix.extra is not None:
            extra = tl.load(matrix.extra + (words if _has_four_words(matrix.FORMAT, 1) else index))
    blocks = scales if matrix.blocks is None else tl.load(matrix.blocks + (index >> _block_shift(matrix.FORMAT)))
    return codes, extra, scales, blocks


@jit
def decode(fetched: Record, groups: Block, table: Pointer, FORMAT: tl.constexpr) -> tuple[Record, Record]:
    """Each half's codes, as four words of four signed bytes: [groups, 4]. Then each half's scale, and its offset."""
    if _family(FORMAT) == "linear":
        return linear.decode_codes(fetched, FORMAT), linear.decode_scales(fetched, groups, FORMAT)
    elif _family(FORMAT) == "narrow":
        return narrow.decode_codes(fetched, FORMAT), narrow.decode_scales(fetched, FORMAT)
    elif _family(FORMAT) == "lookup":
        return lookup.decode_codes(fetched, FORMAT), lookup.decode_scales(fetched, FORMAT)
    elif _family(FORMAT) == "ternary":
        return ternary.decode_codes(fetched, table), ternary.decode_scales(fetched)
    else:
        return codebook.decode_codes(fetched, table, FORMAT), codebook.decode_scales(fetched, FORMAT)


@jit
def _expand(words: Block, scale: Block, offset: Block, OFFSET: tl.constexpr) -> Block:
    even = tl.join(signed_byte(words, 0), signed_byte(words, 2))
    odd = tl.join(signed_byte(words, 1), signed_byte(words, 3))
    values = tl.reshape(tl.join(even, odd), (words.shape[0], 16)).to(tl.float32) * scale[:, None]
    if OFFSET:
        values += offset[:, None]
    return values


@jit
def _expand_to_pairs(words: Block, scale: Block, offset: Block) -> Block:
    """The same in float16 arithmetic, which takes half the instructions: [groups, 8] words of two weights."""
    unsigned, factor, start = words ^ -0x7F7F7F80, (scale * 128).to(tl.float16)[:, None], offset.to(tl.float16)[:, None]
    pairs = tl.join(scaled_pair(unsigned, 0, factor, start), scaled_pair(unsigned, 2, factor, start))
    return tl.reshape(pairs, (words.shape[0], 8))


@jit
def load_values(matrix: Record, rows: Block, groups: Block, TYPE: tl.constexpr, CACHE: tl.constexpr) -> Block:
    """Dequantise [rows, 32 * groups] weights in registers. `CACHE` is ".cg" for weights that are read only once."""
    if is_float(matrix.FORMAT):
        columns = groups[None, :, None] * 32 + tl.arange(0, 32)[None, None, :]
        values = tl.load(matrix.codes + rows[:, None, None] * matrix.COLUMNS + columns)
        if tl.float16 == TYPE and matrix.FORMAT != "F16":
            values = after_products(values.to(tl.float32))
        values = values.to(tl.float32).to(TYPE)
    else:
        index = tl.reshape(rows[:, None] * (matrix.COLUMNS // 32) + groups[None, :], (rows.shape[0] * groups.shape[0],))
        codes, scales = decode(fetch(matrix, index, CACHE), index, matrix.table, matrix.FORMAT)
        if tl.float16 == TYPE:
            first = _expand_to_pairs(codes[0], scales[0], scales[2])
            pairs = tl.permute(tl.join(first, _expand_to_pairs(codes[1], scales[1], scales[3])), (0, 2, 1))
            pairs = after_products(pairs)
            # Parted last, so that Triton takes a word's two for neighbours, and never repacks them.
            values = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.float16, bitcast=True)
        else:
            OFFSET: tl.constexpr = has_offset(matrix.FORMAT)
            first = _expand(codes[0], scales[0], scales[2], OFFSET)
            values = tl.permute(tl.join(first, _expand(codes[1], scales[1], scales[3], OFFSET)), (0, 2, 1))
    return tl.reshape(values, (rows.shape[0], groups.shape[0] * 32))


@jit
def load_operand(matrix: Record, rows: Block, groups: Block, READ_ONCE: tl.constexpr, PIPELINED: tl.constexpr) -> Block:
    """`load_values` for a matrix product."""
    values = load_values(matrix, rows, groups, tl.float16, cache_modifier(READ_ONCE))
    return values if is_float(matrix.FORMAT) else computed_once(values, PIPELINED)
