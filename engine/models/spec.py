"""A model's structure, as an architecture's file describes it."""

import math
from dataclasses import dataclass

from redkiln.engine.models.parts import (
    Attention,
    DeltaNet,
    Indexer,
    LatentAttention,
    LayerEmbedding,
    Moe,
    Parallel,
    Part,
    Shapes,
    cache_capacity,
)
from redkiln.engine.models.streams import NGRAM_TABLE, NgramEmbedding, StreamMixer

MERGED_TENSORS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
}
"""A file may hold these in place of their parts, whose rows then follow one another."""
SHORT_CHUNK = 64
"""Up to so many tokens, the weights set a chunk's pace, and its products and its attention are split over programs."""
SPLIT_FLOATS = 2**22
"""The scratch in which their parts wait."""
ASSISTANT = "assistant."
"""Starts the names of an assistant's tensors."""
_SCRATCH_PADDING = 2**16
"""For aligning each buffer, and for those that do not grow with the chunk."""


@dataclass(frozen=True)
class Stage:
    """A part that adds to the residual, with the names of the norms before it and, perhaps, after it."""

    part: Part
    norm: str | None
    norm_after: str | None = None
    scales_residual: bool = False
    """Whether the file has a factor for the sum."""

    def tensors(self, hidden: int) -> Shapes:
        norms: Shapes = {f"{name}.weight": (hidden,) for name in (self.norm, self.norm_after) if name}
        return self.part.tensors(hidden) | norms | ({"layer_output_scale.weight": (1,)} if self.scales_residual else {})


Layer = tuple[Stage, ...]


def has_ngrams(layer: Layer) -> bool:
    return any(isinstance(stage.part, NgramEmbedding) for stage in layer)


@dataclass(frozen=True)
class DraftSpec:
    """A layer after the last, for multi-token prediction. What it lacks of its own, it takes from the model."""

    layer: Layer
    own: frozenset[str]
    """Of `embed_tokens`, `shared_head_head` and `shared_head_norm`."""
    last_mixer: StreamMixer | None = None

    def tensors(self, hidden: int, vocabulary: int) -> Shapes:
        streams = self.last_mixer.streams if self.last_mixer else 1
        shapes: Shapes = {"eh_proj": (hidden, 2 * hidden), "enorm": (hidden,), "hnorm": (streams * hidden,)}
        shapes |= {name: (hidden,) if name.endswith("norm") else (vocabulary, hidden) for name in self.own}
        own = {f"nextn.{name}.weight": shape for name, shape in shapes.items()}
        own |= self.last_mixer.tensors(hidden) if self.last_mixer else {}
        return own | {name: shape for stage in self.layer for name, shape in stage.tensors(hidden).items()}


@dataclass(frozen=True)
class AssistantSpec:
    """A narrow network that drafts from the model's hidden state, and attends to the model's KV cache."""

    hidden: int
    epsilon: float
    layers: tuple[Layer, ...]

    def tensors(self, model_hidden: int, vocabulary: int) -> Shapes:
        shapes: Shapes = {"token_embd.weight": (vocabulary, self.hidden), "output_norm.weight": (self.hidden,)}
        shapes["nextn.pre_projection.weight"] = self.hidden, 2 * model_hidden
        shapes["nextn.post_projection.weight"] = model_hidden, self.hidden
        for index, layer in enumerate(self.layers):
            shapes |= {f"{index}.{name}": one for stage in layer for name, one in stage.tensors(self.hidden).items()}
        return {ASSISTANT + name: shape for name, shape in shapes.items()}


