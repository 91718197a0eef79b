"""One decode step. Its buffers are fixed and its position is on the device, so a graph can replay it."""

import torch

from redkiln.engine.backends.triton.blocks.base import Step
from redkiln.engine.backends.triton.transformer import Transformer
from redkiln.kernels.core.launch import Runner, padded
from redkiln.kernels.elementwise.activation import empty_activation, norm_quantise
from redkiln.kernels.matmul.dequantise import embed
from redkiln.kernels.matmul.matvec import project
from redkiln.kernels.streams.mixer import Streams, start_streams
from redkiln.presets.preset import Preset


def new_step(model: Transformer, preset: Preset, run: Runner, tokens: int, length: torch.Tensor) -> Step:
    spec, device, preset = model.spec, model.device, preset.for_tokens(tokens)
    residual = torch.zeros((tokens, spec.hidden), dtype=torch.float32, device=device)
    step = Step(run, preset, spec.epsilon, length, residual, empty_activation(tokens, spec.hidden, device), model.queue)
    if count := spec.streams:
        rows, shares = residual.new_zeros((tokens, count, spec.hidden)), residual.new_zeros((tokens, count))
        step.epsilon, step.streams = None, Streams(rows, shares, residual)
    return step


class _ScoreSums:
    """In one piece, so that one launch clears them all. Its rows are aligned alike, so that layers share kernels."""

    def __init__(self, model: Transformer, tokens: int) -> None:
        every = (norms.routers for _, norms in model.stages if norms.routers)
        widths = {routers.place: sum(matrix.rows for matrix in routers.matrices) for routers in every}
        length = padded(tokens * max(widths.values(), default=1), 2)
        self.whole = torch.zeros((len(widths), length), dtype=torch.int64, device=model.device)
        rows = zip(self.whole, widths.items(), strict=True)
        self.by_place = {place: row[: tokens * width].view(tokens, width) for row, (place, width) in rows}


class Decoder:
    def __init__(
        self, model: Transformer, preset: Preset, run: Runner, tokens: int = 1, snapshots: torch.Tensor | None = None
    ) -> None:
        """It can borrow a wider decoder's `snapshots`."""
        spec, device, state = model.spec, model.device, model.recurrent_state
        self._model, self._step = model, new_step(model, preset, run, tokens, model.length)
        self._draft_step = new_step(model, preset, run, tokens, model.length) if model.draft_layer else None
        if snapshots is None and tokens > 1 and len(state):
            snapshots = state.new_zeros((tokens - 1, len(state)))
        self.snapshots = None if snapshots is None else snapshots[: tokens - 1]
        self._step.snapshots = self.snapshots
        self._score_sums = _ScoreSums(model, tokens)
        self._step.score_sums = self._score_sums.by_place
        self.logits = torch.zeros((tokens, spec.vocabulary), dtype=torch.float32, device=device)

    def forward(self) -> None:
        """Run the tokens that the history holds at the model's length, into `logits`."""
        model, step = self._model, self._step
        tokens = model.history, model.length
        step.run(embed, step.residual, model.embedding, *tokens, step.preset.dequantise, model.spec.embedding_scale)
        if model.layer_embeddings:
            step.layer_embeddings = model.layer_embeddings.for_step(step, model.history)
        if model.ngrams:
            model.ngrams.ask(*tokens, len(step.residual))
        if step.streams:
            start_streams(step.streams)
        else:
            step.run(norm_quantise, step.normed, step.residual, model.first_norm, step.preset.quantise)
        self._score_sums.whole.zero_()
        for block, norms in model.stages:
            block.decode(step, norms)
        self._project_logits()
        if model.draft_layer and self._draft_step:
            hidden = step.streams.rows if step.streams else step.residual
            model.draft_layer.follow_step(self._draft_step, model.history, hidden, self.snapshots)

    def logits_from(self, residual: torch.Tensor) -> None:
        """The logits of a prompt's last position, from its final residual."""
        step = self._step
        step.residual.copy_(residual)
        step.run(norm_quantise, step.normed, step.residual, self._model.output_norm, step.preset.quantise)
        self._project_logits()

    def _project_logits(self) -> None:
        step, head, cap = self._step, self._model.head, self._model.spec.logit_cap
        step.run(project, self.logits, (head,), step.normed, step.epsilon, step.preset.matvec_head, cap)
