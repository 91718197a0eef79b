"""Convert a Llama-family safetensors checkpoint to an unquantised GGUF."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

from redkiln.engine.errors import RedkilnError
from redkiln.engine.events import Report
from redkiln.engine.files.convertible import USE_A_GGUF, check_convertible
from redkiln.engine.files.vocabulary import read_json, tokenizer_metadata
from redkiln.engine.files.writing import PlannedTensor, write_gguf

_FLOAT_FORMATS = ("F32", "F16", "BF16")


def convert_checkpoint(folder: Path, target: Path, name: str, report: Report) -> None:
    """Matrices keep the checkpoint's own precision, so the only rounding is the quantiser's."""
    config = read_json(folder / "config.json")
    check_convertible(config)
    try:
        rope_metadata, rope_tensors = _rope(config)
        hyperparameters = _hyperparameters(config) | rope_metadata
        metadata = {"general.architecture": "llama", "general.name": name}
        metadata |= {f"llama.{key}": value for key, value in hyperparameters.items()}
        metadata |= tokenizer_metadata(folder, config)
        tensors = _plan_tensors(folder, config) + rope_tensors
    except KeyError as error:
        raise RedkilnError(f"The checkpoint lacks the setting {error}.", USE_A_GGUF) from error
    write_gguf(target, metadata, tensors, "Converting to GGUF", report)


def _head_size(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _hyperparameters(config: dict[str, Any]) -> dict[str, Any]:
    return {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "vocab_size": config["vocab_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config.get("num_key_value_heads") or config["num_attention_heads"],
        "attention.key_length": _head_size(config),
        "attention.value_length": _head_size(config),
        "attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
        "rope.dimension_count": _head_size(config),
    }


def _rope(config: dict[str, Any]) -> tuple[dict[str, Any], list[PlannedTensor]]:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    base = float(rope.get("rope_theta") or config.get("rope_theta", 10_000))
    metadata: dict[str, Any] = {"rope.freq_base": base}
    kind = rope.get("rope_type") or rope.get("type", "default")
    if kind == "llama3":
        divisors = _llama3_divisors(rope, base, _head_size(config))
        return metadata, [PlannedTensor("rope_freqs.weight", divisors.shape, "F32", lambda: divisors)]
    plain_keys = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
    if kind not in ("default", "linear", "yarn") or set(rope) - plain_keys:
        raise RedkilnError(f"Cannot convert the RoPE scaling {rope}.", USE_A_GGUF)
    if kind != "default":
        metadata |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    if original := rope.get("original_max_position_embeddings"):
        metadata["rope.scaling.original_context_length"] = original
    return metadata, []


def _llama3_divisors(rope: dict[str, Any], base: float, head_size: int) -> NDArray[np.float32]:
    """Slow frequencies are divided by `factor`, fast ones kept, and those between are blended."""
    turns = rope["original_max_position_embeddings"] * base ** -(np.arange(0, head_size, 2) / head_size) / (2 * np.pi)
    kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return np.asarray(1 / ((1 - kept) / rope["factor"] + kept), dtype=np.float32)


def _plan_tensors(folder: Path, config: dict[str, Any]) -> list[PlannedTensor]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    planned = []
    for source_name, tensor in _read_shards(folder).items():
        if source_name.endswith("rotary_emb.inv_freq"):
            continue
        name = names.get_name(source_name, try_suffixes=(".weight", ".bias"))
        if name is None or tensor.dtype not in _FLOAT_FORMATS:
            raise RedkilnError(f"Cannot convert the tensor {source_name} ({tensor.dtype}).", USE_A_GGUF)
        rotated_head = _head_size(config) if re.search(r"\.attn_[qk]\.", name) else None
        stored = tensor.dtype if len(tensor.shape) > 1 else "F32"
        planned.append(PlannedTensor(name, tensor.shape, stored, partial(_read_tensor, tensor, rotated_head)))
    return planned


def _read_shards(folder: Path) -> dict[str, LocalTensor]:
    tensors: dict[str, LocalTensor] = {}
    for shard in sorted(folder.glob("model*.safetensors")):
        try:
            tensors |= SafetensorsLocal(shard).tensors
        except ValueError as error:
            raise RedkilnError(f"{shard.name} is not a safetensors file: {error}.", USE_A_GGUF) from error
    return tensors


def _read_tensor(tensor: LocalTensor, rotated_head: int | None) -> NDArray[Any]:
    rows = np.asarray(tensor.mmap_bytes()).reshape(tensor.shape[0], -1)
    if rotated_head:
        # The checkpoint rotates element i with i + half; GGUF's llama rotates neighbours.
        rows = rows.reshape(-1, 2, rotated_head // 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
    if len(tensor.shape) == 1:
        return gguf.quants.dequantize(rows.reshape(-1), gguf.GGMLQuantizationType[tensor.dtype])
    return rows
