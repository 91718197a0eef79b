"""A dense feed-forward's decode step in one launch, whose programs take their tiles from a queue.

Tiles are handed out in order. So a program that waits for the first product waits only for programs that are already
running, however few the GPU holds at once. The wait is bounded all the same.
"""

import torch
import triton.language as tl
from msgspec.structs import replace

from redkiln.kernels.core.launch import GROUP, Pointer, Record, Scalar, ceil_div, jit, launch, with_reference
from redkiln.kernels.core.primitives import plain_address
from redkiln.kernels.elementwise.activation import HALF, Activation
from redkiln.kernels.elementwise.gating import Gating
from redkiln.kernels.formats.matrix import Matrix
from redkiln.kernels.matmul.matvec import add_residual, add_residual_rows, gate_up, gate_up_rows
from redkiln.kernels.matmul.row_dot import plan_walk
from redkiln.presets.preset import MatvecTile, RowTile

MOST_POLLS = 2**17
"""About a tenth of a second: far more than a product takes, and far less than a driver allows."""
_TAKEN, _DONE, _RETIRED, _TIMED_OUT = map(tl.constexpr, range(4))


def empty_queue(device: torch.device) -> torch.Tensor:
    """A launch leaves it as it found it, unless a wait ran out."""
    return torch.zeros(4, dtype=torch.int32, device=device)


def has_timed_out(queue: torch.Tensor) -> bool:
    return bool(queue[_TIMED_OUT.value])


@jit
def _wait(queue: Pointer, TILES: tl.constexpr, POLLS: tl.constexpr) -> Scalar:
    """Return whether the first product is whole."""
    polls = tl.where(tl.atomic_add(queue + _TIMED_OUT, 0, sem="relaxed") == 0, POLLS, 0)  # only the first is waited out
    done = tl.atomic_add(queue + _DONE, 0, sem="acquire")
    while (done < TILES) & (polls > 0):
        done, polls = tl.atomic_add(queue + _DONE, 0, sem="acquire"), polls - 1
    if done < TILES:
        tl.atomic_xchg(queue + _TIMED_OUT, 1)
    tl.debug_barrier()
    return done >= TILES


@jit
def _take(queue: Pointer) -> Scalar:
    return tl.atomic_add(queue + _TAKEN, 1, sem="relaxed")


@jit
def _persistent_feed_forward(
    residual: Pointer,
    normed: Record,
    weight: Pointer,
    gated: Record,
    matrices: Record,
    walks: Record,
    queue: Pointer,
    EPSILON: tl.constexpr,
    GATING: tl.constexpr,
    POLLS: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = walks[0].ROWS
    FIRST: tl.constexpr = (matrices[0].ROWS + ROWS - 1) // ROWS
    tile = _take(queue)
    while tile < FIRST:
        gate_up_rows(gated, matrices[0], matrices[1], normed, walks[0], tile * ROWS, EPSILON, GATING)
        tl.debug_barrier()  # every thread's stores come before the count
        tl.atomic_add(queue + _DONE, 1, sem="release")
        tile = _take(queue)
    if (tile - FIRST) * ROWS < matrices[2].ROWS:  # noqa: SIM102  (Triton's `and` runs both sides)
        if not _wait(queue, FIRST, POLLS):
            # The logits then are no numbers, so no token comes of this step.
            tl.store(residual + (tile - FIRST) * ROWS, float("nan"))
            tl.debug_barrier()
    while (tile - FIRST) * ROWS < matrices[2].ROWS:
        add_residual_rows(residual, normed, weight, matrices[2], gated, walks[1], (tile - FIRST) * ROWS, None, None, 0)
        tile = _take(queue)
    if tl.atomic_add(queue + _RETIRED, 1) == tl.num_programs(0) - 1:
        for counter in tl.static_range(_TIMED_OUT):
            tl.atomic_xchg(queue + counter, 0)


def _compact(matrix: Matrix) -> Matrix:
    """Three matrices with codebooks have more pointers than AMD's scalar registers hold as buffers."""
    if matrix.table is None:
        return matrix
    extra, scales, blocks = (None if plane is None else plain_address(plane) for plane in matrix.planes[1:])
    return matrix._replace(codes=plain_address(matrix.codes), extra=extra, scales=scales, blocks=blocks)


def _reference(
    residual: torch.Tensor,
    normed: Activation,
    weight: torch.Tensor,
    gated: Activation,
    matrices: tuple[Matrix, Matrix, Matrix],
    queue: torch.Tensor,
    epsilon: float,
    gating: Gating,
    tile: MatvecTile,
    programs: int,
) -> None:
    unused = RowTile(rows=1, columns=GROUP, warps=1)
    gate_up.reference(gated, *matrices[:2], normed, epsilon, tile, unused, gating)
    add_residual.reference(residual, normed, weight, matrices[2], gated, tile, unused)


@with_reference(_reference)
def persistent_feed_forward(
    residual: torch.Tensor,
    normed: Activation,
    weight: torch.Tensor,
    gated: Activation,
    matrices: tuple[Matrix, Matrix, Matrix],
    queue: torch.Tensor,
    epsilon: float,
    gating: Gating,
    tile: MatvecTile,
    programs: int,
) -> None:
    """`gate_up` and then `add_residual`. `matrices` are gate, up and down; `normed` is read, and then overwritten."""
    tile = replace(tile, rows=max(tile.rows, HALF))
    walks = tuple(plan_walk(matrix, len(residual), tile) for matrix in matrices[1:])
    grid = (min(programs, ceil_div(matrices[0].rows, tile.rows)),)
    compact = tuple(map(_compact, matrices))
    arguments = residual, normed, weight, gated, compact, walks, queue, epsilon, gating, MOST_POLLS
    launch(_persistent_feed_forward, grid, *arguments, num_warps=tile.warps)
