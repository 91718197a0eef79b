"""The indexer of sparse attention. It keeps one key for each block of tokens, and chooses each query's best blocks."""

from typing import Any, NamedTuple

import torch
import triton.language as tl

from redkiln.kernels.attention.kv_cache import Heads
from redkiln.kernels.attention.rope import rotate_reference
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
from redkiln.kernels.elementwise.rows import Rows, true_values
from redkiln.presets.preset import RowTile


class IndexLayer(NamedTuple):
    token_keys: torch.Tensor
    """float16 [capacity, size], as projected. A block that a rewind has cut is pooled again from these."""
    block_keys: torch.Tensor
    """float16 [capacity / RATIO, size]. Only those of whole blocks are ever read."""
    rotations: torch.Tensor
    query_norm: torch.Tensor
    key_norm: torch.Tensor
    RATIO: Any
    """A block's tokens, as a `tl.constexpr`."""


@jit
def _load_projected(projected: Record, heads: Record, tokens: Block, head: Scalar, lanes: Block) -> Block:
    values = tl.load(projected.scaled + (tokens * (heads.QUERIES + 1) + head) * heads.SIZE + lanes).to(tl.float32)
    if projected.scales is not None:
        values *= tl.load(projected.scales + tokens)
    return values


@jit
def _load_keys(projected: Record, layer: Record, heads: Record, places: Block, tokens: Block, lanes: Block) -> Block:
    """From the cache for the `places` before this launch's first token."""
    new = _load_projected(projected, heads, tl.maximum(tokens, 0), heads.QUERIES, lanes).to(tl.float16)
    return tl.where(tokens < 0, tl.load(layer.token_keys + places * heads.SIZE + lanes, tokens < 0, 0.0), new)


@jit
def _rotated(own: Block, other: Block, norm: Pointer, layer: Record, heads: Record, positions: Block) -> Block:
    HALF: tl.constexpr = heads.ROTARY // 2
    lanes = tl.arange(0, heads.SIZE)[None, :]
    angles = layer.rotations + positions * heads.ROTARY + lanes % HALF
    cosine, sine = tl.load(angles, lanes < heads.ROTARY, 1.0), tl.load(angles + HALF, lanes < heads.ROTARY, 0.0)
    factor = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / heads.SIZE + heads.EPSILON)
    own, other = own * tl.load(norm + lanes), other * tl.load(norm + (lanes + HALF) % heads.ROTARY)
    return ((own * cosine + tl.where(lanes < HALF, -other, other) * sine) * factor).to(tl.float16)


@jit_any_length("count")
def _index_tokens(
    queries: Pointer, projected: Record, layer: Record, heads: Record, length: Pointer, count: Scalar
) -> None:
    start, lanes = tl.load(length), tl.arange(0, heads.SIZE)[None, :]
    block, partners = start // layer.RATIO + tl.program_id(0), (lanes + heads.ROTARY // 2) % heads.ROTARY
    first = block * layer.RATIO
    if first >= start + count:
        return
    places = first + tl.arange(0, layer.RATIO)[:, None]
    tokens, is_new = tl.minimum(places - start, count - 1), (places >= start) & (places < start + count)
    keys = _load_keys(projected, layer, heads, places, tokens, lanes)
    tl.store(layer.token_keys + places * heads.SIZE + lanes, keys, is_new)
    if first + layer.RATIO <= start + count:
        mean = tl.sum(keys.to(tl.float32), 0, keep_dims=True) / layer.RATIO
        turned = _load_keys(projected, layer, heads, places, tokens, partners).to(tl.float32)
        pooled = _rotated(mean, tl.sum(turned, 0, keep_dims=True) / layer.RATIO, layer.key_norm, layer, heads, first)
        tl.store(layer.block_keys + block * heads.SIZE + lanes, pooled)
    tokens = tl.maximum(tokens, 0)
    for head in tl.static_range(heads.QUERIES):
        own = _load_projected(projected, heads, tokens, head, lanes)
        other = _load_projected(projected, heads, tokens, head, partners)
        rotated = _rotated(own, other, layer.query_norm, layer, heads, start + tokens)
        tl.store(queries + (tokens * heads.QUERIES + head) * heads.SIZE + lanes, rotated, is_new)


