"""The product for a chunk of a few dozen tokens, whose pace the weights set.

Such a chunk has too few tiles to keep the memory busy. So one launch takes all matrices that share an input, and splits
their columns over further programs. A second launch adds the parts, always in one order.
"""

import torch
import triton.language as tl

from redkiln.kernels.core.launch import Pointer, Record, Scalar, ceil_div, jit_any_length, launch, with_reference
from redkiln.kernels.formats.matrix import Matrix
from redkiln.kernels.matmul.gemm import gemm, multiply_tile, step_depth
from redkiln.presets.preset import MatrixTile

_FEWEST_STEPS = 2
_SUMS_A_PROGRAM = 1024


@jit_any_length("count", "span")
def _split_gemm(
    out: Pointer,
    parts: Pointer,
    matrices: Record,
    x: Pointer,
    count: Scalar,
    span: Scalar,
    MATRICES: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    PIPELINED: tl.constexpr,
) -> None:
    tokens, tile, split = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1), tl.program_id(2)
    first, offsets = split * span * DEPTH, tokens[None, :] * WIDTH
    for index in tl.static_range(MATRICES):
        tiles = (matrices[index].ROWS + ROWS - 1) // ROWS
        if tile >= 0 and tile < tiles:
            rows, end = tile * ROWS + tl.arange(0, ROWS), tl.minimum(first + span * DEPTH, matrices[0].COLUMNS)
            own = tl.minimum(rows, matrices[index].ROWS - 1), tl.minimum(tokens, count - 1)
            total = multiply_tile(matrices[index], x, own[0], own[1], first, end, DEPTH, PIPELINED)
            live = (tokens < count)[None, :] & (rows < matrices[index].ROWS)[:, None]
            if tl.num_programs(2) == 1:
                tl.store(out + offsets + rows[:, None], total.to(out.dtype.element_ty), live)
            else:
                tl.store(parts + split * count * WIDTH + offsets + rows[:, None], total, live)
        tile -= tiles
        offsets += matrices[index].ROWS


@jit_any_length("size", "splits")
def _add_parts(out: Pointer, parts: Pointer, size: Scalar, splits: Scalar, STEP: tl.constexpr) -> None:
    places, total = tl.program_id(0) * STEP + tl.arange(0, STEP), tl.zeros((STEP,), tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        total += tl.load(parts + split * size + places, places < size, 0.0)
    tl.store(out + places, total.to(out.dtype.element_ty), places < size)


def _reference(
    out: torch.Tensor,
    matrices: tuple[Matrix, ...],
    x: torch.Tensor,
    scratch: torch.Tensor,
    tile: MatrixTile,
    programs: int,
) -> None:
    for matrix, columns in zip(matrices, out.split([matrix.rows for matrix in matrices], 1), strict=True):
        gemm.reference(columns, matrix, x, tile)


@with_reference(_reference)
def split_gemm(
    out: torch.Tensor,
    matrices: tuple[Matrix, ...],
    x: torch.Tensor,
    scratch: torch.Tensor,
    tile: MatrixTile,
    programs: int,
) -> None:
    """float16 `x` times each of `matrices`, side by side in `out`, in about `programs`. `scratch` is float32."""
    (count, width), depth = out.shape, min(step_depth(matrix, tile) for matrix in matrices)
    tiles, steps = sum(ceil_div(matrix.rows, tile.rows) for matrix in matrices), ceil_div(x.shape[1], depth)
    span = ceil_div(steps, max(min(programs // tiles, steps // _FEWEST_STEPS, len(scratch) // out.numel()), 1))
    splits, sizes = ceil_div(steps, span), (len(matrices), width, tile.tokens, tile.rows, depth, tile.stages > 1)
    grid, options = (ceil_div(count, tile.tokens), tiles, splits), {"num_warps": tile.warps, "num_stages": tile.stages}
    launch(_split_gemm, grid, out, scratch, matrices, x, count, span, *sizes, **options)
    if splits > 1:
        grid = ceil_div(out.numel(), _SUMS_A_PROGRAM), 1, 1
        launch(_add_parts, grid, out, scratch, out.numel(), splits, _SUMS_A_PROGRAM, num_warps=4, num_stages=1)
