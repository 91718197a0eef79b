"""Gated DeltaNet for a prompt, in blocks of 32 tokens.

Within a block, what each token writes to the state is the solution of a triangular system, which does not depend on
the state and so is inverted for all blocks at once. Only a few small matrix products a block remain in sequence.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch.nn.functional import rms_norm

from redkiln.kernels.core.launch import (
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
from redkiln.kernels.core.primitives import log2_up
from redkiln.kernels.delta_net.decode import DeltaLayer, delta_reference, key_head, log_decay, output_gate
from redkiln.kernels.elementwise.gating import sigmoid, silu
from redkiln.kernels.elementwise.rows import Rows, true_values
from redkiln.presets.preset import ScanTile

BLOCK = 32


class DeltaScratch(NamedTuple):
    """For a whole number of blocks."""

    mixed: torch.Tensor
    """float16 [tokens, channels]."""
    decays: torch.Tensor
    """float32 [tokens, value heads]: logarithms, summed from the block's start."""
    solvers: torch.Tensor
    """float32 [tokens, value heads, BLOCK], as the next is."""
    overlaps: torch.Tensor
    reads: torch.Tensor
    """float32 [tokens, value heads * size]."""


@jit
def _load_projected(projected: Record, layer: Record, tokens: Block, columns: Block, live: Block) -> Block:
    values = tl.load(projected.scaled + tokens * layer.WIDTH + columns, live, 0.0).to(tl.float32)
    return values * tl.load(projected.scales + tokens, live, 0.0)


@jit
def _delta_convolve(
    mixed: Pointer, projected: Record, layer: Record, filled: Pointer, length: Pointer, TOKENS: tl.constexpr
) -> None:
    block, slot, count, start = tl.program_id(0), tl.program_id(1), tl.load(filled), tl.load(length)
    tokens = block * TOKENS + tl.arange(0, TOKENS)[:, None]
    channels = slot * layer.SIZE + tl.arange(0, layer.SIZE)[None, :]
    total = tl.zeros((TOKENS, layer.SIZE), tl.float32)
    for tap in tl.range(0, layer.TAPS, num_stages=1):
        earlier = tokens + tap - (layer.TAPS - 1)
        inputs = _load_projected(projected, layer, earlier, channels, (earlier >= 0) & (earlier < count))
        ring = (start + earlier + layer.TAPS) % layer.TAPS
        inputs += tl.load(layer.recent + ring * layer.CHANNELS + channels, (earlier < 0) & (start + earlier >= 0), 0.0)
        total += inputs * tl.load(layer.taps + tap * layer.CHANNELS + channels)
    total = silu(total)
    if slot < 2 * layer.KEY_HEADS:
        total *= tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) + layer.EPSILON)
    tl.store(mixed + tokens * layer.CHANNELS + channels, tl.where(tokens < count, total, 0.0).to(tl.float16))
    if block == 0:  # the only block that reads the ring is the one that writes it
        tl.debug_barrier()
        last = count - 1 - tl.arange(0, layer.TAPS)[:, None]
        newest = _load_projected(projected, layer, last, channels, last >= 0)
        tl.store(layer.recent + (start + last) % layer.TAPS * layer.CHANNELS + channels, newest, last >= 0)


@jit
def _load_head(scratch: Record, layer: Record, tokens: Block, first: Scalar, LANES: tl.constexpr) -> Block:
    return tl.load(scratch.mixed + tokens[:, None] * layer.CHANNELS + first + tl.arange(0, LANES)[None, :])


