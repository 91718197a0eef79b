"""Random matrices on the device, for checking and timing kernels with no model file."""

import numpy as np
import torch

from redkiln.engine.files.random_blocks import random_weights
from redkiln.kernels.matrix import Matrix, empty_matrix
from redkiln.kernels.repack import repack_rows


def random_matrix(rng: np.random.Generator, format_name: str, rows: int, columns: int, device: torch.device) -> Matrix:
    matrix = empty_matrix(format_name, rows, columns, device)
    if device.type != "meta":
        blocks = random_weights(rng, (rows, columns), format_name, columns**-0.5)
        repack_rows(matrix, 0, torch.from_numpy(blocks).to(device).view(rows, -1))
    return matrix
