"""A model on the device: its blocks in order, and all that remembers the tokens so far."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import count, pairwise, zip_longest

import torch

from redkiln.engine.api.backend import mask_without
from redkiln.engine.backends.triton.assistant import Assistant
from redkiln.engine.backends.triton.blocks.attention import AttentionBlock
from redkiln.engine.backends.triton.blocks.base import Block, LayerWeights, Norms
from redkiln.engine.backends.triton.blocks.delta_net import DeltaNetBlock
from redkiln.engine.backends.triton.blocks.feed_forward import FeedForwardBlock
from redkiln.engine.backends.triton.blocks.kv_layer import KVLayer
from redkiln.engine.backends.triton.blocks.latent_attention import LatentAttentionBlock
from redkiln.engine.backends.triton.blocks.layer_embedding import LayerEmbeddingBlock, LayerEmbeddings
from redkiln.engine.backends.triton.blocks.moe import MoeBlock
from redkiln.engine.backends.triton.blocks.ngrams import NgramBlock
from redkiln.engine.backends.triton.blocks.parallel import ParallelBlock
from redkiln.engine.backends.triton.blocks.sparse_attention import SparseAttentionBlock
from redkiln.engine.backends.triton.blocks.stream_mixer import StreamMixerBlock
from redkiln.engine.backends.triton.draft_layer import DraftLayer
from redkiln.engine.backends.triton.expert_cache.cache import ExpertCache
from redkiln.engine.backends.triton.rotations import rotation_table
from redkiln.engine.backends.triton.stream_draft import StreamDraftLayer
from redkiln.engine.backends.triton.weights import WeightSource
from redkiln.engine.common.errors import EngineFailure
from redkiln.engine.memory.offload import Offload
from redkiln.engine.models.parts import (
    Attention,
    DeltaNet,
    FeedForward,
    LatentAttention,
    LayerEmbedding,
    Moe,
    Parallel,
    Part,
    Rope,
    cache_capacity,
)
from redkiln.engine.models.spec import ASSISTANT, AssistantSpec, ModelSpec, Stage, has_ngrams
from redkiln.engine.models.streams import NgramEmbedding, StreamMixer
from redkiln.kernels.core.launch import ceil_div
from redkiln.kernels.matmul.persistent import empty_queue, has_timed_out


class Transformer:
    def __init__(
        self, spec: ModelSpec, weights: WeightSource, context: int, kv_type: str = "f16", offload: Offload | None = None
    ) -> None:
        self.spec, self.device = spec, weights.device
        # No closure below may hold `self`: in a cycle, a closed model's VRAM would wait for the collector.
        self.capacity = capacity = cache_capacity(context)
        self.embedding = weights.matrix("token_embd.weight")
        self.head = self.embedding if spec.tied else weights.matrix("output.weight")
        no_norm = torch.ones(spec.hidden, device=self.device)
        self.output_norm = no_norm if spec.streams else weights.floats("output_norm.weight") * spec.logit_scale
        self.layer_embeddings = LayerEmbeddings(weights, spec.epsilon) if spec.layer_embedding_size else None
        sizes = spec.state_sizes()
        self.recurrent_state = torch.zeros(sum(sizes), dtype=torch.float32, device=self.device)
        """In one piece, so that a checkpoint is one copy."""
        states = iter(self.recurrent_state.split(sizes))
        attentions: list[KVLayer] = []
        moes: list[MoeBlock] = []
        scores = {one: torch.zeros(one.scores_shape(capacity), device=self.device) for one in set(spec.indexers)}

        @cache
        def rotations(rope: Rope, rotary: int) -> torch.Tensor:
            divisors = weights.floats("rope_freqs.weight") if rope.has_divisors else None
            return rotation_table(rope, rotary, capacity, divisors).to(weights.device)

        def layer_weights(index: int) -> LayerWeights:
            return LayerWeights(weights, f"blk.{index}.", spec.epsilon, capacity, kv_type, rotations)

        def moe(part: Moe, index: int, expert_cache: ExpertCache | None) -> MoeBlock:
            moes.append(MoeBlock(part, layer_weights(index), expert_cache, index))
            return moes[-1]

        def block(part: Part, index: int, expert_cache: ExpertCache | None) -> Block:
            own = layer_weights(index)
            match part:
                case Attention() if part.indexer:
                    attentions.append(sparse := SparseAttentionBlock(part, own, scores[part.indexer]))
                    return sparse
                case Attention():
                    alike = [one for one in attentions if one.window == part.window]
                    attentions.append(attention := AttentionBlock(part, own, alike[-1] if part.shares_cache else None))
                    return attention
                case LatentAttention():
                    attentions.append(latent := LatentAttentionBlock(part, own))
                    return latent
                case DeltaNet():
                    return DeltaNetBlock(part, own, next(states))
                case FeedForward():
                    return FeedForwardBlock(part, own)
                case Parallel():
                    return ParallelBlock(part, own, moe(part.moe, index, expert_cache))
                case LayerEmbedding():
                    return LayerEmbeddingBlock(own, index)
                case StreamMixer():
                    return StreamMixerBlock(part, own)
                case NgramEmbedding():
                    return NgramBlock(part, own, next(states))
                case _:
                    return moe(part, index, expert_cache)

        experts = max((part.experts for part in spec.moes), default=0)
        self.expert_cache = ExpertCache(offload, experts, self.device) if offload else None
        stages = [(index, stage) for index, layer in enumerate(spec.layers) for stage in layer]
        blocks = [block(stage.part, index, self.expert_cache) for index, stage in stages]
        if self.expert_cache:
            self.expert_cache.allocate()
        before = [layer_weights(index).floats(f"{one.norm}.weight") if one.norm else no_norm for index, one in stages]
        self.first_norm: torch.Tensor = before[0]
        following = zip(stages, [*before[1:], self.output_norm], strict=True)
        norms = [_norms_after(stage, layer_weights(index), norm) for (index, stage), norm in following]
        self.stages = list(zip(blocks, _with_routers(blocks, norms), strict=True))
        if spec.last_mixer:
            last = StreamMixerBlock(spec.last_mixer, replace(layer_weights(0), prefix=""))
            self.stages.append((last, Norms(None, no_norm)))
        self.attentions, self.moes = attentions, list(moes)
        self.ngrams = next((block for block in blocks if isinstance(block, NgramBlock)), None)
        later_layers = [index for index, stage in stages if isinstance(stage.part, Moe | Parallel)][1:]
        mixers = {later: mixer for mixer, later in pairwise(blocks) if isinstance(mixer, StreamMixerBlock)}
        for (earlier, later), index in zip(pairwise(moes), later_layers, strict=True):
            if not has_ngrams(spec.layers[index]):
                earlier.guess_for(later, mixers.get(later))
        self.length = torch.zeros(1, dtype=torch.int32, device=self.device)
        self.draft_layer: DraftLayer | StreamDraftLayer | Assistant | None = None
        if spec.assistant:
            whole = LayerWeights(weights, ASSISTANT, spec.epsilon, capacity, kv_type, rotations)
            network = _assistant_network(spec.assistant, whole, attentions)
            inputs = self.embedding, spec.embedding_scale, self.output_norm, self.length
            self.draft_layer = Assistant(spec.assistant, whole, network, inputs, next(states))
        if spec.draft:
            index, shared = len(spec.layers), (self.embedding, self.head, self.output_norm)
            blocks = [block(stage.part, index, None) for stage in spec.draft.layer]
            if spec.draft.last_mixer:
                blocks.append(block(spec.draft.last_mixer, index, None))
                self.draft_layer = StreamDraftLayer(layer_weights(index), blocks, shared, next(states))
            else:
                self.draft_layer = DraftLayer(spec.draft, layer_weights(index), blocks, shared, next(states))

        self.queue = empty_queue(self.device)
        # One more than the cache holds: the sampler writes the token that comes next.
        self.history = torch.zeros(self.capacity + 1, dtype=torch.int32, device=self.device)
        self.vocabulary_mask = torch.full((ceil_div(spec.vocabulary, 32),), -1, dtype=torch.int32, device=self.device)
        self.allowed_tokens = self.vocabulary_mask.clone()
        """What the samplers read: that mask, less what a constraint rules out."""

    def suppress(self, tokens: list[int]) -> None:
        self.vocabulary_mask.copy_(torch.from_numpy(mask_without(tokens, self.spec.vocabulary)))

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()  # and not a checkpoint's copy beside it

    def check_queue(self) -> None:
        if has_timed_out(self.queue):
            self.queue.zero_()
            cause = "The persistent kernel waited too long for its own results, and was stopped."
            raise EngineFailure(cause, "Use --set persistent_kernel=off.")

    @property
    def ring_slack(self) -> int:
        """How far the cache can be written past a position before that position's window is lost."""
        return min((block.ring - block.window for block in self.attentions if block.ring), default=self.capacity)


