"""Everything vendor-specific, and small helpers that several kernels share."""

import torch
import triton
import triton.language as tl
from triton.language import target_info

from redkiln.kernels.core.launch import Block, Record, compile_time, jit

_PERMUTE = tl.constexpr("prmt.b32 $0, $1, $2, $3;")


@compile_time
def _vendor() -> str:
    return "interpreter" if triton.knobs.runtime.interpret else str(target_info.current_target().backend)


@compile_time
def threads(warps: int, at_most: int) -> int:
    """How many threads a program has. The interpreter has none, and is fastest with all work in one block."""
    if triton.knobs.runtime.interpret:
        return at_most
    return min(at_most, warps * int(target_info.current_target().warp_size))


@compile_time
def cache_modifier(is_read_once: bool) -> str:
    """For a tile of weights. On AMD, one that passes the L1 cache by fetches each line from L2 eight times."""
    return ".cg" if is_read_once and _vendor() != "hip" else ""


@compile_time
def log2_up(count: int) -> int:
    return (count - 1).bit_length()


@tl.core.extern  # type: ignore[untyped-decorator]
def _amd_dot4(a: Block, b: Block, total: Block, clamp: Block, _semantic: object = None) -> Block:
    # An intrinsic, not inline assembly: on gfx950 the assembly lost a wait state that it needs.
    symbols = {(tl.int32, tl.int32, tl.int32, tl.int1): ("llvm.amdgcn.sdot4", tl.int32)}
    return tl.core.extern_elementwise("", "", [a, b, total, clamp], symbols, is_pure=True, _semantic=_semantic)


@jit
def signed_byte(words: Block, INDEX: tl.constexpr) -> Block:
    return (words << (24 - 8 * INDEX)) >> 24


