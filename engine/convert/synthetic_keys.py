"""A synthetic shape's metadata, and the optional tensors by which an architecture's file knows its variant."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

from redkiln.engine.convert.shapes import Shape
from redkiln.engine.gguf.writing import Wide

Values = dict[str, Any]


def shape_metadata(shape: Shape) -> Values:
    values: Values = {
        "block_count": shape.layers + shape.has_draft_layer,
        "context_length": shape.context,
        "embedding_length": shape.hidden,
        "feed_forward_length": shape.dense_width or shape.feed_forward,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": shape.rope_base,
    }
    if shape.experts:
        values |= {"expert_count": shape.experts, "expert_used_count": shape.experts_used}
        values |= {} if shape.architecture == "granitemoe" else {"expert_feed_forward_length": shape.feed_forward}
    values |= {"nextn_predict_layers": 1} if shape.has_draft_layer else {}
    values |= {"attention.sliding_window": shape.window} if shape.window else {}
    values |= _OWN_KEYS.get(shape.architecture, lambda _: {})(shape) | dict(shape.keys)
    prefixed = {f"{shape.architecture}.{key}": value for key, value in values.items()}
    return {"general.architecture": shape.architecture} | prefixed


def optional_tensors(shape: Shape) -> Iterator[str]:
    if not shape.tied:
        yield "output.weight"
    if shape.architecture in ("qwen2", "gpt-oss"):
        yield "blk.0.attn_q.bias"
    if shape.has_draft_layer and not shape.flash_next:
        yield f"blk.{shape.layers}.nextn.shared_head_norm.weight"
    for layer, slides in enumerate(_slides(shape)) if shape.architecture == "gemma4" else ():
        yield f"blk.{layer}.layer_output_scale.weight"
        if slides or not shape.global_kv_heads:
            yield f"blk.{layer}.attn_v.weight"
        if shape.experts:
            yield f"blk.{layer}.ffn_gate_inp.weight"


def _hybrid(shape: Shape) -> Values:
    net, pairs = shape.delta_net, shape.head_size // 8
    assert net
    sections = {"rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0]}
    return {
        **({"expert_shared_feed_forward_length": shape.feed_forward} if shape.experts else {}),
        "full_attention_interval": min(4, shape.layers),
        "rope.dimension_count": 2 * pairs,
        **({} if shape.architecture == "qwen3next" else sections),
        "ssm.conv_kernel": net.convolution,
        "ssm.group_count": net.key_heads,
        "ssm.inner_size": net.value_heads * net.state,
        "ssm.state_size": net.state,
        "ssm.time_step_rank": net.value_heads,
    }


def _qwen4exp(shape: Shape) -> Values:
    sizes, period = shape.flash_next, min(4, shape.layers)
    assert sizes
    heads, ratios = 2 * sizes.ngram_heads, [4 * (layer % period == period - 1) for layer in range(shape.layers)]
    indexer = {"head_count": 4, "key_length": sizes.index_size, "top_k": sizes.index_tokens}
    moduli = [sizes.ngram_rows + head for head in range(heads)]
    table = {
        "layers": [min(1, period - 2)],
        "ngram_size": 3,
        "heads_per_ngram": sizes.ngram_heads,
        "conv_kernel": 4,
        "eos_token_id": 2,
        "layer_multipliers": Wide((3**27, 5**18, 7**15)),
        "head_offsets": Wide(accumulate(moduli[:-1], initial=0)),
        "head_vocab_sizes": Wide(moduli),
    }
    return _hybrid(shape) | {
        "hyper_connection.count": 4,
        "hyper_connection.low_rank": sizes.rank,
        "attention.compress_ratios": ratios + [4] * shape.has_draft_layer,
        "embedding_length_per_layer_input": shape.hidden // heads,
        **{f"attention.indexer.{key}": value for key, value in indexer.items()},
        **{f"ple.{key}": value for key, value in table.items()},
    }


def _yarn(shape: Shape, factor: int) -> Values:
    scaling = {"type": "yarn", "factor": float(factor), "original_context_length": shape.context // factor}
    return {f"rope.scaling.{key}": value for key, value in scaling.items()}


def _gemma3(shape: Shape) -> Values:
    pattern = {"attention.sliding_window_pattern": shape.layers} if shape.layers < 6 else {}
    return {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0} | pattern


def _slides(shape: Shape) -> list[bool]:
    return [(layer + 1) % (6 if shape.layers >= 6 else 2) != 0 for layer in range(shape.layers)]


def _gemma4(shape: Shape) -> Values:
    sizes = "attention.key_length", "attention.value_length", "rope.dimension_count"
    global_heads = shape.global_kv_heads or shape.kv_heads
    return {
        **dict.fromkeys(sizes, 2 * shape.head_size),
        **{f"{key}_swa": shape.head_size for key in sizes},
        "attention.head_count_kv": [shape.kv_heads if slides else global_heads for slides in _slides(shape)],
        "attention.sliding_window_pattern": _slides(shape),
        "attention.shared_kv_layers": 0,
        "embedding_length_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
        "rope.freq_base_swa": 1e4,
    }


def _deepseek2(shape: Shape) -> Values:
    rank, rotary = 2 * shape.head_size, shape.head_size // 4
    attention = {
        "q_lora_rank": 3 * shape.head_size,
        "kv_lora_rank": rank,
        "key_length": rank + rotary,
        "value_length": rank,
    }
    attention |= {"key_length_mla": shape.head_size, "value_length_mla": shape.head_size}
    routing = {"gating_func": 2, "shared_count": 1, "weights_norm": True, "weights_scale": 1.8}
    return {
        **{f"attention.{key}": value for key, value in attention.items()},
        **{f"expert_{key}": value for key, value in routing.items()},
        "rope.dimension_count": rotary,
        "leading_dense_block_count": 1,
    }


_OWN_KEYS: dict[str, Callable[[Shape], Values]] = {
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), _hybrid),
    "qwen4exp": _qwen4exp,
    "deepseek2": _deepseek2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": lambda shape: _yarn(shape, 32),
    "granitemoe": lambda _: {
        "embedding_scale": 12.0,
        "residual_scale": 0.22,
        "attention.scale": 1 / 64,
        "logit_scale": 6.0,
    },
    "mistral3": lambda shape: (
        _yarn(shape, 16) | {"rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": 0.1}
    ),
}
