"""`gpt-oss`: a mixture with biases and a clamped SwiGLU; attention with sinks, and a window in every other layer."""

from dataclasses import replace

from redkiln.engine.models.keys import Keys
from redkiln.engine.models.spec import ModelSpec, Stage


def describe(keys: Keys) -> ModelSpec:
    whole = keys.attention(output_bias=True, sinks=True)
    local_rope = replace(whole.rope, base=keys.take("rope.freq_base_swa", float, whole.rope.base))
    mixture = Stage(keys.moe(gating="clamped swiglu", biases=True), "post_attention_norm")
    return keys.model(
        (Stage(replace(whole, window=window, rope=local_rope) if window else whole, "attn_norm"), mixture)
        for window in keys.windows(period=2)
    )
