"""A dense feed-forward network."""

from redkiln.engine.backends.triton.blocks.base import Chunk, LayerWeights, Norms, Step, Update, flops_of
from redkiln.engine.models.parts import FeedForward
from redkiln.kernels.elementwise.activation import Activation
from redkiln.kernels.elementwise.rows import Rows, gate_rows
from redkiln.kernels.matmul.matvec import gate_up
from redkiln.kernels.matmul.persistent import persistent_feed_forward


class FeedForwardBlock:
    def __init__(self, spec: FeedForward, weights: LayerWeights, suffix: str = "") -> None:
        self._spec = spec
        self.gate, self.up, self.down = (weights.matrix(f"ffn_{name}{suffix}") for name in ("gate", "up", "down"))

    @property
    def flops_per_token(self) -> int:
        return flops_of(self.gate)

    def decode(self, step: Step, norms: Norms) -> None:
        preset, gated = step.preset, step.activation("gated", self._spec.width)
        if preset.persistent_kernel and norms.own is None and len(step.residual) == 1 and step.epsilon is not None:
            into, matrices = (step.residual, step.normed, norms.next, gated), (self.gate, self.up, self.down)
            form = step.epsilon, self._spec.gating, preset.matvec_gate_up, preset.persistent_programs
            step.run(persistent_feed_forward, *into, matrices, step.queue, *form)
            return
        step.finish(self.down, self.gated(step), norms, preset.matvec_down)

    def gated(self, step: Step) -> Activation:
        gated, tiles = step.activation("gated", self._spec.width), (step.preset.matvec_gate_up, step.preset.quantise)
        step.run(gate_up, gated, self.gate, self.up, step.normed, step.epsilon, *tiles, self._spec.gating)
        return gated

    def prefill(self, chunk: Chunk, normed: Rows) -> list[Update]:
        gated = chunk.arena.rows(chunk.count, self._spec.width)
        mark = chunk.arena.used
        chunk.run(
            gate_rows, gated, chunk.multiply([self.gate, self.up], normed), chunk.preset.rowwise, self._spec.gating
        )
        chunk.arena.used = mark
        return [Update(chunk.multiply([self.down], gated))]
