"""`mistral3`, for text: Llama, with queries that grow with their position, and YaRN's magnitude taken back."""

import math
from dataclasses import replace

from redkiln.engine.models.keys import Keys
from redkiln.engine.models.parts import FeedForward
from redkiln.engine.models.spec import ModelSpec, Stage


def describe(keys: Keys) -> ModelSpec:
    attention = keys.attention(interleaved=True)
    rope, taken_back = attention.rope, keys.take("rope.scaling.yarn_log_multiplier", float, 0.0)
    if rope.scaling == "yarn":
        rope = replace(rope, magnitude=rope.magnitude / (1 + 0.1 * taken_back * math.log(max(rope.factor, 1))))
    attention = replace(attention, rope=rope, temperature=keys.take("attention.temperature_scale", float, 0.0))
    layer = Stage(attention, "attn_norm"), Stage(FeedForward(keys.take("feed_forward_length", int)), "ffn_norm")
    return keys.model([layer] * keys.layers)
