"""`gemma4-assistant`: a few narrow layers that draft for a `gemma4`, from its hidden state and its KV cache."""

from dataclasses import replace

from redkiln.engine.gguf.header import Header
from redkiln.engine.models.keys import Keys
from redkiln.engine.models.parts import Attention, FeedForward
from redkiln.engine.models.refusals import Unsupported
from redkiln.engine.models.spec import ASSISTANT, AssistantSpec, Layer, ModelSpec, Stage

ARCHITECTURE = "gemma4-assistant"
_UNREAD = ("rope_freqs", "masked_embd")
"""Its queries take the model's own RoPE, as the keys did. The others only shorten the search for the best token."""


def as_part(assistant: Header) -> Header:
    """With names that stay apart from the model's own."""
    kept = {name: tensor for name, tensor in assistant.tensors.items() if not name.startswith(_UNREAD)}
    return replace(assistant, tensors={ASSISTANT + name.removeprefix("blk."): one for name, one in kept.items()})


def describe(part: Header, model: ModelSpec) -> AssistantSpec:
    keys = Keys(replace(part, tensors={name.removeprefix(ASSISTANT): one for name, one in part.tensors.items()}))
    last = {bool(one.window): one for one in model.attentions if isinstance(one, Attention)}

    def layer(index: int, window: int) -> Layer:
        theirs = last.get(bool(window))
        if not theirs or keys.take("attention.key_length" + "_swa" * bool(window), int) != theirs.head_size:
            raise Unsupported("finds no KV cache in the model for one of its assistant's layers")
        if (heads := keys.of_layer("attention.head_count", index)) % theirs.kv_heads:
            raise Unsupported(f"does not implement an assistant with {heads} heads on {theirs.kv_heads} KV heads")
        # A window counts the token that asks, and that one is not in the cache yet.
        attention = replace(theirs, heads=heads, projects="q", window=max(theirs.window - 1, 0))
        network = FeedForward(keys.of_layer("feed_forward_length", index), "geglu")
        return Stage(attention, "attn_norm", "post_attention_norm"), Stage(network, "ffn_norm", "post_ffw_norm", True)

    layers = tuple(layer(index, window) for index, window in enumerate(keys.windows(period=keys.layers)))
    return AssistantSpec(keys.hidden, keys.take("attention.layer_norm_rms_epsilon", float), layers)
