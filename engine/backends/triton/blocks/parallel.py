"""A dense feed-forward network and an MoE side by side, each between norms of its own."""

import torch

from redkiln.engine.backends.triton.blocks.base import Chunk, LayerWeights, Norms, Step, Update
from redkiln.engine.backends.triton.blocks.feed_forward import FeedForwardBlock
from redkiln.engine.backends.triton.blocks.moe import MoeBlock
from redkiln.engine.models.parts import Parallel
from redkiln.kernels.elementwise.activation import norm_quantise
from redkiln.kernels.elementwise.rows import Rows, add_norm_rows, norm_rows
from redkiln.kernels.matmul.matvec import project


class ParallelBlock:
    def __init__(self, spec: Parallel, weights: LayerWeights, moe: MoeBlock) -> None:
        self._dense, self._moe, self._epsilon = FeedForwardBlock(spec.dense, weights), moe, weights.epsilon
        scale = weights.floats("ffn_gate_inp.scale")
        self._before = weights.floats("pre_ffw_norm_2.weight"), scale * len(scale) ** -0.5
        """For the experts, and for their router."""
        self._after = weights.floats("post_ffw_norm_1.weight"), weights.floats("post_ffw_norm_2.weight")

    @property
    def flops_per_token(self) -> int:
        return max(self._dense.flops_per_token, self._moe.flops_per_token)

    def decode(self, step: Step, norms: Norms) -> None:
        preset, hidden = step.preset, step.residual.shape[1]
        inputs = [step.activation(role, hidden) for role in ("for experts", "for the router")]
        for normed, weight in zip(inputs, self._before, strict=True):
            step.run(norm_quantise, normed, step.residual, weight, preset.quantise)
        dense, routed = step.tensor("update", hidden), step.tensor("routed", hidden)
        step.run(project, dense, (self._dense.down,), self._dense.gated(step), None, preset.matvec_qkv)
        self._moe.decode_into(routed, None, step, *inputs)
        step.add_normed((dense, routed), norms, self._after)

    def prefill(self, chunk: Chunk, normed: Rows) -> list[Update]:
        arena, tile, shape = chunk.arena, chunk.preset.rowwise, chunk.residual.shape
        for_experts, for_router, dense, routed = (arena.rows(*shape) for _ in range(4))
        for rows, weight in zip((for_experts, for_router), self._before, strict=True):
            chunk.run(add_norm_rows, rows, chunk.residual, None, weight, self._epsilon, tile)
        mark = arena.used
        chunk.run(norm_rows, dense, self._dense.prefill(chunk, normed)[0].rows, self._after[0], self._epsilon, tile)
        arena.used = mark
        (update,) = self._moe.prefill(chunk, for_experts, for_router)
        chunk.run(norm_rows, routed, update.rows, self._after[1], self._epsilon, tile)
        arena.used = mark
        total = arena.take(*shape, kind=torch.float32).zero_()
        for rows in (dense, routed):
            assert rows.scales is not None
            total.addcmul_(rows.scaled, rows.scales[:, None])
        return [Update(chunk.rescaled(total))]