@jit
def _delta_solve(scratch: Record, projected: Record, layer: Record, filled: Pointer, TOKENS: tl.constexpr) -> None:
    GATES: tl.constexpr = layer.CHANNELS + layer.VALUE_HEADS * layer.SIZE
    head, places = tl.program_id(1), tl.arange(0, TOKENS)
    tokens, rows, columns = tl.program_id(0) * TOKENS + places, places[:, None], places[None, :]
    live = tokens < tl.load(filled)
    beta = tl.where(live, sigmoid(_load_projected(projected, layer, tokens, head + GATES, live)), 0.0)
    alpha = _load_projected(projected, layer, tokens, head + (GATES + layer.VALUE_HEADS), live)
    decays = tl.cumsum(tl.where(live, log_decay(alpha, layer, head), 0.0))
    fading = tl.where(rows >= columns, tl.exp(tl.minimum(decays[:, None] - decays[None, :], 0.0)), 0.0)
    queries = _load_head(scratch, layer, tokens, key_head(head, layer) * layer.SIZE, layer.SIZE)
    keys = _load_head(scratch, layer, tokens, (key_head(head, layer) + layer.KEY_HEADS) * layer.SIZE, layer.SIZE)
    slots = tokens * layer.VALUE_HEADS + head
    tl.store(scratch.decays + slots, decays)
    tl.store(scratch.overlaps + slots[:, None] * TOKENS + columns, tl.dot(queries, tl.trans(keys)) * fading)

    # Inverted by doubling the size of the diagonal blocks. A power series would overflow where keys repeat.
    system = tl.where(rows > columns, tl.dot(keys, tl.trans(keys)) * fading * beta[:, None], 0.0)
    inverse = tl.where(rows == columns, 1.0, 0.0) - tl.where(rows ^ columns == 1, system, 0.0)
    for level in tl.range(1, log2_up(TOKENS), num_stages=1):
        joining = tl.where((rows ^ columns) >> level == 1, system, 0.0)
        inverse -= tl.dot(tl.dot(inverse, joining, input_precision="ieee"), inverse, input_precision="ieee")
    tl.store(scratch.solvers + slots[:, None] * TOKENS + columns, inverse * beta[None, :])


@jit
def _fine_dot(left: Block, right: Block, total: Block) -> Block:
    """On the matrix unit, with each float32 as two float16. One is too coarse where a write cancels the state."""
    left_high, right_high = left.to(tl.float16), right.to(tl.float16)
    total = tl.dot(left_high, (right - right_high).to(tl.float16), total)
    if left.dtype == tl.float32:
        total = tl.dot((left - left_high).to(tl.float16), right_high, total)
    return tl.dot(left_high, right_high, total)


@jit
def _read_state(keys_and_queries: Block, state: Block) -> tuple[Block, Block]:
    """Their rows take turns. All four products of `_fine_dot` are one here, so that no wave holds every operand."""
    TOKENS: tl.constexpr = keys_and_queries.shape[0] // 2
    VALUES: tl.constexpr = state.shape[1]
    high = state.to(tl.float16)
    halves = tl.reshape(tl.join(high, (state - high).to(tl.float16)), (state.shape[0], 2 * VALUES))
    read = tl.sum(tl.reshape(tl.dot(keys_and_queries, halves), (TOKENS, 2, VALUES, 2)), 3)
    first, second = tl.split(tl.permute(read, (0, 2, 1)))
    return first, second


