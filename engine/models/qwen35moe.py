"""`qwen35moe`: `qwen35` with a mixture of experts, and a shared one."""

from redkiln.engine.models.keys import Keys
from redkiln.engine.models.parts import Moe
from redkiln.engine.models.qwen35 import describe_hybrid
from redkiln.engine.models.refusals import Unsupported
from redkiln.engine.models.spec import ModelSpec


def describe(keys: Keys) -> ModelSpec:
    return describe_hybrid(keys, with_shared_expert(keys))


def with_shared_expert(keys: Keys) -> Moe:
    moe = keys.moe(shared=True)
    if (width := keys.take("expert_shared_feed_forward_length", int)) != moe.width:
        raise Unsupported(f"does not implement a shared expert of width {width} beside others of {moe.width}")
    return moe
