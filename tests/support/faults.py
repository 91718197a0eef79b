"""Faults to plant in the Triton engine, in its kernels and its references alike. Each takes pytest's `monkeypatch`."""

from dataclasses import replace

import torch

from redkiln.engine.backends.triton import model
from redkiln.engine.backends.triton.blocks import (
    attention,
    delta_net,
    latent_attention,
    layer_embedding,
    moe,
    ngrams,
    sparse_attention,
    stream_mixer,
)
from redkiln.engine.models.parts import Attention, DeltaNet, LatentAttention, Moe, Parallel
from redkiln.engine.models.reading import read_spec
from redkiln.engine.models.spec import Stage
from redkiln.kernels.attention import decode as attention_decode
from redkiln.kernels.core.launch import Op


def _change_parts(monkeypatch, kind, change):
    def changed(stage):
        if kind is Stage:
            return change(stage)
        if kind is Moe and isinstance(stage.part, Parallel):
            return replace(stage, part=replace(stage.part, moe=change(stage.part.moe)))
        return replace(stage, part=change(stage.part)) if isinstance(stage.part, kind) else stage

    def read_changed(*arguments):
        spec = read_spec(*arguments)
        return replace(spec, layers=tuple(tuple(map(changed, layer)) for layer in spec.layers))

    monkeypatch.setattr(model, "read_spec", read_changed)


def _follow_with(monkeypatch, module, name, spoil):
    def followed(half):
        return lambda *arguments: (half(*arguments), spoil(*arguments))

    op = getattr(module, name)
    monkeypatch.setattr(module, name, Op(name, followed(op.kernel), followed(op.reference)))


def halve_rope_base(monkeypatch):
    _change_parts(
        monkeypatch,
        Attention | LatentAttention,
        lambda part: replace(part, rope=replace(part.rope, base=part.rope.base / 2)),
    )


def misscale_attention(monkeypatch):
    _change_parts(monkeypatch, Attention, lambda part: replace(part, scale=part.scale * 1.2))


def drop_newest_key(monkeypatch):
    launch, reference = attention_decode.launch, attention_decode.attention_reference

    def launch_without_the_last_split(kernel, grid, first, *arguments, **options):
        launch(kernel, grid, first, *arguments, **options)
        if isinstance(first, attention_decode.Parts):
            first.log_weights[:, -1].fill_(-1e30)

    monkeypatch.setattr(attention_decode, "launch", launch_without_the_last_split)
    monkeypatch.setattr(
        attention_decode, "attention_reference", lambda q, layer, heads, start, _: reference(q, layer, heads, start - 1)
    )


def widen_the_window(monkeypatch):
    _change_parts(monkeypatch, Attention, lambda part: replace(part, window=part.window and part.window + 4))


def forget_the_sinks(monkeypatch):
    _change_parts(monkeypatch, Attention, lambda part: replace(part, sinks=False))


def use_one_expert_fewer(monkeypatch):
    _change_parts(monkeypatch, Moe, lambda part: replace(part, used=part.used - 1))


def leave_out_the_clamp(monkeypatch):
    _change_parts(monkeypatch, Moe, lambda part: replace(part, gating="swiglu"))


def swap_routing_weights(monkeypatch):
    _follow_with(monkeypatch, moe, "route", lambda out, *_: out.weights.copy_(out.weights.flip(1)))
    _follow_with(monkeypatch, moe, "expert_gate_up", lambda *given: given[5].experts.copy_(given[5].experts.flip(1)))


def fade_the_state_too_fast(monkeypatch):
    _follow_with(monkeypatch, delta_net, "delta_step", lambda _out, _projected, layer, *_: layer.state.mul_(0.8))


def lose_the_convolutions_past(monkeypatch):
    _follow_with(monkeypatch, delta_net, "delta_step", lambda _out, _projected, layer, *_: layer.recent[0].zero_())


def leave_the_values_unnormed(monkeypatch):
    _change_parts(monkeypatch, Attention, lambda part: replace(part, norms_values=False))


def forget_the_layer_scale(monkeypatch):
    _change_parts(monkeypatch, Stage, lambda stage: replace(stage, scales_residual=False))


def forget_the_experts_scales(monkeypatch):
    _change_parts(monkeypatch, Moe, lambda part: replace(part, scales_each=False, weight_scale=1.0))


def forget_the_temperature(monkeypatch):
    _change_parts(monkeypatch, Attention, lambda part: replace(part, temperature=0.0))


def lose_the_shared_keys(monkeypatch):
    build = attention.AttentionBlock.__init__

    def with_keys_of_its_own(block, spec, *given):
        build(block, spec, *given)
        if spec.shares_cache:
            block.layer = block.layer._replace(key_cache=block.layer.key_cache.new_zeros(block.layer.key_cache.shape))

    monkeypatch.setattr(attention.AttentionBlock, "__init__", with_keys_of_its_own)


def take_the_next_layers_embedding(monkeypatch):
    build = layer_embedding.LayerEmbeddingBlock.__init__
    monkeypatch.setattr(
        layer_embedding.LayerEmbeddingBlock, "__init__", lambda block, own, at: build(block, own, at ^ 1)
    )


def take_key_heads_in_turn(monkeypatch):
    build = delta_net.DeltaNetBlock.__init__

    def ungrouped(block, *given):
        build(block, *given)
        block.layer = block.layer._replace(GROUPED=type(block.layer.GROUPED)(False))

    monkeypatch.setattr(delta_net.DeltaNetBlock, "__init__", ungrouped)


def misscale_the_latent(monkeypatch):
    _follow_with(monkeypatch, latent_attention, "head_gemm", lambda results, *_: results.mul_(1.1))


def choose_the_newest_blocks(monkeypatch):
    def by_position(scores, *_):
        scores.copy_(torch.arange(scores.shape[1]))

    _follow_with(monkeypatch, sparse_attention, "score_blocks", by_position)


def attend_to_every_block(monkeypatch):
    _change_parts(monkeypatch, Attention, lambda part: replace(part, indexer=replace(part.indexer, blocks=64)))


def give_all_streams_one_share(monkeypatch):
    _follow_with(monkeypatch, stream_mixer, "streams_up", lambda _out, streams, *_: streams.shares.fill_(1))


def read_the_next_row_of_the_table(monkeypatch):
    rows = ngrams.ngram_rows
    monkeypatch.setattr(ngrams, "ngram_rows", lambda spec, tokens: (rows(spec, tokens) + 1) % spec.rows)


def gate_the_state_with_silu(monkeypatch):
    _change_parts(monkeypatch, DeltaNet, lambda part: replace(part, sigmoid_gate=False))


FLASH_NEXT_FAULTS = [
    choose_the_newest_blocks,
    attend_to_every_block,
    give_all_streams_one_share,
    read_the_next_row_of_the_table,
    gate_the_state_with_silu,
]
ATTENTION_FAULTS = [halve_rope_base, misscale_attention, drop_newest_key]
ROUTING_FAULTS = [use_one_expert_fewer, swap_routing_weights]
STATE_FAULTS = [fade_the_state_too_fast, lose_the_convolutions_past]
