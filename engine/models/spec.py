"""A model's structure, as an architecture's file describes it, and the tensors that each part then needs."""

import math
from dataclasses import dataclass
from typing import Literal

Shapes = dict[str, tuple[int, ...]]
Gating = Literal["swiglu", "geglu", "clamped swiglu"]

MERGED_TENSORS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
"""A file may hold these in place of their parts, whose rows then follow one another."""
RING_SLACK = 4096
"""What a sliding window's cache holds beyond the window: a chunk, or that much of a rewind."""
_SCRATCH_PADDING = 2**16
"""For aligning each buffer, and for those that do not grow with the chunk."""


def cache_capacity(context: int) -> int:
    """Triton compiles a kernel anew for a length that is no multiple of 16."""
    return context + -context % 16


@dataclass(frozen=True)
class Rope:
    interleaved: bool
    base: float
    scaling: str
    factor: float
    original_context: int
    magnitude: float
    fast_turns: float
    slow_turns: float
    truncates: bool
    """Whether YaRN's ramp between those two starts and ends at whole pairs."""


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope
    rotary: int
    qkv_bias: bool = False
    qk_norm: bool = False
    output_bias: bool = False
    sinks: bool = False
    gated: bool = False
    """Each head's rows of the query matrix are followed by those of its output gate."""
    window: int = 0

    def ring(self, context: int) -> int:
        """The size at which its cache wraps, or 0 where it holds the whole context."""
        size = 1 << (self.window + RING_SLACK - 1).bit_length()
        return size if self.window and size < context else 0

    def cache_shape(self, context: int) -> tuple[int, int, int]:
        """Of its keys, and of its values."""
        capacity = cache_capacity(context)
        return self.kv_heads, self.ring(capacity) or capacity, self.head_size

    def scratch_per_token(self, hidden: int) -> int:
        return ((8 + 2 * self.gated) * self.heads + 4 * self.kv_heads) * self.head_size + 8 * self.heads + 2 * hidden

    def tensors(self, hidden: int) -> Shapes:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        rows = {"attn_q": queries * (1 + self.gated), "attn_k": keys, "attn_v": keys}
        shapes: Shapes = {f"{name}.weight": (count, hidden) for name, count in rows.items()}
        shapes["attn_output.weight"] = (hidden, queries)
        shapes |= {f"{name}.bias": (count,) for name, count in rows.items() if self.qkv_bias}
        shapes |= {f"attn_{part}_norm.weight": (self.head_size,) for part in "qk" if self.qk_norm}
        shapes |= {"attn_output.bias": (hidden,)} if self.output_bias else {}
        return shapes | ({"attn_sinks.weight": (self.heads,)} if self.sinks else {})


@dataclass(frozen=True)
class DeltaNet:
    key_heads: int
    value_heads: int
    size: int
    taps: int

    @property
    def channels(self) -> int:
        return (2 * self.key_heads + self.value_heads) * self.size

    @property
    def state_size(self) -> int:
        return self.value_heads * self.size**2 + self.taps * self.channels

    def scratch_per_token(self, hidden: int) -> int:
        return 4 * self.channels + self.value_heads * (10 * self.size + 264) + 2 * hidden

    def tensors(self, hidden: int) -> Shapes:
        values = self.value_heads * self.size
        return {
            "attn_qkv.weight": (self.channels, hidden),
            "attn_gate.weight": (values, hidden),
            "ssm_beta.weight": (self.value_heads, hidden),
            "ssm_alpha.weight": (self.value_heads, hidden),
            "ssm_conv1d.weight": (self.channels, self.taps),
            "ssm_dt.bias": (self.value_heads,),
            "ssm_a": (self.value_heads,),
            "ssm_norm.weight": (self.size,),
            "ssm_out.weight": (hidden, values),
        }


@dataclass(frozen=True)
class FeedForward:
    width: int
    gating: Gating = "swiglu"

    def scratch_per_token(self, hidden: int) -> int:
        return 6 * self.width + 2 * hidden

    def tensors(self, hidden: int) -> Shapes:
        shapes = {"gate": (self.width, hidden), "up": (self.width, hidden), "down": (hidden, self.width)}
        return {f"ffn_{name}.weight": shape for name, shape in shapes.items()}


