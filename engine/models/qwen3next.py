"""`qwen3next`: as `qwen35moe`, but with one axis of RoPE, and with the value heads of a key head side by side."""

from redkiln.engine.models.keys import Keys
from redkiln.engine.models.qwen35 import describe_hybrid
from redkiln.engine.models.qwen35moe import with_shared_expert
from redkiln.engine.models.spec import ModelSpec


def describe(keys: Keys) -> ModelSpec:
    return describe_hybrid(keys, with_shared_expert(keys), has_sections=False, is_grouped=True)
