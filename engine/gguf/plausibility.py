"""Whether a header's numbers can be true. The memory plan and both engines trust them, and llama.cpp aborts on some."""

import math
import re
from collections.abc import Mapping
from typing import Any

from redkiln.engine.common.errors import quoted
from redkiln.engine.gguf.cursor import Malformed

# The limits on layers and experts are llama.cpp's own.
_MOST_LAYERS, _MOST_EXPERTS, _MOST_HEADS, _WIDEST = 512, 1024, 1 << 12, 1 << 20
_COUNTS = {
    "block_count": _MOST_LAYERS,
    "nextn_predict_layers": _MOST_LAYERS,
    "expert_count": _MOST_EXPERTS,
    "context_length": 2**32 - 1,
    "embedding_length": _WIDEST,
    **dict.fromkeys(("ssm.inner_size", "ssm.state_size", "ssm.group_count", "ssm.conv_kernel"), _WIDEST),
}
_COUNTS_BY_LAYER = {
    "expert_used_count": _MOST_EXPERTS,
    **dict.fromkeys(("attention.head_count", "attention.head_count_kv"), _MOST_HEADS),
    **dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), _WIDEST),
    **dict.fromkeys(("feed_forward_length", "expert_feed_forward_length"), _WIDEST),
}
_SPLIT_COUNTS = {"split.no": 1 << 16, "split.count": 1 << 16, "split.tensors.count": 1 << 20}
# Others share or skip layers, or embed at another width. llama.cpp holds those against their tensors as it loads.
_PLAIN_LAYOUTS = ("llama", "qwen2", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "gpt-oss", "gemma3")
_LEAST = {
    **dict.fromkeys(("block_count", "attention.head_count", "attention.head_count_kv", "rope.freq_base"), 1),
    "context_length": 16,
    "attention.layer_norm_rms_epsilon": 0,
}
_LAYER = re.compile(r"blk\.(\d{1,9})\.", re.ASCII)


def check_plausible(metadata: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """A key that is missing is left to the engine that needs it."""
    if not isinstance(architecture := metadata.get("general.architecture", ""), str):
        raise Malformed(f"its architecture is {quoted(architecture)}, which is no name")
    if not hasattr(metadata.get("tokenizer.ggml.tokens", ()), "__len__"):
        raise Malformed("its vocabulary is no list")
    prefix = f"{architecture}."
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    for key, limit in _SPLIT_COUNTS.items():
        _check_count(key, metadata.get(key, 0), limit)
    for key, limit in (_COUNTS | _COUNTS_BY_LAYER).items():
        value = own.get(key, 0)
        for count in value if key in _COUNTS_BY_LAYER and isinstance(value, list) else [value]:
            _check_count(prefix + key, count, limit)
    for key, value in own.items():
        if isinstance(value, float) and math.isnan(value):
            raise Malformed(f"its {prefix}{key} is not a number")
    for part, whole in (("nextn_predict_layers", "block_count"), ("expert_used_count", "expert_count")):
        if isinstance(own.get(part), int) and 0 < own.get(whole, 0) < own[part]:
            raise Malformed(f"its {prefix}{part} is {own[part]}, and its {whole} only {own[whole]}")
    if architecture in _PLAIN_LAYOUTS and "token_embd.weight" in shapes:
        _check_against_tensors(own, shapes, is_whole=metadata.get("split.count", 1) <= 1)


def _check_count(key: str, value: object, limit: int) -> None:
    if type(value) is not int or not 0 <= value <= limit:
        raise Malformed(f"its {key} is {quoted(value)}, not a count up to {limit:,}")


def _check_against_tensors(own: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], is_whole: bool) -> None:
    for key, least in _LEAST.items():
        if isinstance(value := own.get(key), int | float) and value < least:
            raise Malformed(f"its {key} is {value:g}")
    if bool(own.get("expert_count")) != bool(own.get("expert_used_count")):
        raise Malformed("it has only one of expert_count and expert_used_count")
    lengths = _claimed_lengths(own)
    for name, shape in shapes.items():
        axis, claimed, what = lengths.get(_LAYER.sub("", name), (0, None, ""))
        if claimed is not None and len(shape) == 2 and shape[axis] != claimed:
            raise Malformed(f"its {what} is {claimed:,}, and {name} has {shape[axis]:,}")
    if is_whole and (claimed := own.get("block_count")) is not None:
        layers = max((int(layer[1]) + 1 for name in shapes if (layer := _LAYER.match(name))), default=0)
        if not claimed - own.get("nextn_predict_layers", 0) <= layers <= claimed:  # draft layers may be left out
            raise Malformed(f"it claims a block_count of {claimed:,}, and has tensors for {layers:,} layers")


def _claimed_lengths(own: Mapping[str, Any]) -> dict[str, tuple[int, int | None, str]]:
    """For some matrices: an axis, its length by the header's keys, and those keys."""
    counts = {key: value for key, value in own.items() if type(value) is int}
    hidden, heads, kv_heads = map(counts.get, ("embedding_length", "attention.head_count", "attention.head_count_kv"))
    size = counts.get("attention.key_length", hidden and heads and hidden // heads)
    return {
        "token_embd.weight": (1, hidden, "embedding_length"),
        "attn_output.weight": (1, heads and size and heads * size, "head_count times key_length"),
        "attn_k.weight": (0, kv_heads and size and kv_heads * size, "head_count_kv times key_length"),
        "ffn_down.weight": (1, counts.get("feed_forward_length"), "feed_forward_length"),
        "ffn_gate_inp.weight": (0, counts.get("expert_count"), "expert_count"),
    }
