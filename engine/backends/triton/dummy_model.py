"""A model's shapes and formats with random weights and few layers. It launches the very kernels that the model will."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch

from redkiln.engine.api.events import ignore_progress
from redkiln.engine.backends.triton.graphs import Stepper
from redkiln.engine.backends.triton.prefill import Prefiller
from redkiln.engine.backends.triton.transformer import Transformer
from redkiln.engine.backends.triton.weights import Half, matrix_sizes
from redkiln.engine.convert.random_blocks import random_weights
from redkiln.engine.gguf.header import Header
from redkiln.engine.memory.offload import Offload
from redkiln.engine.models.reading import read_spec, unmerged
from redkiln.engine.models.spec import ModelSpec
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


class _RandomWeights:
    def __init__(self, header: Header, layers: Sequence[int], device: torch.device) -> None:
        self.device = device
        self._rng = np.random.default_rng(0)
        self._tensors = {name: tensor for name, tensor in header.tensors.items() if not name.startswith("blk.")}
        for index, layer in enumerate(layers):
            parts = _layer_formats(header, layer)
            self._tensors |= {f"blk.{index}.{part}": header.tensors[f"blk.{layer}.{part}"] for part in parts}

    def matrix(self, name: str, half: Half | None = None) -> Matrix:
        experts, rows, columns = matrix_sizes(self._tensors[name], half)
        return random_matrix(self._rng, self._tensors[name].format, rows, columns, self.device, experts)

    def experts(self, name: str, half: Half | None, which: Sequence[int]) -> Matrix:
        _, rows, columns = matrix_sizes(self._tensors[name], half)
        return random_matrix(self._rng, self._tensors[name].format, rows, columns, self.device, len(which))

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
        draft_tokens: int = 0,
        has_draft_layer: bool = False,
        caches_experts: bool = False,
    ) -> None:
        whole = read_spec(header := unmerged(header), has_draft_layer)
        spec = dataclasses.replace(whole, layers=tuple(whole.layers[layer] for layer in layers))
        context = max(context, _START + preset.prefill_chunk + 8, 272)
        weights = _RandomWeights(header, [*layers, len(whole.layers)], device)
        self.model = Transformer(
            spec, weights, context, kv_type, _expert_cache(spec, 1 + draft_tokens) if caches_experts else None
        )
        if self.model.expert_cache and device.type != "meta":
            self.model.expert_cache.fill(None, run, preset.expert_streaming, ignore_progress)
        for layer in (block.layer for block in self.model.attentions):
            for cache, scales in ((layer.key_cache, layer.key_scales), (layer.value_cache, layer.value_scales)):
                if scales is None:
                    cache.normal_(generator=_seeded(device, 0 if cache is layer.key_cache else 1))
                else:
                    cache.random_(-127, 128, generator=_seeded(device, 0 if cache is layer.key_cache else 1))
                    scales.uniform_(0.005, 0.02, generator=_seeded(device))
        self.model.recurrent_state.normal_(std=0.1, generator=_seeded(device))
        self.model.history.random_(spec.vocabulary, generator=_seeded(device))
        self.prefiller = Prefiller(self.model, preset, run)
        self.prefiller.launch_flops = 0  # attention then goes a span at a time, as in a long context
        self.stepper = Stepper(self.model, preset, run, draft_tokens)
        self.stepper.configure(Sampling(repetition_penalty=1.1, seed=0))

    def exercise(self) -> None:
        """Run each path once, at lengths that fill no tile."""
        for count in self.prefiller.warm_up_lengths():
            self.model.length.fill_(_START)
            residual, _ = self.prefiller.forward(_START, count)
        self.stepper.decoder.logits_from(residual[-1:])
        self.stepper.draw(appended=0)
        self.model.length.fill_(_START)
        for step in self.stepper.all_steps:
            step.eager_step()


def _expert_cache(spec: ModelSpec, step_tokens: int) -> Offload | None:
    """The smallest cache, so that steps miss; and two waves for the rest."""
    if not (moe := next(iter(spec.moes), None)):
        return None
    slots = min(moe.used * step_tokens, moe.experts)
    return Offload(len(spec.layers), 0, slots=slots, staged=(moe.experts - slots + 1) // 2)


def _seeded(device: torch.device, seed: int = 0) -> torch.Generator | None:
    return None if device.type == "meta" else torch.Generator(device).manual_seed(seed)
