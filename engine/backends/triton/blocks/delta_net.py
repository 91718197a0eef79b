"""Gated DeltaNet, and its recurrent state."""

import torch
import triton.language as tl

from redkiln.engine.backends.triton.blocks.base import Chunk, LayerWeights, Norms, Step, Update, flops_of
from redkiln.engine.backends.triton.weights import Half
from redkiln.engine.models.parts import DeltaNet
from redkiln.kernels.core.launch import ceil_div
from redkiln.kernels.delta_net.decode import DeltaLayer, delta_constants, delta_step
from redkiln.kernels.delta_net.prefill import BLOCK, DeltaScratch, delta_chunk
from redkiln.kernels.elementwise.rows import Rows


class DeltaNetBlock:
    def __init__(self, spec: DeltaNet, weights: LayerWeights, state: torch.Tensor) -> None:
        """`state` is its `state_size` floats of the model's."""
        self._spec, self._width = spec, spec.value_heads * spec.size
        self._place = slice(start := int(state.storage_offset()), start + len(state))
        in_turn = [("ssm_ba", Half(index, spec.value_heads // spec.key_heads)) for index in (0, 1)]
        gates = in_turn if spec.is_grouped else [("ssm_beta", None), ("ssm_alpha", None)]
        self._inputs = weights.matrix("attn_qkv"), weights.matrix("attn_gate"), *(weights.matrix(*one) for one in gates)
        self._output = weights.matrix("ssm_out")
        self.layer = DeltaLayer(
            state[: self._width * spec.size].view(spec.value_heads, spec.size, spec.size),
            state[self._width * spec.size :].view(spec.taps, spec.channels),
            weights.floats("ssm_conv1d.weight").view(spec.channels, spec.taps).T.contiguous(),
            weights.floats("ssm_a"),
            weights.floats("ssm_dt.bias"),
            weights.floats("ssm_norm.weight"),
            *delta_constants(spec.key_heads, spec.value_heads, spec.size, spec.taps, weights.epsilon),
        )._replace(GROUPED=tl.constexpr(spec.is_grouped), SIGMOID_GATE=tl.constexpr(spec.sigmoid_gate))

    @property
    def flops_per_token(self) -> int:
        return flops_of(*self._inputs, self._output)

    def decode(self, step: Step, norms: Norms) -> None:
        projected, read = step.project(self._inputs, step.preset.matvec_qkv), step.activation("attended", self._width)
        read = read._replace(HEAD=self.layer.SIZE, HEAD_EPSILON=self.layer.EPSILON)
        snapshots = () if step.snapshots is None else tuple(step.snapshots[:, self._place])
        step.run(delta_step, read, projected, self.layer, step.length, step.preset.delta_step, snapshots)
        step.finish(self._output, read, norms, step.preset.matvec_attention_output)

    def prefill(self, chunk: Chunk, normed: Rows) -> list[Update]:
        arena, heads, whole_blocks = chunk.arena, self._spec.value_heads, ceil_div(chunk.count, BLOCK) * BLOCK
        projected, read = chunk.multiply(self._inputs, normed), arena.take(chunk.count, self._width, kind=torch.float32)
        mark, scratch = (
            arena.used,
            DeltaScratch(
                arena.take(whole_blocks, self._spec.channels),
                arena.take(whole_blocks, heads, kind=torch.float32),
                arena.take(whole_blocks, heads, BLOCK, kind=torch.float32),
                arena.take(whole_blocks, heads, BLOCK, kind=torch.float32),
                arena.take(whole_blocks, self._width, kind=torch.float32),
            ),
        )
        chunk.run(
            delta_chunk, read, projected, self.layer, chunk.length, chunk.filled, scratch, chunk.preset.delta_chunk
        )
        arena.used = mark
        return [Update(chunk.multiply([self._output], chunk.rescaled(read)))]
