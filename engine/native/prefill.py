"""Reading a chunk of the prompt. All scratch is allocated once, for the largest chunk."""

from collections.abc import Sequence

import torch

from redkiln.engine.native.dense import DenseModel
from redkiln.kernels.attention_prefill import prefill_attention, vendor_attention
from redkiln.kernels.dequantise import dequantise, embed
from redkiln.kernels.gemm import gemm, vendor_gemm
from redkiln.kernels.launch import Runner
from redkiln.kernels.matrix import Matrix
from redkiln.kernels.rope import rope_cache
from redkiln.kernels.rows import Rows, add_norm_rows, rescale_rows, swiglu_rows
from redkiln.presets.preset import Preset

# A home GPU also draws the desktop, and its driver resets it after a long launch.
_LAUNCH_FLOPS = 1e12
_SHORT_TILES = 2


class Prefiller:
    def __init__(self, model: DenseModel, preset: Preset, run: Runner) -> None:
        self._model, self._preset, self._run = model, preset, run
        config, chunk = model.config, preset.prefill_chunk
        self._largest_matrix = max(matrix.rows * matrix.columns for matrix in model.layers[0].matrices)

        def scratch(size: int, kind: torch.dtype = torch.float16) -> torch.Tensor:
            return torch.empty(size, dtype=kind, device=model.device)

        # Each product reads `_inputs` and writes `_outputs`; the kernels between go the other way.
        self._inputs = scratch(chunk * max(config.hidden, config.feed_forward, model.query_width))
        self._outputs = scratch(chunk * max(config.hidden, 2 * config.feed_forward, model.qkv_width))
        self._residual = scratch(chunk * config.hidden, torch.float32)
        self._scales = [scratch(chunk, torch.float32) for _ in range(2)]
        self._dequantised = scratch(self._largest_matrix if preset.prefill_gemm == "vendor" else 0)

    @property
    def longest_short_chunk(self) -> int:
        """Up to here the weights, not the arithmetic, set the pace, so dequantising them all would not pay."""
        return _SHORT_TILES * self._preset.short_gemm.tokens

    def warm_up_lengths(self) -> list[int]:
        """A chunk for each way to multiply."""
        return sorted({min(length, self._preset.prefill_chunk) for length in (3, self.longest_short_chunk + 1)})

    def chunk_size(self, start: int) -> int:
        """The most tokens that one chunk at position `start` may take."""
        chunk = self._preset.prefill_chunk
        flops_per_token = max(2 * self._largest_matrix, 4 * self._model.query_width * (start + chunk))
        while chunk > 1 and chunk * flops_per_token > _LAUNCH_FLOPS:
            chunk //= 2
        return chunk

    def forward(self, start: int, count: int) -> tuple[torch.Tensor, Rows]:
        """Run `count` tokens of the history from `start`, the model's length. Return the residual and its norm."""
        model, preset, run, config = self._model, self._preset, self._run, self._model.config
        attention = vendor_attention if preset.prefill_attention == "vendor" else prefill_attention
        residual = _front(self._residual, count, config.hidden)
        # Two sets of scales take turns, because a kernel reads one while it writes the other.
        normed = Rows(_front(self._inputs, count, config.hidden), self._scales[0][:count])
        merged = Rows(_front(self._inputs, count, model.query_width), self._scales[1][:count])
        gated = Rows(_front(self._inputs, count, config.feed_forward), self._scales[1][:count])
        queries, attended = merged.scaled, _front(self._outputs, count, model.query_width)

        run(embed, residual, model.embedding, model.history, model.length, preset.dequantise)
        run(add_norm_rows, normed, residual, None, model.layers[0].attention_norm, config.epsilon, preset.rowwise)
        for layer, next_norm in zip(model.layers, model.norms_after(), strict=True):
            run(
                rope_cache, queries, self._multiply(layer.qkv, normed), layer.attention, model.heads, start, preset.rope
            )
            run(attention, attended, queries, layer.attention, model.heads, start, preset.attention)
            run(rescale_rows, merged, attended, preset.rowwise)
            update = self._multiply([layer.attention_output], merged)
            run(add_norm_rows, normed, residual, update, layer.feed_forward_norm, config.epsilon, preset.rowwise)
            run(swiglu_rows, gated, self._multiply([layer.gate, layer.up], normed), preset.rowwise)
            update = self._multiply([layer.down], gated)
            run(add_norm_rows, normed, residual, update, next_norm, config.epsilon, preset.rowwise)
        return residual, normed

    def all_logits(self, normed: Rows) -> torch.Tensor:
        """On the CPU, and made a few rows at a time: a chunk's logits can be a gigabyte."""
        assert normed.scales is not None
        head, tile = self._model.head, self._preset.short_gemm
        parts = []
        for values in normed.scaled.split(self.longest_short_chunk):
            logits = torch.empty((len(values), head.rows), dtype=torch.float32, device=values.device)
            self._run(gemm, logits, head, values, tile)
            parts.append(logits.cpu())
        return torch.cat(parts) * normed.scales.cpu()[:, None]

    def _multiply(self, matrices: Sequence[Matrix], x: Rows) -> Rows:
        widths = [matrix.rows for matrix in matrices]
        out = _front(self._outputs, len(x.scaled), sum(widths))
        for matrix, columns in zip(matrices, out.split(widths, dim=1), strict=True):
            if len(out) <= self.longest_short_chunk:
                self._run(gemm, columns, matrix, x.scaled, self._preset.short_gemm)
            elif self._preset.prefill_gemm == "triton":
                self._run(gemm, columns, matrix, x.scaled, self._preset.gemm)
            else:
                weights = _front(self._dequantised, matrix.rows, matrix.columns)
                self._run(dequantise, weights, matrix, self._preset.dequantise)
                self._run(vendor_gemm, columns, weights, x.scaled)
        return Rows(out, x.scales)


def _front(scratch: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    return scratch[: rows * columns].view(rows, columns)
