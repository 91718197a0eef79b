"""`deepseek2`, as GLM-4.7-Flash uses it: latent attention, and after some dense layers an MoE with sigmoid scores."""

from redkiln.engine.models.keys import Keys
from redkiln.engine.models.parts import FeedForward, LatentAttention
from redkiln.engine.models.refusals import Unsupported
from redkiln.engine.models.spec import ModelSpec, Stage

_SIGMOID = 2
_GLM_VOCABULARY = 154_880
_LARGEST_RANK = 512


def describe(keys: Keys) -> ModelSpec:
    keys.layers -= keys.take("nextn_predict_layers", int, 0)
    # Its first files do not name their scores, so llama.cpp too knows it by its size.
    is_glm = keys.layers in (47, 48) and keys.vocabulary == _GLM_VOCABULARY
    keys.require("expert_gating_func", _SIGMOID, default=_SIGMOID if is_glm else 1)
    keys.require("expert_weights_norm", True, default=False)
    keys.require("expert_shared_count", 1)
    attention, dense = Stage(_attention(keys), "attn_norm"), FeedForward(keys.take("feed_forward_length", int))
    scale = keys.take("expert_weights_scale", float, 1.0) or 1.0
    moe = keys.moe(shared=True, gates_shared=False, sigmoid=True, weight_scale=scale)
    dense_layers = keys.take("leading_dense_block_count", int, 0)
    return keys.model(
        (attention, Stage(dense if layer < dense_layers else moe, "ffn_norm")) for layer in range(keys.layers)
    )


def _attention(keys: Keys) -> LatentAttention:
    sizes = "head_count", "q_lora_rank", "kv_lora_rank", "key_length_mla", "value_length_mla"
    heads, query_rank, rank, key_size, value_size = (keys.take(f"attention.{key}", int) for key in sizes)
    rope, rotary = keys.rope(interleaved=True), keys.take("rope.dimension_count", int)
    for key, value in (("head_count_kv", 1), ("key_length", rank + rotary), ("value_length", rank)):
        keys.require(f"attention.{key}", value)
    if rope.factor != 1 or rope.magnitude != 1:
        raise Unsupported("does not implement latent attention with scaled RoPE")
    if rank > _LARGEST_RANK or rank.bit_count() != 1 or rotary % 2 or not rotary < key_size or rotary > rank:
        raise Unsupported(f"does not implement a latent of {rank} with {rotary} rotated elements")
    return LatentAttention(heads, query_rank, rank, key_size, value_size, rope, rotary)
