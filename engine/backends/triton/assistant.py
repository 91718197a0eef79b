"""Gemma 4's assistant. It has no cache of its own: every guess attends to the model's, from the same position."""

import torch
from torch.nn.functional import rms_norm

from redkiln.engine.backends.triton.blocks.base import Block, Chunk, LayerWeights, Norms, Step
from redkiln.engine.models.spec import AssistantSpec
from redkiln.kernels.elementwise.activation import empty_activation, norm_quantise
from redkiln.kernels.formats.matrix import Matrix
from redkiln.kernels.matmul.dequantise import embed
from redkiln.kernels.matmul.matvec import project


class Assistant:
    def __init__(
        self,
        spec: AssistantSpec,
        weights: LayerWeights,
        network: tuple[torch.Tensor, list[tuple[Block, Norms]]],
        shared: tuple[Matrix, float, torch.Tensor, torch.Tensor],
        state: torch.Tensor,
    ) -> None:
        """`network` is its first norm and stages. `shared` is the model's embedding, scale, last norm and length."""
        self._spec, self.state, self._epsilon = spec, state, weights.epsilon
        self._first_norm, self._stages = network
        self._embedding, self._embedding_scale, self._output_norm, self._length = shared
        self._head = weights.matrix("token_embd")
        self._into, self._out_of = (weights.matrix(f"nextn.{name}_projection") for name in ("pre", "post"))

    def follow_chunk(self, chunk: Chunk, history: torch.Tensor, length: torch.Tensor, residual: torch.Tensor) -> None:
        self.state.copy_(self._normed(chunk.last_rows(residual, 1)[0]))

    def follow_step(
        self, step: Step, history: torch.Tensor, residual: torch.Tensor, snapshots: torch.Tensor | None
    ) -> None:
        hidden = self._normed(residual)
        if snapshots is not None:
            snapshots[:, -len(self.state) :] = hidden[:-1]
        self.state.copy_(hidden[-1])

    def guess(self, step: Step, history: torch.Tensor, hidden: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """The logits after the token at `step.length`. Return the state that the next guess takes for `hidden`."""
        preset, joined = step.preset, step.activation("joined", 2 * hidden.shape[1])
        own = step.buffer("assistant", lambda: self._narrow(step))
        # Attention reads up to its own position, which is one past the cache's end. The RoPE table makes up for this.
        torch.clamp(self._length - 1, min=0, out=own.length)
        step.run(embed, step.residual, self._embedding, history, step.length, preset.dequantise, self._embedding_scale)
        step.run(norm_quantise, joined, torch.cat([step.residual, hidden], 1), None, preset.quantise)
        own.residual.zero_()
        own.finish(self._into, joined, Norms(None, self._first_norm), preset.matvec_attention_output)
        for block, norms in self._stages:
            block.decode(own, norms)
        step.run(project, logits, (self._head,), own.normed, own.epsilon, preset.matvec_head)
        return own.project((self._out_of,), preset.matvec_qkv)

    def _narrow(self, step: Step) -> Step:
        width, device = self._spec.hidden, step.residual.device
        buffers = step.length.clone(), step.residual.new_zeros((1, width)), empty_activation(1, width, device)
        return Step(step.run, step.preset, self._spec.epsilon, *buffers, step.queue)

    def _normed(self, residual: torch.Tensor) -> torch.Tensor:
        return rms_norm(residual, self._output_norm.shape, self._output_norm, self._epsilon)
