"""`qwen35`: Gated DeltaNet in most layers, and gated attention in the rest."""

from dataclasses import replace

from redkiln.engine.models.keys import Keys
from redkiln.engine.models.parts import Attention, DeltaNet, FeedForward, Moe
from redkiln.engine.models.refusals import Unsupported
from redkiln.engine.models.spec import DraftSpec, Layer, ModelSpec, Stage

_OPTIONAL_IN_DRAFT = ("embed_tokens", "shared_head_head", "shared_head_norm")


def describe(keys: Keys) -> ModelSpec:
    return describe_hybrid(keys, FeedForward(keys.take("feed_forward_length", int)))


def describe_hybrid(
    keys: Keys, feed_forward: FeedForward | Moe, has_sections: bool = True, is_grouped: bool = False
) -> ModelSpec:
    keys.layers -= (draft_layers := keys.take("nextn_predict_layers", int, 0))
    attention, recurrent = gated_attention(keys, has_sections), delta_net(keys, is_grouped)

    def layer(is_recurrent: bool) -> Layer:
        return Stage(recurrent if is_recurrent else attention, "attn_norm"), Stage(feed_forward, "post_attention_norm")

    own = frozenset(name for name in _OPTIONAL_IN_DRAFT if keys.has_tensor(f"nextn.{name}.weight"))
    return keys.model(
        map(layer, keys.pattern("attention.recurrent_layers", "full_attention_interval", 4)),
        draft=DraftSpec(layer(False), own) if draft_layers == 1 else None,
    )


def gated_attention(keys: Keys, has_sections: bool = True) -> Attention:
    attention = keys.attention(partly_rotated=True, qk_norm=True, gated=True)
    if not has_sections:
        return attention
    # Its RoPE has an axis each for time, height and width, taken in turn. In text all three are the position.
    sections, pairs = keys.take("rope.dimension_sections", list), attention.rotary // 2
    if sections != [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0]:
        raise Unsupported(f"does not implement the RoPE sections {sections}")
    return attention


def delta_net(keys: Keys, is_grouped: bool = False) -> DeltaNet:
    net = DeltaNet(
        *(keys.take(f"ssm.{key}", int) for key in ("group_count", "time_step_rank", "state_size", "conv_kernel"))
    )
    net = replace(net, is_grouped=is_grouped)
    is_square = keys.take("ssm.inner_size", int) == net.value_heads * net.size
    if not is_square or net.size not in (32, 64, 128) or net.taps not in (2, 4, 8) or net.value_heads % net.key_heads:
        raise Unsupported(f"does not implement a {net}")
    return net
