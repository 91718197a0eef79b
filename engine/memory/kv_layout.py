"""How llama.cpp lays out a model's KV cache, layer by layer, worked out from the header."""

from dataclasses import dataclass

from redkiln.engine.gguf.header import Header

_PADDING = 256


@dataclass(frozen=True)
class _Windows:
    """What llama.cpp assumes of an architecture where its file is silent."""

    period: int
    """One layer in so many sees the whole context: the last of them, or with `full_first` the first."""
    full_first: bool = False
    size: int = 0


_ARCHITECTURES = {
    **dict.fromkeys(("afmoe", "cohere2", "exaone-moe", "limite", "mellum", "muse-glimmer", "olmo2"), _Windows(4)),
    **dict.fromkeys(("cohere2moe", "laguna", "smallthinker"), _Windows(4, full_first=True)),
    **dict.fromkeys(("gemma3n", "ricursive"), _Windows(5)),
    "gemma2": _Windows(2, size=4096),
    "gemma3": _Windows(6),
    "gpt-oss": _Windows(2),
    "llama4": _Windows(4, size=8192),
    "plamo3": _Windows(8),
}
_EXAONE4_32B_LAYERS, _GEMMA3N_CACHED_LAYERS = 64, 20


@dataclass(frozen=True)
class LayerCache:
    values: int = 0
    """Keys and values, for each token."""
    window: int = 0

    def tokens(self, context: int, chunk: int) -> int:
        """A sliding window's layer keeps its window and one chunk."""
        held = min(context, self.window + chunk) if self.window else context
        return held + -held % _PADDING


def whole_number(header: Header, key: str, layer: int | None = None, default: int = 0) -> int:
    """Some architectures give a value for each layer; with no `layer`, the largest counts."""
    value = header.hyperparameter(key, default)
    if isinstance(value, list):
        value = value[layer] if layer is not None and layer < len(value) else max(value, default=default)
    return value if isinstance(value, int) else default


def layer_cache(header: Header, layer: int, is_latent: bool) -> LayerCache:
    if layer >= _cached_layers(header):
        return LayerCache()
    window = _window(header, layer)
    usual_size = whole_number(header, "embedding_length") // (whole_number(header, "attention.head_count") or 1)

    def size(kind: str) -> int:
        full = whole_number(header, f"attention.{kind}_length", default=usual_size)
        return whole_number(header, f"attention.{kind}_length_swa", default=full) if window else full

    heads = whole_number(header, "attention.head_count", layer)
    kv_heads = whole_number(header, "attention.head_count_kv", layer, heads)
    # Latent attention keeps one vector that serves as key and value.
    values = kv_heads * (size("key") + (0 if is_latent else size("value")))
    if header.architecture == "qwen4exp":  # its indexer keeps a token's key, and room for a block's beside it
        values += 2 * whole_number(header, "attention.indexer.key_length")
    return LayerCache(values, window)


def _cached_layers(header: Header) -> int:
    """The layers after these read an earlier layer's cache."""
    if header.architecture == "gemma3n":
        return _GEMMA3N_CACHED_LAYERS
    return whole_number(header, "block_count") - whole_number(header, "attention.shared_kv_layers")


def _window(header: Header, layer: int) -> int:
    usual = _ARCHITECTURES.get(header.architecture)
    if (header.architecture, whole_number(header, "block_count")) == ("exaone4", _EXAONE4_32B_LAYERS):
        usual = _Windows(4, size=4096)
    size = whole_number(header, "attention.sliding_window", default=usual.size if usual else 0)
    if isinstance(pattern := header.hyperparameter("attention.sliding_window_pattern"), list):
        return size if layer < len(pattern) and pattern[layer] else 0
    if not usual:  # llama.cpp leaves out the window that some files name, such as Phi-3's
        return 0
    period = whole_number(header, "attention.sliding_window_pattern", default=usual.period)
    return size if not period or (layer + (not usual.full_first)) % period else 0