@dataclass(frozen=True)
class ModelSpec:
    hidden: int
    vocabulary: int
    epsilon: float
    tied: bool
    layers: tuple[Layer, ...]
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    layer_embedding_size: int = 0
    """A token's per-layer embeddings, all together."""
    unused: frozenset[str] = frozenset()
    """Tensors that a file may hold, and that nothing reads."""
    draft: DraftSpec | None = None
    assistant: AssistantSpec | None = None
    last_mixer: StreamMixer | None = None
    """With hyper-connections, it takes the place of the output's norm."""

    @property
    def streams(self) -> int:
        return self.last_mixer.streams if self.last_mixer else 0

    @property
    def ngrams(self) -> NgramEmbedding | None:
        return next((part for part in self.parts if isinstance(part, NgramEmbedding)), None)

    @property
    def indexers(self) -> list[Indexer]:
        return [part.indexer for part in self.parts if isinstance(part, Attention) and part.indexer]

    @property
    def parts(self) -> list[Part]:
        layers = (*self.layers, self.draft.layer) if self.draft else self.layers
        return [stage.part for layer in layers for stage in layer]

    @property
    def attentions(self) -> list[Attention | LatentAttention]:
        return [part for part in self.parts if isinstance(part, Attention | LatentAttention)]

    @property
    def moes(self) -> list[Moe]:
        parts = (part.moe if isinstance(part, Parallel) else part for part in self.parts)
        return [part for part in parts if isinstance(part, Moe)]

    def cache_bytes(self, context: int, bytes_per_value: float) -> int:
        values = sum(math.prod(attention.cache_shape(context)) for attention in self.attentions)
        return int(bytes_per_value * values) + sum(indexer.cache_bytes(context) for indexer in self.indexers)

    def state_sizes(self) -> list[int]:
        """In floats: each recurrent layer's state, and the hidden state that a draft layer carries on."""
        sizes = [part.state_size for part in self.parts if isinstance(part, DeltaNet | NgramEmbedding)]
        return sizes + [self.hidden * (self.streams or 1)] * bool(self.draft or self.assistant)

    def context_scratch_bytes(self, context: int) -> int:
        """RoPE's tables, and an indexer's scores."""
        scores = sum(math.prod(indexer.scores_shape(context)) for indexer in set(self.indexers))
        tables = {(attention.rope, attention.rotary) for attention in self.attentions}
        return 4 * (cache_capacity(context) * sum(rotary for _, rotary in tables) + scores)

    def scratch_bytes(self, chunk: int, dequantises: bool) -> int:
        """Prefill's one allocation, which the parts use in turn. The vendor's GEMM `dequantises` a matrix into it."""
        hidden, parts = self.hidden, set(self.parts)
        per_token = (
            8 * hidden + 32 + max(part.scratch_per_token(hidden) for part in parts) + 12 * hidden * bool(self.draft)
        )
        matrices = [math.prod(shape) for part in parts for shape in part.tensors(hidden).values() if len(shape) == 2]
        per_token += 9 * self.layer_embedding_size + 4 * self.streams * (hidden + 1)
        largest = max(*matrices, hidden * self.layer_embedding_size, 2 * hidden**2 * bool(self.draft))
        long = (chunk + -chunk % 32) * per_token + 2 * largest * dequantises
        return max(long, SHORT_CHUNK * per_token + 4 * SPLIT_FLOATS) + _SCRATCH_PADDING

    def tensors(self) -> Shapes:
        table = (self.vocabulary, self.hidden)
        shapes: Shapes = {"token_embd.weight": table}
        shapes |= self.last_mixer.tensors(self.hidden) if self.last_mixer else {"output_norm.weight": (self.hidden,)}
        shapes |= {NGRAM_TABLE: ngrams.table_shape} if (ngrams := self.ngrams) else {}
        shapes |= {} if self.tied else {"output.weight": table}
        if divided := [one for one in self.attentions if one.rope.has_divisors]:
            shapes["rope_freqs.weight"] = (divided[0].rotary // 2,)
        if size := self.layer_embedding_size:
            shapes["per_layer_token_embd.weight"] = self.vocabulary, size
            shapes["per_layer_model_proj.weight"] = size, self.hidden
            shapes["per_layer_proj_norm.weight"] = (
                next(one for one in self.parts if isinstance(one, LayerEmbedding)).width,
            )
        drafting = self.draft.tensors(self.hidden, self.vocabulary) if self.draft else {}
        shapes |= {f"blk.{len(self.layers)}.{name}": shape for name, shape in drafting.items()}
        shapes |= self.assistant.tensors(self.hidden, self.vocabulary) if self.assistant else {}
        return shapes | {
            f"blk.{index}.{name}": shape
            for index, layer in enumerate(self.layers)
            for stage in layer
            for name, shape in stage.tensors(self.hidden).items()
        }
