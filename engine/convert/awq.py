"""An AWQ matrix as Q4_1, with the 4-bit codes it already has.

AWQ's weight is `(code - zero) * scale`, and Q4_1's is `code * d + m`. So `d` is the scale, and the one new
rounding is that of `m = -zero * scale` to fp16.
"""

from dataclasses import dataclass

import numpy as np
from gguf.utility import LocalTensor
from numpy.typing import NDArray

from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.convert.convertible import AWQ_BLOCK
from redkiln.engine.convert.shards import read_floats, read_rows

NIBBLE_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
"""A 32-bit word holds eight neighbouring outputs: these, from its lowest nibble up."""
CODES_PER_WORD = len(NIBBLE_ORDER)


@dataclass(frozen=True)
class AwqMatrix:
    """All three are stored transposed: a row is an input, or a group of inputs."""

    name: str
    codes: LocalTensor
    zeros: LocalTensor
    scales: LocalTensor

    def q4_1_rows(self) -> NDArray[np.uint8]:
        codes = _unpack(self.codes)
        halves = codes.reshape(len(codes), -1, 2, AWQ_BLOCK // 2)
        blocks_per_group = halves.shape[1] // self.scales.shape[0]
        factors = self._factors().repeat(blocks_per_group, axis=1)
        blocks = np.concatenate([factors.view(np.uint8), halves[:, :, 0] | (halves[:, :, 1] << 4)], axis=-1)
        return blocks.reshape(len(codes), -1)

    def _factors(self) -> NDArray[np.float16]:
        """`d` and `m`, as [output, group, 2]."""
        scales = read_floats(self.scales).T
        with np.errstate(over="ignore", invalid="ignore"):
            factors = np.stack([scales, -scales * _unpack(self.zeros)], axis=-1).astype(np.float16, order="C")
        if not np.isfinite(factors).all():
            raise RedkilnError(f"{self.name} has a scale that is not a number, or is too large for fp16.")
        return factors


def _unpack(tensor: LocalTensor) -> NDArray[np.uint8]:
    """One byte for each 4-bit value, and a row for each output."""
    words = np.ascontiguousarray(read_rows(tensor).view("<u4").T)
    values = np.empty((len(words) * CODES_PER_WORD, words.shape[1]), np.uint8)
    for nibble, output in enumerate(NIBBLE_ORDER):
        values[output::CODES_PER_WORD] = (words >> (4 * nibble)) & 15
    return values