@jit_any_length("blocks")
def _delta_scan(
    scratch: Record, layer: Record, blocks: Scalar, length: Pointer, TOKENS: tl.constexpr, VALUES: tl.constexpr
) -> None:
    head, first_value = tl.program_id(0), tl.program_id(0) * layer.SIZE + tl.program_id(1) * VALUES
    key_slot, values, places = key_head(head, layer), first_value + tl.arange(0, VALUES)[None, :], tl.arange(0, TOKENS)
    place = layer.state + values * layer.SIZE + tl.arange(0, layer.SIZE)[:, None]
    state = tl.where(tl.load(length) > 0, tl.load(place), 0.0)
    both = tl.arange(0, 2 * TOKENS)
    key_or_query = (key_slot + (1 - both % 2) * layer.KEY_HEADS)[:, None] * layer.SIZE
    # Hoisted out of the loop, the LDS addresses of its nine products would make RDNA3 spill.
    for block in tl.range(blocks, disable_licm=True):
        held, asked = _read_state(
            _load_head(scratch, layer, block * TOKENS + both // 2, key_or_query, layer.SIZE), state
        )
        tokens = block * TOKENS + places
        slots = tokens * layer.VALUE_HEADS + head
        square, decays = slots[:, None] * TOKENS + places[None, :], tl.load(scratch.decays + slots)[:, None]
        wanted = _load_head(scratch, layer, tokens, first_value + 2 * layer.KEY_HEADS * layer.SIZE, VALUES)
        written = _fine_dot(tl.load(scratch.solvers + square), wanted - held * tl.exp(decays), None)
        reads = _fine_dot(tl.load(scratch.overlaps + square), written, asked * tl.exp(decays))
        tl.store(scratch.reads + tokens[:, None] * (layer.VALUE_HEADS * layer.SIZE) + values, reads)

        keys = _load_head(scratch, layer, tokens, (key_slot + layer.KEY_HEADS) * layer.SIZE, layer.SIZE)
        whole_decay = tl.load(scratch.decays + (block * TOKENS + (TOKENS - 1)) * layer.VALUE_HEADS + head)
        state = _fine_dot(tl.trans(keys), written * tl.exp(whole_decay - decays), state * tl.exp(whole_decay))
    tl.store(place, state)


@jit_any_length("count")
def _delta_gate(
    out: Pointer, all_reads: Pointer, projected: Record, layer: Record, count: Scalar, TOKENS: tl.constexpr
) -> None:
    tokens, lanes = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, layer.SIZE)[None, :]
    columns = tl.program_id(1) * layer.SIZE + lanes
    offsets = tokens * (layer.VALUE_HEADS * layer.SIZE) + columns
    reads = tl.load(all_reads + offsets)
    # The queries' factor of 1 / sqrt(size) was left out, and the norm sees it only beside its epsilon.
    reads *= tl.rsqrt(tl.sum(reads * reads, 1, keep_dims=True) / layer.SIZE + layer.EPSILON * layer.SIZE)
    gate = _load_projected(projected, layer, tokens, columns + layer.CHANNELS, tokens < count)
    tl.store(out + offsets, reads * tl.load(layer.norm + lanes) * output_gate(gate, layer), tokens < count)


def _reference(
    out: torch.Tensor,
    projected: Rows,
    layer: DeltaLayer,
    length: torch.Tensor,
    filled: torch.Tensor,
    scratch: DeltaScratch,
    tile: ScanTile,
) -> None:
    read, weights = delta_reference(true_values(projected)[: int(filled)], layer, int(length), torch.float16)
    out.zero_()[: int(filled)] = (rms_norm(read, read.shape[-1:], None, layer.EPSILON.value) * weights).flatten(1)


@with_reference(_reference)
def delta_chunk(
    out: torch.Tensor,
    projected: Rows,
    layer: DeltaLayer,
    length: torch.Tensor,
    filled: torch.Tensor,
    scratch: DeltaScratch,
    tile: ScanTile,
) -> None:
    """Take in the `filled` tokens that follow the first `length`. `out` is float32, and zero for the rest."""
    count, heads, size = len(out), layer.VALUE_HEADS.value, layer.SIZE.value
    blocks, values, options = (
        ceil_div(count, BLOCK),
        min(tile.values, size),
        {"num_warps": tile.warps, "num_stages": tile.stages},
    )
    grid = (blocks, layer.CHANNELS.value // size)
    launch(_delta_convolve, grid, scratch.mixed, projected, layer, filled, length, BLOCK, **options)
    launch(_delta_solve, (blocks, heads), scratch, projected, layer, filled, BLOCK, **options)
    launch(_delta_scan, (heads, size // values), scratch, layer, blocks, length, BLOCK, values, **options)
    launch(_delta_gate, (blocks, heads), out, scratch.reads, projected, layer, count, BLOCK, **options)
