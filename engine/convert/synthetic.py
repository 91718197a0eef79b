"""Models with a real shape and random weights. Speed depends on shapes and formats, not on training."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gguf import TokenType

from redkiln.engine.api.events import Report, ignore_progress
from redkiln.engine.convert.random_blocks import random_weights
from redkiln.engine.convert.shapes import LOW_BIT, MIX, DeltaNet, Shape
from redkiln.engine.gguf.header import Header, TensorInfo
from redkiln.engine.gguf.metadata import CHATML
from redkiln.engine.gguf.writing import PlannedTensor, write_gguf

# Sharp attention with a large output lets a parity test see a wrong RoPE or attention scale.
_QUERY_GAIN = 3.0
_ATTENTION_GAIN = 1.5
_CLAMPED_GAIN = 5.0  # so that the clamps at 7 are reached


def write_synthetic(path: Path, name: str, shape: Shape, format_name: str, report: Report = ignore_progress) -> None:
    metadata = _metadata(shape) | {"general.name": f"synthetic {name}"}
    tensors = list(_Planner(shape, format_name).tensors())
    write_gguf(path, metadata | _tokenizer(shape.vocabulary), tensors, f"Writing synthetic:{name}", report)


def synthetic_header(shape: Shape, format_name: str) -> Header:
    """The header that such a file would have, with no file."""
    tensors = _Planner(shape, format_name).tensors()
    # A file holds float32. Kernels are compiled for these numbers, and a self-check is kept under them.
    metadata = {key: float(np.float32(one)) if isinstance(one, float) else one for key, one in _metadata(shape).items()}
    return Header(Path(), metadata, {one.name: TensorInfo(one.shape, one.format, 0, one.size) for one in tensors})


def _metadata(shape: Shape) -> dict[str, Any]:
    values: dict[str, Any] = {
        "block_count": shape.layers + shape.has_draft_layer,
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
            **({"expert_shared_feed_forward_length": shape.feed_forward} if shape.experts else {}),
            "full_attention_interval": min(4, shape.layers),
            "rope.dimension_count": 2 * pairs,
            "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
            "ssm.conv_kernel": net.convolution,
            "ssm.group_count": net.key_heads,
            "ssm.inner_size": net.value_heads * net.state,
            "ssm.state_size": net.state,
            "ssm.time_step_rank": net.value_heads,
        }
    if shape.has_draft_layer:
        values["nextn_predict_layers"] = 1
    if shape.window:
        values["attention.sliding_window"] = shape.window
    if shape.architecture == "gemma3":
        values |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
        values |= {"attention.sliding_window_pattern": shape.layers} if shape.layers < 6 else {}
    if shape.architecture == "gpt-oss":
        original = shape.context // 32
        values |= {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 32.0,
            "rope.scaling.original_context_length": original,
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
        self.plain = self.head = self.values = self.inner = format_name
        # As in real files, which keep the sensitive tensors finer.
        if format_name == MIX:
            self.plain = self.values = self.inner = "Q4_K"
            self.head = "Q6_K"
        elif format_name in LOW_BIT:
            self.head, self.values = "Q6_K", "Q4_K"
        elif format_name == "MXFP4":
            self.plain = self.head = self.values = "Q8_0"
        self.alternates = format_name == MIX
        self.is_gpt_oss, self.is_gemma = shape.architecture == "gpt-oss", shape.architecture == "gemma3"
        self.rng = np.random.default_rng(0)

    def tensors(self) -> Iterator[PlannedTensor]:
        shape = self.shape
        table = (shape.vocabulary, shape.hidden)
        if shape.tied:
            yield self._matrix("token_embd", table, self.head)
        else:
            yield self._matrix("token_embd", table, gain=shape.hidden**0.5)
            yield self._matrix("output", table, self.head)
        yield self._vector("output_norm.weight", shape.hidden)
        for layer in range(shape.layers):
            block, finer = f"blk.{layer}.", "Q6_K" if self.alternates and layer % 2 else ""
            yield self._vector(block + "attn_norm.weight", shape.hidden)
            if shape.delta_net and (layer + 1) % min(4, shape.layers):
                yield from self._delta_net(block, shape.delta_net, finer or self.plain)
            else:
                yield from self._attention(block, finer or self.values)
            yield from self._feed_forward(block, finer or self.inner)
        if shape.has_draft_layer:
            block = f"blk.{shape.layers}."
            yield self._matrix(block + "nextn.eh_proj", (shape.hidden, 2 * shape.hidden))
            for norm in ("attn_norm", "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"):
                yield self._vector(f"{block}{norm}.weight", shape.hidden)
            yield from self._attention(block, self.values)
            yield from self._feed_forward(block, self.inner)

    def _attention(self, block: str, varied: str) -> Iterator[PlannedTensor]:
        shape = self.shape
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        gated = 2 if shape.delta_net else 1
        sharpness = 1.0 if shape.delta_net else _QUERY_GAIN / (1.8 if self.is_gpt_oss else 1)  # YaRN sharpens too
        yield self._matrix(block + "attn_q", (gated * queries, shape.hidden), gain=sharpness)
        yield self._matrix(block + "attn_k", (keys, shape.hidden))
        yield self._matrix(block + "attn_v", (keys, shape.hidden), varied)
        yield self._matrix(block + "attn_output", (shape.hidden, queries), gain=gated * _ATTENTION_GAIN)
        if shape.architecture == "qwen2" or self.is_gpt_oss:
            for part, rows in (("q", queries), ("k", keys), ("v", keys)):
                yield self._vector(f"{block}attn_{part}.bias", rows, mean=0.0, spread=0.5)
        if self.is_gpt_oss:
            yield self._vector(block + "attn_output.bias", shape.hidden, mean=0.0)
            yield self._vector(block + "attn_sinks.weight", shape.heads, mean=5.0, spread=1.0)
        if self.is_gemma:
            yield self._vector(block + "post_attention_norm.weight", shape.hidden)
            yield self._vector(block + "post_ffw_norm.weight", shape.hidden)
        if shape.architecture.startswith("qwen3") or self.is_gemma:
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
        yield self._vector(
            block + ("post_attention_norm" if shape.delta_net or self.is_gpt_oss else "ffn_norm") + ".weight",
            shape.hidden,
        )
        networks: dict[str, tuple[int, ...]] = {"_exps": (shape.experts,)} if shape.experts else {"": ()}
        if shape.experts:
            yield self._matrix(block + "ffn_gate_inp", (shape.experts, shape.hidden), "F32")
        if shape.delta_net and shape.experts:
            networks["_shexp"] = ()
            yield self._matrix(block + "ffn_gate_inp_shexp", (shape.hidden,), "F32")
        if self.is_gpt_oss:
            yield self._vector(block + "ffn_gate_inp.bias", shape.experts, mean=0.0)
            for name, rows in (("gate", shape.feed_forward), ("up", shape.feed_forward), ("down", shape.hidden)):
                yield self._vector(f"{block}ffn_{name}_exps.bias", shape.experts, rows, mean=0.0, spread=0.3)
        gain = _CLAMPED_GAIN if self.is_gpt_oss else 1.0
        for suffix, stacked in networks.items():
            yield self._matrix(
                f"{block}ffn_gate{suffix}", (*stacked, shape.feed_forward, shape.hidden), self.inner, gain
            )
            yield self._matrix(f"{block}ffn_up{suffix}", (*stacked, shape.feed_forward, shape.hidden), self.inner, gain)
            yield self._matrix(
                f"{block}ffn_down{suffix}", (*stacked, shape.hidden, shape.feed_forward), varied, gain**-2
            )

    def _matrix(self, name: str, size: tuple[int, ...], format_name: str = "", gain: float = 1.0) -> PlannedTensor:
        stored = format_name or self.plain
        deviation = gain / size[-1] ** 0.5
        return PlannedTensor(f"{name}.weight", size, stored, lambda: random_weights(self.rng, size, stored, deviation))

    def _vector(self, name: str, *size: int, mean: float = 1.0, spread: float = 0.1) -> PlannedTensor:
        return PlannedTensor(name, size, "F32", lambda: self.rng.normal(mean, spread, size).astype(np.float32))
