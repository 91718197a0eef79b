"""The streams, and the mixer that reads a block's input from them."""

from typing import Any, NamedTuple

import torch
import triton.language as tl

from redkiln.kernels.core.launch import Block, Record, Scalar, jit
from redkiln.kernels.formats.matrix import Matrix


class Streams(NamedTuple):
    """Stream s is `rows[:, s] + shares[:, s] * update`. The next mixer makes that sum, which saves a launch."""

    rows: torch.Tensor
    """float32 [tokens, streams, hidden]."""
    shares: torch.Tensor
    """float32 [tokens, streams]."""
    update: torch.Tensor
    """float32 [tokens, hidden]: the residual that blocks add to. A mixer clears it."""


class Mixer(NamedTuple):
    """The capitals are `tl.constexpr`."""

    norm: torch.Tensor
    """[streams, hidden]."""
    down: Matrix
    inject: Matrix | None
    """Gives the next `shares`. The last mixer has none, and leaves its mix in `update`."""
    up: Matrix
    STREAMS: Any
    HIDDEN: Any
    EPSILON: Any
    INJECTS: Any


def start_streams(streams: Streams) -> None:
    """Each as a copy of the embedding, which `update` holds."""
    streams.rows.zero_()
    streams.shares.fill_(1)


@jit
def load_stream(
    streams: Record,
    tokens: Block,
    stream: Scalar,
    columns: Block,
    live: Block,
    COUNT: tl.constexpr,
    HIDDEN: tl.constexpr,
) -> Block:
    row = tokens * COUNT + stream
    update = tl.load(streams.update + tokens * HIDDEN + columns, live, 0.0)
    return tl.load(streams.rows + row * HIDDEN + columns, live, 0.0) + tl.load(streams.shares + row) * update


def streams_reference(streams: Streams) -> torch.Tensor:
    return streams.rows + streams.shares[..., None] * streams.update[:, None]


def inverse_rms_reference(values: torch.Tensor, epsilon: float) -> torch.Tensor:
    return (values.square().mean(-1, keepdim=True) + epsilon).rsqrt()
