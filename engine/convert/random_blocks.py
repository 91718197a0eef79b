"""Random weights, made directly as GGUF blocks: mean 0 and a chosen deviation."""

import math
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from redkiln.presets.formats import WEIGHT_FORMATS, tensor_types

# Larger tensors repeat a pool of about this many weights. The odd count keeps their rows distinct.
_POOL_BLOCKS_OF_256 = 8191


def random_weights(
    rng: np.random.Generator, shape: tuple[int, ...], format_name: str, deviation: float
) -> NDArray[np.uint8]:
    _, block_weights, block_bytes = tensor_types()[format_name]
    blocks = math.prod(shape) // block_weights
    pooled = min(blocks, _POOL_BLOCKS_OF_256 * 256 // block_weights + 2)
    if format_name == "IQ1_M" or WEIGHT_FORMATS[format_name].scale_at is not None:
        pool = _quantised_blocks(rng, pooled, format_name, deviation)
    elif format_name == "MXFP4":
        pool = _mxfp4_blocks(rng, pooled, deviation)
    else:
        values = rng.standard_normal(pooled, dtype=np.float32) * np.float32(deviation)
        pool = gguf.quants.quantize(values, gguf.GGMLQuantizationType[format_name]).view(np.uint8)
    return np.resize(pool, blocks * block_bytes)


def _quantised_blocks(rng: np.random.Generator, count: int, format_name: str, deviation: float) -> NDArray[np.uint8]:
    blocks = rng.integers(0, 256, (count, tensor_types()[format_name].block_bytes), dtype=np.uint8)
    if format_name in ("Q4_K", "Q5_K"):
        scales = rng.integers(8, 63, (count, 8), dtype=np.uint8)
        blocks[:, 4:16] = _pack_six_bit(scales, scales - 1 + rng.integers(0, 3, (count, 8), dtype=np.uint8))
    if format_name == "Q2_K":
        blocks[:, :16] = (blocks[:, :16] & 15) * 17
    # Random signs cancel the half-step bias of the symmetric formats.
    scale = rng.uniform(0.5, 1.5, count) * rng.choice([-1, 1], count)
    _set_scales(blocks, format_name, scale)
    _set_scales(blocks, format_name, scale * deviation / _values(blocks[:1024], format_name).std())
    return blocks


def _values(blocks: NDArray[np.uint8], format_name: str) -> NDArray[Any]:
    if format_name == "Q2_0":  # which the gguf package lacks
        codes = blocks[:, 2:, None] >> np.arange(0, 8, 2) & 3
        return np.asarray((codes.reshape(len(blocks), -1) - 1) * blocks[:, :2].view(np.float16).astype(np.float32))
    return gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[format_name])


def _mxfp4_blocks(rng: np.random.Generator, count: int, deviation: float) -> NDArray[np.uint8]:
    """Its scales are powers of two, so the two nearest are mixed."""
    blocks = rng.integers(0, 256, (count, 17), dtype=np.uint8)
    ideal = deviation / np.std(gguf.quants.MXFP4.kvalues)
    lower = math.floor(math.log2(ideal))
    blocks[:, 0] = 128 + lower + (rng.random(count) < ((ideal / 2.0**lower) ** 2 - 1) / 3)
    return blocks


def _set_scales(blocks: NDArray[np.uint8], format_name: str, scale: NDArray[Any]) -> None:
    if format_name == "IQ1_M":  # its scale lies in the top nibbles of its last four 16-bit words
        nibbles = scale.astype(np.float16).view(np.uint16)[:, None] >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
        return
    at, centre = WEIGHT_FORMATS[format_name].scale_at, WEIGHT_FORMATS[format_name].centre
    assert at is not None
    fields = np.stack([scale] if centre is None else [scale, scale * centre], axis=1).astype(np.float16).view(np.uint8)
    blocks[:, at : at + fields.shape[1]] = fields


def _pack_six_bit(scales: NDArray[Any], minimums: NDArray[Any]) -> NDArray[np.uint8]:
    first = [six_bit[:, :4] | (six_bit[:, 4:] >> 4 << 6) for six_bit in (scales, minimums)]
    return np.concatenate([*first, (scales[:, 4:] & 15) | (minimums[:, 4:] << 4)], axis=1, dtype=np.uint8)
