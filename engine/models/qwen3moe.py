"""`qwen3moe`: Qwen3's attention, and a mixture of experts."""

from redkiln.engine.models.keys import Keys
from redkiln.engine.models.spec import ModelSpec, Stage


def describe(keys: Keys) -> ModelSpec:
    keys.ignore("expert_shared_feed_forward_length")  # some files hold it, though there is no shared expert
    layer = Stage(keys.attention(qk_norm=True), "attn_norm"), Stage(keys.moe(), "ffn_norm")
    return keys.model([layer] * keys.layers)
