"""A model on the device: its blocks in order, and all that remembers the tokens so far."""

from functools import cache

import torch

from redkiln.engine.native.blocks.attention import AttentionBlock
from redkiln.engine.native.blocks.base import Block, Materials, Norms
from redkiln.engine.native.blocks.delta_net import DeltaNetBlock, state_size
from redkiln.engine.native.blocks.feed_forward import FeedForwardBlock
from redkiln.engine.native.blocks.mixture import MixtureBlock
from redkiln.engine.native.rotations import rotation_table
from redkiln.engine.native.spec import Attention, DeltaNet, FeedForward, ModelSpec, Rope
from redkiln.engine.native.weights import WeightSource
from redkiln.kernels.launch import ceil_div

# Triton compiles a kernel anew for a length that is no multiple of 16.
_CAPACITY_STEP = 16


class Model:
    def __init__(self, spec: ModelSpec, weights: WeightSource, context: int, kv_type: str = "f16") -> None:
        self.spec, self.device = spec, weights.device
        self.capacity = ceil_div(context, _CAPACITY_STEP) * _CAPACITY_STEP
        self.embedding = weights.matrix("token_embd.weight")
        self.head = self.embedding if spec.tied else weights.matrix("output.weight")
        self.output_norm = weights.floats("output_norm.weight")
        divisors = weights.floats("rope_freqs.weight") if spec.has_rope_divisors else None
        sizes = [state_size(part) for part in spec.parts if isinstance(part, DeltaNet)]
        self.recurrent_state = torch.zeros(sum(sizes), dtype=torch.float32, device=self.device)
        """In one piece, so that a checkpoint is one copy."""
        states = iter(self.recurrent_state.split(sizes))

        @cache
        def rotations(rope: Rope, rotary: int) -> torch.Tensor:
            return rotation_table(rope, rotary, self.capacity, divisors).to(self.device)

        blocks: list[Block] = []
        norms, own_norms = [], []
        for index, layer in enumerate(spec.layers):
            materials = Materials(
                weights,
                f"blk.{index}.",
                spec.epsilon,
                self.capacity,
                kv_type,
                lambda part: rotations(part.rope, part.rotary),
            )
            for stage in layer:
                norms.append(materials.floats(f"{stage.norm}.weight"))
                own_norms.append(materials.floats(f"{stage.norm_after}.weight", stage.norm_after is not None))
                match part := stage.part:
                    case Attention():
                        blocks.append(AttentionBlock(part, materials))
                    case DeltaNet():
                        blocks.append(DeltaNetBlock(part, materials, next(states)))
                    case FeedForward():
                        blocks.append(FeedForwardBlock(part, materials))
                    case _:
                        blocks.append(MixtureBlock(part, materials))
        self.first_norm: torch.Tensor = norms[0]
        self.stages = list(zip(blocks, map(Norms, own_norms, [*norms[1:], self.output_norm]), strict=True))
        self.attentions = [block for block in blocks if isinstance(block, AttentionBlock)]
        self.mixtures = [block for block in blocks if isinstance(block, MixtureBlock)]

        # One more than the cache holds: the sampler writes the token that comes next.
        self.history = torch.zeros(self.capacity + 1, dtype=torch.int32, device=self.device)
        self.length = torch.zeros(1, dtype=torch.int32, device=self.device)

    @property
    def ring_slack(self) -> int:
        """How far the cache can be written past a position before that position's window is lost."""
        return min((block.ring - block.window for block in self.attentions if block.ring), default=self.capacity)
