"""The parts that layers are made of: each one's sizes, its tensors, and the cache and scratch that it takes."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from redkiln.engine.models.streams import NgramEmbedding, StreamMixer

Shapes = dict[str, tuple[int, ...]]
Gating = Literal["swiglu", "geglu", "clamped swiglu"]

RING_SLACK = 4096
"""What a sliding window's cache holds beyond the window: a chunk, or that much of a rewind."""
_SCORED_AT_ONCE = 256


def cache_capacity(context: int) -> int:
    """Triton compiles a kernel anew for a length that is no multiple of 16."""
    return context + -context % 16


class CacheShape(NamedTuple):
    planes: int
    """2 for keys and values, 1 for a latent, and 0 for a layer that reads another's."""
    heads: int
    tokens: int
    size: int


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
    has_divisors: bool = False
    """Whether the tensor `rope_freqs` divides its frequencies."""


@dataclass(frozen=True)
class Indexer:
    """Chooses the `blocks` of `ratio` tokens that a query attends to, beside the tokens since the last whole block."""

    heads: int
    size: int
    ratio: int
    blocks: int

    def cache_bytes(self, context: int) -> int:
        """A float16 key for each token, and one for each block."""
        return 2 * self.size * (cache_capacity(context) + cache_capacity(context) // self.ratio)

    def scores_shape(self, context: int) -> tuple[int, int]:
        """Of float32 scratch that all layers share. A chunk's queries take turns in it."""
        return _SCORED_AT_ONCE, cache_capacity(cache_capacity(context) // self.ratio)

    def scratch_per_token(self) -> int:
        return (4 * self.heads + 2) * self.size + 4 * (self.blocks + 1)

    def tensors(self, hidden: int) -> Shapes:
        shapes: Shapes = {"q_proj": (self.heads * self.size, hidden), "k_proj": (self.size, hidden)}
        shapes |= {"q_norm": (self.size,), "k_norm": (self.size,)}
        return {f"indexer.{name}.weight": shape for name, shape in shapes.items()}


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
    projects: Literal["qkv", "qk", "q"] = "qkv"
    """With `qk` the values are the keys before their norm. With `q` it reads the cache of the last layer like it."""
    norms_values: bool = False
    temperature: float = 0.0
    """How much queries grow with the logarithm of their position, counted in original contexts."""
    indexer: Indexer | None = None

    @property
    def shares_cache(self) -> bool:
        return self.projects == "q"

    def ring(self, context: int) -> int:
        """The size at which its cache wraps, or 0 where it holds the whole context."""
        size = 1 << (self.window + RING_SLACK - 1).bit_length()
        return size if self.window and size < context else 0

    def cache_shape(self, context: int) -> CacheShape:
        capacity = cache_capacity(context)
        return CacheShape(0 if self.shares_cache else 2, self.kv_heads, self.ring(capacity) or capacity, self.head_size)

    def scratch_per_token(self, hidden: int) -> int:
        own = ((8 + 2 * self.gated) * self.heads + 4 * self.kv_heads) * self.head_size + 16 * self.heads + 2 * hidden
        return own + (self.indexer.scratch_per_token() if self.indexer else 0)

    def tensors(self, hidden: int) -> Shapes:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        rows = {"attn_q": queries * (1 + self.gated), "attn_k": keys, "attn_v": keys}
        rows = {name: count for name, count in rows.items() if name[-1] in self.projects}
        shapes: Shapes = {f"{name}.weight": (count, hidden) for name, count in rows.items()}
        shapes["attn_output.weight"] = (hidden, queries)
        shapes |= {f"{name}.bias": (count,) for name, count in rows.items() if self.qkv_bias}
        shapes |= {f"attn_{part}_norm.weight": (self.head_size,) for part in self.projects[:2] if self.qk_norm}
        shapes |= {"attn_output.bias": (hidden,)} if self.output_bias else {}
        shapes |= self.indexer.tensors(hidden) if self.indexer else {}
        return shapes | ({"attn_sinks.weight": (self.heads,)} if self.sinks else {})


@dataclass(frozen=True)
class LatentAttention:
    heads: int
    query_rank: int
    rank: int
    key_size: int
    """Of a head, whose last `rotary` elements RoPE turns."""
    value_size: int
    rope: Rope
    rotary: int

    def ring(self, context: int) -> int:
        return 0

    def cache_shape(self, context: int) -> CacheShape:
        return CacheShape(1, 1, cache_capacity(context), self.rank + self.rotary)

    def scratch_per_token(self, hidden: int) -> int:
        each_head = 2 * (2 * self.rank + self.rotary + self.key_size + 2 * self.value_size) + 16
        return self.heads * each_head + 4 * self.query_rank + 2 * (self.rank + self.rotary + hidden) + 8

    def tensors(self, hidden: int) -> Shapes:
        shapes: Shapes = {
            "q_a": (self.query_rank, hidden),
            "q_a_norm": (self.query_rank,),
            "q_b": (self.heads * self.key_size, self.query_rank),
            "kv_a_mqa": (self.rank + self.rotary, hidden),
            "kv_a_norm": (self.rank,),
            "k_b": (self.heads, self.rank, self.key_size - self.rotary),
            "v_b": (self.heads, self.value_size, self.rank),
            "output": (hidden, self.heads * self.value_size),
        }
        return {f"attn_{name}.weight": shape for name, shape in shapes.items()}


@dataclass(frozen=True)
class DeltaNet:
    key_heads: int
    value_heads: int
    size: int
    taps: int
    is_grouped: bool = False
    """A key head's value heads lie side by side, and so do their betas and alphas, in one tensor."""
    sigmoid_gate: bool = False
    """In place of SiLU, for the output gate."""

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
        gates = {"ssm_ba": 2} if self.is_grouped else {"ssm_beta": 1, "ssm_alpha": 1}
        return {
            "attn_qkv.weight": (self.channels, hidden),
            "attn_gate.weight": (values, hidden),
            **{f"{name}.weight": (count * self.value_heads, hidden) for name, count in gates.items()},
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
    """One more expert of the same width, which every token takes."""
    gates_shared: bool = True
    fused: bool = False
    """Each expert's gate and up rows are in one tensor."""
    sigmoid: bool = False
    """Scores are sigmoids, with a bias that only chooses."""
    weight_scale: float = 1.0
    scales_each: bool = False
    """The file has a factor for each expert's result."""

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
            shapes |= {"ffn_gate_inp_shexp.weight": (hidden,)} if self.gates_shared else {}
        each_expert = {"exp_probs_b.bias": self.sigmoid, "ffn_down_exps.scale": self.scales_each}
        return shapes | {name: (self.experts,) for name, is_there in each_expert.items() if is_there}


@dataclass(frozen=True)
class Parallel:
    """A dense network and an MoE side by side, each between norms of its own."""

    dense: FeedForward
    moe: Moe

    def scratch_per_token(self, hidden: int) -> int:
        return 8 * hidden + 32 + max(6 * hidden, *(part.scratch_per_token(hidden) for part in (self.dense, self.moe)))

    def tensors(self, hidden: int) -> Shapes:
        norms = "ffn_gate_inp.scale", "pre_ffw_norm_2.weight", "post_ffw_norm_1.weight", "post_ffw_norm_2.weight"
        return self.dense.tensors(hidden) | self.moe.tensors(hidden) | dict.fromkeys(norms, (hidden,))


@dataclass(frozen=True)
class LayerEmbedding:
    """Lets a token's vector for this layer into the residual, through a gate."""

    width: int

    def scratch_per_token(self, hidden: int) -> int:
        return 6 * self.width + 4 * hidden + 8

    def tensors(self, hidden: int) -> Shapes:
        return {"inp_gate.weight": (self.width, hidden), "proj.weight": (hidden, self.width)}


Part = (
    Attention
    | LatentAttention
    | DeltaNet
    | FeedForward
    | Moe
    | Parallel
    | LayerEmbedding
    | StreamMixer
    | NgramEmbedding
)
