"""The draft layer of a model with several residual streams. Each stream is joined with the token for itself."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch.nn.functional import rms_norm

from redkiln.engine.backends.triton.blocks.attention import AttentionBlock
from redkiln.engine.backends.triton.blocks.base import Block, Chunk, LayerWeights, Norms, Step
from redkiln.kernels.elementwise.activation import norm_quantise
from redkiln.kernels.elementwise.rows import true_values
from redkiln.kernels.formats.matrix import Matrix
from redkiln.kernels.matmul.dequantise import embed
from redkiln.kernels.matmul.matvec import project
from redkiln.kernels.streams.mixer import Streams


class StreamDraftLayer:
    def __init__(
        self,
        weights: LayerWeights,
        blocks: list[Block],
        shared: tuple[Matrix, Matrix, torch.Tensor],
        state: torch.Tensor,
    ) -> None:
        """`blocks` end with its last mixer. `shared` is the model's embedding, its head, and a norm of ones."""
        self._mixer, attention, *self._rest = blocks
        assert isinstance(attention, AttentionBlock)
        self._embedding, self._head, no_norm = shared
        self._attention, self._norms, self._epsilon = attention, Norms(None, no_norm), weights.epsilon
        self._joining, self._token_norm = weights.matrix("nextn.eh_proj"), weights.floats("nextn.enorm.weight")
        self._stream_norms = weights.floats("nextn.hnorm.weight").view(-1, len(no_norm))
        self.state = state.view_as(self._stream_norms)

    def follow_chunk(self, chunk: Chunk, history: torch.Tensor, length: torch.Tensor, hidden: torch.Tensor) -> None:
        """`hidden` is the model's last streams, which this overwrites with its own."""
        assert chunk.streams
        arena, shape = chunk.arena, chunk.residual.shape
        residual, normed = arena.take(*shape, kind=torch.float32), arena.rows(*shape)
        streams, mark = chunk.streams._replace(update=residual), arena.used

        def multiply(joined: torch.Tensor) -> torch.Tensor:
            product = true_values(chunk.multiply([self._joining], chunk.rescaled(joined)))
            arena.used = mark
            return product

        chunk.run(embed, residual, self._embedding, history, length, chunk.preset.dequantise)
        first = self._carried_on(length, chunk.last_rows(hidden, 1)[0])
        self._begin(streams, lambda stream: torch.cat([first[:, stream], hidden[:-1, stream]]), multiply)
        own = replace(chunk, residual=residual, streams=streams)
        self._mixer.prefill(own, normed)
        arena.used = mark
        self._attention.remember(own, normed)

    def follow_step(
        self, step: Step, history: torch.Tensor, hidden: torch.Tensor, snapshots: torch.Tensor | None
    ) -> None:
        """`step` is the layer's own, as wide as the model's that left `hidden` and `snapshots`."""
        if snapshots is not None:
            snapshots[:, -self.state.numel() :] = hidden[:-1].flatten(1)
        self._attend(step, history, torch.cat([self._carried_on(step.length, hidden[-1]), hidden[:-1]]))

    def guess(self, step: Step, history: torch.Tensor, hidden: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """The logits after the token at `step.length`. Return the streams that the next guess takes for `hidden`."""
        assert step.streams
        self._attend(step, history, hidden)
        for block in self._rest:
            block.decode(step, self._norms)
        step.run(project, logits, (self._head,), step.normed, None, step.preset.matvec_head)
        return step.streams.rows

    def _attend(self, step: Step, history: torch.Tensor, hidden: torch.Tensor) -> None:
        assert step.streams
        preset, quantised = step.preset, step.activation("joined", self._joining.columns)

        def multiply(joined: torch.Tensor) -> torch.Tensor:
            step.run(norm_quantise, quantised, joined, None, preset.quantise)
            return step.project((self._joining,), preset.matvec_qkv, quantised)

        step.run(embed, step.residual, self._embedding, history, step.length, preset.dequantise)
        self._begin(step.streams, lambda stream: hidden[:, stream], multiply)
        self._mixer.decode(step, self._norms)
        self._attention.decode(step, self._norms)

    def _carried_on(self, length: torch.Tensor, last: torch.Tensor) -> torch.Tensor:
        """The streams of the token before this pass. The first token of all has none."""
        first = torch.where(length > 0, self.state, 0.0)[None]
        self.state.copy_(last)
        return first

    def _begin(
        self, streams: Streams, before: Callable[[int], torch.Tensor], multiply: Callable[[torch.Tensor], torch.Tensor]
    ) -> None:
        """While the update holds the tokens' embeddings."""
        tokens = self._normed(streams.update, self._token_norm)
        for stream, weight in enumerate(self._stream_norms):
            streams.rows[:, stream] = multiply(torch.cat([tokens, self._normed(before(stream), weight)], 1))
        streams.update.zero_()

    def _normed(self, values: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return rms_norm(values, weight.shape, weight, self._epsilon)
