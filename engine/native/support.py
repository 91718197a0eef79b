"""Which files the Triton engine runs, read from the header alone. Never imports torch.

Whatever is not listed here sends a model to llama.cpp: an ignored key would give wrong answers, not an error.
"""

import math
from dataclasses import dataclass
from typing import Any

from redkiln.engine.errors import EngineFailure, RedkilnError
from redkiln.engine.files.header import Header
from redkiln.engine.settings import Settings
from redkiln.presets.preset import Preset

FORMATS = ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K")
_INTERLEAVED_ROPE = {"llama": True, "qwen2": False, "qwen3": False}
# Keys that change nothing, always or at this value.
_DESCRIPTIVE_KEYS = ("context_length", "vocab_size", "rope.scaling.finetuned")
_NEUTRAL_VALUES = {"expert_count": 0, "expert_used_count": 0, "attention.causal": True, "pooling_type": 0}


class Unsupported(RedkilnError):
    def __init__(self, lack: str, fix: str = "Use --set engine=llamacpp, or engine=auto.") -> None:
        super().__init__(f"The Triton engine {lack}.", fix)
        self.lack = lack


class FailedSelfCheck(Unsupported, EngineFailure):
    pass


@dataclass(frozen=True)
class Rope:
    interleaved: bool
    base: float
    scaling: str
    factor: float
    original_context: int
    magnitude: float


@dataclass(frozen=True)
class DenseConfig:
    layers: int
    hidden: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    epsilon: float
    attention_scale: float
    rope: Rope
    tied: bool
    qkv_bias: bool
    qk_norm: bool


class _Keys:
    """The architecture's keys, struck off as they are read."""

    def __init__(self, header: Header) -> None:
        self._prefix = f"{header.architecture}."
        self.unread = {key: value for key, value in header.metadata.items() if key.startswith(self._prefix)}

    def take(self, key: str, kind: type, default: Any = None) -> Any:
        value = self.unread.pop(self._prefix + key, default)
        if value is None:
            raise Unsupported(f"needs the metadata {self._prefix}{key}, which this file lacks")
        if not isinstance(value, kind) or (kind is int and value < 1):  # type: ignore[operator]
            raise Unsupported(f"does not implement {self._prefix}{key} = {value}")
        return value

    def refuse_the_rest(self) -> None:
        for name, value in self.unread.items():
            key = name.removeprefix(self._prefix)
            if key not in _DESCRIPTIVE_KEYS and _NEUTRAL_VALUES.get(key) != value:
                raise Unsupported(f"does not implement {name} = {value}")


def check_supported(header: Header, settings: Settings, preset: Preset) -> None:
    if preset.triton_objection:
        raise Unsupported(preset.triton_objection)
    if settings.kv_type != "f16":
        raise Unsupported(f"does not implement kv_type={settings.kv_type}")
    if settings.flash_attention is False:
        raise Unsupported("has no attention but flash attention")
    if settings.gpu_layers is not None:
        raise Unsupported("keeps all layers on the GPU, so it does not take gpu_layers")
    read_config(header)


