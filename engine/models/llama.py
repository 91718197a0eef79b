"""`llama`, `qwen2` and `qwen3`: dense, and different only in how RoPE pairs and in what their files hold."""

from dataclasses import replace

from redkiln.engine.models.keys import Keys
from redkiln.engine.models.parts import FeedForward
from redkiln.engine.models.spec import ModelSpec, Stage


def describe(keys: Keys) -> ModelSpec:
    name = keys.header.architecture
    attention = keys.attention(interleaved=name == "llama", qk_norm=name == "qwen3")
    has_divisors = name == "llama" and keys.has_tensor("rope_freqs.weight")
    attention = replace(attention, rope=replace(attention.rope, has_divisors=has_divisors))
    layer = Stage(attention, "attn_norm"), Stage(FeedForward(keys.take("feed_forward_length", int)), "ffn_norm")
    return keys.model([layer] * keys.layers)
