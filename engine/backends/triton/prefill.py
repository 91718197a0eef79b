"""Reading a chunk of the prompt. All scratch is allocated once, for the largest chunk."""

from dataclasses import replace
from functools import partial

import torch

from redkiln.engine.backends.triton.blocks.base import LAUNCH_FLOPS, Arena, Chunk, Update
from redkiln.engine.backends.triton.transformer import Transformer
from redkiln.engine.models.spec import SHORT_CHUNK
from redkiln.kernels.core.launch import Runner
from redkiln.kernels.elementwise.rows import Rows, add_norm_rows, norm_rows
from redkiln.kernels.matmul.dequantise import embed
from redkiln.kernels.matmul.gemm import gemm
from redkiln.kernels.streams.mixer import Streams, start_streams
from redkiln.presets.preset import Preset


class Prefiller:
    def __init__(self, model: Transformer, preset: Preset, run: Runner) -> None:
        self._model, self._preset, self._run = model, preset, run
        self.launch_flops = LAUNCH_FLOPS
        flops_per_token = max(block.flops_per_token for block, _ in model.stages)
        self.longest_chunk = _halved_to_fit(min(preset.prefill_chunk, model.ring_slack), flops_per_token)
        self._scratch_bytes = partial(model.spec.scratch_bytes, dequantises=preset.prefill_gemm == "vendor")
        size = self._scratch_bytes(self.longest_chunk)
        lent = model.expert_cache.scratch(size) if model.expert_cache else None
        self._arena = Arena(torch.empty(size, dtype=torch.uint8, device=model.device) if lent is None else lent)
        self._is_lent = lent is not None
        self.filled = torch.zeros_like(model.length)
        """How many of a chunk's tokens are no padding."""

    def warm_up_lengths(self) -> list[int]:
        """A chunk for each way to multiply."""
        lengths = {7, SHORT_CHUNK + 1}
        if self._preset.prefill_gemm == "vendor":
            lengths.add(max(self._preset.longest_fused_chunk, SHORT_CHUNK) + 1)
        for moe in set(self._model.spec.moes):
            lengths |= {most * moe.experts // moe.used + 1 for most, _ in self._preset.expert_heights}
        return sorted({min(length, self.longest_chunk) for length in lengths})

    def chunk_size(self, start: int) -> int:
        """The most tokens that one chunk at position `start` may take."""
        if self._preset.prefill_attention != "vendor":
            return self.longest_chunk
        width = max((block.width for block in self._model.attentions), default=0)
        return _halved_to_fit(self.longest_chunk, 4 * width * (start + self.longest_chunk))

    def forward(self, start: int, count: int) -> tuple[torch.Tensor, Rows]:
        """Run `count` tokens from `start`, the model's length. Return the last one's residual, and each one's norm."""
        if not (cache := self._model.expert_cache):
            return self._forward(start, count)
        self._arena.size, tile = self._scratch_bytes(count), self._preset.expert_streaming
        with cache.lending(self._arena.size * self._is_lent, self._run, tile):
            cache.streamer.begin(count * self._model.spec.moes[0].used, self._run, tile)
            last, normed = self._forward(start, count)
            assert normed.scales is not None
            return last, Rows(normed.scaled.clone(), normed.scales.clone())  # the cache takes its memory back

    def _forward(self, start: int, count: int) -> tuple[torch.Tensor, Rows]:
        model, spec, arena, run, tile = self._model, self._model.spec, self._arena, self._run, self._preset.rowwise
        arena.used = 0
        residual, normed = arena.take(count, spec.hidden, kind=torch.float32), arena.rows(count, spec.hidden)
        chunk = Chunk(run, self._preset, arena, start, model.length, self.filled, residual, self.launch_flops)
        tokens = model.history, model.length
        run(embed, residual, model.embedding, *tokens, self._preset.dequantise, spec.embedding_scale)
        if model.layer_embeddings:
            chunk = replace(chunk, layer_embeddings=model.layer_embeddings.for_chunk(chunk, *tokens))
        if model.ngrams:
            model.ngrams.ask(*tokens, count)
        if spec.streams:
            rows, shares = (arena.take(count, spec.streams, *size, kind=torch.float32) for size in ((spec.hidden,), ()))
            start_streams(streams := Streams(rows, shares, residual))
            chunk = replace(chunk, streams=streams)
        lasting = arena.used
        run(add_norm_rows, normed, residual, None, model.first_norm, spec.epsilon, tile)
        for block, norms in model.stages:
            arena.used = lasting
            updates = block.prefill(chunk, normed)
            if norms.own is not None:
                (raw,), updates = updates, [Update(arena.rows(chunk.count, spec.hidden))]
                run(norm_rows, updates[0].rows, raw.rows, norms.own, spec.epsilon, tile)
            if norms.residual_scale is not None:
                residual *= norms.residual_scale
            for update in updates:
                run(add_norm_rows, normed, residual, update.rows, norms.next, spec.epsilon, tile, update.bias)
        if model.draft_layer:
            arena.used = lasting
            model.draft_layer.follow_chunk(chunk, *tokens, chunk.streams.rows if chunk.streams else residual)
        return chunk.last_rows(residual, 1), normed

    def all_logits(self, normed: Rows) -> torch.Tensor:
        """On the CPU, and made a few rows at a time: a chunk's logits can be a gigabyte."""
        assert normed.scales is not None
        head, tile = self._model.head, self._preset.short_gemm
        parts = []
        for values in normed.scaled.split(SHORT_CHUNK):
            logits = torch.empty((len(values), head.rows), dtype=torch.float32, device=values.device)
            self._run(gemm, logits, head, values, tile)
            parts.append(logits.cpu())
        logits, cap = torch.cat(parts) * normed.scales.cpu()[:, None], self._model.spec.logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits


def _halved_to_fit(chunk: int, flops_per_token: int) -> int:
    while chunk > 1 and chunk * flops_per_token > LAUNCH_FLOPS:
        chunk //= 2
    return chunk
