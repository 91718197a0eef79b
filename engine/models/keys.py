"""A header's keys, struck off as they are read: an ignored key would give wrong answers, not an error."""

from collections.abc import Iterable
from typing import Any

from redkiln.engine.common.errors import quoted
from redkiln.engine.gguf.header import Header
from redkiln.engine.gguf.metadata import network_keys
from redkiln.engine.models.parts import Attention, Moe, Rope
from redkiln.engine.models.refusals import Unsupported
from redkiln.engine.models.spec import Layer, ModelSpec

# Keys that change nothing, always or at this value.
_DESCRIPTIVE_KEYS = ("context_length", "vocab_size", "rope.scaling.finetuned", "attention.layer_norm_epsilon")
_NEUTRAL_VALUES = {
    "expert_count": 0,
    "expert_used_count": 0,
    "attention.causal": True,
    "attention.sliding_window": 0,
    "pooling_type": 0,
    "nextn_predict_layers": 0,
    "leading_dense_block_count": 0,
    "attention.shared_kv_layers": 0,
    "embedding_length_per_layer_input": 0,
    "expert_shared_feed_forward_length": 0,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "final_logit_softcapping": 0,
    "expert_gating_func": 1,  # softmax
    "expert_weights_norm": True,
    "norm_top_k_prob": True,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.section_order": "tyxz",
}
_LEAST_WINDOW, _WIDEST_HEAD = 16, 512


