"""A router's scores, added up by the programs that make its input, so that the router needs no launch of its own.

The sums are in fixed point, because integers come to the same total in any order.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl

from redkiln.kernels.core.launch import Block, Record, Scalar, jit
from redkiln.kernels.core.primitives import log2_up
from redkiln.kernels.elementwise.activation import HALF
from redkiln.kernels.formats.matrix import Matrix

UNIT = tl.constexpr(2.0**-28)
"""Sums then reach 3e10, and are as fine as a float32 of 0.05."""


class Scores(NamedTuple):
    sums: torch.Tensor
    """int64 [tokens, the routers' rows], in `UNIT` and before the norm's division. They begin a step at zero."""
    routers: tuple[Matrix, ...]
    """In a float format."""


class LateNorm(NamedTuple):
    """What turns `Scores.sums` into logits. It changes no order, so the choice of experts need not wait for it."""

    squares: torch.Tensor
    HALVES: Any
    EPSILON: Any


@jit
def late_factor(norm: Record, tokens: Block) -> Block:
    """`tokens` is one, or a column of them."""
    total: Block = 0.0
    for start in tl.static_range(0, norm.HALVES, 32):  # in one warp, as the scores are
        halves = start + tl.arange(0, 32)
        total += tl.load(norm.squares + tokens * norm.HALVES + halves, halves < norm.HALVES, 0.0)
    return tl.rsqrt(tl.sum(total, -1, keep_dims=len(total.shape) > 1) / (16 * norm.HALVES) + norm.EPSILON) * UNIT


def late_factor_reference(norm: LateNorm) -> torch.Tensor:
    factors: torch.Tensor = (norm.squares.mean(1, keepdim=True) / HALF + norm.EPSILON.value).rsqrt() * UNIT.value
    return factors


@jit
def load_columns(router: Record, columns: Block) -> Block:
    rows = tl.arange(0, 1 << log2_up(router.ROWS))[:, None]
    live = (rows < router.ROWS) & (columns < router.COLUMNS)[None, :]
    return tl.load(router.codes + rows * router.COLUMNS + columns[None, :], live, 0.0)


@jit
def add_scores(scores: Record, token: Scalar, loaded: Record, values: Block) -> None:
    """`values` are the columns that `loaded` holds."""
    sums = scores.sums
    for index in tl.static_range(len(loaded)):
        sums += token * scores.routers[index].ROWS
    for index in tl.static_range(len(loaded)):
        rows, shares = tl.arange(0, loaded[index].shape[0]), tl.sum(loaded[index].to(tl.float32) * values[None, :], 1)
        tl.atomic_add(sums + rows, (shares * (1 / UNIT)).to(tl.int64), rows < scores.routers[index].ROWS, sem="relaxed")
        sums += scores.routers[index].ROWS


def add_scores_reference(scores: Scores, values: torch.Tensor) -> None:
    weights = torch.cat([router.codes.view(router.rows, -1).float() for router in scores.routers])
    scores.sums.add_((values @ weights.T / UNIT.value).long())
