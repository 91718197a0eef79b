"""What a kernel's hot loop costs on RDNA, counted in its machine code. Nothing is run, so a share is an estimate."""

import re
from collections import Counter

from redkiln.engine.api.kernel_reports import HotLoop

_WMMA_CYCLES = {"gfx11": 32, "gfx12": 16}
"""For one 16x16x16 product in float16, during which the SIMD's vector ALU waits."""
_WMMA_SIDE, _WAVE, _LDS_BYTES_A_CYCLE = 16, 32, 64
_QUARTER_RATE = ("v_exp", "v_log", "v_rcp", "v_rsq", "v_sqrt", "v_mul_lo_u32", "v_mul_hi_", "v_mad_u64", "v_mad_co_u64")
_LAYOUT = re.compile(r"^(#\w+) = #ttg\.amd_wmma<(?:.*?warp = \[(.*)\])?", re.MULTILINE)
_DOT = re.compile(r"tt\.dot .*? : tensor<\d+x(\d+)x.* -> tensor<(\d+)x(\d+)x\w+, (#\w+)>")


def hot_loop(assembly: str, gpu_ir: str, target: str, warps: int) -> HotLoop | None:
    """The loop with the most WMMA instructions, or else the most int8 dot products. None off RDNA, or with neither."""
    cycles = _WMMA_CYCLES.get(target[:5])
    loop = max(_loops(assembly), key=lambda one: (_count(one, "v_wmma"), _count(one, "v_dot4")), default=Counter[str]())
    wmma = _count(loop, "v_wmma")
    if not cycles or not (wmma or _count(loop, "v_dot4")):
        return None
    valu, barriers = _count(loop, "v_") - wmma, loop["s_barrier"] + loop["s_barrier_wait"]
    if not wmma:
        return HotLoop(0, 0, valu, barriers, None, None)
    needed = wmma * _useful_share(gpu_ir, warps)
    alu = wmma * cycles + valu + 3 * _count(loop, _QUARTER_RATE)
    lds = sum(count * _lds_cycles(name) for name, count in loop.items() if name.startswith("ds_"))
    best, worst = (round(needed * cycles / spent, 2) for spent in (max(alu, lds), alu + lds))
    return HotLoop(wmma, round(needed), valu, barriers, best, worst)


def _loops(assembly: str) -> list[Counter[str]]:
    """How often each instruction stands between a label and a branch back to it."""
    instructions: list[str] = []
    labels, loops = {}, []
    for label, name, operand in re.findall(r"^(?:(\.LBB\w+):|\t([a-z]\w+) *(\S*))", assembly, re.MULTILINE):
        if label:
            labels[label] = len(instructions)
            continue
        instructions.append(name)
        if operand in labels:
            loops.append(Counter(instructions[labels[operand] :]))
    return loops


def _count(loop: Counter[str], prefix: str | tuple[str, ...]) -> int:
    return sum(count for name, count in loop.items() if name.startswith(prefix))


def _lds_cycles(name: str) -> float:
    bits = re.search(r"_[biu](\d+)", name)
    lane_bytes = (int(bits[1]) if bits else 32) / 8 * (2 if "2addr" in name else 1)
    return max(1, lane_bytes * _WAVE / _LDS_BYTES_A_CYCLE)


def _useful_share(gpu_ir: str, warps: int) -> float:
    """Where Triton lays more waves along a side of a product than it has tiles, they compute the same tiles."""
    spreads = {}
    for name, bases in _LAYOUT.findall(gpu_ir):
        steps = re.findall(r"\[(\d+), (\d+)\]", bases)
        spreads[name] = [2 ** sum(step[side] != "0" for step in steps) for side in (0, 1)]
    needed = done = 0
    for *sizes, layout in _DOT.findall(gpu_ir):
        if layout in spreads:
            depth, rows, columns = (max(1, int(size) // _WMMA_SIDE) for size in sizes)
            needed += depth * rows * columns
            done += depth * max(1, rows // spreads[layout][0]) * max(1, columns // spreads[layout][1]) * warps
    return needed / done
