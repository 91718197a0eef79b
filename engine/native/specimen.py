"""A model's shapes and formats with random weights and few layers. It launches the very kernels that the model will."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch

from redkiln.engine.files.header import Header
from redkiln.engine.files.random_blocks import random_weights
from redkiln.engine.native.dense import DenseModel
from redkiln.engine.native.prefill import Prefiller
from redkiln.engine.native.stepper import Stepper
from redkiln.engine.native.support import read_config
from redkiln.engine.settings import Sampling
from redkiln.kernels.launch import Runner
from redkiln.kernels.matrix import Matrix, empty_matrix
from redkiln.kernels.repack import repack_rows
from redkiln.presets.preset import Preset

_DISTINCT_ROWS = 1021  # a prime, so that a kernel which is off by a tile reads other weights
_CONTEXT = 1024


def random_matrix(rng: np.random.Generator, format_name: str, rows: int, columns: int, device: torch.device) -> Matrix:
    matrix = empty_matrix(format_name, rows, columns, device)
    if device.type != "meta":
        distinct = min(rows, _DISTINCT_ROWS)
        blocks = random_weights(rng, (distinct, columns), format_name, columns**-0.5)
        repack_rows(matrix, 0, torch.from_numpy(blocks).to(device).view(distinct, -1))
        for plane in matrix.planes:
            for row in range(distinct, rows, distinct) if plane is not None else ():
                plane[row : row + distinct] = plane[: min(distinct, rows - row)]  # type: ignore[index]
    return matrix


class _RandomWeights:
    def __init__(self, header: Header, layers: Sequence[int], device: torch.device) -> None:
        self.device = device
        self._rng = np.random.default_rng(0)
        self._tensors = {name: tensor for name, tensor in header.tensors.items() if not name.startswith("blk.")}
        for index, layer in enumerate(layers):
            parts = _layer_parts(header, layer)
            self._tensors |= {f"blk.{index}.{part}": header.tensors[f"blk.{layer}.{part}"] for part in parts}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors and name != "rope_freqs.weight"

    def matrix(self, name: str) -> Matrix:
        rows, columns = self._tensors[name].shape
        return random_matrix(self._rng, self._tensors[name].format, rows, columns, self.device)

    def vector(self, name: str) -> torch.Tensor:
        mean = 0 if name.endswith(".bias") else 1
        return torch.from_numpy(self._rng.normal(mean, 0.2, self._tensors[name].shape)).to(self.device, torch.float32)


def _layer_parts(header: Header, layer: int) -> dict[str, str]:
    prefix = f"blk.{layer}."
    return {name.removeprefix(prefix): one.format for name, one in header.tensors.items() if name.startswith(prefix)}


def distinct_layers(header: Header) -> list[int]:
    """One layer for each mix of formats."""
    layers = range(read_config(header).layers)
    return list({tuple(sorted(_layer_parts(header, layer).items())): layer for layer in layers}.values())


class Specimen:
    def __init__(
        self,
        header: Header,
        preset: Preset,
        device: torch.device,
        run: Runner,
        layers: Sequence[int],
        context: int = _CONTEXT,
    ) -> None:
        config = dataclasses.replace(read_config(header), layers=len(layers))
        self.model = DenseModel(config, _RandomWeights(header, layers, device), context)
        for layer in self.model.layers:
            layer.attention.key_cache.normal_(generator=_seeded(device))
            layer.attention.value_cache.copy_(layer.attention.key_cache.flip(1))
        self.model.history.random_(config.vocabulary, generator=_seeded(device))
        self.prefiller = Prefiller(self.model, preset, run)
        self.stepper = Stepper(self.model, preset, run)
        self.stepper.configure(Sampling(repetition_penalty=1.1, seed=0))

    def exercise(self, start: int = 131) -> None:
        """Run each path once, at lengths that fill no tile."""
        for count in self.prefiller.warm_up_lengths():
            self.model.length.fill_(start)
            residual, _ = self.prefiller.forward(start, count)
        self.stepper.decoder.logits_from(residual[-1:])
        self.stepper.draw(appended=0)
        self.stepper.eager_step()


def _seeded(device: torch.device) -> torch.Generator | None:
    return None if device.type == "meta" else torch.Generator(device).manual_seed(0)
