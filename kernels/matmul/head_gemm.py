"""A product with one small matrix for each head, for decode and prefill alike. Latent attention has two."""

import torch
import triton.language as tl

from redkiln.kernels.core.launch import Pointer, Record, Scalar, ceil_div, jit_any_length, launch, with_reference
from redkiln.kernels.core.primitives import clamped
from redkiln.kernels.elementwise.rows import Rows
from redkiln.kernels.formats.decoders import load_values
from redkiln.kernels.formats.matrix import Matrix, operand_rows
from redkiln.presets.preset import MatrixTile


@jit_any_length("count")
def _head_gemm(
    results: Pointer,
    matrix: Record,
    x: Record,
    count: Scalar,
    HEADS: tl.constexpr,
    X_HEAD: tl.constexpr,
    RESULT_HEAD: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    places, head = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(2)
    tokens, rows = tl.minimum(places, count - 1), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    inputs, own_rows = x.scaled + (tokens[None, :] * HEADS + head) * X_HEAD, clamped(rows, matrix.ROWS, ROWS)
    total = tl.zeros((ROWS, TOKENS), tl.float32)
    for start in range(0, matrix.COLUMNS, DEPTH):
        groups = clamped(start // 32 + tl.arange(0, DEPTH // 32), matrix.COLUMNS // 32, DEPTH // 32)
        columns = start + tl.arange(0, DEPTH)[:, None]
        values = tl.load(inputs + columns, columns < matrix.COLUMNS, 0.0).to(tl.float16)
        total = tl.dot(load_values(matrix, head * matrix.ROWS + own_rows, groups, tl.float16, ""), values, total)
    if x.scales is not None:
        total *= tl.load(x.scales + tokens)[None, :]
    live = (places < count)[None, :] & (rows < matrix.ROWS)[:, None]
    offsets = (places[None, :] * HEADS + head) * RESULT_HEAD + rows[:, None]
    tl.store(results + offsets, total.to(results.dtype.element_ty), live)


def _reference(out: torch.Tensor, matrix: Matrix, x: Rows, tile: MatrixTile) -> None:
    heads = matrix.experts
    weights = operand_rows(matrix).view(heads, matrix.rows, -1)
    inputs = x.scaled.unflatten(1, (heads, -1))[..., : matrix.columns].half().float()
    scales = 1.0 if x.scales is None else x.scales[:, None, None]
    out.copy_(torch.einsum("hrc,thc->thr", weights, inputs) * scales)


@with_reference(_reference)
def head_gemm(out: torch.Tensor, matrix: Matrix, x: Rows, tile: MatrixTile) -> None:
    """`matrix` stacks the heads' as an MoE does its experts'. It reads the start of each head of `x`.

    `out` is [tokens, heads, rows], and may be the start of wider heads.
    """
    count, heads = len(out), matrix.experts
    grid = ceil_div(count, tile.tokens), ceil_div(matrix.rows, tile.rows), heads
    sizes = heads, x.scaled.shape[1] // heads, out.stride(1), tile.tokens, tile.rows, tile.depth
    launch(_head_gemm, grid, out, matrix, x, count, *sizes, num_warps=tile.warps, num_stages=tile.stages)