@dataclass(frozen=True)
class Moe:
    width: int
    experts: int
    used: int
    gating: Gating = "swiglu"
    biases: bool = False
    shared: bool = False
    """One more expert of the same width, which every token takes behind a gate of its own."""
    fused: bool = False
    """Each expert's gate and up rows are in one tensor."""

    def scratch_per_token(self, hidden: int) -> int:
        return (self.used + self.shared) * (6 * self.width + 2 * hidden + 20) + 4 * self.experts

    def tensors(self, hidden: int) -> Shapes:
        one = {"gate": (self.width, hidden), "up": (self.width, hidden), "down": (hidden, self.width)}
        stored = {"gate_up": (2 * self.width, hidden), "down": one["down"]} if self.fused else one
        shapes: Shapes = {f"ffn_{name}_exps.weight": (self.experts, *shape) for name, shape in stored.items()}
        shapes["ffn_gate_inp.weight"] = (self.experts, hidden)
        if self.biases:
            shapes |= {f"ffn_{name}_exps.bias": (self.experts, rows) for name, (rows, _) in one.items()}
            shapes["ffn_gate_inp.bias"] = (self.experts,)
        if self.shared:
            shapes |= {f"ffn_{name}_shexp.weight": shape for name, shape in one.items()}
            shapes["ffn_gate_inp_shexp.weight"] = (hidden,)
        return shapes


Part = Attention | DeltaNet | FeedForward | Moe


@dataclass(frozen=True)
class Stage:
    """A part that adds to the residual, with the names of the norms before it and, perhaps, after it."""

    part: Part
    norm: str
    norm_after: str | None = None

    def tensors(self, hidden: int) -> Shapes:
        return self.part.tensors(hidden) | {
            f"{name}.weight": (hidden,) for name in (self.norm, self.norm_after) if name
        }


Layer = tuple[Stage, Stage]


@dataclass(frozen=True)
class DraftSpec:
    """A layer after the last, for multi-token prediction. What it lacks of its own, it takes from the model."""

    layer: Layer
    own: frozenset[str]
    """Of `embed_tokens`, `shared_head_head` and `shared_head_norm`."""

    def tensors(self, hidden: int, vocabulary: int) -> Shapes:
        shapes: Shapes = {"eh_proj": (hidden, 2 * hidden), "enorm": (hidden,), "hnorm": (hidden,)}
        shapes |= {name: (hidden,) if name.endswith("norm") else (vocabulary, hidden) for name in self.own}
        own = {f"nextn.{name}.weight": shape for name, shape in shapes.items()}
        return own | {name: shape for stage in self.layer for name, shape in stage.tensors(hidden).items()}


@dataclass(frozen=True)
class ModelSpec:
    hidden: int
    vocabulary: int
    epsilon: float
    tied: bool
    layers: tuple[Layer, ...]
    embedding_scale: float = 1.0
    has_rope_divisors: bool = False
    draft: DraftSpec | None = None

    @property
    def parts(self) -> list[Part]:
        layers = (*self.layers, self.draft.layer) if self.draft else self.layers
        return [stage.part for layer in layers for stage in layer]

    @property
    def attentions(self) -> list[Attention]:
        return [part for part in self.parts if isinstance(part, Attention)]

    def cached_values(self, context: int) -> int:
        return sum(2 * math.prod(attention.cache_shape(context)) for attention in self.attentions)

    def state_sizes(self) -> list[int]:
        """In floats: each recurrent layer's state, and the hidden state that a draft layer carries on."""
        sizes = [part.state_size for part in self.parts if isinstance(part, DeltaNet)]
        return sizes + [self.hidden] * bool(self.draft)

    def rotation_bytes(self, context: int) -> int:
        tables = {(attention.rope, attention.rotary) for attention in self.attentions}
        return 4 * cache_capacity(context) * sum(rotary for _, rotary in tables)

    def scratch_bytes(self, chunk: int, dequantises: bool) -> int:
        """Prefill's one allocation, which the parts use in turn. The vendor's GEMM `dequantises` a matrix into it."""
        hidden, parts = self.hidden, set(self.parts)
        per_token = (
            8 * hidden + 32 + max(part.scratch_per_token(hidden) for part in parts) + 12 * hidden * bool(self.draft)
        )
        matrices = [math.prod(shape) for part in parts for shape in part.tensors(hidden).values() if len(shape) == 2]
        largest = max(*matrices, 2 * hidden**2 * bool(self.draft))
        return (chunk + -chunk % 32) * per_token + 2 * largest * dequantises + _SCRATCH_PADDING

    def tensors(self) -> Shapes:
        table = (self.vocabulary, self.hidden)
        shapes: Shapes = {"token_embd.weight": table, "output_norm.weight": (self.hidden,)}
        shapes |= {} if self.tied else {"output.weight": table}
        shapes |= {"rope_freqs.weight": (self.attentions[0].rotary // 2,)} if self.has_rope_divisors else {}
        drafting = self.draft.tensors(self.hidden, self.vocabulary) if self.draft else {}
        shapes |= {f"blk.{len(self.layers)}.{name}": shape for name, shape in drafting.items()}
        return shapes | {
            f"blk.{index}.{name}": shape
            for index, layer in enumerate(self.layers)
            for stage in layer
            for name, shape in stage.tensors(self.hidden).items()
        }
