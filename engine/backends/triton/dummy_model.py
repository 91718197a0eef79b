"""A model's shapes and formats with random weights and few layers. It launches the very kernels that the model will."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from redkiln.engine.api.events import ignore_progress
from redkiln.engine.backends.triton.blocks.sparse_attention import SparseAttentionBlock
from redkiln.engine.backends.triton.chunk_graphs import ChunkGraphs
from redkiln.engine.backends.triton.disk_table import Table
from redkiln.engine.backends.triton.graphs import Stepper
from redkiln.engine.backends.triton.prefill import Prefiller
from redkiln.engine.backends.triton.transformer import Transformer
from redkiln.engine.backends.triton.weights import Half, matrix_sizes
from redkiln.engine.convert.random_blocks import random_weights
from redkiln.engine.gguf.header import Header, TensorInfo
from redkiln.engine.memory.offload import Loan, Offload
from redkiln.engine.models.reading import read_spec, unmerged
from redkiln.engine.models.spec import ModelSpec, has_ngrams
from redkiln.engine.settings import Sampling
from redkiln.kernels.core.launch import Runner
from redkiln.kernels.formats.matrix import Matrix, empty_matrix, repack_rows
from redkiln.presets.preset import Preset

_DISTINCT_ROWS = 1021  # a prime, so that a kernel which is off by a tile or an expert reads other weights
_START = 131


def random_matrix(
    rng: np.random.Generator, format_name: str, rows: int, columns: int, device: torch.device, experts: int = 1
) -> Matrix:
    matrix = empty_matrix(format_name, rows, columns, device, experts)
    if device.type != "meta":
        filled = min(experts * rows, _DISTINCT_ROWS)
        blocks = random_weights(rng, (filled, columns), format_name, columns**-0.5)
        repack_rows(matrix, 0, torch.from_numpy(blocks).to(device).view(filled, -1))
        while more := min(filled, experts * rows - filled):
            for plane in filter(torch.is_tensor, matrix.planes):
                plane[filled : filled + more] = plane[:more]
            filled += more
    return matrix


class _RandomTable:
    def __init__(self, rng: np.random.Generator, tensor: TensorInfo) -> None:
        self._rows = random_weights(rng, (_DISTINCT_ROWS, tensor.shape[1]), tensor.format, 1).reshape(
            _DISTINCT_ROWS, -1
        )
        self.format, self.row_bytes = tensor.format, int(self._rows.shape[1])

    def read(self, rows: NDArray[np.int64], out: NDArray[np.uint8]) -> None:
        self._rows.take(rows % _DISTINCT_ROWS, 0, out)


class _RandomWeights:
    def __init__(self, header: Header, layers: Sequence[int], device: torch.device) -> None:
        self.device = device
        self._rng = np.random.default_rng(0)
        self._distinct: dict[tuple[str, Half | None], Matrix] = {}
        self._tensors = {name: tensor for name, tensor in header.tensors.items() if not name.startswith("blk.")}
        for index, layer in enumerate(layers):
            parts = _layer_formats(header, layer)
            self._tensors |= {f"blk.{index}.{part}": header.tensors[f"blk.{layer}.{part}"] for part in parts}

    def matrix(self, name: str, half: Half | None = None) -> Matrix:
        experts, rows, columns = matrix_sizes(self._tensors[name], half)
        return random_matrix(self._rng, self._tensors[name].format, rows, columns, self.device, experts)

    def experts(self, name: str, half: Half | None, which: Sequence[int]) -> Matrix:
        """An expert is the same whenever it is read."""
        (_, rows, columns), stored = matrix_sizes(self._tensors[name], half), self._tensors[name].format
        if (name, half) not in self._distinct:
            self._distinct[name, half] = random_matrix(self._rng, stored, _DISTINCT_ROWS, columns, self.device)
        matrix = empty_matrix(stored, rows, columns, self.device, len(which))
        own = (torch.tensor(which)[:, None] * rows + torch.arange(rows)).flatten().to(self.device) % _DISTINCT_ROWS
        for plane, distinct in zip(matrix.planes, self._distinct[name, half].planes, strict=True):
            if plane is not None and distinct is not None:
                plane.copy_(distinct[own])
        return matrix

    def table(self, name: str) -> Table:
        return _RandomTable(self._rng, self._tensors[name])

    def floats(self, name: str) -> torch.Tensor:
        values = self._rng.normal(0 if name.endswith(".bias") else 1, 0.2, self._tensors[name].shape)
        values = -0.1 * abs(values) if name.endswith("ssm_a") else values  # a state must fade
        return torch.from_numpy(values).to(self.device, torch.float32)


def _layer_formats(header: Header, layer: int) -> dict[str, str]:
    prefix = f"blk.{layer}."
    return {name.removeprefix(prefix): one.format for name, one in header.tensors.items() if name.startswith(prefix)}


def distinct_layers(header: Header) -> list[int]:
    """The fewest layers that between them hold each part in each of its mixes of formats."""
    header = unmerged(header)
    spec, kept = read_spec(header), []
    seen: set[object] = set()
    for index, layer in enumerate(spec.layers):
        formats = _layer_formats(header, index)
        kinds = {(stage, tuple(formats[name] for name in stage.tensors(spec.hidden))) for stage in layer}
        if kinds - seen:
            seen |= kinds
            kept.append(index)
    return kept


class Features(NamedTuple):
    """What else a load's kernels are compiled for."""

    draft_tokens: int = 0
    has_draft_layer: bool = False
    caches_experts: bool = False
    swaps_experts: bool = False
    reads_experts_from_disk: bool = False
    guessed_experts: int = 0


