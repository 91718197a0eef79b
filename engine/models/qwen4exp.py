"""`qwen4exp` (Flash-Next): `qwen35moe` with hyper-connections for norms, sparse attention, and an n-gram table."""

from dataclasses import replace

from redkiln.engine.models.keys import Keys
from redkiln.engine.models.parts import Attention, Indexer
from redkiln.engine.models.qwen35 import delta_net, gated_attention
from redkiln.engine.models.qwen35moe import with_shared_expert
from redkiln.engine.models.refusals import Unsupported
from redkiln.engine.models.spec import DraftSpec, Layer, ModelSpec, Stage
from redkiln.engine.models.streams import NGRAM_TABLE, NgramEmbedding, StreamMixer

_MOST_SHARING, _LONGEST_REACH, _WIDEST_STREAM = 16, 32, 4096


def describe(keys: Keys) -> ModelSpec:
    keys.layers -= (draft_layers := keys.take("nextn_predict_layers", int, 0))
    is_recurrent = keys.pattern("attention.recurrent_layers", "full_attention_interval", 4)
    attention, moe = _sparse_attention(keys, is_recurrent), with_shared_expert(keys)
    recurrent, mixer = replace(delta_net(keys), sigmoid_gate=True), _mixer(keys)
    before_moe, ngrams = replace(mixer, name="hc_ffn"), _ngrams(keys, mixer.streams)

    def layer(index: int) -> Layer:
        main = recurrent if index < keys.layers and is_recurrent[index] else attention
        first = [ngrams[index]] if index in ngrams else []
        return tuple(Stage(part, None) for part in (*first, mixer, main, before_moe, moe))

    draft = DraftSpec(layer(keys.layers), frozenset(), replace(mixer, name="nextn.hc_head", injects=False))
    return keys.model(
        map(layer, range(keys.layers)),
        last_mixer=replace(mixer, name="output_hc", injects=False),
        draft=draft if draft_layers == 1 else None,
    )


def _mixer(keys: Keys) -> StreamMixer:
    mixer = StreamMixer("hc_attn", *(keys.take(f"hyper_connection.{key}", int) for key in ("count", "low_rank")))
    if mixer.streams not in (2, 4, 8) or keys.hidden % 32 or keys.hidden > _WIDEST_STREAM:
        raise Unsupported(f"does not implement {mixer.streams} residual streams of width {keys.hidden}")
    return mixer


def _sparse_attention(keys: Keys, is_recurrent: list[bool]) -> Attention:
    attention, ratios = gated_attention(keys), keys.take("attention.compress_ratios", list)
    # What follows the model's own layers is a draft layer's.
    used = {ratio for ratio, is_other in zip(ratios, [*is_recurrent, False], strict=False) if not is_other}
    heads, size, tokens = (keys.take(f"attention.indexer.{key}", int) for key in ("head_count", "key_length", "top_k"))
    if len(ratios) < keys.layers or len(used) != 1 or (ratio := used.pop()) not in (2, 4, 8, 16) or tokens % ratio:
        raise Unsupported(f"does not implement an indexer of {tokens} tokens in blocks of {ratios}")
    if heads not in (1, 2, 4, 8) or size not in (32, 64, 128) or size < attention.rotary:
        raise Unsupported(f"does not implement an indexer with {heads} heads of size {size}")
    if attention.heads > _MOST_SHARING * attention.kv_heads or attention.qkv_bias:
        raise Unsupported(
            f"does not implement sparse attention with biases, or over {_MOST_SHARING} heads to a KV head"
        )
    return replace(attention, indexer=Indexer(heads, size, ratio, tokens // ratio))


def _ngrams(keys: Keys, streams: int) -> dict[int, NgramEmbedding]:
    """By its layer."""
    if not (layers := keys.take("ple.layers", list, [])):
        return {}
    keys.ignore("ple.image_token_id")  # images go to llama.cpp
    size, each, taps = (keys.take(f"ple.{key}", int) for key in ("ngram_size", "heads_per_ngram", "conv_kernel"))
    lists = [tuple(keys.take(f"ple.{key}", list)) for key in ("layer_multipliers", "head_offsets", "head_vocab_sizes")]
    multipliers, offsets, moduli = lists
    heads, width = (size - 1) * each, keys.take("embedding_length_per_layer_input", int)
    end_token = keys.header.hyperparameter("ple.eos_token_id")
    keys.ignore("ple.eos_token_id")
    is_whole = all(isinstance(number, int) and number >= 0 for number in (end_token, *multipliers, *offsets, *moduli))
    is_sound = is_whole and [len(one) for one in lists] == [size, heads, heads] and heads * width == keys.hidden
    if not (is_sound and all(moduli) and len(layers) == 1 and layers[0] in range(keys.layers)):
        raise Unsupported("does not implement this model's n-gram table")
    if not 0 < (taps - 1) * size <= _LONGEST_REACH:
        raise Unsupported(f"does not implement a convolution of {taps} taps over {size}-grams")
    # The converter pads the table.
    stored = keys.header.tensors[NGRAM_TABLE].shape[0] if NGRAM_TABLE in keys.header.tensors else 0
    rows = max(stored, *(offset + modulus for offset, modulus in zip(offsets, moduli, strict=True)))
    return {layers[0]: NgramEmbedding(streams, keys.hidden, multipliers, offsets, moduli, rows, end_token, taps)}