def read_config(header: Header) -> DenseConfig:
    """Raise `Unsupported` unless the engine implements every key and tensor in the file."""
    if header.architecture not in _INTERLEAVED_ROPE:
        raise Unsupported(f"does not implement the architecture {header.architecture!r}")
    if header.metadata.get("split.count", 1) > 1:
        raise Unsupported("does not read split files")
    if "token_embd.weight" not in header.tensors:
        raise Unsupported("needs the tensor token_embd.weight, which this file lacks")
    keys = _Keys(header)
    hidden, heads = keys.take("embedding_length", int), keys.take("attention.head_count", int)
    head_size = keys.take("attention.key_length", int, hidden // heads)
    for key in ("attention.value_length", "rope.dimension_count"):
        if (other := keys.take(key, int, head_size)) != head_size:
            raise Unsupported(f"does not implement {key} = {other} with a head size of {head_size}")
    config = DenseConfig(
        layers=keys.take("block_count", int),
        hidden=hidden,
        feed_forward=keys.take("feed_forward_length", int),
        heads=heads,
        kv_heads=keys.take("attention.head_count_kv", int, heads),
        head_size=head_size,
        vocabulary=header.tensors["token_embd.weight"].shape[0],
        epsilon=keys.take("attention.layer_norm_rms_epsilon", float),
        attention_scale=head_size**-0.5,
        rope=_read_rope(keys, header),
        tied="output.weight" not in header.tensors,
        qkv_bias="blk.0.attn_q.bias" in header.tensors,
        qk_norm=header.architecture == "qwen3",
    )
    keys.refuse_the_rest()
    if heads % config.kv_heads or head_size % 2 or head_size > 256:
        raise Unsupported(f"does not implement {heads} heads of size {head_size} on {config.kv_heads} KV heads")
    _check_tensors(header, config)
    return config


def _read_rope(keys: _Keys, header: Header) -> Rope:
    scaling = keys.take("rope.scaling.type", str, "linear")
    if scaling not in ("none", "linear", "yarn"):
        raise Unsupported(f"does not implement {scaling} RoPE scaling")
    factor = keys.take("rope.scaling.factor", float, keys.take("rope.scale_linear", float, 1.0))
    return Rope(
        interleaved=_INTERLEAVED_ROPE[header.architecture],
        base=keys.take("rope.freq_base", float, 10_000.0),
        scaling=scaling,
        factor=1.0 if scaling == "none" else factor or 1.0,
        original_context=keys.take(
            "rope.scaling.original_context_length", int, header.hyperparameter("context_length")
        ),
        magnitude=keys.take("rope.scaling.attn_factor", float, 1.0),
    )


def _expected_tensors(header: Header, config: DenseConfig) -> dict[str, tuple[int, ...]]:
    hidden, inner, size = config.hidden, config.feed_forward, config.head_size
    projections = {"attn_q": config.heads * size, "attn_k": config.kv_heads * size, "attn_v": config.kv_heads * size}
    layer: dict[str, tuple[int, ...]] = {f"{name}.weight": (rows, hidden) for name, rows in projections.items()}
    layer |= {
        "attn_norm.weight": (hidden,),
        "attn_output.weight": (hidden, config.heads * size),
        "ffn_norm.weight": (hidden,),
        "ffn_gate.weight": (inner, hidden),
        "ffn_up.weight": (inner, hidden),
        "ffn_down.weight": (hidden, inner),
    }
    if config.qkv_bias:
        layer |= {f"{name}.bias": (rows,) for name, rows in projections.items()}
    if config.qk_norm:
        layer |= {"attn_q_norm.weight": (size,), "attn_k_norm.weight": (size,)}
    expected = {
        f"blk.{index}.{name}": shape
        for index in range(min(config.layers, len(header.tensors)))
        for name, shape in layer.items()
    }
    expected |= {"token_embd.weight": (config.vocabulary, hidden), "output_norm.weight": (hidden,)}
    if not config.tied:
        expected["output.weight"] = (config.vocabulary, hidden)
    if header.architecture == "llama" and "rope_freqs.weight" in header.tensors:
        expected["rope_freqs.weight"] = (size // 2,)
    return expected


def _check_tensors(header: Header, config: DenseConfig) -> None:
    expected = _expected_tensors(header, config)
    for name, tensor in header.tensors.items():
        if name not in expected:
            raise Unsupported(f"does not implement the tensor {name}")
        if tensor.format not in (FORMATS if len(tensor.shape) == 2 else ("F32",)):
            raise Unsupported(f"does not implement the format {tensor.format}, which {name} has")
        unit = 1 if len(tensor.shape) == 1 else 256 if tensor.format.endswith("_K") else 32
        if tensor.shape != expected[name] or tensor.shape[-1] % unit or math.prod(tensor.shape) >= 2**31:
            raise Unsupported(f"does not implement {name} in the shape {tensor.shape}")
    if missing := sorted(expected.keys() - header.tensors.keys()):
        raise Unsupported(f"needs the tensor {missing[0]}, which this file lacks")
