"""`gemma4`, for text: dense, with an MoE beside each dense network, or with shared KV and per-layer embeddings."""

from dataclasses import replace

from redkiln.engine.models.keys import Keys
from redkiln.engine.models.parts import Attention, FeedForward, LayerEmbedding, Parallel
from redkiln.engine.models.refusals import Unsupported
from redkiln.engine.models.spec import Layer, ModelSpec, Stage


def describe(keys: Keys) -> ModelSpec:
    windows, first_sharing = keys.windows(period=6), keys.layers - keys.take("attention.shared_kv_layers", int, 0)
    embedding_width = keys.take("embedding_length_per_layer_input", int, 0)
    keys.ignore("expert_feed_forward_length")  # dense models name one too

    def layer(index: int) -> Layer:
        attention = _attention(keys, index, windows[index], index >= first_sharing)
        dense = FeedForward(keys.of_layer("feed_forward_length", index), "geglu")
        has_experts = keys.has_tensor(f"blk.{index}.ffn_gate_inp.weight")
        network = Parallel(dense, keys.moe(gating="geglu", scales_each=True)) if has_experts else dense
        stages = [Stage(attention, "attn_norm", "post_attention_norm"), Stage(network, "ffn_norm", "post_ffw_norm")]
        stages += [Stage(LayerEmbedding(embedding_width), None, "post_norm")] if embedding_width else []
        is_scaled = keys.has_tensor(f"blk.{index}.layer_output_scale.weight")
        return *stages[:-1], replace(stages[-1], scales_residual=is_scaled)

    if not set(windows[first_sharing:]) <= set(windows[:first_sharing]):
        raise Unsupported("finds a layer that shares its KV cache with none")
    return keys.model(
        map(layer, range(keys.layers)),
        embedding_scale=keys.hidden**0.5,
        logit_cap=keys.take("final_logit_softcapping", float, 0),
        layer_embedding_size=embedding_width * keys.layers,
    )


def _attention(keys: Keys, layer: int, window: int, shares_cache: bool) -> Attention:
    attention = keys.attention(layer=layer, suffix="_swa" if window else "", qk_norm=True, norms_values=True)
    local_rope = replace(attention.rope, base=keys.take("rope.freq_base_swa", float, 10_000.0), factor=1.0)
    has_values = any(keys.has_tensor(f"blk.{layer}.attn_{name}.weight") for name in ("v", "qkv"))
    if shares_cache:  # some files keep the tensors that such a layer never reads
        keys.unused |= {f"blk.{layer}.attn_{name}.weight" for name in ("k", "v", "k_norm")}
    return replace(
        attention,
        scale=1.0,
        window=window,
        rope=local_rope if window else replace(attention.rope, has_divisors=True),
        projects="q" if shares_cache else "qkv" if has_values else "qk",
    )
