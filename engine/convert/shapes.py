"""The shapes that `synthetic:SHAPE` can write."""

from dataclasses import dataclass, replace

from redkiln.engine.common.errors import RedkilnError
from redkiln.presets.formats import WEIGHT_FORMATS

MIX = "Q4_K_M"
LOW_BIT = tuple(name for name, stored in WEIGHT_FORMATS.items() if stored.is_low_bit)
FORMATS = (MIX, *WEIGHT_FORMATS)
# A low-bit model's head is Q6_K, whose blocks are of 256.
_FOR_ANY_WIDTH = tuple(name for name, stored in WEIGHT_FORMATS.items() if stored.block < 256 and not stored.is_low_bit)


@dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet in three layers of four, or in every other layer of a tiny model."""

    key_heads: int
    value_heads: int
    state: int
    convolution: int = 4


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    hidden: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int = 262_144
    rope_base: float = 1e6
    tied: bool = False
    experts: int = 0
    experts_used: int = 0
    delta_net: DeltaNet | None = None
    window: int = 0
    default_format: str = MIX
    has_draft_layer: bool = False


_TINY = Shape("llama", 2, 256, 512, 4, 2, 64, 500, context=2048, rope_base=1e4)

SHAPES = {
    "qwen3-8b": Shape("qwen3", 36, 4096, 12288, 32, 8, 128, 151_936),
    "qwen3-30b-a3b": Shape("qwen3moe", 48, 2048, 768, 32, 4, 128, 151_936, experts=128, experts_used=8),
    "qwen35-35b-a3b": Shape(
        "qwen35moe", 40, 2048, 512, 16, 2, 256, 248_320, experts=256, experts_used=8, delta_net=DeltaNet(16, 32, 128)
    ),
    "gpt-oss-20b": Shape(
        "gpt-oss",
        24,
        2880,
        2880,
        64,
        8,
        64,
        201_088,
        131_072,
        1.5e5,
        experts=32,
        experts_used=4,
        window=128,
        default_format="MXFP4",
    ),
    "gemma3-12b": Shape("gemma3", 48, 3840, 15360, 16, 8, 256, 262_208, 131_072, tied=True, window=1024),
    "tiny-llama": _TINY,
    "tiny-qwen2": replace(_TINY, architecture="qwen2", tied=True),
    "tiny-qwen3": replace(_TINY, architecture="qwen3", head_size=128),
    "tiny-qwen3moe": replace(_TINY, architecture="qwen3moe", feed_forward=256, experts=6, experts_used=2),
    "tiny-gpt-oss": replace(
        _TINY, architecture="gpt-oss", feed_forward=384, experts=6, experts_used=2, window=24, default_format="MXFP4"
    ),
    "tiny-gemma3": replace(_TINY, architecture="gemma3", rope_base=1e5, tied=True, window=24),
    "tiny-qwen35": replace(_TINY, architecture="qwen35", delta_net=DeltaNet(2, 4, 64)),
    "tiny-qwen35moe": replace(
        _TINY, architecture="qwen35moe", feed_forward=256, experts=6, experts_used=2, delta_net=DeltaNet(2, 4, 64)
    ),
}
SHAPES["tiny-qwen35moe-mtp"] = replace(SHAPES["tiny-qwen35moe"], has_draft_layer=True)


def parse_shape(text: str) -> tuple[str, str]:
    """Split `SHAPE` or `SHAPE:FORMAT` into a known shape name and a known format."""
    name, _, format_name = text.partition(":")
    name, format_name = name.lower(), format_name.upper()
    if name not in SHAPES:
        raise RedkilnError(f"There is no synthetic shape {name!r}.", f"Use one of: {', '.join(SHAPES)}.")
    shape = SHAPES[name]
    formats = _FOR_ANY_WIDTH if shape.hidden % 256 or shape.feed_forward % 256 else FORMATS
    if (format_name := format_name or shape.default_format) not in formats:
        raise RedkilnError(f"The synthetic {name} cannot be {format_name}.", f"Use one of: {', '.join(formats)}.")
    return name, format_name
