"""One decode step. Its buffers are fixed and its position is on the device, so a graph can replay it."""

import torch

from redkiln.engine.native.dense import DenseModel
from redkiln.kernels.activation import empty_activation, norm_quantise
from redkiln.kernels.attention_decode import decode_attention, empty_parts
from redkiln.kernels.dequantise import embed
from redkiln.kernels.launch import Runner
from redkiln.kernels.matvec import add_residual, gate_up, project
from redkiln.presets.preset import Preset


class Decoder:
    def __init__(self, model: DenseModel, preset: Preset, run: Runner, tokens: int = 1) -> None:
        self._model, self._preset, self._run = model, preset, run
        config, device = model.config, model.device
        self._residual = torch.zeros((tokens, config.hidden), dtype=torch.float32, device=device)
        self._qkv = torch.zeros((tokens, model.qkv_width), dtype=torch.float32, device=device)
        self._normed = empty_activation(tokens, config.hidden, device)
        self._attended = empty_activation(tokens, model.query_width, device)
        self._gated = empty_activation(tokens, config.feed_forward, device)
        self._parts = empty_parts(tokens, model.heads, preset.decode_attention, device)
        self.logits = torch.zeros((tokens, config.vocabulary), dtype=torch.float32, device=device)

    def forward(self) -> None:
        """Run the tokens that the history holds at the model's length, into `logits`."""
        model, preset, run = self._model, self._preset, self._run
        residual, normed, attended, gated = self._residual, self._normed, self._attended, self._gated
        epsilon, quantise = model.config.epsilon, preset.quantise
        run(embed, residual, model.embedding, model.history, model.length, preset.dequantise)
        run(norm_quantise, normed, residual, model.layers[0].attention_norm, quantise)
        for layer, next_norm in zip(model.layers, model.norms_after(), strict=True):
            run(project, self._qkv, layer.qkv, normed, epsilon, preset.matvec_qkv)
            splitting = self._parts, preset.decode_attention, preset.attention_merge
            run(decode_attention, attended, self._qkv, layer.attention, model.heads, model.length, *splitting)
            tile = preset.matvec_attention_output
            run(
                add_residual,
                residual,
                normed,
                layer.feed_forward_norm,
                layer.attention_output,
                attended,
                tile,
                quantise,
            )
            run(gate_up, gated, layer.gate, layer.up, normed, epsilon, preset.matvec_gate_up, quantise)
            run(add_residual, residual, normed, next_norm, layer.down, gated, preset.matvec_down, quantise)
        self._project_logits()

    def logits_from(self, residual: torch.Tensor) -> None:
        """The logits of a prompt's last position, from its final residual."""
        self._residual.copy_(residual)
        self._run(norm_quantise, self._normed, self._residual, self._model.output_norm, self._preset.quantise)
        self._project_logits()

    def _project_logits(self) -> None:
        model = self._model
        self._run(project, self.logits, (model.head,), self._normed, model.config.epsilon, self._preset.matvec_head)
