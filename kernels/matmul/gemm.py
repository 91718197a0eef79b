"""Prefill's matrix product, on weights that are dequantised in registers."""

import torch
import triton.language as tl

from redkiln.kernels.core.launch import (
    GROUP,
    Block,
    Pointer,
    Record,
    Scalar,
    ceil_div,
    jit,
    jit_any_length,
    launch,
    with_reference,
)
from redkiln.kernels.core.primitives import clamped
from redkiln.kernels.formats.decoders import load_operand
from redkiln.kernels.formats.matrix import Matrix, operand_rows
from redkiln.presets.preset import MatrixTile

_REFERENCE_ROWS = 4096


@jit
def multiply_tile(
    matrix: Record,
    x: Pointer,
    rows: Block,
    tokens: Block,
    first: Scalar,
    end: Scalar,
    DEPTH: tl.constexpr,
    PIPELINED: tl.constexpr,
) -> Block:
    """[rows, tokens], over the columns from `first`, which is a multiple of `DEPTH`."""
    inputs, total = x + tokens[None, :] * matrix.COLUMNS, tl.zeros((rows.shape[0], tokens.shape[0]), tl.float32)
    for start in range(first, end, DEPTH):
        groups = clamped(start // 32 + tl.arange(0, DEPTH // 32), matrix.COLUMNS // 32, DEPTH // 32)
        weights = load_operand(matrix, rows, groups, False, PIPELINED)
        columns = start + tl.arange(0, DEPTH)[:, None]
        if matrix.COLUMNS % DEPTH == 0:
            values = tl.load(inputs + columns)
        else:
            values = tl.load(inputs + columns, columns < matrix.COLUMNS, 0.0)
        total = tl.dot(weights, values, total)
    return total


@jit_any_length("count")
def _gemm(
    out: Pointer,
    matrix: Record,
    x: Pointer,
    count: Scalar,
    row_count: Scalar,
    out_stride: Scalar,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    PIPELINED: tl.constexpr,
) -> None:
    # Neighbouring programs share a tile of weights, which then comes from the cache.
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    own = tl.minimum(rows, row_count - 1), tl.minimum(tokens, count - 1)
    total = multiply_tile(matrix, x, own[0], own[1], 0, matrix.COLUMNS, DEPTH, PIPELINED)
    live = (tokens < count)[None, :] & (rows < row_count)[:, None]
    tl.store(out + tokens[None, :] * out_stride + rows[:, None], total.to(out.dtype.element_ty), live)


def step_depth(matrix: Matrix, tile: MatrixTile) -> int:
    """F32 weights take so many registers that a whole step of them would spill."""
    return max(GROUP, tile.depth // 2) if matrix.format == "F32" else tile.depth


def _gemm_reference(out: torch.Tensor, matrix: Matrix, x: torch.Tensor, tile: MatrixTile) -> None:
    for row in range(0, matrix.rows, _REFERENCE_ROWS):
        rows = slice(row, row + _REFERENCE_ROWS)
        out[:, rows] = x.float() @ operand_rows(matrix, rows).T


@with_reference(_gemm_reference)
def gemm(out: torch.Tensor, matrix: Matrix, x: torch.Tensor, tile: MatrixTile) -> None:
    """float16 `x` [tokens, columns] times `matrix`. `out` may be some columns of a wider tensor."""
    grid = (ceil_div(len(x), tile.tokens), ceil_div(matrix.rows, tile.rows))
    sizes = matrix.rows, out.stride(0), tile.tokens, tile.rows, step_depth(matrix, tile), tile.stages > 1
    launch(_gemm, grid, out, matrix.any_rows(), x, len(x), *sizes, num_warps=tile.warps, num_stages=tile.stages)


def _vendor_gemm_reference(out: torch.Tensor, weights: torch.Tensor, x: torch.Tensor) -> None:
    out.copy_(x.float() @ weights.float().T)


@with_reference(_vendor_gemm_reference)
def vendor_gemm(out: torch.Tensor, weights: torch.Tensor, x: torch.Tensor) -> None:
    """The same through rocBLAS or cuBLAS, on weights that were dequantised to float16."""
    torch.mm(x, weights.T, out=out)
