"""A kernel that only reads: the ceiling that the others are measured against."""

import torch
import triton.language as tl

from redkiln.kernels.core.launch import Pointer, jit, launch, with_reference


@jit
def _read(out: Pointer, words: Pointer, WIDTH: tl.constexpr) -> None:
    tl.store(out + tl.program_id(0), tl.max(tl.load(words + tl.program_id(0) * WIDTH + tl.arange(0, WIDTH))))


def _read_reference(out: torch.Tensor, words: torch.Tensor, warps: int) -> None:
    out.copy_(words.amax(1))


@with_reference(_read_reference)
def read_rows(out: torch.Tensor, words: torch.Tensor, warps: int) -> None:
    """The largest of each row of int32 `words`, whose width is a power of two."""
    launch(_read, (len(words),), out, words, words.shape[1], num_warps=warps)
