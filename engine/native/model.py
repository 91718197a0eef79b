"""A model on the device: its blocks in order, and all that remembers the tokens so far."""

from functools import cache

import numpy as np
import torch

from redkiln.engine.errors import EngineFailure
from redkiln.engine.memory.offload import Offload
from redkiln.engine.native.blocks.attention import AttentionBlock
from redkiln.engine.native.blocks.base import Block, Materials, Norms
from redkiln.engine.native.blocks.delta_net import DeltaNetBlock, state_size
from redkiln.engine.native.blocks.feed_forward import FeedForwardBlock
from redkiln.engine.native.blocks.mixture import MixtureBlock
from redkiln.engine.native.draft_layer import DraftLayer
from redkiln.engine.native.rotations import rotation_table
from redkiln.engine.native.spec import Attention, DeltaNet, FeedForward, Mixture, ModelSpec, Part, Rope
from redkiln.engine.native.tiers.tiers import Tiers
from redkiln.engine.native.weights import WeightSource
from redkiln.kernels.launch import ceil_div
from redkiln.kernels.persistent import empty_queue, has_timed_out

# Triton compiles a kernel anew for a length that is no multiple of 16.
_CAPACITY_STEP = 16


class Model:
    def __init__(
        self, spec: ModelSpec, weights: WeightSource, context: int, kv_type: str = "f16", offload: Offload | None = None
    ) -> None:
        self.spec, self.device = spec, weights.device
        # No closure below may hold `self`: in a cycle, a closed model's VRAM would wait for the collector.
        self.capacity = capacity = ceil_div(context, _CAPACITY_STEP) * _CAPACITY_STEP
        self.embedding = weights.matrix("token_embd.weight")
        self.head = self.embedding if spec.tied else weights.matrix("output.weight")
        self.output_norm = weights.floats("output_norm.weight")
        divisors = weights.floats("rope_freqs.weight") if spec.has_rope_divisors else None
        sizes = [state_size(part) for part in spec.parts if isinstance(part, DeltaNet)]
        sizes += [spec.hidden] if spec.draft else []
        self.recurrent_state = torch.zeros(sum(sizes), dtype=torch.float32, device=self.device)
        """In one piece, so that a checkpoint is one copy."""
        states = iter(self.recurrent_state.split(sizes))

        @cache
        def rotations(rope: Rope, rotary: int) -> torch.Tensor:
            return rotation_table(rope, rotary, capacity, divisors).to(weights.device)

        def materials(index: int) -> Materials:
            return Materials(
                weights,
                f"blk.{index}.",
                spec.epsilon,
                capacity,
                kv_type,
                lambda one: rotations(one.rope, one.rotary),
            )

        def block(part: Part, index: int, tiers: Tiers | None) -> Block:
            match part:
                case Attention():
                    return AttentionBlock(part, materials(index))
                case DeltaNet():
                    return DeltaNetBlock(part, materials(index), next(states))
                case FeedForward():
                    return FeedForwardBlock(part, materials(index))
                case _:
                    return MixtureBlock(part, materials(index), tiers)

        experts = max((part.experts for part in spec.parts if isinstance(part, Mixture)), default=0)
        self.tiers = Tiers(offload, experts, self.device) if offload else None
        stages = [(index, stage) for index, layer in enumerate(spec.layers) for stage in layer]
        blocks = [block(stage.part, index, self.tiers) for index, stage in stages]
        norms = [materials(index).floats(f"{stage.norm}.weight") for index, stage in stages]
        own_norms = [materials(index).floats(f"{one.norm_after}.weight", bool(one.norm_after)) for index, one in stages]
        self.first_norm: torch.Tensor = norms[0]
        self.stages = list(zip(blocks, map(Norms, own_norms, [*norms[1:], self.output_norm]), strict=True))
        self.attentions = [block for block in blocks if isinstance(block, AttentionBlock)]
        self.mixtures = [block for block in blocks if isinstance(block, MixtureBlock)]
        self.draft_layer = None
        if spec.draft:
            index, shared = len(spec.layers), (self.embedding, self.head, self.output_norm)
            blocks = [block(stage.part, index, None) for stage in spec.draft.layer]
            self.draft_layer = DraftLayer(spec.draft, materials(index), blocks, shared, next(states))
            self.attentions.append(self.draft_layer.attention)

        self.queue = empty_queue(self.device)
        # One more than the cache holds: the sampler writes the token that comes next.
        self.history = torch.zeros(self.capacity + 1, dtype=torch.int32, device=self.device)
        self.length = torch.zeros(1, dtype=torch.int32, device=self.device)
        self.allowed_tokens = torch.full((ceil_div(spec.vocabulary, 32),), -1, dtype=torch.int32, device=self.device)

    def ban(self, tokens: list[int]) -> None:
        """From now on no sampler draws these."""
        allowed = np.ones(32 * len(self.allowed_tokens), bool)
        allowed[tokens] = False
        self.allowed_tokens.copy_(torch.from_numpy(np.packbits(allowed, bitorder="little").view(np.int32)))

    def check_queue(self) -> None:
        if has_timed_out(self.queue):
            self.queue.zero_()
            cause = "The persistent kernel waited too long for its own results, and was stopped."
            raise EngineFailure(cause, "Use --set persistent_kernel=off.")

    @property
    def ring_slack(self) -> int:
        """How far the cache can be written past a position before that position's window is lost."""
        return min((block.ring - block.window for block in self.attentions if block.ring), default=self.capacity)
