"""`gemma3`, for text: a norm after each part too, GeGLU, and a window in five layers of six."""

from dataclasses import replace

from redkiln.engine.models.keys import Keys
from redkiln.engine.models.parts import FeedForward
from redkiln.engine.models.spec import ModelSpec, Stage

_LAYERS_OF_27B = 62


def describe(keys: Keys) -> ModelSpec:
    whole = keys.attention(qk_norm=True)
    if keys.layers == _LAYERS_OF_27B:  # its file does not hold its scale, so llama.cpp too knows it by this
        whole = replace(whole, scale=(keys.hidden // whole.heads) ** -0.5)
    local_rope = replace(whole.rope, base=keys.take("rope.freq_base_swa", float, 10_000.0), factor=1.0)
    feed_forward = Stage(FeedForward(keys.take("feed_forward_length", int), "geglu"), "ffn_norm", "post_ffw_norm")
    attentions = (
        replace(whole, window=window, rope=local_rope) if window else whole for window in keys.windows(period=6)
    )
    layers = [(Stage(attention, "attn_norm", "post_attention_norm"), feed_forward) for attention in attentions]
    return keys.model(
        layers, embedding_scale=keys.hidden**0.5, logit_cap=keys.take("final_logit_softcapping", float, 0)
    )
