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
class FlashNext:
    """What `qwen4exp` has beside a hybrid's parts."""

    rank: int
    index_size: int
    index_tokens: int
    ngram_heads: int
    """For 2-grams, and as many for 3-grams."""
    ngram_rows: int
    """For each head."""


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
    dense_width: int = 0
    """Of the dense networks in a model whose `feed_forward` is its experts'."""
    global_kv_heads: int = 0
    """Of Gemma 4's layers that see everything, where those take their values from their keys."""
    keys: tuple[tuple[str, int], ...] = ()
    """Further metadata."""
    flash_next: FlashNext | None = None


def _shared_and_embedded(shared_layers: int, width: int) -> tuple[tuple[str, int], ...]:
    return ("attention.shared_kv_layers", shared_layers), ("embedding_length_per_layer_input", width)


_TINY = Shape("llama", 2, 256, 512, 4, 2, 64, 500, context=2048, rope_base=1e4)
_TINY_MOE = replace(_TINY, feed_forward=256, experts=6, experts_used=2)
_TINY_GEMMA4 = replace(_TINY, architecture="gemma4", tied=True, window=24, global_kv_heads=1)
_GEMMA4 = Shape("gemma4", 30, 2816, 0, 16, 8, 256, 262_144, tied=True, window=1024)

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
    "qwen35-27b": Shape("qwen35", 64, 5120, 17408, 24, 4, 256, 248_320, delta_net=DeltaNet(16, 48, 128)),
    "qwen3next-80b-a3b": Shape(
        "qwen3next", 48, 2048, 512, 16, 2, 256, 151_936, experts=512, experts_used=10, delta_net=DeltaNet(16, 32, 128)
    ),
    "flash-next": Shape(
        *("qwen4exp", 48, 2560, 640, 24, 2, 256, 248_320),
        experts=512,
        experts_used=10,
        delta_net=DeltaNet(16, 48, 128),
        default_format="IQ3_S",
        flash_next=FlashNext(320, 128, 2048, 8, 20_000_089),
    ),
    "gemma4-12b": replace(_GEMMA4, layers=48, hidden=3840, feed_forward=15360, global_kv_heads=1),
    "gemma4-26b-a4b": replace(
        _GEMMA4, feed_forward=704, dense_width=2112, experts=128, experts_used=8, global_kv_heads=2
    ),
    "gemma4-e4b": replace(
        _GEMMA4,
        layers=42,
        hidden=2560,
        feed_forward=10240,
        heads=8,
        kv_heads=2,
        window=512,
        keys=_shared_and_embedded(18, 256),
    ),
    "glm-4.7-flash": Shape(
        "deepseek2", 47, 2048, 1536, 20, 1, 256, 154_880, 202_752, experts=64, experts_used=4, dense_width=10240
    ),
    "granite-1b-a400m": Shape("granitemoe", 24, 1024, 512, 16, 8, 64, 49_155, 131_072, 1.5e6, True, 32, 8),
    "mistral3-14b": Shape("mistral3", 40, 5120, 16384, 32, 8, 128, 131_072, rope_base=1e9),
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
    "tiny-qwen3next": replace(_TINY_MOE, architecture="qwen3next", delta_net=DeltaNet(2, 4, 64)),
    "tiny-qwen4exp": replace(
        _TINY_MOE, architecture="qwen4exp", delta_net=DeltaNet(2, 4, 64), flash_next=FlashNext(64, 32, 32, 2, 1009)
    ),
    "tiny-gemma4": _TINY_GEMMA4,
    "tiny-gemma4-moe": replace(_TINY_GEMMA4, feed_forward=256, dense_width=320, experts=6, experts_used=2),
    "tiny-gemma4-e": replace(_TINY_GEMMA4, layers=4, global_kv_heads=0, keys=_shared_and_embedded(2, 64)),
    "tiny-deepseek2": replace(_TINY_MOE, architecture="deepseek2", kv_heads=1, head_size=128, dense_width=512),
    "tiny-granitemoe": replace(_TINY_MOE, architecture="granitemoe", tied=True),
    "tiny-mistral3": replace(_TINY, architecture="mistral3", keys=(("rope.scaling.original_context_length", 32),)),
}
for _name in ("tiny-qwen35moe", "tiny-qwen4exp", "qwen35-27b", "qwen35-35b-a3b", "flash-next"):
    SHAPES[f"{_name}-mtp"] = replace(SHAPES[_name], has_draft_layer=True)


def parse_shape(text: str) -> tuple[str, str]:
    """Split `SHAPE` or `SHAPE:FORMAT` into a known shape name and a known format."""
    name, _, format_name = text.partition(":")
    name, format_name = name.lower(), format_name.upper()
    if name not in SHAPES:
        raise RedkilnError(f"There is no synthetic shape {name!r}.", f"Use one of: {', '.join(SHAPES)}.")
    shape = SHAPES[name]
    formats = _FOR_ANY_WIDTH if shape.hidden % 256 else FORMATS
    if (format_name := format_name or shape.default_format) not in formats:
        raise RedkilnError(f"The synthetic {name} cannot be {format_name}.", f"Use one of: {', '.join(formats)}.")
    return name, format_name
