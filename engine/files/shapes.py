"""The shapes that `synthetic:SHAPE` can write."""

from dataclasses import dataclass, replace

from redkiln.engine.errors import RedkilnError

MIX = "Q4_K_M"
FORMATS = (MIX, "F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K")


@dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet in three layers of four."""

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


_TINY = Shape("llama", 2, 256, 512, 4, 2, 64, 500, context=2048, rope_base=1e4)

SHAPES = {
    "qwen3-8b": Shape("qwen3", 36, 4096, 12288, 32, 8, 128, 151_936),
    "qwen3-30b-a3b": Shape("qwen3moe", 48, 2048, 768, 32, 4, 128, 151_936, experts=128, experts_used=8),
    "qwen35-35b-a3b": Shape(
        "qwen35moe", 40, 2048, 512, 16, 2, 256, 248_320, experts=256, experts_used=8, delta_net=DeltaNet(16, 32, 128)
    ),
    "tiny-llama": _TINY,
    "tiny-qwen2": replace(_TINY, architecture="qwen2", tied=True),
    "tiny-qwen3": replace(_TINY, architecture="qwen3", head_size=128),
    "tiny-qwen3moe": replace(_TINY, architecture="qwen3moe", feed_forward=256, experts=6, experts_used=2),
    "tiny-qwen35moe": replace(
        _TINY, architecture="qwen35moe", layers=4, experts=6, experts_used=2, delta_net=DeltaNet(2, 4, 64)
    ),
}


def parse_shape(text: str) -> tuple[str, str]:
    """Split `SHAPE` or `SHAPE:FORMAT` into a known shape name and a known format."""
    name, _, format_name = text.partition(":")
    name, format_name = name.lower(), format_name.upper() or MIX
    if name not in SHAPES:
        raise RedkilnError(f"There is no synthetic shape {name!r}.", f"Use one of: {', '.join(SHAPES)}.")
    if format_name not in FORMATS:
        raise RedkilnError(f"Synthetic models cannot be {format_name}.", f"Use one of: {', '.join(FORMATS)}.")
    return name, format_name
