"""The weight formats that the Triton engine runs: all that is known of them without torch.

Their planes and decoders are in `kernels/formats/`.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple


@dataclass(frozen=True)
class Format:
    block: int
    """A matrix's columns are a multiple of this."""
    growth: float = 1
    """Its bytes on the device over those in the file. It is over 1 where packed scales become bytes."""
    is_float: bool = False
    is_low_bit: bool = False
    """Real files keep the head and the attention's values finer, and so do synthetic ones."""
    scale_at: int | None = None
    """The byte at which a block keeps its float16 scale. Random weights are made by setting it."""
    centre: float | None = None
    """The multiple of that scale in the field after it which centres random codes on 0."""


WEIGHT_FORMATS = {
    "F32": Format(32, is_float=True),
    "F16": Format(32, is_float=True),
    "BF16": Format(32, is_float=True),
    "Q8_0": Format(32, scale_at=0),
    "Q4_0": Format(32, scale_at=0),
    "Q4_1": Format(32, scale_at=0, centre=-7.5),
    "Q5_0": Format(32, scale_at=0),
    "Q5_1": Format(32, scale_at=0, centre=-15.5),
    "IQ4_NL": Format(32, is_low_bit=True, scale_at=0),
    "MXFP4": Format(32),
    "Q2_K": Format(256, is_low_bit=True, scale_at=80, centre=1.5),
    "Q3_K": Format(256, growth=114 / 110, is_low_bit=True, scale_at=108),
    "Q4_K": Format(256, scale_at=0, centre=7.5),
    "Q5_K": Format(256, scale_at=0, centre=15.5),
    "Q6_K": Format(256, scale_at=208),
    "IQ4_XS": Format(256, growth=138 / 136, is_low_bit=True, scale_at=0),
    "IQ3_S": Format(256, growth=114 / 110, is_low_bit=True, scale_at=0),
    "IQ3_XXS": Format(256, is_low_bit=True, scale_at=0),
    "IQ2_S": Format(256, is_low_bit=True, scale_at=0),
    "IQ2_XS": Format(256, is_low_bit=True, scale_at=0),
    "IQ2_XXS": Format(256, is_low_bit=True, scale_at=0),
    "IQ1_M": Format(256, growth=58 / 56, is_low_bit=True),
    "Q2_0": Format(64, is_low_bit=True, scale_at=0),
}


class TensorType(NamedTuple):
    number: int
    """What a GGUF file calls it."""
    block_weights: int
    block_bytes: int


_NEWER_THAN_GGUF = {"Q2_0": TensorType(42, 64, 18)}
"""llama.cpp has these, and the gguf package does not yet."""


@cache
def tensor_types() -> dict[str, TensorType]:
    """Every type whose size is known, whether or not the Triton engine runs it."""
    from gguf import GGML_QUANT_SIZES  # slow to import

    return {kind.name: TensorType(kind.value, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()} | _NEWER_THAN_GGUF
