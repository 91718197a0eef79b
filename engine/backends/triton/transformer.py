"""A model on the device: its blocks in order, and all that remembers the tokens so far."""

from functools import cache

import torch

from redkiln.engine.api.backend import mask_without
from redkiln.engine.backends.triton.blocks.attention import AttentionBlock
from redkiln.engine.backends.triton.blocks.base import Block, LayerWeights, Norms
from redkiln.engine.backends.triton.blocks.delta_net import DeltaNetBlock
from redkiln.engine.backends.triton.blocks.feed_forward import FeedForwardBlock
from redkiln.engine.backends.triton.blocks.moe import MoeBlock
from redkiln.engine.backends.triton.draft_layer import DraftLayer
from redkiln.engine.backends.triton.expert_cache.cache import ExpertCache
from redkiln.engine.backends.triton.rotations import rotation_table
from redkiln.engine.backends.triton.weights import WeightSource
from redkiln.engine.common.errors import EngineFailure
from redkiln.engine.memory.offload import Offload
from redkiln.engine.models.spec import Attention, DeltaNet, FeedForward, ModelSpec, Moe, Part, Rope, cache_capacity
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
        self.output_norm = weights.floats("output_norm.weight")
        divisors = weights.floats("rope_freqs.weight") if spec.has_rope_divisors else None
        sizes = spec.state_sizes()
        self.recurrent_state = torch.zeros(sum(sizes), dtype=torch.float32, device=self.device)
        """In one piece, so that a checkpoint is one copy."""
        states = iter(self.recurrent_state.split(sizes))

        @cache
        def rotations(rope: Rope, rotary: int) -> torch.Tensor:
            return rotation_table(rope, rotary, capacity, divisors).to(weights.device)

        def layer_weights(index: int) -> LayerWeights:
            return LayerWeights(
                weights,
                f"blk.{index}.",
                spec.epsilon,
                capacity,
                kv_type,
                lambda one: rotations(one.rope, one.rotary),
            )

        def block(part: Part, index: int, expert_cache: ExpertCache | None) -> Block:
            match part:
                case Attention():
                    return AttentionBlock(part, layer_weights(index))
                case DeltaNet():
                    return DeltaNetBlock(part, layer_weights(index), next(states))
                case FeedForward():
                    return FeedForwardBlock(part, layer_weights(index))
                case _:
                    return MoeBlock(part, layer_weights(index), expert_cache)

        experts = max((part.experts for part in spec.parts if isinstance(part, Moe)), default=0)
        self.expert_cache = ExpertCache(offload, experts, self.device) if offload else None
        stages = [(index, stage) for index, layer in enumerate(spec.layers) for stage in layer]
        blocks = [block(stage.part, index, self.expert_cache) for index, stage in stages]
        norms = [layer_weights(index).floats(f"{stage.norm}.weight") for index, stage in stages]
        own_norms = [
            layer_weights(index).floats(f"{one.norm_after}.weight", bool(one.norm_after)) for index, one in stages
        ]
        self.first_norm: torch.Tensor = norms[0]
        self.stages = list(zip(blocks, map(Norms, own_norms, [*norms[1:], self.output_norm]), strict=True))
        self.attentions = [block for block in blocks if isinstance(block, AttentionBlock)]
        self.moes = [block for block in blocks if isinstance(block, MoeBlock)]
        self.draft_layer = None
        if spec.draft:
            index, shared = len(spec.layers), (self.embedding, self.head, self.output_norm)
            blocks = [block(stage.part, index, None) for stage in spec.draft.layer]
            self.draft_layer = DraftLayer(spec.draft, layer_weights(index), blocks, shared, next(states))
            self.attentions.append(self.draft_layer.attention)

        self.queue = empty_queue(self.device)
        # One more than the cache holds: the sampler writes the token that comes next.
        self.history = torch.zeros(self.capacity + 1, dtype=torch.int32, device=self.device)
        self.length = torch.zeros(1, dtype=torch.int32, device=self.device)
        self.vocabulary_mask = torch.full((ceil_div(spec.vocabulary, 32),), -1, dtype=torch.int32, device=self.device)
        self.allowed_tokens = self.vocabulary_mask.clone()
        """What the samplers read: that mask, less what a constraint rules out."""

    def suppress(self, tokens: list[int]) -> None:
        self.vocabulary_mask.copy_(torch.from_numpy(mask_without(tokens, self.spec.vocabulary)))

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def check_queue(self) -> None:
        if has_timed_out(self.queue):
            self.queue.zero_()
            cause = "The persistent kernel waited too long for its own results, and was stopped."
            raise EngineFailure(cause, "Use --set persistent_kernel=off.")

    @property
    def ring_slack(self) -> int:
        """How far the cache can be written past a position before that position's window is lost."""
        return min((block.ring - block.window for block in self.attentions if block.ring), default=self.capacity)
