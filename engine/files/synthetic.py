"""Models with a real shape and random weights. Speed depends on shapes and formats, not on training."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gguf import TokenType

from redkiln.engine.events import Report, ignore_progress
from redkiln.engine.files.header import Header, TensorInfo
from redkiln.engine.files.random_blocks import random_weights
from redkiln.engine.files.shapes import MIX, DeltaNet, Shape
from redkiln.engine.files.writing import PlannedTensor, write_gguf
from redkiln.engine.text.template import CHATML

# Sharp attention with a large output lets a parity test see a wrong RoPE or attention scale.
_QUERY_GAIN = 3.0
_ATTENTION_GAIN = 1.5


def write_synthetic(path: Path, name: str, shape: Shape, format_name: str, report: Report = ignore_progress) -> None:
    metadata = _metadata(shape) | {"general.name": f"synthetic {name}"}
    tensors = list(_Planner(shape, format_name).tensors())
    write_gguf(path, metadata | _tokenizer(shape.vocabulary), tensors, f"Writing synthetic:{name}", report)


def synthetic_header(shape: Shape, format_name: str) -> Header:
    """The header that such a file would have, with no file."""
    tensors = _Planner(shape, format_name).tensors()
    return Header(
        Path(), _metadata(shape), {one.name: TensorInfo(one.shape, one.format, 0, one.size) for one in tensors}
    )


def _metadata(shape: Shape) -> dict[str, Any]:
    values: dict[str, Any] = {
        "block_count": shape.layers,
        "context_length": shape.context,
        "embedding_length": shape.hidden,
        "feed_forward_length": shape.feed_forward,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": shape.rope_base,
    }
    if shape.experts:
        values |= {
            "expert_count": shape.experts,
            "expert_used_count": shape.experts_used,
            "expert_feed_forward_length": shape.feed_forward,
        }
    if net := shape.delta_net:
        pairs = shape.head_size // 8
        values |= {
            "expert_shared_feed_forward_length": shape.feed_forward,
            "full_attention_interval": 4,
            "rope.dimension_count": 2 * pairs,
            "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
            "ssm.conv_kernel": net.convolution,
            "ssm.group_count": net.key_heads,
            "ssm.inner_size": net.value_heads * net.state,
            "ssm.state_size": net.state,
            "ssm.time_step_rank": net.value_heads,
        }
    return {"general.architecture": shape.architecture} | {
        f"{shape.architecture}.{key}": value for key, value in values.items()
    }


def _tokenizer(size: int) -> dict[str, Any]:
    """One token per byte, padded with made-up words so that a reply is readable nonsense."""
    tokens = [("<unk>", TokenType.UNKNOWN), ("<|im_start|>", TokenType.CONTROL), ("<|im_end|>", TokenType.CONTROL)]
    tokens += [(f"<0x{byte:02X}>", TokenType.BYTE) for byte in range(256)] + [("▁", TokenType.NORMAL)]
    syllables = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
    words = (word for length in (2, 3) for word in itertools.product(syllables, repeat=length))
    tokens += [("▁" + "".join(word), TokenType.NORMAL) for word in itertools.islice(words, size - len(tokens))]
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [text for text, _ in tokens],
        "tokenizer.ggml.token_type": [int(kind) for _, kind in tokens],
        "tokenizer.ggml.scores": [0.0] * size,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.ggml.add_space_prefix": False,
        "tokenizer.chat_template": CHATML,
    }


class _Planner:
    """Lists a shape's tensors under llama.cpp's names."""

    def __init__(self, shape: Shape, format_name: str) -> None:
        self.shape = shape
        self.plain, self.finer = ("Q4_K", "Q6_K") if format_name == MIX else (format_name, format_name)
        self.rng = np.random.default_rng(0)

    def tensors(self) -> Iterator[PlannedTensor]:
        shape = self.shape
        table = (shape.vocabulary, shape.hidden)
        if shape.tied:
            yield self._matrix("token_embd", table, self.finer)
        else:
            yield self._matrix("token_embd", table, gain=shape.hidden**0.5)
            yield self._matrix("output", table, self.finer)
        yield self._vector("output_norm.weight", shape.hidden)
        for layer in range(shape.layers):
            block, varied = f"blk.{layer}.", self.finer if layer % 2 else self.plain
            yield self._vector(block + "attn_norm.weight", shape.hidden)
            if shape.delta_net and layer % 4 != 3:
                yield from self._delta_net(block, shape.delta_net, varied)
            else:
                yield from self._attention(block, varied)
            yield from self._feed_forward(block, varied)

    def _attention(self, block: str, varied: str) -> Iterator[PlannedTensor]:
        shape = self.shape
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        gated = 2 if shape.delta_net else 1
        yield self._matrix(block + "attn_q", (gated * queries, shape.hidden), gain=_QUERY_GAIN)
        yield self._matrix(block + "attn_k", (keys, shape.hidden))
        yield self._matrix(block + "attn_v", (keys, shape.hidden), varied)
        yield self._matrix(block + "attn_output", (shape.hidden, queries), gain=_ATTENTION_GAIN)
        if shape.architecture == "qwen2":
            for part, rows in (("q", queries), ("k", keys), ("v", keys)):
                yield self._vector(f"{block}attn_{part}.bias", rows, mean=0.0, spread=0.5)
        if shape.architecture.startswith("qwen3"):
            yield self._vector(block + "attn_q_norm.weight", shape.head_size, mean=_QUERY_GAIN)
            yield self._vector(block + "attn_k_norm.weight", shape.head_size)

    def _delta_net(self, block: str, net: DeltaNet, varied: str) -> Iterator[PlannedTensor]:
        hidden, values = self.shape.hidden, net.value_heads * net.state
        mixed = 2 * net.key_heads * net.state + values
        yield self._matrix(block + "attn_qkv", (mixed, hidden), varied)
        yield self._matrix(block + "attn_gate", (values, hidden))
        yield self._matrix(block + "ssm_conv1d", (mixed, net.convolution), "F32")
        yield self._matrix(block + "ssm_alpha", (net.value_heads, hidden))
        yield self._matrix(block + "ssm_beta", (net.value_heads, hidden))
        yield self._matrix(block + "ssm_out", (hidden, values))
        yield self._vector(block + "ssm_dt.bias", net.value_heads, mean=0.0)
        yield self._vector(block + "ssm_a", net.value_heads, mean=-0.2, spread=0.03)
        yield self._vector(block + "ssm_norm.weight", net.state)

    def _feed_forward(self, block: str, varied: str) -> Iterator[PlannedTensor]:
        shape = self.shape
        yield self._vector(block + ("post_attention_norm" if shape.delta_net else "ffn_norm") + ".weight", shape.hidden)
        networks: dict[str, tuple[int, ...]] = {"_exps": (shape.experts,)} if shape.experts else {"": ()}
        if shape.experts:
            yield self._matrix(block + "ffn_gate_inp", (shape.experts, shape.hidden), "F32")
        if shape.delta_net:
            networks["_shexp"] = ()
            yield self._matrix(block + "ffn_gate_inp_shexp", (shape.hidden,), "F32")
        for suffix, stacked in networks.items():
            yield self._matrix(f"{block}ffn_gate{suffix}", (*stacked, shape.feed_forward, shape.hidden))
            yield self._matrix(f"{block}ffn_up{suffix}", (*stacked, shape.feed_forward, shape.hidden))
            yield self._matrix(f"{block}ffn_down{suffix}", (*stacked, shape.hidden, shape.feed_forward), varied)

    def _matrix(self, name: str, size: tuple[int, ...], format_name: str = "", gain: float = 1.0) -> PlannedTensor:
        stored = format_name or self.plain
        deviation = gain / size[-1] ** 0.5
        return PlannedTensor(f"{name}.weight", size, stored, lambda: random_weights(self.rng, size, stored, deviation))

    def _vector(self, name: str, length: int, mean: float = 1.0, spread: float = 0.1) -> PlannedTensor:
        return PlannedTensor(name, (length,), "F32", lambda: self.rng.normal(mean, spread, length).astype(np.float32))
