"""Attention."""

import torch

from redkiln.engine.backends.triton.blocks.base import Chunk, LayerWeights, Norms, Step, Update, flops_of
from redkiln.engine.backends.triton.blocks.kv_layer import KVLayer
from redkiln.engine.backends.triton.rotations import query_scales
from redkiln.engine.backends.triton.weights import Half
from redkiln.engine.models.parts import Attention
from redkiln.kernels.attention.cached import cached_attention
from redkiln.kernels.attention.decode import decode_attention, empty_parts
from redkiln.kernels.attention.kv_cache import AttentionLayer, describe_heads
from redkiln.kernels.attention.rope import rope_cache
from redkiln.kernels.elementwise.rows import Rows

_WIDEST_FUSED_HEAD = 256


class AttentionBlock(KVLayer):
    def __init__(self, spec: Attention, weights: LayerWeights, owner: KVLayer | None = None) -> None:
        halves = [Half(index, spec.head_size) for index in (0, 1)] if spec.gated else [None]
        queries, *gate = (weights.matrix("attn_q", half) for half in halves)
        self._qkv = (queries, *(weights.matrix(f"attn_{name}") for name in spec.projects[1:]), *gate)
        self._output = weights.matrix("attn_output")
        self._output_bias = weights.floats("attn_output.bias", spec.output_bias)
        self._is_fused = not spec.shares_cache and spec.head_size <= _WIDEST_FUSED_HEAD
        geometry = spec.heads, spec.kv_heads, spec.head_size, spec.rope.interleaved, spec.scale, weights.epsilon
        heads = describe_heads(
            *geometry,
            spec.rotary,
            spec.window,
            spec.ring(weights.capacity),
            spec.gated,
            kv_projections=len(spec.projects) - 1,
            norms_values=spec.norms_values,
        )
        shape, device = spec.cache_shape(weights.capacity), weights.source.device
        layer = AttentionLayer(
            key_cache=torch.empty(0, device=device),
            value_cache=torch.empty(0, device=device),
            capacity=shape.tokens,
            rotations=weights.rotations(spec.rope, spec.rotary),
            bias=torch.cat([weights.floats(f"attn_{part}.bias") for part in "qkv"]) if spec.qkv_bias else None,
            query_norm=weights.floats("attn_q_norm.weight", spec.qk_norm),
            key_norm=weights.floats("attn_k_norm.weight", spec.qk_norm and not spec.shares_cache),
            sinks=weights.floats("attn_sinks.weight", spec.sinks),
            query_scales=query_scales(spec, weights.capacity).to(device) if spec.temperature else None,
        )
        super().__init__(layer, heads, shape, weights.kv_type, owner)

    @property
    def flops_per_token(self) -> int:
        return flops_of(*self._qkv, self._output)

    def decode(self, step: Step, norms: Norms) -> None:
        preset, heads = step.preset, self.heads
        tile = preset.wide_decode_attention if self.is_wide else preset.decode_attention
        qkv, attended = step.project(self._qkv, preset.matvec_qkv), step.activation("attended", self.width)
        kind = "parts", self.window, heads.KV.value, heads.SIZE.value
        parts = step.buffer(kind, lambda: empty_parts(len(qkv), heads, tile, qkv.device))
        place = self.layer, heads, step.length
        if self._is_fused:
            step.run(decode_attention, attended, qkv, *place, parts, tile, preset.attention_merge)
        else:
            queries = step.tensor("queries", self.width, kind=torch.float16)
            step.run(rope_cache, queries, Rows(qkv, None), *place, preset.rope)
            step.run(cached_attention, attended, queries, *place, parts, tile, preset.attention_merge)
        step.finish(self._output, attended, norms, preset.matvec_attention_output, self._output_bias)

    def remember(self, chunk: Chunk, normed: Rows) -> tuple[Rows, torch.Tensor]:
        """Put a chunk's keys and values into the cache. Return its projection, and its rotated queries."""
        qkv, queries = chunk.multiply(self._qkv, normed), chunk.arena.take(chunk.count, self.width)
        chunk.run(rope_cache, queries, qkv, self.layer, self.heads, chunk.length, chunk.preset.rope)
        return qkv, queries

    def prefill(self, chunk: Chunk, normed: Rows) -> list[Update]:
        qkv, queries = self.remember(chunk, normed)
        attended = self.attend(chunk, queries, qkv)
        attended = chunk.rescaled(attended.scaled) if attended.scales is None else attended
        return [Update(chunk.multiply([self._output], attended), self._output_bias)]
