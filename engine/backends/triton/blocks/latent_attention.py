"""Latent attention (MLA), whose cache holds one compressed vector a token."""

import torch
from msgspec.structs import replace

from redkiln.engine.backends.triton.blocks.base import Chunk, LayerWeights, Norms, Step, Update, flops_of
from redkiln.engine.backends.triton.blocks.kv_layer import KVLayer
from redkiln.engine.models.parts import LatentAttention
from redkiln.kernels.attention.cached import cached_attention
from redkiln.kernels.attention.decode import empty_parts
from redkiln.kernels.attention.kv_cache import AttentionLayer, describe_heads
from redkiln.kernels.attention.latent import latent_cache
from redkiln.kernels.elementwise.activation import norm_quantise
from redkiln.kernels.elementwise.rows import Rows, norm_rows
from redkiln.kernels.formats.matrix import Matrix
from redkiln.kernels.matmul.head_gemm import head_gemm
from redkiln.kernels.matmul.matvec import project

_SHORTEST_TILE = 16


def _by_head(rows: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    """The start of each head, which a product with `matrix` fills."""
    return rows.view(len(rows), matrix.experts, -1)[..., : matrix.rows]


class LatentAttentionBlock(KVLayer):
    def __init__(self, spec: LatentAttention, weights: LayerWeights) -> None:
        self._spec, self._epsilon, self._query_norm = spec, weights.epsilon, weights.floats("attn_q_a_norm.weight")
        names = "q_a", "kv_a_mqa", "q_b", "k_b", "v_b", "output"
        self._query_down, self._latent, self._query_up, self._key_up, self._value_up, self._output = (
            weights.matrix(f"attn_{name}") for name in names
        )
        shape, nothing = spec.cache_shape(weights.capacity), torch.empty(0, device=weights.source.device)
        rotations, norm = weights.rotations(spec.rope, spec.rotary), weights.floats("attn_kv_a_norm.weight")
        geometry = spec.heads, 1, shape.size, True, spec.key_size**-0.5, weights.epsilon, spec.rotary
        heads = describe_heads(*geometry, value_size=spec.rank)
        super().__init__(
            AttentionLayer(nothing, nothing, shape.tokens, rotations, None, None, norm), heads, shape, weights.kv_type
        )

    @property
    def flops_per_token(self) -> int:
        return flops_of(self._query_up, self._output)

    def decode(self, step: Step, norms: Norms) -> None:
        spec, preset, place = self._spec, step.preset, (self.layer, self.heads, step.length)
        down = step.project((self._query_down, self._latent), preset.matvec_qkv)
        compressed, projected = step.activation("query", spec.query_rank), step.tensor("heads", self._query_up.rows)
        step.run(norm_quantise, compressed, down[:, : spec.query_rank], self._query_norm, preset.quantise)
        step.run(project, projected, (self._query_up,), compressed, self._epsilon, preset.matvec_qkv)

        queries, small = (
            step.tensor("queries", self.width, kind=torch.float16),
            replace(preset.short_gemm, tokens=_SHORTEST_TILE),
        )
        step.run(head_gemm, _by_head(queries, self._key_up), self._key_up, Rows(projected, None), small)
        step.run(
            latent_cache, queries, Rows(projected, None), Rows(down[:, spec.query_rank :], None), *place, preset.rope
        )
        tile, attended = preset.latent_decode_attention, step.activation("attended", spec.heads * spec.rank)
        parts = step.buffer("latent parts", lambda: empty_parts(len(down), self.heads, tile, down.device))
        step.run(cached_attention, attended, queries, *place, parts, tile, preset.attention_merge)

        values, quantised = step.tensor("values", self._output.columns), step.activation("values", self._output.columns)
        step.run(head_gemm, _by_head(values, self._value_up), self._value_up, Rows(attended.floats, None), small)
        step.run(norm_quantise, quantised, values, None, preset.quantise)
        step.finish(self._output, quantised, norms, preset.matvec_attention_output)

    def prefill(self, chunk: Chunk, normed: Rows) -> list[Update]:
        preset, arena, count = chunk.preset, chunk.arena, chunk.count
        compressed, queries = arena.rows(count, self._spec.query_rank), arena.take(count, self.width)
        down = chunk.multiply([self._query_down], normed)
        chunk.run(norm_rows, compressed, down, self._query_norm, self._epsilon, preset.rowwise)
        projected, latent = chunk.multiply([self._query_up], compressed), chunk.multiply([self._latent], normed)
        chunk.run(head_gemm, _by_head(queries, self._key_up), self._key_up, projected, preset.short_gemm)
        chunk.run(latent_cache, queries, projected, latent, self.layer, self.heads, chunk.length, preset.rope)
        attended, values = self.attend(chunk, queries, projected), arena.take(count, self._output.columns)
        chunk.run(head_gemm, _by_head(values, self._value_up), self._value_up, attended, preset.short_gemm)
        return [Update(chunk.multiply([self._output], chunk.rescaled(values)))]