def _assistant_network(
    spec: AssistantSpec, weights: LayerWeights, attentions: list[KVLayer]
) -> tuple[torch.Tensor, list[tuple[Block, Norms]]]:
    """Its first norm and its stages. Its attention blocks join `attentions`, whose caches they read."""
    owners = {bool(block.window): block for block in attentions}
    ahead = replace(weights, epsilon=spec.epsilon, rotations=lambda *rope: weights.rotations(*rope)[1:])
    stages = [
        (stage, replace(ahead, prefix=f"{ASSISTANT}{index}."))
        for index, layer in enumerate(spec.layers)
        for stage in layer
    ]
    first, *following = (own.floats(f"{stage.norm}.weight") for stage, own in stages)
    network: list[tuple[Block, Norms]] = []
    for (stage, own), norm in zip(stages, [*following, weights.floats("output_norm.weight")], strict=True):
        if isinstance(stage.part, Attention):
            attentions.append(attention := AttentionBlock(stage.part, own, owners[bool(stage.part.window)]))
            network.append((attention, _norms_after(stage, own, norm)))
        else:
            assert isinstance(stage.part, FeedForward)
            network.append((FeedForwardBlock(stage.part, own), _norms_after(stage, own, norm)))
    return first, network


def _with_routers(blocks: list[Block], norms: list[Norms]) -> Iterator[Norms]:
    places = count()
    for block, own, following in zip_longest(blocks, norms, blocks[1:]):
        adds_residual = isinstance(block, KVLayer | DeltaNetBlock) and own.own is None
        if adds_residual and isinstance(following, MoeBlock):
            own = own._replace(routers=following.hand_over_routers(next(places)))
        yield own


def _norms_after(stage: Stage, weights: LayerWeights, next_norm: torch.Tensor) -> Norms:
    own = weights.floats(f"{stage.norm_after}.weight", bool(stage.norm_after))
    scale = weights.floats("layer_output_scale.weight", stage.scales_residual)
    return Norms(own if scale is None else own * scale, next_norm, scale)