def _index_reference(out: torch.Tensor, projected: Rows, layer: IndexLayer, heads: Heads, length: torch.Tensor) -> None:
    start, ratio = int(length), layer.RATIO.value
    end = start + len(out)
    queries, keys = true_values(projected).unflatten(1, (-1, heads.SIZE.value)).tensor_split([-1], 1)
    out.copy_(rotate_reference(queries, layer.query_norm, layer.rotations[start:end], heads).flatten(1))
    layer.token_keys[start:end] = keys[:, 0]
    if blocks := list(range(start // ratio, end // ratio)):
        means = layer.token_keys.unflatten(0, (-1, ratio))[blocks].float().mean(1, keepdim=True)
        layer.block_keys[blocks] = rotate_reference(means, layer.key_norm, layer.rotations[::ratio][blocks], heads)[
            :, 0
        ]


@with_reference(_index_reference)
def index_tokens(out: torch.Tensor, projected: Rows, layer: IndexLayer, heads: Heads, length: torch.Tensor) -> None:
    """`projected` has the queries and the one key of the tokens after the first `length`. `out` gets the queries."""
    grid = (ceil_div(len(out) - 1, layer.RATIO.value) + 1,)
    launch(_index_tokens, grid, out, projected, layer, heads, length, len(out), num_warps=2)


@jit_any_length("first", "count")
def _score_blocks(
    scores: Pointer,
    queries: Pointer,
    layer: Record,
    heads: Record,
    length: Pointer,
    first: Scalar,
    count: Scalar,
    stride: Scalar,
    TOKENS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    start, first_block, first_token = tl.load(length) + first, tl.program_id(0) * BLOCKS, tl.program_id(1) * TOKENS
    whole = (start + tl.minimum(first_token + TOKENS, count)) // layer.RATIO
    if first_block >= whole:
        return
    blocks, lanes = first_block + tl.arange(0, BLOCKS)[:, None], tl.arange(0, heads.SIZE)[None, :]
    rows = tl.minimum(first_token * heads.QUERIES + tl.arange(0, TOKENS * heads.QUERIES), count * heads.QUERIES - 1)
    keys = tl.load(layer.block_keys + blocks * heads.SIZE + lanes, blocks < whole, 0.0)
    each = tl.maximum(tl.dot(keys, tl.trans(tl.load(queries + rows[:, None] * heads.SIZE + lanes))), 0.0)
    tokens = first_token + tl.arange(0, TOKENS)[None, :]
    visible = (tokens < count) & (blocks < (start + tokens + 1) // layer.RATIO)
    tl.store(scores + tokens * stride + blocks, tl.sum(tl.reshape(each, (BLOCKS, TOKENS, heads.QUERIES)), 2), visible)


def _score_reference(
    scores: torch.Tensor,
    queries: torch.Tensor,
    layer: IndexLayer,
    heads: Heads,
    length: torch.Tensor,
    first: int,
    tile: RowTile,
) -> None:
    for token, own in enumerate(queries.float().unflatten(1, (-1, heads.SIZE.value))):
        whole = (int(length) + first + token + 1) // layer.RATIO.value
        scores[token, :whole] = (own @ layer.block_keys[:whole].float().T).relu().sum(0)


@with_reference(_score_reference)
def score_blocks(
    scores: torch.Tensor,
    queries: torch.Tensor,
    layer: IndexLayer,
    heads: Heads,
    length: torch.Tensor,
    first: int,
    tile: RowTile,
) -> None:
    """For each query from position `length + first` on, a row of float32 `scores`, as far as it sees whole blocks."""
    count, width = scores.shape
    fewest = 16 // heads.QUERIES.value
    tokens = fewest if count <= fewest else max(tile.rows, fewest)
    arguments = scores, queries, layer, heads, length, first, count, width, tokens, tile.columns
    launch(_score_blocks, (ceil_div(width, tile.columns), ceil_div(count, tokens)), *arguments, num_warps=tile.warps)


@jit
def _load_ranks(row: Pointer, blocks: Block, whole: Scalar) -> Block:
    """No score is negative, so their bits sort as they do."""
    bits = tl.load(row + blocks, blocks < whole, 0.0).to(tl.int32, bitcast=True)
    return tl.where(blocks < whole, tl.maximum(bits, 0), -1)


@jit
def _count_from(least: Scalar, nearest: Block, row: Pointer, whole: Scalar) -> Scalar:
    STEP: tl.constexpr = nearest.shape[0]
    counts = (nearest >= least).to(tl.int32)
    for start in range(STEP, whole, STEP):
        counts += (_load_ranks(row, start + tl.arange(0, STEP), whole) >= least).to(tl.int32)
    return tl.sum(counts)


@jit_any_length("first")
def _choose_blocks(
    chosen: Pointer,
    scores: Pointer,
    length: Pointer,
    first: Scalar,
    stride: Scalar,
    RATIO: tl.constexpr,
    BEST: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    token, lanes = tl.program_id(0), tl.arange(0, STEP)
    row, whole = scores + token * stride, (tl.load(length) + first + token + 1) // RATIO
    chosen += token * (BEST + 1)
    # The lowest score that is taken is found a bit at a time. The first scores stay in registers meanwhile.
    nearest, lowest = _load_ranks(row, lanes, whole), token * 0
    for bit in range(tl.where(whole > BEST, 31, 0)):
        trial = lowest | (1 << (30 - bit))
        lowest = tl.where(_count_from(trial, nearest, row, whole) >= BEST, trial, lowest)
    for_ties, done = BEST - _count_from(tl.minimum(lowest, 2**31 - 2) + 1, nearest, row, whole), token * 0
    for start in range(0, whole, STEP):
        ranks = _load_ranks(row, start + lanes, whole)
        ties = (ranks == lowest).to(tl.int32)
        taken = ((ranks > lowest) | ((ties > 0) & (tl.cumsum(ties) <= for_ties))).to(tl.int32)
        tl.store(chosen + tl.maximum(done + tl.cumsum(taken) - 1, 0), start + lanes, taken > 0)
        for_ties, done = for_ties - tl.sum(ties), done + tl.sum(taken)
    tl.store(chosen + done, whole)


def _choose_reference(
    chosen: torch.Tensor, scores: torch.Tensor, length: torch.Tensor, first: int, ratio: int, tile: RowTile
) -> None:
    for token, row in enumerate(scores):
        whole = (int(length) + first + token + 1) // ratio
        best = row[:whole].argsort(descending=True, stable=True)[: chosen.shape[1] - 1]
        chosen[token, : len(best)], chosen[token, len(best)] = best.sort().values, whole


@with_reference(_choose_reference)
def choose_blocks(
    chosen: torch.Tensor, scores: torch.Tensor, length: torch.Tensor, first: int, ratio: int, tile: RowTile
) -> None:
    """A row of int32 `chosen` gets a query's best blocks in order, and then the one that is not whole yet."""
    sizes = scores.shape[1], ratio, chosen.shape[1] - 1, tile.columns
    launch(_choose_blocks, (len(scores),), chosen, scores, length, first, *sizes, num_warps=tile.warps, num_stages=1)
