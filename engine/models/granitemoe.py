"""`granitemoe`: Llama's attention and an MoE, with factors on the embedding, updates, scores and logits."""

from dataclasses import replace

from redkiln.engine.models.keys import Keys
from redkiln.engine.models.spec import ModelSpec, Stage


def describe(keys: Keys) -> ModelSpec:
    attention = keys.attention(interleaved=True)
    attention = replace(attention, scale=keys.take("attention.scale", float, attention.scale))
    layer = Stage(attention, "attn_norm"), Stage(keys.moe(width_key="feed_forward_length"), "ffn_norm")
    spec, update_scale = keys.model([layer] * keys.layers), keys.take("residual_scale", float, 1.0) or 1.0
    # The residual is kept divided by the updates' factor, which only the norms' epsilon can see.
    return replace(
        spec,
        embedding_scale=keys.take("embedding_scale", float, 1.0) / update_scale,
        epsilon=spec.epsilon / update_scale**2,
        logit_scale=1 / (keys.take("logit_scale", float) or 1.0),
    )
