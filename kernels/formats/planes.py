"""What all families of formats share.

A matrix is held in up to four planes, which load as aligned words. Weights come in groups of 32, and a decoder
turns a group into 32 signed bytes with a scale and an offset for each half: `value = scale * code + offset`. So
one int8 dot product serves all formats.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton.language as tl

from redkiln.kernels.core.launch import GROUP, Block, jit

Planes = tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]
"""`codes`, `extra` and `scales` hold a group's own fields; `blocks` the scales that several groups share."""
Decoded = tuple[torch.Tensor, torch.Tensor, torch.Tensor | float]
"""Codes as [group, half, 16], and the scales and offsets that broadcast to them."""

FOUR_WORDS = (torch.int32, 8)
"""A plane with 16 bytes to a group."""


@dataclass(frozen=True)
class Layout:
    codes: torch.dtype | tuple[torch.dtype, int]
    extra: torch.dtype | tuple[torch.dtype, int] | None
    scales: torch.dtype | None
    blocks: torch.dtype | None
    unpack: Callable[[str, torch.Tensor], Planes]
    """From the file's blocks, uint8 [blocks, bytes], to the bytes of each plane."""
    decode: Callable[[str, Planes], Decoded]
    table: Callable[[str], torch.Tensor] | None = None
    has_offset: bool = False
    """Without it, kernels leave out the offsets that the decoder returns."""
    scales_halves_apart: bool = False
    """Without it, kernels may take the first half's scale and offset for the whole group."""
    block_groups: int = 8
    """How many groups share an entry of `blocks`: a power of two."""

    def planes(self) -> list[tuple[torch.dtype, int] | None]:
        """Each plane's element, and the number of weights that one covers."""
        own = [
            (kind, GROUP) if isinstance(kind, torch.dtype) else kind for kind in (self.codes, self.extra, self.scales)
        ]
        return [*own, (self.blocks, GROUP * self.block_groups) if self.blocks else None]


def bit_fields(packed: torch.Tensor, width: int) -> torch.Tensor:
    """Split [..., bytes] into [..., fields per byte, bytes], lowest field first."""
    shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=packed.device)
    return (packed.unsqueeze(-2) >> shifts[:, None]) & ((1 << width) - 1)


def packed_fields(fields: torch.Tensor, width: int) -> torch.Tensor:
    """The reverse of `bit_fields`."""
    shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=fields.device)
    return (fields << shifts[:, None]).sum(-2, dtype=torch.uint8)


def group_bytes(plane: torch.Tensor | None, count: int) -> torch.Tensor:
    assert plane is not None
    return plane.view(torch.uint8).view(-1, count)


def block_scales(blocks: torch.Tensor | None, groups: int = 8) -> torch.Tensor:
    """Each group's copy of its block's one or two float16 scales: [group, scales, 1]."""
    assert blocks is not None
    return blocks.view(torch.float16).view(blocks.numel(), -1, 1).float().repeat_interleave(groups, 0)


@jit
def half_of(words: Block, INDEX: tl.constexpr) -> Block:
    return (words >> 16 * INDEX).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@jit
def four_words(first: Block, second: Block, third: Block, fourth: Block) -> Block:
    """[groups, 4], with a group's words all in one thread."""
    return tl.reshape(tl.join(tl.join(first, third), tl.join(second, fourth)), (first.shape[0], 4))
