"""Per-layer embeddings: each token has a small vector for every layer, which a gate lets into the residual."""

import torch
from torch.nn.functional import gelu, rms_norm

from redkiln.engine.backends.triton.blocks.base import Chunk, LayerWeights, Norms, Step, Update, flops_of
from redkiln.engine.backends.triton.weights import WeightSource
from redkiln.kernels.elementwise.activation import gate_quantise, norm_quantise
from redkiln.kernels.elementwise.rows import Rows, norm_rows
from redkiln.kernels.matmul.dequantise import embed
from redkiln.kernels.matmul.matvec import project


class LayerEmbeddings:
    """Makes those vectors for all layers at once, [tokens, layers, width], from a table and the token's embedding."""

    def __init__(self, weights: WeightSource, epsilon: float) -> None:
        self._table, self._projection = map(
            weights.matrix, ("per_layer_token_embd.weight", "per_layer_model_proj.weight")
        )
        self._norm = weights.floats("per_layer_proj_norm.weight") * 0.5**0.5
        self._width = len(self._norm)
        self._table_scale = (self._width / 2) ** 0.5
        self._epsilon = epsilon * self._projection.columns  # in place of dividing the projection by its root

    def for_step(self, step: Step, history: torch.Tensor) -> torch.Tensor:
        """While the residual still holds the embedding."""
        preset, looked_up = step.preset, step.tensor("layer embeddings", self._table.columns)
        step.run(embed, looked_up, self._table, history, step.length, preset.dequantise, self._table_scale)
        step.run(norm_quantise, step.normed, step.residual, None, preset.quantise)
        projected = step.tensor("layer projections", self._table.columns)
        step.run(project, projected, (self._projection,), step.normed, None, preset.matvec_qkv)
        normed = rms_norm(projected.unflatten(1, (-1, self._width)), self._norm.shape, self._norm, self._epsilon)
        return looked_up.view_as(normed).add_(normed)

    def for_chunk(self, chunk: Chunk, history: torch.Tensor, length: torch.Tensor) -> torch.Tensor:
        preset, arena, layers = chunk.preset, chunk.arena, self._table.columns // self._width
        looked_up = arena.take(chunk.count, self._table.columns, kind=torch.float32)
        chunk.run(embed, looked_up, self._table, history, length, preset.dequantise, self._table_scale)
        mark, normed = arena.used, arena.rows(chunk.count * layers, self._width)
        projected = chunk.multiply([self._projection], chunk.rescaled(chunk.residual))
        assert projected.scales is not None and normed.scales is not None
        by_layer = Rows(projected.scaled.view(-1, self._width), projected.scales[:, None].expand(-1, layers).flatten())
        chunk.run(norm_rows, normed, by_layer, self._norm, self._epsilon, preset.rowwise)
        looked_up.view(-1, self._width).addcmul_(normed.scaled, normed.scales[:, None])
        arena.used = mark
        return looked_up.view(chunk.count, layers, self._width)


class LayerEmbeddingBlock:
    """It reads the residual with no norm."""

    def __init__(self, weights: LayerWeights, index: int) -> None:
        self._gate, self._up, self._index = weights.matrix("inp_gate"), weights.matrix("proj"), index

    @property
    def flops_per_token(self) -> int:
        return flops_of(self._gate)

    def decode(self, step: Step, norms: Norms) -> None:
        assert step.layer_embeddings is not None
        preset, gates, gated = (
            step.preset,
            step.tensor("gates", self._gate.rows),
            step.activation("gated", self._gate.rows),
        )
        step.run(project, gates, (self._gate,), step.normed, None, preset.matvec_qkv)
        step.run(gate_quantise, gated, gates, step.layer_embeddings[:, self._index], "geglu", preset.quantise)
        step.finish(self._up, gated, norms, preset.matvec_down)

    def prefill(self, chunk: Chunk, normed: Rows) -> list[Update]:
        gates = chunk.multiply([self._gate], chunk.rescaled(chunk.residual), torch.float32)
        assert gates.scales is not None and chunk.layer_embeddings is not None
        gated = gelu(gates.scaled.mul_(gates.scales[:, None]), approximate="tanh").mul_(
            chunk.layer_embeddings[:, self._index]
        )
        return [Update(chunk.multiply([self._up], chunk.rescaled(gated)))]
