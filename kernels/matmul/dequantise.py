"""Weights to floats: embedding rows, or a whole matrix for the vendor's GEMM."""

import torch
import triton.language as tl

from redkiln.kernels.core.launch import (
    GROUP,
    Pointer,
    Record,
    Scalar,
    ceil_div,
    jit_any_length,
    launch,
    padded,
    with_reference,
)
from redkiln.kernels.core.primitives import clamped
from redkiln.kernels.formats.decoders import load_values
from redkiln.kernels.formats.matrix import Matrix, dequantise_rows, operand_rows
from redkiln.presets.preset import RowTile


@jit_any_length("count")
def _dequantise(
    out: Pointer,
    matrix: Record,
    history: Pointer,
    length: Pointer,
    count: Scalar,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    places = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(places, count - 1)
    if history is not None:
        rows = tl.maximum(tl.load(history + tl.load(length) + rows), 0)  # the sampler marks a failure with -1
    groups = clamped(tl.program_id(1) * GROUPS + tl.arange(0, GROUPS), matrix.COLUMNS // 32, GROUPS)
    values = load_values(matrix, rows, groups, out.dtype.element_ty, "")
    if SCALE != 1.0:
        values *= SCALE
    columns = tl.program_id(1) * GROUPS * 32 + tl.arange(0, GROUPS * 32)[None, :]
    tl.store(
        out + places[:, None] * matrix.COLUMNS + columns, values, (places < count)[:, None] & (columns < matrix.COLUMNS)
    )


def _launch(
    out: torch.Tensor,
    matrix: Matrix,
    history: torch.Tensor | None,
    length: torch.Tensor | None,
    tile: RowTile,
    scale: float,
) -> None:
    width = min(tile.columns, padded(matrix.columns))
    grid = (ceil_div(len(out), tile.rows), ceil_div(matrix.columns, width))
    launch(
        _dequantise,
        grid,
        out,
        matrix.any_rows(),
        history,
        length,
        len(out),
        tile.rows,
        width // GROUP,
        scale,
        num_warps=tile.warps,
    )


def _dequantise_reference(out: torch.Tensor, matrix: Matrix, tile: RowTile) -> None:
    out.copy_((operand_rows if out.dtype == torch.float16 else dequantise_rows)(matrix))


@with_reference(_dequantise_reference)
def dequantise(out: torch.Tensor, matrix: Matrix, tile: RowTile) -> None:
    _launch(out, matrix, None, None, tile, 1.0)


def _embed_reference(
    out: torch.Tensor, table: Matrix, history: torch.Tensor, length: torch.Tensor, tile: RowTile, scale: float = 1.0
) -> None:
    out.copy_(dequantise_rows(table, history[int(length) :][: len(out)].clamp(min=0)) * scale)


@with_reference(_embed_reference)
def embed(
    out: torch.Tensor, table: Matrix, history: torch.Tensor, length: torch.Tensor, tile: RowTile, scale: float = 1.0
) -> None:
    """The rows of the tokens in `history` from position `length` on. Both are on the device, for the graph."""
    _launch(out, table, history, length, tile, scale)
