"""A dense transformer's weights and cache. `llama`, `qwen2` and `qwen3` differ only in what their files hold."""

from dataclasses import dataclass

import torch

from redkiln.engine.native.rotations import rotation_table
from redkiln.engine.native.support import DenseConfig
from redkiln.engine.native.weights import WeightSource
from redkiln.kernels.launch import ceil_div
from redkiln.kernels.matrix import Matrix
from redkiln.kernels.rope import AttentionLayer, describe_heads

# Triton compiles a kernel anew for a length that is no multiple of 16.
_CAPACITY_STEP = 16


@dataclass(frozen=True)
class Layer:
    attention_norm: torch.Tensor
    qkv: tuple[Matrix, ...]
    attention: AttentionLayer
    attention_output: Matrix
    feed_forward_norm: torch.Tensor
    gate: Matrix
    up: Matrix
    down: Matrix

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return *self.qkv, self.attention_output, self.gate, self.up, self.down


class DenseModel:
    def __init__(self, config: DenseConfig, weights: WeightSource, context: int) -> None:
        self.config = config
        self.device = weights.device
        self.heads = describe_heads(
            config.heads,
            config.kv_heads,
            config.head_size,
            config.rope.interleaved,
            config.attention_scale,
            config.epsilon,
        )
        self.capacity = ceil_div(context, _CAPACITY_STEP) * _CAPACITY_STEP
        divisors = weights.vector("rope_freqs.weight") if "rope_freqs.weight" in weights else None
        self._rotations = rotation_table(config.rope, config.head_size, self.capacity, divisors).to(self.device)
        self.embedding = weights.matrix("token_embd.weight")
        self.head = self.embedding if config.tied else weights.matrix("output.weight")
        self.output_norm = weights.vector("output_norm.weight")
        self.layers = [self._layer(weights, f"blk.{index}.") for index in range(config.layers)]
        # One more than the cache holds: the sampler writes the token that comes next.
        self.history = torch.zeros(self.capacity + 1, dtype=torch.int32, device=self.device)
        self.length = torch.zeros(1, dtype=torch.int32, device=self.device)

    @property
    def query_width(self) -> int:
        return self.config.heads * self.config.head_size

    @property
    def qkv_width(self) -> int:
        return self.query_width + 2 * self.config.kv_heads * self.config.head_size

    def norms_after(self) -> list[torch.Tensor]:
        """For each layer, the weight of the norm that follows it."""
        return [layer.attention_norm for layer in self.layers[1:]] + [self.output_norm]

    def _layer(self, weights: WeightSource, block: str) -> Layer:
        config = self.config
        cache_shape = (config.kv_heads, self.capacity, config.head_size)
        attention = AttentionLayer(
            key_cache=torch.empty(cache_shape, dtype=torch.float16, device=self.device),
            value_cache=torch.empty(cache_shape, dtype=torch.float16, device=self.device),
            capacity=self.capacity,
            rotations=self._rotations,
            bias=torch.cat([weights.vector(f"{block}attn_{part}.bias") for part in "qkv"]) if config.qkv_bias else None,
            query_norm=weights.vector(f"{block}attn_q_norm.weight") if config.qk_norm else None,
            key_norm=weights.vector(f"{block}attn_k_norm.weight") if config.qk_norm else None,
        )
        return Layer(
            attention_norm=weights.vector(f"{block}attn_norm.weight"),
            qkv=tuple(weights.matrix(f"{block}attn_{part}.weight") for part in "qkv"),
            attention=attention,
            attention_output=weights.matrix(f"{block}attn_output.weight"),
            feed_forward_norm=weights.vector(f"{block}ffn_norm.weight"),
            gate=weights.matrix(f"{block}ffn_gate.weight"),
            up=weights.matrix(f"{block}ffn_up.weight"),
            down=weights.matrix(f"{block}ffn_down.weight"),
        )