class Keys:
    def __init__(self, header: Header) -> None:
        self.header, self._prefix = header, f"{header.architecture}."
        self._values = network_keys(header)
        self._unread = set(self._values)
        self.hidden: int = self.take("embedding_length", int)
        self.layers: int = self.take("block_count", int)
        self.vocabulary = header.tensors["token_embd.weight"].shape[0]
        self.unused: set[str] = set()
        if self.layers > len(header.tensors):
            raise Unsupported(f"finds too few tensors for {self.layers:,} layers")

    def take(self, key: str, kind: type, default: Any = None) -> Any:
        value = self._values.get(self._prefix + key, default)
        if value is None:
            raise Unsupported(f"needs the metadata {self._prefix}{key}, which this file lacks")
        if key in _NEUTRAL_VALUES and value == _NEUTRAL_VALUES[key] == default:
            return default
        if not isinstance(value, kind) or (kind is int and value < 1):  # type: ignore[operator]
            raise Unsupported(f"does not implement {self._prefix}{key} = {value}")
        self._unread.discard(self._prefix + key)
        return value

    def of_layer(self, key: str, layer: int, default: int | None = None) -> int:
        """A size that the file gives once, or for each layer."""
        if not isinstance(sizes := self._values.get(self._prefix + key), list):
            return int(self.take(key, int, default))
        if len(sizes) < self.layers or not all(isinstance(size, int) and size > 0 for size in sizes):
            raise Unsupported(f"does not implement {self._prefix}{key} = {quoted(sizes)}")
        self.ignore(key)
        return int(sizes[layer])

    def require(self, key: str, wanted: object, default: object = None) -> None:
        if (value := self._values.get(self._prefix + key, default)) != wanted:
            raise Unsupported(f"does not implement {self._prefix}{key} = {quoted(value)}")
        self.ignore(key)

    def ignore(self, key: str) -> None:
        self._unread.discard(self._prefix + key)

    def has_tensor(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.header.tensors)

    def refuse_the_rest(self) -> None:
        for name in sorted(self._unread):
            key, value = name.removeprefix(self._prefix), self._values[name]
            if key == name or (key not in _DESCRIPTIVE_KEYS and _NEUTRAL_VALUES.get(key) != value):
                raise Unsupported(f"does not implement {name} = {quoted(value)}")

    def attention(
        self,
        interleaved: bool = False,
        partly_rotated: bool = False,
        layer: int | None = None,
        suffix: str = "",
        **features: Any,
    ) -> Attention:
        """With a `layer`, the file may list KV heads by layer. `suffix` ends the keys of a sliding window's sizes."""
        heads, kv_key = self.take("attention.head_count", int), "attention.head_count_kv"
        kv_heads = self.take(kv_key, int, heads) if layer is None else self.of_layer(kv_key, layer, heads)
        size = self.take(f"attention.key_length{suffix}", int, self.hidden // heads)
        rotary = self.take(f"rope.dimension_count{suffix}", int, size)
        for key, other in (
            ("attention.value_length", self.take(f"attention.value_length{suffix}", int, size)),
            ("rope.dimension_count", size if partly_rotated else rotary),
        ):
            if other != size:
                raise Unsupported(f"does not implement {key} = {other} with a head size of {size}")
        if (
            heads % kv_heads
            or rotary % 2
            or not rotary <= size <= (256 if features.get("gated") or features.get("sinks") else _WIDEST_HEAD)
        ):
            raise Unsupported(f"does not implement {heads} heads of size {size} on {kv_heads} KV heads")
        return Attention(
            heads,
            kv_heads,
            size,
            size**-0.5,
            self.rope(interleaved),
            rotary,
            self.has_tensor("attn_q.bias") or self.has_tensor("attn_qkv.bias"),
            **features,
        )

    def windows(self, period: int) -> list[int]:
        """Each layer's sliding window. The last layer of each period sees everything, which is 0."""
        if 0 < (window := self.take("attention.sliding_window", int, 0)) < _LEAST_WINDOW:
            raise Unsupported(f"does not implement a sliding window of {window}")
        return [
            window * slides
            for slides in self.pattern("attention.sliding_window_pattern", "attention.sliding_window_pattern", period)
        ]

    def pattern(self, list_key: str, period_key: str, period: int) -> list[bool]:
        """A flag for each layer: as the file lists them, or set for all but the last of each period."""
        if isinstance(self.header.hyperparameter(list_key), list):
            if len(flags := self.take(list_key, list)) < self.layers:
                raise Unsupported(f"does not implement {self._prefix}{list_key} = {flags}")
            self.ignore(period_key)
            return [bool(flag) for flag in flags[: self.layers]]
        period = self.take(period_key, int, period)
        return [(layer + 1) % period != 0 for layer in range(self.layers)]

    def moe(self, width_key: str = "expert_feed_forward_length", **features: Any) -> Moe:
        self.ignore("feed_forward_length")
        experts, used = self.take("expert_count", int), self.take("expert_used_count", int)
        if not used <= min(experts, 16) or experts > 1024:
            raise Unsupported(f"does not implement {used} of {experts} experts")
        width = self.take(width_key, int)
        return Moe(width, experts, used, fused=self.has_tensor("ffn_gate_up_exps.weight"), **features)

    def model(self, layers: Iterable[Layer], **features: Any) -> ModelSpec:
        tensors, epsilon = self.header.tensors, self.take("attention.layer_norm_rms_epsilon", float)
        sizes = self.hidden, self.vocabulary, epsilon, "output.weight" not in tensors, tuple(layers)
        return ModelSpec(*sizes, unused=frozenset(self.unused), **features)

    def rope(self, interleaved: bool) -> Rope:
        scaling = self.take("rope.scaling.type", str, "linear")
        if scaling not in ("none", "linear", "yarn"):
            raise Unsupported(f"does not implement {scaling} RoPE scaling")
        factor = self.take("rope.scaling.factor", float, self.take("rope.scale_linear", float, 1.0))
        trained = self.header.hyperparameter("context_length")
        return Rope(
            interleaved=interleaved,
            base=self.take("rope.freq_base", float, 10_000.0),
            scaling=scaling,
            factor=1.0 if scaling == "none" else factor or 1.0,
            original_context=self.take("rope.scaling.original_context_length", int, trained),
            magnitude=self.take("rope.scaling.attn_factor", float, 1.0),
            fast_turns=self.take("rope.scaling.yarn_beta_fast", float, 32.0),
            slow_turns=self.take("rope.scaling.yarn_beta_slow", float, 1.0),
            truncates=self.take("rope.scaling.yarn_truncate", bool, True),
        )
