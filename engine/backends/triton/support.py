"""Whether the Triton engine takes a file with these settings. It imports no torch, which takes seconds."""

from redkiln.engine.gguf.header import Header
from redkiln.engine.models.drafters import check_on_triton, ways_to_speculate
from redkiln.engine.models.parts import Attention
from redkiln.engine.models.reading import read_spec
from redkiln.engine.models.refusals import Unsupported
from redkiln.engine.settings import Settings
from redkiln.presets.preset import Preset

_KV_TYPES = ("f16", "q8_0")


def check_supported(header: Header, settings: Settings, preset: Preset) -> None:
    if preset.triton_objection:
        raise Unsupported(preset.triton_objection)
    if settings.kv_type not in _KV_TYPES:
        raise Unsupported(f"does not implement kv_type={settings.kv_type}")
    if settings.flash_attention is False:
        raise Unsupported("has no attention but flash attention")
    if settings.gpu_layers is not None:
        raise Unsupported("keeps all layers on the GPU, so it does not take gpu_layers")
    spec = read_spec(header)
    if settings.speculation:  # `auto` takes only what the engine implements
        check_on_triton(header, ways_to_speculate(header, settings, "triton")[0][0])
    if (tokens := len(header.metadata.get("tokenizer.ggml.tokens", ()))) not in (0, spec.vocabulary):
        fix = "Download the model again."
        raise Unsupported(f"finds {tokens:,} tokens for an embedding of {spec.vocabulary:,}", fix)
    for attention in set(spec.attentions):
        if settings.kv_type == "q8_0" and (size := attention.cache_shape(1).size) % 32:
            raise Unsupported(f"does not implement kv_type=q8_0 with a head size of {size}")
        is_plain = isinstance(attention, Attention) and not (attention.window or attention.sinks or attention.indexer)
        if preset.prefill_attention == "vendor" and not (is_plain and settings.kv_type == "f16"):
            fix = "Use --set prefill_attention=triton."
            raise Unsupported(
                "cannot pass a window, sinks, an indexer, a latent or a quantised cache to the vendor's attention", fix
            )
