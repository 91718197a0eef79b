import numpy as np
import pytest
import torch

from redkiln.engine.backends.triton.dummy_model import random_matrix
from redkiln.engine.hardware.detection import detect_gpus, select_gpu
from redkiln.engine.hardware.placement import preset_name
from redkiln.kernels.checks.compare import TOLERANCE, reference_error
from redkiln.kernels.elementwise.activation import empty_activation, store_activation_reference
from redkiln.presets.preset import load_preset


class Bench:
    """Seeded inputs on the device that runs the real kernels."""

    def __init__(self, device):
        self.device = device
        self.preset = load_preset(preset_name(select_gpu(detect_gpus(), None) if device.type == "cuda" else None))
        self._rng = np.random.default_rng(0)

    def floats(self, *shape, dtype=torch.float32):
        return torch.from_numpy(self._rng.standard_normal(shape)).to(self.device, dtype)

    def with_outliers(self, tokens, columns):
        """Real models reach activations of 1e5, which random weights never do."""
        values = self.floats(tokens, columns)
        values[-1, 5] = 1e5
        return values

    def ints(self, *values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def matrix(self, format_name, rows, columns, experts=1):
        return random_matrix(self._rng, format_name, rows, columns, self.device, experts)

    def activation(self, tokens, columns):
        activation = empty_activation(tokens, columns, self.device)
        values = self.with_outliers(tokens, columns) if tokens > 1 else self.floats(1, columns)
        store_activation_reference(activation, values, None)
        return activation

    def assert_matches_reference(self, op, *arguments):
        assert reference_error(op, *arguments) < TOLERANCE


@pytest.fixture
def bench(real_kernels):
    return Bench(real_kernels)
