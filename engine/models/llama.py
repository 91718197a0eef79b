"""`llama`, `qwen2` and `qwen3`: dense, and different only in how RoPE pairs and in what their files hold."""

from redkiln.engine.models.keys import Keys
from redkiln.engine.models.spec import FeedForward, ModelSpec, Stage


def describe(keys: Keys) -> ModelSpec:
    name = keys.header.architecture
    attention = keys.attention(interleaved=name == "llama", qk_norm=name == "qwen3")
    layer = Stage(attention, "attn_norm"), Stage(FeedForward(keys.take("feed_forward_length", int)), "ffn_norm")
    return keys.model([layer] * keys.layers, has_rope_divisors=name == "llama" and keys.has_tensor("rope_freqs.weight"))
