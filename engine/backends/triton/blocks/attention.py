"""Attention, and its cache."""

import torch

from redkiln.engine.backends.triton.blocks.base import Chunk, LayerWeights, Norms, Step, Update, flops_of
from redkiln.engine.backends.triton.weights import Half
from redkiln.engine.models.spec import Attention
from redkiln.kernels.attention.decode import decode_attention, empty_parts
from redkiln.kernels.attention.kv_cache import AttentionLayer, describe_heads
from redkiln.kernels.attention.prefill import prefill_attention, vendor_attention
from redkiln.kernels.attention.rope import rope_cache
from redkiln.kernels.core.launch import GROUP
from redkiln.kernels.elementwise.rows import Rows

_WIDEST_PLAIN_HEAD = 128


class AttentionBlock:
    def __init__(self, spec: Attention, weights: LayerWeights) -> None:
        self.width, self._is_wide = spec.heads * spec.head_size, spec.head_size > _WIDEST_PLAIN_HEAD
        halves = [Half(index, spec.head_size) for index in (0, 1)] if spec.gated else [None]
        queries, *gate = (weights.matrix("attn_q", half) for half in halves)
        self._qkv = (queries, weights.matrix("attn_k"), weights.matrix("attn_v"), *gate)
        self._output = weights.matrix("attn_output")
        self._output_bias = weights.floats("attn_output.bias", spec.output_bias)
        self.window, self.ring = spec.window, spec.ring(weights.capacity)
        geometry = spec.heads, spec.kv_heads, spec.head_size, spec.rope.interleaved, spec.scale, weights.epsilon
        self._heads = describe_heads(*geometry, spec.rotary, spec.window, self.ring, spec.gated)
        self._shape = spec.cache_shape(weights.capacity)
        nothing = torch.empty(0, device=weights.source.device)
        self.layer = AttentionLayer(
            nothing,
            nothing,
            self._shape[1],
            weights.rotations(spec),
            bias=torch.cat([weights.floats(f"attn_{part}.bias") for part in "qkv"]) if spec.qkv_bias else None,
            query_norm=weights.floats("attn_q_norm.weight", spec.qk_norm),
            key_norm=weights.floats("attn_k_norm.weight", spec.qk_norm),
            sinks=weights.floats("attn_sinks.weight", spec.sinks),
        )
        self.allocate_cache(weights.kv_type)

    def allocate_cache(self, kv_type: str) -> None:
        (*outer, size), device = self._shape, self.layer.rotations.device
        kind = torch.int8 if kv_type == "q8_0" else torch.float16
        keys, values = (torch.empty(self._shape, dtype=kind, device=device) for _ in range(2))
        key_scales, value_scales = (
            torch.empty((*outer, size // GROUP), dtype=torch.float16, device=device) if kv_type == "q8_0" else None
            for _ in range(2)
        )
        self.layer = self.layer._replace(
            key_cache=keys, value_cache=values, key_scales=key_scales, value_scales=value_scales
        )

    def cached(self, tokens: int) -> list[torch.Tensor]:
        """Views of all that the cache holds for so many tokens."""
        layer = self.layer
        planes = layer.key_cache, layer.value_cache, layer.key_scales, layer.value_scales
        return [plane[:, :tokens] for plane in planes if plane is not None]

    @property
    def flops_per_token(self) -> int:
        return flops_of(*self._qkv, self._output)

    def decode(self, step: Step, norms: Norms) -> None:
        preset, heads = step.preset, self._heads
        tile = preset.wide_decode_attention if self._is_wide else preset.decode_attention
        qkv, attended = step.project(self._qkv, preset.matvec_qkv), step.activation("attended", self.width)
        parts = step.buffer(("parts", self.window), lambda: empty_parts(len(qkv), heads, tile, qkv.device))
        step.run(decode_attention, attended, qkv, self.layer, heads, step.length, parts, tile, preset.attention_merge)
        step.finish(self._output, attended, norms, preset.matvec_attention_output, self._output_bias)

    def remember(self, chunk: Chunk, normed: Rows) -> tuple[Rows, torch.Tensor]:
        """Put a chunk's keys and values into the cache. Return its projection, and its rotated queries."""
        qkv, queries = chunk.multiply(self._qkv, normed), chunk.arena.take(chunk.count, self.width)
        chunk.run(rope_cache, queries, qkv, self.layer, self._heads, chunk.start, chunk.preset.rope)
        return qkv, queries

    def prefill(self, chunk: Chunk, normed: Rows) -> list[Update]:
        preset, arena, place = chunk.preset, chunk.arena, (self.layer, self._heads, chunk.start)
        (qkv, queries), attended = self.remember(chunk, normed), arena.take(chunk.count, self.width)
        scratch = arena.take(chunk.count, self._heads.QUERIES.value, 2, kind=torch.float32)
        span = max(int(chunk.launch_flops / (4 * self.width * chunk.count)) - chunk.count, 1)
        attention = vendor_attention if preset.prefill_attention == "vendor" else prefill_attention
        tile = preset.wide_attention if self._is_wide else preset.attention
        chunk.run(attention, attended, queries, qkv, *place, span, scratch, tile)
        return [Update(chunk.multiply([self._output], chunk.rescaled(attended)), self._output_bias)]
