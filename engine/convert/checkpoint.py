"""Convert a safetensors checkpoint to a GGUF that holds the same weights."""

import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from redkiln.engine.api.events import Report
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.convert.checkpoint_tensors import plan_tensors
from redkiln.engine.convert.convertible import (
    USE_A_GGUF,
    architecture,
    awq_group_size,
    check_convertible,
    head_size,
    is_mixture,
    kv_heads,
    read_json,
)
from redkiln.engine.convert.vocabulary import tokenizer_metadata
from redkiln.engine.gguf.recommended import sampling_metadata
from redkiln.engine.gguf.writing import PlannedTensor, write_gguf

_ROPE_KEYS = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings", "finetuned"}
# What both engines assume.
_ROPE_CONSTANTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "partial_rotary_factor": 1}
_GRANITE_FACTORS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def convert_checkpoint(folder: Path, target: Path, name: str, report: Report) -> None:
    """Matrices keep the checkpoint's own precision: its floats, or its AWQ codes. `folder` is only read."""
    config = read_json(folder / "config.json")
    check_convertible(config, [path.name for path in folder.iterdir()])
    family = architecture(config)
    metadata: dict[str, Any] = {"general.architecture": family, "general.name": name}
    if awq_group_size(config):
        metadata["general.file_type"] = int(gguf.LlamaFileType.MOSTLY_Q4_1)
        metadata["general.quantization_version"] = gguf.GGML_QUANT_VERSION
    try:
        rope_metadata, rope_tensors = _rope(config)
        own = _hyperparameters(config) | rope_metadata | (_granite_mixture(config) if is_mixture(config) else {})
        metadata |= {f"{family}.{key}": value for key, value in own.items()}
        tensors = plan_tensors(folder, config) + rope_tensors
        metadata |= tokenizer_metadata(folder, config)
        metadata |= sampling_metadata(read_json(folder / "generation_config.json", required=False))
    except KeyError as error:
        raise RedkilnError(f"The checkpoint lacks the setting {error}.", USE_A_GGUF) from error
    except (TypeError, ValueError, AttributeError) as error:
        raise RedkilnError(f"The checkpoint has a malformed setting: {error}.", USE_A_GGUF) from error
    write_gguf(target, metadata, tensors, "Converting to GGUF", report)


def _hyperparameters(config: dict[str, Any]) -> dict[str, Any]:
    return {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "vocab_size": config["vocab_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": kv_heads(config),
        "attention.key_length": head_size(config),
        "attention.value_length": head_size(config),
        "attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
        "rope.dimension_count": head_size(config),
    }


def _granite_mixture(config: dict[str, Any]) -> dict[str, Any]:
    factors = {key: float(config.get(name, 1)) for key, name in _GRANITE_FACTORS.items()}
    for key, factor in factors.items():
        if not 0 < factor < math.inf:  # GGUF takes 0 to mean "not set"
            raise ValueError(f"{_GRANITE_FACTORS[key]} is {factor}")
    return factors | {"expert_count": config["num_local_experts"], "expert_used_count": config["num_experts_per_tok"]}


def _rope(config: dict[str, Any]) -> tuple[dict[str, Any], list[PlannedTensor]]:
    # Model cards tell people to add rope_scaling, also to a config that has the newer key.
    parameters = config.get("rope_parameters") or {}
    rope = {key: value for key, value in (config.get("rope_scaling") or parameters).items() if value is not None}
    base = float(rope.get("rope_theta") or parameters.get("rope_theta") or config.get("rope_theta", 10_000))
    metadata: dict[str, Any] = {"rope.freq_base": base}
    kind = rope.get("rope_type") or rope.get("type", "default")
    if kind == "llama3" and architecture(config) == "llama":
        divisors = _llama3_divisors(rope, base, head_size(config))
        return metadata, [PlannedTensor("rope_freqs.weight", divisors.shape, "F32", lambda: divisors)]
    known = _ROPE_KEYS | ({"attention_factor"} if kind == "yarn" else set())
    unknown = [key for key, value in rope.items() if key not in known and _ROPE_CONSTANTS.get(key) != value]
    if kind not in ("default", "linear", "yarn") or unknown or rope.get("factor", 1) < 1:
        raise RedkilnError(f"Cannot convert the RoPE scaling {rope}.", USE_A_GGUF)
    if kind != "default":
        metadata |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    if kind == "yarn":
        metadata |= _yarn(rope, config["max_position_embeddings"])
    return metadata, []


def _yarn(rope: dict[str, Any], declared_context: int) -> dict[str, Any]:
    original = int(rope.get("original_max_position_embeddings", declared_context))
    metadata: dict[str, Any] = {
        "rope.scaling.original_context_length": original,
        # Qwen's way to switch YaRN on leaves max_position_embeddings as it was.
        "context_length": max(declared_context, int(original * rope["factor"])),
    }
    if "attention_factor" in rope:  # it replaces YaRN's usual magnitude, which GGUF's key multiplies
        metadata["rope.scaling.attn_factor"] = rope["attention_factor"] / (1 + 0.1 * math.log(rope["factor"]))
    return metadata


def _llama3_divisors(rope: dict[str, Any], base: float, head: int) -> NDArray[np.float32]:
    """Slow frequencies are divided by `factor`, fast ones kept, and those between are blended."""
    turns = rope["original_max_position_embeddings"] * base ** -(np.arange(0, head, 2) / head) / (2 * np.pi)
    kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return np.asarray(1 / ((1 - kept) / rope["factor"] + kept), dtype=np.float32)
