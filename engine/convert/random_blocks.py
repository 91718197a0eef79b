"""Random weights, made directly as GGUF blocks: mean 0 and a chosen deviation."""

import math
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from redkiln.presets.formats import WEIGHT_FORMATS

# Larger tensors repeat a pool of about this many weights. The odd count keeps their rows distinct.
_POOL_BLOCKS_OF_256 = 8191


def random_weights(
    rng: np.random.Generator, shape: tuple[int, ...], format_name: str, deviation: float
) -> NDArray[np.uint8]:
    kind = gguf.GGMLQuantizationType[format_name]
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = math.prod(shape) // block_weights
    pooled = min(blocks, _POOL_BLOCKS_OF_256 * 256 // block_weights + 2)
    if format_name in WEIGHT_FORMATS and WEIGHT_FORMATS[format_name].scale_at is not None:
        pool = _quantised_blocks(rng, pooled, kind, deviation)
    elif format_name == "MXFP4":
        pool = _mxfp4_blocks(rng, pooled, deviation)
    else:
        values = rng.standard_normal(pooled, dtype=np.float32) * np.float32(deviation)
        pool = gguf.quants.quantize(values, kind).view(np.uint8)
    return np.resize(pool, blocks * block_bytes)


def _quantised_blocks(
    rng: np.random.Generator, count: int, kind: gguf.GGMLQuantizationType, deviation: float
) -> NDArray[np.uint8]:
    blocks = rng.integers(0, 256, (count, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    if kind.name in ("Q4_K", "Q5_K"):
        scales = rng.integers(8, 63, (count, 8), dtype=np.uint8)
        blocks[:, 4:16] = _pack_six_bit(scales, scales - 1 + rng.integers(0, 3, (count, 8), dtype=np.uint8))
    if kind.name == "Q2_K":
        blocks[:, :16] = (blocks[:, :16] & 15) * 17
    # Random signs cancel the half-step bias of the symmetric formats.
    scale = rng.uniform(0.5, 1.5, count) * rng.choice([-1, 1], count)
    _set_scales(blocks, kind.name, scale)
    _set_scales(blocks, kind.name, scale * deviation / gguf.quants.dequantize(blocks[:1024], kind).std())
    return blocks


def _mxfp4_blocks(rng: np.random.Generator, count: int, deviation: float) -> NDArray[np.uint8]:
    """Its scales are powers of two, so the two nearest are mixed."""
    blocks = rng.integers(0, 256, (count, 17), dtype=np.uint8)
    ideal = deviation / np.std(gguf.quants.MXFP4.kvalues)
    lower = math.floor(math.log2(ideal))
    blocks[:, 0] = 128 + lower + (rng.random(count) < ((ideal / 2.0**lower) ** 2 - 1) / 3)
    return blocks


def _set_scales(blocks: NDArray[np.uint8], format_name: str, scale: NDArray[Any]) -> None:
    at, centre = WEIGHT_FORMATS[format_name].scale_at, WEIGHT_FORMATS[format_name].centre
    assert at is not None
    fields = np.stack([scale] if centre is None else [scale, scale * centre], axis=1).astype(np.float16).view(np.uint8)
    blocks[:, at : at + fields.shape[1]] = fields


def _pack_six_bit(scales: NDArray[Any], minimums: NDArray[Any]) -> NDArray[np.uint8]:
    first = [six_bit[:, :4] | (six_bit[:, 4:] >> 4 << 6) for six_bit in (scales, minimums)]
    return np.concatenate([*first, (scales[:, 4:] & 15) | (minimums[:, 4:] << 4)], axis=1, dtype=np.uint8)
