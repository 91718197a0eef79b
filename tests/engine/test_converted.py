"""Files that llama.cpp's converter wrote, against transformers' own logits for the same weights."""

import numpy as np
import pytest

from redkiln.engine.gguf.header import read_header
from redkiln.engine.models.architectures import ARCHITECTURES
from support import faults
from support.converted import CHECKPOINTS, FILES, TOKENS, converted_models
from support.models import rewrite, write_tiny
from support.parity import DECODE_STEPS, ON_CPU, divergences, trace

pytestmark = pytest.mark.slow

LIMIT = 1e-5
TRITON, REFERENCES = {"engine": "triton"}, {"engine": "triton", "gpu": "none"}


@pytest.fixture(scope="module")
def folder():
    return converted_models()


def error(path, settings, steps=DECODE_STEPS, reference=None):
    ours = trace(path, TOKENS, settings, steps)
    median = float(np.median(divergences(np.load(reference or path.with_suffix(".npy"))[: len(ours)], ours)))
    print(f"{path.stem}: median KL {median:.1e}")
    return median


def test_every_architecture_has_a_checkpoint(folder):
    assert {read_header(folder / f"{name}.gguf").architecture for name in CHECKPOINTS} == set(ARCHITECTURES)


def test_the_converter_merged_tensors(folder):
    stored = {name.split(".", 2)[-1] for stem in FILES for name in read_header(folder / f"{stem}.gguf").tensors}
    merged = ("attn_qkv", "attn_qkv_gate", "ssm_beta_alpha", "ffn_gate_up_exps")
    assert {"attn_qkv.bias", *(f"{name}.weight" for name in merged)} <= stored


@pytest.mark.parametrize("name", FILES)
def test_the_references_match_transformers_and_a_planted_fault_does_not(folder, monkeypatch, name):
    assert error(folder / f"{name}.gguf", REFERENCES) <= LIMIT
    own = {"deepseek2": faults.misscale_the_latent, "qwen4exp": faults.give_all_streams_one_share}
    own.get(name, faults.misscale_attention)(monkeypatch)
    assert error(folder / f"{name}.gguf", REFERENCES) > LIMIT


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_the_kernels_match_transformers(real_kernels, folder, name):
    steps = DECODE_STEPS if real_kernels.type == "cuda" else 1
    assert error(folder / f"{name}.gguf", TRITON, steps) <= LIMIT


def test_flash_next_has_its_indexer_and_each_planted_fault_fails(folder):
    header = read_header(path := folder / "qwen4exp.gguf")
    assert any("indexer.q_proj" in name for name in header.tensors)
    assert header.hyperparameter("attention.indexer.top_k") + 4 < len(TOKENS) - DECODE_STEPS
    for fault in faults.FLASH_NEXT_FAULTS:
        with pytest.MonkeyPatch.context() as planted:
            fault(planted)
            assert error(path, REFERENCES) > LIMIT, fault.__name__


def test_yarn_that_is_not_truncated_differs(folder, tmp_path):
    key = b"yarn_truncate\7\0\0\0"
    (truncated := tmp_path / "x.gguf").write_bytes(
        (folder / "gpt-oss.gguf").read_bytes().replace(key + b"\0", key + b"\1")
    )
    assert error(truncated, REFERENCES, reference=folder / "gpt-oss.npy") > LIMIT


def test_llamacpp_is_given_the_yarn_ramp_that_its_loader_leaves_out(folder):
    assert error(folder / "qwen3.gguf", ON_CPU) <= LIMIT


@pytest.mark.parametrize("settings", [REFERENCES, ON_CPU], ids=["triton", "llamacpp"])
def test_ollamas_names_for_the_rope_bases(tmp_path, settings):
    path, tokens = write_tiny(tmp_path, "gemma3", "F32"), [token % 500 for token in TOKENS]

    def logits(**bases):
        keys = {"rope.freq_base": None} | {f"rope.{key.replace('__', '.')}": base for key, base in bases.items()}
        others = {"general.parameter_count": 7, "tokenizer.ggml.add_padding_token": False}
        return trace(rewrite(path, {f"gemma3.{key}": one for key, one in keys.items()} | others), tokens, settings, 2)

    usual = logits(freq_base=1e6, freq_base_swa=100.0)
    assert np.array_equal(usual, logits(global__freq_base=1e6, local__freq_base=100.0))
    assert divergences(usual, logits()).min() > LIMIT