NO_FEATURES = Features()


class DummyModel:
    def __init__(
        self,
        header: Header,
        preset: Preset,
        device: torch.device,
        run: Runner,
        layers: Sequence[int],
        context: int = 0,
        kv_type: str = "f16",
        features: Features = NO_FEATURES,
    ) -> None:
        whole = read_spec(header := unmerged(header), features.has_draft_layer)
        # Layers that lend their cache never swap, so they have kernels of their own.
        lenders = [layer for layer in layers if features.swaps_experts and not has_ngrams(whole.layers[layer])]
        # One more layer for the one before it to guess for, and one more to lie on disk.
        layers = [
            *lenders,
            *layers,
            *[len(whole.layers) - 1] * (bool(features.guessed_experts) + features.reads_experts_from_disk),
        ]
        spec = dataclasses.replace(whole, layers=tuple(whole.layers[layer] for layer in layers))
        self.start = _START + max((indexer.blocks * indexer.ratio for indexer in spec.indexers), default=0)
        """A position from which an indexer has to leave some blocks out."""
        context = max(context, self.start + max(preset.prefill_chunk + 8, 141))
        weights = _RandomWeights(header, [*layers, len(whole.layers)], device)
        self.model = Transformer(spec, weights, context, kv_type, _expert_cache(spec, features, len(lenders)))
        if self.model.expert_cache:
            self.model.expert_cache.guesses = features.guessed_experts
        if self.model.expert_cache and device.type != "meta":
            self.model.expert_cache.fill(None, run, preset.expert_streaming, ignore_progress)
        for layer in (block.layer for block in self.model.attentions):
            for cache, scales in ((layer.key_cache, layer.key_scales), (layer.value_cache, layer.value_scales)):
                if scales is None:
                    cache.normal_(generator=_seeded(device, 0 if cache is layer.key_cache else 1))
                else:
                    cache.random_(-127, 128, generator=_seeded(device, 0 if cache is layer.key_cache else 1))
                    scales.uniform_(0.005, 0.02, generator=_seeded(device))
        for index in (block.index for block in self.model.attentions if isinstance(block, SparseAttentionBlock)):
            index.token_keys.normal_(generator=_seeded(device))
            index.block_keys.normal_(generator=_seeded(device))
        self.model.recurrent_state.normal_(std=0.1, generator=_seeded(device))
        self.model.history.random_(spec.vocabulary, generator=_seeded(device))
        self.prefiller = Prefiller(self.model, preset, run)
        self.prefiller.launch_flops = 0  # attention then goes a span at a time, as in a long context
        self.stepper = Stepper(self.model, preset, run, features.draft_tokens)
        self.chunk_graphs = ChunkGraphs(self.model, preset, self.prefiller, self.stepper.decoder)
        self.stepper.configure(Sampling(repetition_penalty=1.1, seed=0))

    def exercise(self) -> None:
        """Run each path once, at lengths that fill no tile, and with padding."""
        for count in self.prefiller.warm_up_lengths():
            self.model.length.fill_(self.start)
            self.prefiller.filled.fill_(max(count - 2, 1))
            last, _ = self.prefiller.forward(self.start, count)
        self.stepper.decoder.logits_from(last)
        self.stepper.draw(appended=0)
        self.model.length.fill_(self.start)
        for step in self.stepper.all_steps:
            step.eager_step()


def _expert_cache(spec: ModelSpec, features: Features, lenders: int) -> Offload | None:
    """The smallest cache, so that steps miss; and two waves for the rest."""
    if not (features.caches_experts and (moe := next(iter(spec.moes), None))):
        return None
    slots, mapped = min(moe.used * (1 + features.draft_tokens), moe.experts), int(features.reads_experts_from_disk)
    staged = (moe.experts - slots + 1) // 2
    return Offload(len(spec.layers) - mapped, mapped, 0, slots, staged, features.swaps_experts, Loan(lenders))


def _seeded(device: torch.device, seed: int = 0) -> torch.Generator | None:
    return None if device.type == "meta" else torch.Generator(device).manual_seed(seed)
