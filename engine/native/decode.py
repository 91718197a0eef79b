"""One decode step. Its buffers are fixed and its position is on the device, so a graph can replay it."""

import torch

from redkiln.engine.native.blocks.base import Step
from redkiln.engine.native.model import Model
from redkiln.kernels.activation import empty_activation, norm_quantise
from redkiln.kernels.dequantise import embed
from redkiln.kernels.launch import Runner
from redkiln.kernels.matvec import project
from redkiln.presets.preset import Preset


class Decoder:
    def __init__(self, model: Model, preset: Preset, run: Runner, tokens: int = 1) -> None:
        spec, device = model.spec, model.device
        residual = torch.zeros((tokens, spec.hidden), dtype=torch.float32, device=device)
        self._model = model
        self._step = Step(
            run, preset, spec.epsilon, model.length, residual, empty_activation(tokens, spec.hidden, device)
        )
        self.logits = torch.zeros((tokens, spec.vocabulary), dtype=torch.float32, device=device)

    def forward(self) -> None:
        """Run the tokens that the history holds at the model's length, into `logits`."""
        model, step = self._model, self._step
        tokens = model.history, model.length
        step.run(embed, step.residual, model.embedding, *tokens, step.preset.dequantise, model.spec.embedding_scale)
        step.run(norm_quantise, step.normed, step.residual, model.first_norm, step.preset.quantise)
        for block, norms in model.stages:
            block.decode(step, norms)
        self._project_logits()

    def logits_from(self, residual: torch.Tensor) -> None:
        """The logits of a prompt's last position, from its final residual."""
        step = self._step
        step.residual.copy_(residual)
        step.run(norm_quantise, step.normed, step.residual, self._model.output_norm, step.preset.quantise)
        self._project_logits()

    def _project_logits(self) -> None:
        step = self._step
        step.run(project, self.logits, (self._model.head,), step.normed, step.epsilon, step.preset.matvec_head)
