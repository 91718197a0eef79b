"""The n-gram embedding. Its table stays on disk, and the host reads a pass's rows while the layers before it run."""

from functools import partial

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray

from redkiln.engine.backends.triton.blocks.base import Chunk, LayerWeights, Norms, Step, Update, flops_of
from redkiln.engine.backends.triton.recording import on_host
from redkiln.engine.models.streams import NGRAM_TABLE, NgramEmbedding
from redkiln.kernels.core.launch import padded
from redkiln.kernels.elementwise.activation import norm_quantise
from redkiln.kernels.elementwise.rows import Rows
from redkiln.kernels.formats.matrix import Matrix, empty_matrix, repack_rows
from redkiln.kernels.matmul.dequantise import dequantise
from redkiln.kernels.streams.mixer import Streams
from redkiln.kernels.streams.ngrams import NgramLayer, add_ngrams, gate_ngrams


def ngram_rows(spec: NgramEmbedding, tokens: NDArray[np.int32]) -> NDArray[np.int64]:
    """The table's rows, [tokens, heads], for all but the first `spec.size - 1` tokens. A negative one is none."""
    windows = np.lib.stride_tricks.sliding_window_view(tokens, spec.size)[:, ::-1].copy()
    # No n-gram reaches back over the end of a text.
    earlier = windows[:, 1:]
    earlier[np.logical_or.accumulate((earlier == spec.end_token) | (earlier < 0), axis=1)] = spec.end_token
    hashes = np.bitwise_xor.accumulate(windows.astype(np.uint64) * np.array(spec.multipliers, np.uint64), axis=1)
    each_head = hashes[:, 1:].repeat(len(spec.offsets) // (spec.size - 1), axis=1)
    return (each_head % np.array(spec.moduli, np.uint64)).astype(np.int64) + spec.offsets


class NgramBlock:
    def __init__(self, spec: NgramEmbedding, weights: LayerWeights, state: torch.Tensor) -> None:
        """`state` is its part of the model's: the signals that the convolution reaches back to."""
        self._spec, self._table, self._device = spec, weights.source.table(NGRAM_TABLE), state.device
        self._place = slice(start := int(state.storage_offset()), start + len(state))
        self._recent, self._inputs = (
            state.view(spec.reach, -1),
            (weights.matrix("ple_key"), weights.matrix("ple_value")),
        )
        key, query, inputs = (
            weights.floats(f"ple_norm_{name}.weight").view(spec.streams, -1) for name in ("key", "query", "conv")
        )
        taps = weights.floats("ple_conv1d.weight").view(*key.shape, spec.taps).permute(2, 0, 1)
        constants = map(tl.constexpr, (*key.shape, spec.taps, spec.size, weights.epsilon))
        self._layer = NgramLayer(key * query, (taps * inputs).contiguous(), *constants)
        self._on_gpu = self._device.type == "cuda"
        self._arrived = torch.cuda.Event() if self._on_gpu else None
        self._host_buffers: dict[tuple[int, ...], torch.Tensor] = {}

    @property
    def flops_per_token(self) -> int:
        return flops_of(*self._inputs)

    def ask(self, history: torch.Tensor, length: torch.Tensor, count: int) -> None:
        """At the start of a pass, send its tokens to the host. The device may have drawn them only just now."""
        positions = length + torch.arange(1 - self._spec.size, count, device=self._device)
        tokens = torch.where(positions < 0, -1, history[positions.clamp(min=0)])
        if not tokens.is_meta:
            self._pinned(tokens.shape, torch.int32).copy_(tokens, non_blocking=True)
        if self._arrived:
            on_host(self._arrived.record, self._device)

    def decode(self, step: Step, norms: Norms) -> None:
        assert step.streams
        preset, count, width = step.preset, len(step.residual), self._inputs[0].columns
        rows = step.buffer("n-grams", lambda: empty_matrix(self._table.format, count, width, self._device))
        looked_up, quantised = step.tensor("looked up", width), step.activation("looked up", width)
        self._look_up(rows)
        step.run(dequantise, looked_up, rows, preset.dequantise)
        step.run(norm_quantise, quantised, looked_up, None, preset.quantise)
        projected = Rows(step.project(self._inputs, preset.matvec_qkv, quantised), None)
        signals = step.buffer("signals", lambda: self._recent.new_zeros((self._spec.reach + count, self._spec.signal)))
        self._add(step, step.streams, projected, signals)
        self._recent.copy_(signals[count:])
        for token, snapshot in enumerate(() if step.snapshots is None else step.snapshots, 1):
            snapshot[self._place] = signals[token : token + self._spec.reach].flatten()

    def prefill(self, chunk: Chunk, normed: Rows) -> list[Update]:
        assert chunk.streams
        spec, arena, width = self._spec, chunk.arena, self._inputs[0].columns
        like = empty_matrix(self._table.format, chunk.count, width, "meta")
        planes = (None if one is None else arena.take(*one.shape, kind=one.dtype) for one in like.planes)
        rows = Matrix._make((*planes, empty_matrix(like.format, 0, width, self._device).table, *like[5:]))
        looked_up = arena.take(chunk.count, width, kind=torch.float32)
        self._look_up(rows)
        chunk.run(dequantise, looked_up, rows, chunk.preset.dequantise)
        signals = arena.take(spec.reach + chunk.count, spec.signal, kind=torch.float32)
        self._add(chunk, chunk.streams, chunk.multiply(self._inputs, chunk.rescaled(looked_up)), signals)
        self._recent.copy_(chunk.last_rows(signals, spec.reach))
        return []

    def _add(self, tokens: Step | Chunk, streams: Streams, projected: Rows, signals: torch.Tensor) -> None:
        tile = tokens.preset.rowwise
        signals[: self._spec.reach] = self._recent
        tokens.run(gate_ngrams, signals[self._spec.reach :], streams, projected, self._layer, tile)
        tokens.run(add_ngrams, streams.rows, signals, self._layer, tokens.length, tile)

    def _look_up(self, into: Matrix) -> None:
        """The host does only what a graph cannot, since the device may be waiting for it."""
        stored = self._pinned((into.rows, len(self._spec.offsets) * self._table.row_bytes), torch.uint8)
        on_host(
            partial(self._read, self._pinned((self._spec.size - 1 + into.rows,), torch.int32), stored), self._device
        )
        repack_rows(into, 0, stored.to(self._device, non_blocking=True))

    def _read(self, tokens: torch.Tensor, stored: torch.Tensor) -> None:
        if self._arrived:
            self._arrived.synchronize()
        rows = ngram_rows(self._spec, tokens.numpy()).ravel()
        self._table.read(rows, stored.numpy().reshape(len(rows), -1))

    def _pinned(self, shape: tuple[int, ...], kind: torch.dtype) -> torch.Tensor:
        """At the same address each time, for graphs. Lengths share one, up to a power of two."""
        if (key := (padded(shape[0]), *shape[1:])) not in self._host_buffers:
            self._host_buffers[key] = torch.zeros(key, dtype=kind, pin_memory=self._on_gpu)
        return self._host_buffers[key][: shape[0]]
