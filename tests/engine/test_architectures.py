"""Parity for mixtures, hybrids and windows. Each tiny mixture has 6 experts, and each window is 24 tokens."""

import numpy as np
import pytest

from redkiln.engine import open_backend
from redkiln.engine.api.events import ignore_progress
from redkiln.engine.convert.shapes import SHAPES
from redkiln.engine.gguf.header import read_header
from redkiln.engine.models import parts
from redkiln.engine.settings import parse_settings
from support import faults
from support.models import rewrite, write_tiny
from support.parity import divergences, trace, yardstick
from support.tiers import in_ci

pytestmark = pytest.mark.slow

# Chunks of 70 and then 2 tokens: the second leaves at least two experts with none.
TOKENS, CHUNKED = np.random.default_rng(0).integers(500, size=72 + 32).tolist(), {"prefill_chunk": 70}
REFERENCES = {"gpu": "none"}
ATTENTION = [faults.halve_rope_base, faults.misscale_attention]
FAULTS = {
    "qwen3moe": [*ATTENTION, *faults.ROUTING_FAULTS],
    "qwen35": [*ATTENTION, *faults.STATE_FAULTS],
    "qwen35moe": [*ATTENTION, *faults.ROUTING_FAULTS, *faults.STATE_FAULTS],
    "gpt-oss": [
        *ATTENTION,
        *faults.ROUTING_FAULTS,
        faults.widen_the_window,
        faults.forget_the_sinks,
        faults.leave_out_the_clamp,
    ],
    "gemma3": [*ATTENTION, faults.widen_the_window],
    "gemma4": [*ATTENTION, faults.widen_the_window, faults.leave_the_values_unnormed, faults.forget_the_layer_scale],
    "gemma4-moe": [*faults.ROUTING_FAULTS, faults.forget_the_experts_scales],
    "gemma4-e": [*ATTENTION, faults.lose_the_shared_keys, faults.take_the_next_layers_embedding],
    "granitemoe": [*ATTENTION, *faults.ROUTING_FAULTS],
    "mistral3": [*ATTENTION, faults.forget_the_temperature],
    "qwen3next": [*ATTENTION, *faults.STATE_FAULTS, faults.take_key_heads_in_turn],
    "qwen4exp": faults.FLASH_NEXT_FAULTS,
    "deepseek2": [
        faults.halve_rope_base,
        *faults.ROUTING_FAULTS,
        faults.misscale_the_latent,
        faults.forget_the_experts_scales,
    ],
}


def tiny(folder, architecture):
    return write_tiny(folder, architecture, SHAPES[f"tiny-{architecture}"].default_format)


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", FAULTS)
def test_the_kernels_pass(real_kernels, tmp_path, architecture):
    """test_converted.py runs each architecture's kernels too, but unquantised."""
    measure = yardstick(tiny(tmp_path, architecture), TOKENS, tmp_path)
    assert measure.error(**CHUNKED) <= measure.limit


@pytest.mark.parametrize("architecture", in_ci(FAULTS, "qwen35moe", "gpt-oss", "deepseek2"))
def test_every_planted_fault_fails(tmp_path, architecture):
    """With no GPU, the faults are planted in the references, which are a hundred times faster than the interpreter."""
    measure = yardstick(tiny(tmp_path, architecture), TOKENS, tmp_path)
    assert measure.error(**CHUNKED, **REFERENCES) <= measure.limit
    for fault in FAULTS[architecture]:
        with pytest.MonkeyPatch.context() as planted:
            fault(planted)
            assert measure.error(**CHUNKED) > measure.limit, fault.__name__


@pytest.mark.parametrize("architecture", FAULTS)
def test_unquantised_models_are_exact_on_the_references(tmp_path, architecture):
    measure = yardstick(write_tiny(tmp_path, architecture, "F32"), TOKENS, tmp_path)
    assert measure.error(**CHUNKED, **REFERENCES) <= measure.limit / 10


def test_fused_gate_and_up_tensors_and_drafting_layers(tmp_path):
    path = write_tiny(tmp_path, "qwen35moe", "F32")

    def values(name):
        tensor = read_header(path).tensors[name]
        return np.fromfile(path, np.float32, tensor.size // 4, offset=tensor.offset).reshape(tensor.shape)

    tensors = {"blk.2.nextn.enorm.weight": np.ones(256)}
    for block in ("blk.0.", "blk.1."):
        apart = [f"{block}ffn_{name}_exps.weight" for name in ("gate", "up")]
        tensors |= {
            f"{block}ffn_gate_up_exps.weight": np.concatenate(list(map(values, apart)), 1),
            **dict.fromkeys(apart),
        }
    changed = rewrite(path, {"qwen35moe.block_count": 3, "qwen35moe.nextn_predict_layers": 1}, tensors)
    assert np.array_equal(*(trace(one, TOKENS, {"engine": "triton", **REFERENCES}) for one in (path, changed)))


def test_a_quantised_cache_stays_close_and_takes_half(tmp_path):
    path = write_tiny(tmp_path, "qwen35moe", "F32")
    plain, quantised = (trace(path, TOKENS, {"engine": "triton", "kv_type": kind}) for kind in ("f16", "q8_0"))
    assert 0 < np.median(divergences(plain, quantised)) < 1e-3
    with open_backend(path, {"engine": "triton", "kv_type": "q8_0", "context": 1024}) as backend:
        layer = backend.model.transformer.attentions[0].layer
        assert (
            backend.loaded.memory_plan.cache == 2 * (layer.key_cache.nbytes + layer.key_scales.nbytes) == 1024 * 2 * 136
        )


@pytest.mark.parametrize("engine", ["llamacpp", "triton"])
@pytest.mark.parametrize("change", [{"kv_type": "q8_0"}, {"prefill_chunk": 16}, {"threads": 1}])
def test_a_switch_over_loaded_weights_equals_a_fresh_load(tmp_path, engine, change):
    path, settings = write_tiny(tmp_path, "gemma3", "F32"), {"engine": engine, "context": 512, **REFERENCES}
    with open_backend(path, settings | change) as fresh:
        expected = fresh.prefill(TOKENS)
    with open_backend(path, settings) as backend:
        backend.prefill(TOKENS[:64])
        backend.adjust(parse_settings(settings, change), ignore_progress)
        assert backend.settings == fresh.settings and len(backend.tokens) == (0 if "kv_type" in change else 64)
        assert np.allclose(backend.prefill(TOKENS[len(backend.tokens) :]), expected, atol=0.02)


def test_a_windows_ring_wraps_and_a_rewind_past_it_starts_over(tmp_path, monkeypatch):
    path, settings = write_tiny(tmp_path, "gemma3", "F32"), {"engine": "triton", "prefill_chunk": 32, **REFERENCES}
    whole = trace(path, TOKENS, settings)
    monkeypatch.setattr(parts, "RING_SLACK", 40)
    assert np.array_equal(trace(path, TOKENS, settings), whole)
    with open_backend(path, settings | {"context": 512}) as backend:
        assert backend.model.transformer.attentions[0].layer.capacity == 64
        backend.prefill(TOKENS)
        assert backend.rewind(71) == 71 and np.allclose(backend.step(TOKENS[71]), whole[0], atol=0.01)
        assert backend.rewind(63) == 0