@jit
def dot4(a: Block, b: Block, total: Block) -> Block:
    """`total` plus the dot product of the four signed bytes in each pair of int32."""
    a, b = tl.broadcast(a, b)
    if _vendor() == "hip":
        total = _amd_dot4(a, b, total, tl.full(a.shape, 0, tl.int1))
    elif _vendor() == "cuda":
        total = tl.inline_asm_elementwise("dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, total], tl.int32, True, 1)
    else:
        for index in tl.static_range(4):
            total += signed_byte(a, index) * signed_byte(b, index)
    return total


@tl.core.extern  # type: ignore[untyped-decorator]
def _amd_permute(high: Block, low: Block, places: Block, _semantic: object = None) -> Block:
    symbols = {(tl.int32, tl.int32, tl.int32): ("llvm.amdgcn.perm", tl.int32)}
    return tl.core.extern_elementwise("", "", [high, low, places], symbols, is_pure=True, _semantic=_semantic)


@jit
def choose_bytes(places: Block, LOW: tl.constexpr, HIGH: tl.constexpr) -> Block:
    """Replace each byte of `places`, 0 to 7, by that byte of the two words."""
    low, high = tl.full(places.shape, LOW, tl.int32), tl.full(places.shape, HIGH, tl.int32)
    if _vendor() == "hip":
        chosen = _amd_permute(high, low, places)
    elif _vendor() == "cuda":  # its selectors are nibbles
        pairs, gather = places | (places >> 4), tl.full(places.shape, 0x20, tl.int32)
        nibbles = tl.inline_asm_elementwise(_PERMUTE, "=r,r,r,r", [pairs, pairs, gather], tl.int32, True, 1)
        chosen = tl.inline_asm_elementwise(_PERMUTE, "=r,r,r,r", [low, high, nibbles], tl.int32, True, 1)
    else:
        chosen = tl.zeros_like(places)
        for index in tl.static_range(4):
            place = signed_byte(places, index)
            chosen |= ((tl.where(place < 4, low, high) >> (place & 3) * 8) & 0xFF) << 8 * index
    return chosen


@jit
def byte_masks(flags: Block) -> Block:
    """0xFF for each byte that is 1. On AMD a multiplication takes four times as long as this look-up."""
    if _vendor() == "hip":
        return choose_bytes(flags, 0xFF00, 0)
    else:
        return flags * 255


@compile_time
def _registers(inputs: int) -> str:
    kind = "v" if _vendor() == "hip" else "r"
    return f"={kind}" + f",{kind}" * inputs


@compile_time
def _packed_half(operation: str) -> str:
    operands = "$0, $1, $2, $3" if operation == "fma" else "$0, $1, $2"
    return f"v_pk_{operation}_f16 {operands}" if _vendor() == "hip" else f"{operation}.rn.f16x2 {operands};"


@compile_time
def _has_packed_halves() -> bool:
    """Not on CDNA, where assembly would lack the wait states that a matrix instruction needs after it."""
    return _vendor() == "cuda" or (_vendor() == "hip" and int(target_info.current_target().warp_size) == 32)


@jit
def _packed(low: Block, high: Block) -> Block:
    return low.to(tl.uint16, bitcast=True).to(tl.int32) | high.to(tl.uint16, bitcast=True).to(tl.int32) << 16


@jit
def scaled_pair(unsigned: Block, FIRST: tl.constexpr, factor: Block, offset: Block) -> Block:
    """`(byte - 128) / 128 * factor + offset` for byte `FIRST` of each word and the next, as two float16 in a word.

    No byte needs converting: with 0x48 above it, it is the float16 `8 + byte / 128`. The compilers would not keep
    the two in one register, where one instruction takes both.
    """
    if _has_packed_halves():
        high, nines = tl.full(unsigned.shape, 0x48, tl.int32), tl.full(unsigned.shape, -0x377F3780, tl.int32)
        if _vendor() == "hip":
            pair = _amd_permute(high, unsigned, tl.full(unsigned.shape, 0x04010400 + FIRST * 0x10001, tl.int32))
        else:
            places = tl.full(unsigned.shape, 0x0504 + FIRST * 0x101, tl.int32)
            pair = tl.inline_asm_elementwise(_PERMUTE, "=r,r,r,r", [high, unsigned, places], tl.int32, True, 1)
        pair = tl.inline_asm_elementwise(_packed_half("add"), _registers(2), [pair, nines], tl.int32, True, 1)
        factor, offset = _packed(factor, factor), _packed(offset, offset)
        return tl.inline_asm_elementwise(_packed_half("fma"), _registers(3), [pair, factor, offset], tl.int32, True, 1)
    else:
        step, start = factor.to(tl.float32) / 128, offset.to(tl.float32)
        first = ((unsigned >> 8 * FIRST & 0xFF) - 128).to(tl.float32) * step + start
        second = ((unsigned >> 8 * FIRST + 8 & 0xFF) - 128).to(tl.float32) * step + start
        return _packed(first.to(tl.float16), second.to(tl.float16))


@jit
def keep_loads_ahead(loaded: Record) -> Block:
    """Have all of `loaded` in flight together. Pass each through `after_loads`, with the result, before using it.

    Both vendors' compilers move a load down to its use, to save registers, and then wait for each in turn.
    NVIDIA's stops at a barrier. AMD's moves a read-only load across anything but a use of its value.
    """
    gate = 0
    if _vendor() == "cuda":
        tl.inline_asm_elementwise("bar.warp.sync -1; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)
    elif _vendor() == "hip" and len(loaded) > 0:
        words: Record = ()
        for index in tl.static_range(len(loaded)):
            if len(loaded[index].shape) == 1:
                words += (loaded[index],)
            else:  # four words come in one load, so the first stands for all
                words += (tl.split(tl.split(tl.reshape(loaded[index], (loaded[index].shape[0], 2, 2)))[0])[0],)
        # These hold no instruction, so no wait state can be lost.
        gate = tl.inline_asm_elementwise("", _registers(len(words)), words, tl.int32, True, 1)
    return gate


@jit
def after_loads(loaded: Block, gate: Block) -> Block:
    if _vendor() == "hip":
        gate = gate if len(loaded.shape) == 1 else gate[:, None]
        loaded = tl.inline_asm_elementwise("", "=v,0,v", [loaded, gate], loaded.dtype, True, 1)
    return loaded


@jit
def one_a_thread(values: Block) -> Block:
    """This changes no value. It deals a reduction's results out to the threads of one warp."""
    return tl.gather(values, tl.arange(0, values.shape[0]), 0)


@jit
def clamped(indices: Block, COUNT: tl.constexpr, STEP: tl.constexpr) -> Block:
    """Indices past the end repeat the last one, which spares every load its mask."""
    if COUNT % STEP != 0:
        indices = tl.minimum(indices, COUNT - 1)
    return indices


@jit
def computed_once(halves: Block, PIPELINED: tl.constexpr) -> Block:
    """For a matrix product's float16 operand that every wave needs: have the waves share the work that leads to it.

    AMD's backend would repeat that work in each wave, and spill. It sees through a pure barrier unless the loop is
    pipelined, and there it aborts on an impure one.
    """
    if _vendor() == "hip":
        halves = tl.inline_asm_elementwise("", "=v,0", [halves], tl.float16, PIPELINED, 2)
    return halves


@compile_time
def _is_hopper() -> bool:
    return _vendor() == "cuda" and target_info.current_target().arch == 90


@jit
def after_products(values: Block) -> Block:
    """For the last step in making a matrix product's operand, in a loop.

    Hopper's products run in the background, and Triton lets the next operand overwrite one that they still read.
    """
    if _is_hopper():  # noqa: SIM102  (Triton's `and` runs both sides)
        if tl.extra.cuda.num_warps() >= 4:
            WAIT: tl.constexpr = "wgmma.wait_group.sync.aligned 0; mov.u32 $0, 0;"
            values += tl.inline_asm_elementwise(WAIT, "=r", [], tl.int32, False, 1).to(values.dtype)
    return values


def plain_address(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, said to be too large for an AMD buffer: its pointer takes two scalar registers, not four."""
    alias = tensor.detach()
    alias.ptr_range = lambda: 2**32  # type: ignore[attr-defined]
    return alias
