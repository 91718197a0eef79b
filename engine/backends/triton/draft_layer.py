"""A model's own draft layer (MTP).

At each position it takes that token and the model's hidden state for the one before, and guesses the one after. It
follows every token that the model runs, so that its attention has a cache to draft from.
"""

import torch
from torch.nn.functional import rms_norm

from redkiln.engine.backends.triton.blocks.attention import AttentionBlock
from redkiln.engine.backends.triton.blocks.base import Block, Chunk, LayerWeights, Norms, Step
from redkiln.engine.models.spec import DraftSpec
from redkiln.kernels.elementwise.activation import norm_quantise
from redkiln.kernels.elementwise.rows import add_norm_rows
from redkiln.kernels.formats.matrix import Matrix
from redkiln.kernels.matmul.dequantise import embed
from redkiln.kernels.matmul.matvec import project


class DraftLayer:
    def __init__(
        self,
        spec: DraftSpec,
        weights: LayerWeights,
        blocks: list[Block],
        shared: tuple[Matrix, Matrix, torch.Tensor],
        state: torch.Tensor,
    ) -> None:
        """`shared` is the model's embedding, head and output norm. `state` is part of its recurrent state."""
        attention, self._feed_forward = blocks
        assert isinstance(attention, AttentionBlock)
        self.attention, self.state, self._epsilon = attention, state, weights.epsilon
        embedding, head, self._output_norm = shared
        self._embedding = weights.matrix("nextn.embed_tokens") if "embed_tokens" in spec.own else embedding
        self._head = weights.matrix("nextn.shared_head_head") if "shared_head_head" in spec.own else head
        own_norm = weights.floats("nextn.shared_head_norm.weight", "shared_head_norm" in spec.own)
        self._head_norm = self._output_norm if own_norm is None else own_norm
        self._joining = weights.matrix("nextn.eh_proj")
        self._token_norm, self._state_norm = (weights.floats(f"nextn.{name}.weight") for name in ("enorm", "hnorm"))
        self._norms = [weights.floats(f"{stage.norm}.weight") for stage in spec.layer]

    def follow_chunk(self, chunk: Chunk, history: torch.Tensor, length: torch.Tensor, residual: torch.Tensor) -> None:
        """`residual` is the model's last, for the chunk's tokens."""
        preset, arena, shape = chunk.preset, chunk.arena, residual.shape
        own, normed = arena.take(*shape, kind=torch.float32), arena.rows(*shape)
        chunk.run(embed, own, self._embedding, history, length, preset.dequantise)
        hidden = self._normed(residual, self._output_norm)
        joined = self._joined(own, self._shifted(hidden, chunk.last_rows(hidden, 1)[0], length))
        update = chunk.multiply([self._joining], chunk.rescaled(joined))
        chunk.run(add_norm_rows, normed, own.zero_(), update, self._norms[0], self._epsilon, preset.rowwise)
        self.attention.remember(chunk, normed)

    def follow_step(
        self, step: Step, history: torch.Tensor, residual: torch.Tensor, snapshots: torch.Tensor | None
    ) -> None:
        """`step` is the layer's own, as wide as the model's that left `residual` and `snapshots`."""
        hidden = self._normed(residual, self._output_norm)
        if snapshots is not None:
            snapshots[:, -len(self.state) :] = hidden[:-1]
        self._attend(step, history, self._shifted(hidden, hidden[-1], step.length))

    def guess(self, step: Step, history: torch.Tensor, hidden: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """The logits after the token at `step.length`. Return the state that the next guess takes for `hidden`."""
        self._attend(step, history, hidden)
        self._feed_forward.decode(step, Norms(None, self._head_norm))
        step.run(project, logits, (self._head,), step.normed, self._epsilon, step.preset.matvec_head)
        return self._normed(step.residual, self._head_norm)

    def _attend(self, step: Step, history: torch.Tensor, hidden: torch.Tensor) -> None:
        preset, joined = step.preset, step.activation("joined", 2 * hidden.shape[1])
        step.run(embed, step.residual, self._embedding, history, step.length, preset.dequantise)
        step.run(norm_quantise, joined, self._joined(step.residual, hidden), None, preset.quantise)
        step.residual.zero_()
        step.finish(self._joining, joined, Norms(None, self._norms[0]), preset.matvec_attention_output)
        self.attention.decode(step, Norms(None, self._norms[1]))

    def _shifted(self, hidden: torch.Tensor, last: torch.Tensor, length: torch.Tensor) -> torch.Tensor:
        """Each token's predecessor's state. The first token of all has none."""
        before = torch.cat([torch.where(length > 0, self.state, 0.0)[None], hidden[:-1]])
        self.state.copy_(last)
        return before

    def _joined(self, tokens: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        return torch.cat([self._normed(tokens, self._token_norm), self._normed(hidden, self._state_norm)], 1)

    def _normed(self, values: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return rms_norm(values, weight.shape, weight, self._epsilon)
