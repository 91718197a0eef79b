"""What the Triton engine does not implement goes to llama.cpp, with the reason."""

import numpy as np
import pytest

from redkiln.engine import open_backend
from redkiln.engine.backends.llamacpp.quantise import quantise_file
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.hardware import placement
from redkiln.engine.hardware.gpu import Gpu
from support.models import rewrite, write_tiny


@pytest.fixture(autouse=True)
def radeon(monkeypatch):
    card = Gpu(name="Radeon RX 7900 XTX", source="sysfs", handle="/nowhere", gfx="gfx1100", pci="0000:03:00.0")
    monkeypatch.setattr(placement, "detect_gpus", lambda: [card])


def assert_goes_to_llamacpp(path, reason):
    with open_backend(path) as backend:
        assert backend.loaded.engine == "llamacpp" and reason in backend.loaded.reason
        assert "runs on the CPU" in backend.loaded.notes[0]
    with pytest.raises(RedkilnError, match=reason):
        open_backend(path, {"engine": "triton"})


@pytest.mark.parametrize(
    ("metadata", "tensors", "reason"),
    [
        ({"llama.attention.sliding_window": 64}, {}, "sliding_window = 64"),
        ({"llama.some_future_key": 1.5}, {}, "some_future_key"),
        ({"some.future.key": 1.5}, {}, "some.future.key"),
        ({"general.future": "x"}, {}, "general.future"),
        ({"tokenizer.ggml.future": True}, {}, "tokenizer.ggml.future"),
        ({"prism.hadamard.block_size": 32}, {}, "prism.hadamard.block_size"),
        ({"llama.rope.scaling.yarn_attn_factor": 0.9}, {}, "yarn_attn_factor"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "longrope"),
        ({"llama.attention.head_count_kv": [2, 2]}, {}, "head_count_kv"),
        ({}, {"blk.1.attn_output.bias": np.zeros(256)}, "blk.1.attn_output.bias"),
    ],
)
def test_unknown_metadata_and_tensors(tmp_path, metadata, tensors, reason):
    assert_goes_to_llamacpp(rewrite(write_tiny(tmp_path, "llama"), metadata, tensors), reason)


def test_another_architecture(tmp_path):
    assert_goes_to_llamacpp(write_tiny(tmp_path, "llama", architecture="ernie4_5"), "ernie4_5")


def test_another_format(tmp_path):
    quantise_file(write_tiny(tmp_path, "llama", "F16"), tmp_path / "small.gguf", "TQ2_0")
    assert_goes_to_llamacpp(tmp_path / "small.gguf", "the format TQ2_0")


def test_a_torch_that_cannot_drive_the_card(tiny_model):
    assert_goes_to_llamacpp(tiny_model, "ROCm build of torch")
