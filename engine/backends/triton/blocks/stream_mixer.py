"""A hyper-connection's mixer. It takes the place of a norm, and writes the next block's input itself."""

import torch
import triton.language as tl

from redkiln.engine.backends.triton.blocks.base import Chunk, LayerWeights, Norms, Step, Update, flops_of
from redkiln.engine.models.streams import StreamMixer
from redkiln.kernels.elementwise.activation import Activation
from redkiln.kernels.elementwise.rows import Rows
from redkiln.kernels.streams.decode import empty_low_rank, streams_down, streams_up
from redkiln.kernels.streams.mixer import Mixer
from redkiln.kernels.streams.prefill import gate_low_rank, mix_streams, norm_streams


class StreamMixerBlock:
    def __init__(self, spec: StreamMixer, weights: LayerWeights) -> None:
        norm = weights.floats(f"{spec.name}_norm.weight").view(spec.streams, -1)
        self._mixer = Mixer(
            norm,
            weights.matrix(f"{spec.name}_down"),
            weights.matrix(f"{spec.name}_inject") if spec.injects else None,
            weights.matrix(f"{spec.name}_up"),
            *map(tl.constexpr, (*norm.shape, weights.epsilon, spec.injects)),
        )

    @property
    def flops_per_token(self) -> int:
        return flops_of(self._mixer.down)

    def decode(self, step: Step, norms: Norms) -> None:
        self._mix(step, step.normed, peeks=False)

    def peek(self, step: Step) -> Activation:
        """What it would give the next block if its turn were now."""
        self._mix(step, out := step.activation("peeked", step.residual.shape[1]), peeks=True)
        return out

    def _mix(self, step: Step, out: Activation, peeks: bool) -> None:
        assert step.streams
        mixer, tokens, role = self._mixer, len(step.residual), ("low rank", bool(self._mixer.inject), peeks)
        low = step.buffer(role, lambda: empty_low_rank(tokens, mixer, mixer.norm.device))
        step.run(streams_down, low, step.streams, mixer, step.preset.streams_down)
        step.run(streams_up, out, step.streams, low, mixer, step.preset.streams_up, peeks)

    def prefill(self, chunk: Chunk, normed: Rows) -> list[Update]:
        assert chunk.streams
        mixer, tile = self._mixer, chunk.preset.rowwise
        each, inner = (chunk.arena.take(chunk.count, width) for width in (mixer.up.rows, mixer.down.rows))
        chunk.run(norm_streams, each, chunk.streams, mixer, tile)
        products = chunk.multiply([one for one in (mixer.down, mixer.inject) if one], Rows(each, None), torch.float32)
        chunk.run(gate_low_rank, inner, chunk.streams.shares, products.scaled, tile)
        gates = chunk.multiply([mixer.up], Rows(inner, None))
        chunk.run(mix_streams, normed, chunk.residual, each, gates.scaled, mixer, tile)
        return []
