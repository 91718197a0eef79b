"""The Triton engine against the exact model. `real_kernels` runs on the GPU if there is one."""

import dataclasses
import os

import numpy as np
import pytest

from redkiln.engine.backends.llamacpp.tokenizer import Tokenizer
from redkiln.engine.models.reading import FORMATS
from support.faults import ATTENTION_FAULTS as FAULTS
from support.models import first_layers, rewrite, write_tiny
from support.parity import yardstick
from support.tiers import in_ci

pytestmark = pytest.mark.slow

ARCHITECTURES = ("llama", "qwen2", "qwen3")
LONG_TOKENS = np.random.default_rng(0).integers(500, size=150 + 32).tolist()
# Short, so that each key matters: among 150 random ones, the loss of the newest does not move the median.
TOKENS = LONG_TOKENS[: 9 + 32]
REFERENCES = {"gpu": "none"}
PROSE = (
    "The potter opened the kiln at dawn. Inside, the bowls had turned from grey to a deep red, and one of them had "
    "cracked along its rim. She lifted each piece out with care, set it on the bench beside the window, and wrote the "
    "temperature in her notebook. Her apprentice asked why the cracked bowl had failed. She said that the clay had "
    "dried too fast on one side, and that the next batch would rest for two more days before the first firing. "
    "Then they swept the floor, weighed out fresh glaze, and began to wedge the clay for the afternoon's work."
)


@pytest.fixture(scope="module")
def smollm2_yardstick(smollm2, tmp_path_factory):
    return yardstick(smollm2, Tokenizer(smollm2).encode(PROSE), tmp_path_factory.mktemp("exact"))


@pytest.mark.parametrize(("index", "format_name"), list(enumerate([*FORMATS, "Q4_K_M"])))
def test_each_format_and_architecture(real_kernels, monkeypatch, tmp_path, index, format_name):
    """With no GPU, most run on the references: tests/kernels holds each format's kernels to those."""
    if format_name not in ("F16", "Q4_K_M"):
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    measure = yardstick(write_tiny(tmp_path, ARCHITECTURES[index % 3], format_name), TOKENS, tmp_path)
    assert measure.error() <= measure.limit


@pytest.mark.parametrize("prefill", ["triton", "vendor"])
def test_kernels_on_a_prompt_that_crosses_chunks(real_kernels, tmp_path, prefill):
    measure = yardstick(write_tiny(tmp_path, "qwen3", "Q4_K_M"), LONG_TOKENS, tmp_path)
    assert measure.error(prefill_chunk=140, prefill_gemm=prefill, prefill_attention=prefill) <= measure.limit


@pytest.mark.parametrize(("architecture", "fault"), list(zip(ARCHITECTURES, FAULTS, strict=True)))
def test_a_planted_fault_fails_the_kernels(real_kernels, tmp_path, monkeypatch, architecture, fault):
    measure = yardstick(write_tiny(tmp_path, architecture, "Q4_K_M"), TOKENS, tmp_path)
    fault(monkeypatch)
    assert measure.error() > measure.limit


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_tiny_model_passes_on_the_references_and_sees_every_fault(tmp_path, architecture):
    measure = yardstick(write_tiny(tmp_path, architecture, "Q4_K_M"), TOKENS, tmp_path)
    assert measure.error(**REFERENCES) <= measure.limit
    for fault in FAULTS:
        with pytest.MonkeyPatch.context() as monkeypatch:
            fault(monkeypatch)
            assert measure.error(**REFERENCES) > measure.limit, fault.__name__


@pytest.mark.parametrize(
    ("metadata", "tensors"),
    [
        ({"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}, {}),
        ({"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 512}, {}),
        ({"rope.scaling.attn_factor": 1.2}, {}),
        ({}, {"rope_freqs.weight": np.linspace(1, 8, 32)}),
    ],
    ids=["linear", "yarn", "magnitude", "llama3"],
)
def test_rope_scaling(tmp_path, metadata, tensors):
    plain = write_tiny(tmp_path, "llama", "F32")
    measure = yardstick(
        rewrite(plain, {f"llama.{key}": value for key, value in metadata.items()}, tensors), TOKENS, tmp_path
    )
    assert measure.error(**REFERENCES) <= measure.limit
    assert dataclasses.replace(measure, path=plain).error(**REFERENCES) > measure.limit


def test_smollm2_on_the_references(smollm2_yardstick):
    assert smollm2_yardstick.error(**REFERENCES) <= smollm2_yardstick.limit


def test_smollm2_on_the_kernels(real_kernels, smollm2, smollm2_yardstick, tmp_path):
    """The interpreter takes only the first layer, unless REDKILN_TEST_ALL_LAYERS is set: all 30 need ten minutes."""
    measure = smollm2_yardstick
    if real_kernels.type == "cpu" and not os.environ.get("REDKILN_TEST_ALL_LAYERS"):
        measure = yardstick(first_layers(smollm2, 1, tmp_path / "cut.gguf"), measure.tokens, tmp_path)
    assert measure.error() <= measure.limit


@pytest.mark.parametrize("fault", in_ci(FAULTS, FAULTS[0]))
def test_a_planted_fault_fails_smollm2(smollm2_yardstick, monkeypatch, fault):
    fault(monkeypatch)
    assert smollm2_yardstick.error() > smollm2_yardstick.limit
