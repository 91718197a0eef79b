"""Attention that reads only the blocks of the cache which its indexer chooses."""

import torch
import triton.language as tl

from redkiln.engine.backends.triton.blocks.attention import AttentionBlock
from redkiln.engine.backends.triton.blocks.base import Chunk, LayerWeights, Norms, Step, Update
from redkiln.engine.models.parts import Attention
from redkiln.kernels.attention.decode import empty_parts
from redkiln.kernels.attention.indexer import IndexLayer, choose_blocks, index_tokens, score_blocks
from redkiln.kernels.attention.kv_cache import describe_heads
from redkiln.kernels.attention.rope import rope_cache
from redkiln.kernels.attention.sparse import Selection, sparse_attention, sparse_step
from redkiln.kernels.elementwise.rows import Rows


class SparseAttentionBlock(AttentionBlock):
    def __init__(self, spec: Attention, weights: LayerWeights, scores: torch.Tensor) -> None:
        """`scores` is scratch that all such layers share: a row for each of some queries."""
        assert spec.indexer
        super().__init__(spec, weights)
        self._indexer, self._scores, indexer = spec.indexer, scores, spec.indexer
        self._index_inputs = weights.matrix("indexer.q_proj"), weights.matrix("indexer.k_proj")
        self._index_heads = describe_heads(indexer.heads, 1, indexer.size, False, 1.0, weights.epsilon, spec.rotary)
        lengths = weights.capacity, weights.capacity // indexer.ratio
        token_keys, block_keys = (scores.new_empty((length, indexer.size), dtype=torch.float16) for length in lengths)
        norms = weights.floats("indexer.q_norm.weight"), weights.floats("indexer.k_norm.weight")
        self.index = IndexLayer(token_keys, block_keys, self.layer.rotations, *norms, tl.constexpr(indexer.ratio))

    def cached(self, tokens: int) -> list[torch.Tensor]:
        own = self.index.token_keys[:tokens], self.index.block_keys[: tokens // self._indexer.ratio]
        return [*super().cached(tokens), *own]

    def decode(self, step: Step, norms: Norms) -> None:
        preset, indexer, tile = step.preset, self._indexer, step.preset.sparse_attention
        asking = step.tensor("index queries", self._index_inputs[0].rows, kind=torch.float16)
        projected = Rows(step.project(self._index_inputs, preset.matvec_qkv), None)
        step.run(index_tokens, asking, projected, self.index, self._index_heads, step.length)
        self._choose(step, chosen := step.tensor("chosen", indexer.blocks + 1, kind=torch.int32), asking)

        qkv, queries = (
            step.project(self._qkv, preset.matvec_qkv),
            step.tensor("queries", self.width, kind=torch.float16),
        )
        step.run(rope_cache, queries, Rows(qkv, None), self.layer, self.heads, step.length, preset.rope)
        parts = step.buffer("sparse parts", lambda: empty_parts(len(qkv), self.heads, tile, qkv.device))
        attended, selection = step.activation("attended", self.width), Selection(queries, chosen, step.length)
        form = indexer.ratio, parts, tile, preset.attention_merge
        step.run(sparse_step, attended, qkv, self.layer, self.heads, selection, *form)
        step.finish(self._output, attended, norms, preset.matvec_attention_output)

    def remember(self, chunk: Chunk, normed: Rows) -> tuple[Rows, torch.Tensor]:
        self._index_chunk(chunk, normed)
        return super().remember(chunk, normed)

    def prefill(self, chunk: Chunk, normed: Rows) -> list[Update]:
        chosen = chunk.arena.take(chunk.count, self._indexer.blocks + 1, kind=torch.int32)
        self._choose(chunk, chosen, self._index_chunk(chunk, normed))
        (qkv, queries), attended = super().remember(chunk, normed), chunk.arena.take(chunk.count, self.width)
        selection, tile = Selection(queries, chosen, chunk.length), chunk.preset.sparse_attention
        chunk.run(sparse_attention, attended, qkv, self.layer, self.heads, selection, self._indexer.ratio, tile)
        return [Update(chunk.multiply([self._output], chunk.rescaled(attended)))]

    def _index_chunk(self, chunk: Chunk, normed: Rows) -> torch.Tensor:
        asking = chunk.arena.take(chunk.count, self._index_inputs[0].rows)
        projected = chunk.multiply(self._index_inputs, normed)
        chunk.run(index_tokens, asking, projected, self.index, self._index_heads, chunk.length)
        return asking

    def _choose(self, tokens: Step | Chunk, chosen: torch.Tensor, asking: torch.Tensor) -> None:
        run, preset, length = tokens.run, tokens.preset, tokens.length
        for first in range(0, len(asking), len(self._scores)):
            own = slice(first, first + len(self._scores))
            scores = self._scores[: len(asking[own])]
            run(score_blocks, scores, asking[own], self.index, self._index_heads, length, first, preset.block_scores)
            run(choose_blocks, chosen[own], scores, length, first, self._indexer.ratio, preset.block_choice)
