"""What conversion accepts. Light to import, so that it can be asked before the weights are downloaded."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from redkiln.engine.common.errors import RedkilnError

USE_A_GGUF = "Look for a GGUF of this model."
QUANTS = (
    *("F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0"),
    *("Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K", "IQ4_NL", "IQ4_XS"),
)
DEFAULT_QUANT = "Q8_0"
AWQ_QUANT = "Q4_1"
AWQ_BLOCK = 32
"""Weights that share a scale in Q4_1."""
ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "granitemoe": "granitemoe"}
"""GGUF's name for each `model_type`."""

_COUNTS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "max_position_embeddings", "vocab_size"),
)
_EXPERT_COUNTS = ("num_local_experts", "num_experts_per_tok")
_OPTIONAL_COUNTS = ("num_key_value_heads", "head_dim")
# Some quantisers describe their work in a file of their own, and leave config.json as it was.
_QUANTISER_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
_USE_ANOTHER = "Use the model's unquantised checkpoint, its 4-bit AWQ (GEMM) one, or a GGUF."


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError as error:
        raise RedkilnError(f"The checkpoint has no {path.name}.", USE_A_GGUF) from error
    except (ValueError, RecursionError) as error:
        raise RedkilnError(f"The checkpoint's {path.name} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise RedkilnError(f"The checkpoint's {path.name} is not a JSON object.")
    return content


def architecture(config: dict[str, Any]) -> str:
    return ARCHITECTURES[config["model_type"]]


def head_size(config: dict[str, Any]) -> int:
    usual = 128 if architecture(config) == "qwen3" else config["hidden_size"] // config["num_attention_heads"]
    return int(config.get("head_dim") or usual)


def kv_heads(config: dict[str, Any]) -> int:
    return int(config.get("num_key_value_heads") or config["num_attention_heads"])


def is_mixture(config: dict[str, Any]) -> bool:
    return architecture(config) == "granitemoe"


def awq_group_size(config: dict[str, Any]) -> int | None:
    """Of a checkpoint that passed the check: None if it is unquantised, -1 if a whole row is one group."""
    scheme = config.get("quantization_config")
    return int(scheme.get("group_size", 128)) if scheme else None


def choose_quant(config: dict[str, Any], asked: str) -> str:
    """`asked` may be empty."""
    if awq_group_size(config):
        if asked not in ("", AWQ_QUANT):
            raise RedkilnError(
                f"An AWQ checkpoint is quantised already: it becomes {AWQ_QUANT} with its own values, not {asked}.",
                "Name no quant, or start from the model's unquantised checkpoint.",
            )
        return AWQ_QUANT
    if asked and asked not in QUANTS:
        raise RedkilnError(f"A checkpoint cannot be converted to {asked}.", f"Use one of: {', '.join(QUANTS)}.")
    return asked or DEFAULT_QUANT


def check_convertible(config: dict[str, Any], file_names: Collection[str]) -> None:
    """`config` is the checkpoint's config.json."""
    if not isinstance(kind := config.get("model_type"), str) or kind not in ARCHITECTURES:
        families = "Llama, Mistral, Qwen2, dense Qwen3 and Granite MoE"
        raise RedkilnError(f"redkiln converts {families} checkpoints, and this one is {kind!r}.", USE_A_GGUF)
    _check_quantisation(config, file_names)
    counts = _COUNTS + (_EXPERT_COUNTS if is_mixture(config) else ())
    for key in (*counts, *(key for key in _OPTIONAL_COUNTS if config.get(key) is not None)):
        if type(count := config.get(key)) is not int or not 0 < count < 2**31:
            raise RedkilnError(f"The checkpoint's config.json needs a positive whole {key}, and has {count!r}.")
    if is_mixture(config) and config["num_experts_per_tok"] > config["num_local_experts"]:
        raise RedkilnError("The checkpoint's config.json has a num_experts_per_tok above its num_local_experts.")
    if lost := _unconvertible_setting(config):
        raise RedkilnError(f"Cannot convert a {kind} checkpoint with {lost} = {config[lost]!r}.", USE_A_GGUF)
    if "tokenizer.json" not in file_names:
        raise RedkilnError("The checkpoint has no tokenizer.json.", USE_A_GGUF)


def _unconvertible_setting(config: dict[str, Any]) -> str | None:
    """A key whose meaning the GGUF would lose."""
    family = architecture(config)
    plain: dict[str, Any] = {"hidden_act": "silu", "partial_rotary_factor": 1}
    # Qwen's configs name a window even where it is switched off.
    plain |= {"sliding_window": None} if family == "llama" else {"use_sliding_window": False}
    if family == "qwen2":  # llama.cpp's qwen2 has square query and output matrices
        plain["head_dim"] = config["hidden_size"] / config["num_attention_heads"]
    if family == "qwen3":  # and its qwen3 has no bias on the attention's output
        plain["attention_bias"] = False
    if is_mixture(config):  # AWQ packs no stack of experts
        plain |= {"attention_bias": False, "quantization_config": None}
    return next((key for key, value in plain.items() if config.get(key) not in (None, value)), None)


def _check_quantisation(config: dict[str, Any], file_names: Collection[str]) -> None:
    if not (scheme := config.get("quantization_config")):
        signs = [name for name in _QUANTISER_FILES if name in file_names]
        if signs or config.get("quantization"):
            sign = signs[0] if signs else "the key quantization"
            raise RedkilnError(f"Cannot convert a checkpoint whose quantisation is described by {sign}.", _USE_ANOTHER)
        return
    method = scheme.get("quant_method") if isinstance(scheme, dict) else None
    if str(method).lower() != "awq":
        raise RedkilnError(f"Cannot convert a checkpoint quantised with {method or 'an unnamed method'}.", _USE_ANOTHER)
    group = scheme.get("group_size", 128)
    accepted = {
        "bits": scheme.get("bits", 4) == 4,
        "zero_point": scheme.get("zero_point", True) is True,
        "group_size": type(group) is int and (group == -1 or (group > 0 and group % AWQ_BLOCK == 0)),
        "backend": str(scheme.get("backend")).lower() != "llm-awq",  # packs in its own way, whatever the version
    }
    # The packing has had three names.
    accepted |= {
        key: str(scheme.get(key) or "gemm").lower() == "gemm" for key in ("version", "format", "checkpoint_format")
    }
    for key, is_accepted in accepted.items():
        if not is_accepted:
            raise RedkilnError(
                f"Cannot convert an AWQ checkpoint with {key} = {scheme[key]!r}.",
                f"redkiln takes 4-bit GEMM with zero points, in groups of a multiple of {AWQ_BLOCK} or whole rows.",
            )
