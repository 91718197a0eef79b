import json
import struct

import gguf
import numpy as np
import pytest
import torch

from redkiln.engine import open_backend
from redkiln.engine.errors import RedkilnError
from redkiln.engine.files import synthetic
from redkiln.engine.files.checkpoint import convert_checkpoint
from redkiln.engine.files.header import read_header
from redkiln.engine.files.random_blocks import random_weights
from redkiln.engine.files.shapes import FORMATS, MIX, SHAPES
from redkiln.engine.text.tokenizer import Tokenizer


def test_the_header_agrees_with_the_gguf_package(tiny_model):
    header, reader = read_header(tiny_model), gguf.GGUFReader(tiny_model)
    assert header.hyperparameter("embedding_length") == 256
    assert {name: (info.offset, info.size, info.format) for name, info in header.tensors.items()} == {
        tensor.name: (tensor.data_offset, tensor.n_bytes, tensor.tensor_type.name) for tensor in reader.tensors
    }


@pytest.mark.parametrize("kept", [4, 10, 30, 500, 9000, 20_000, -1])
def test_a_file_cut_anywhere_is_refused(tiny_model, tmp_path, kept):
    (cut := tmp_path / "cut.gguf").write_bytes(tiny_model.read_bytes()[:kept])
    with pytest.raises(RedkilnError, match="damaged"):
        read_header(cut)


def test_a_lying_count_is_refused_and_an_unknown_tensor_type_is_not(tmp_path):
    (path := tmp_path / "odd.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0))
    with pytest.raises(RedkilnError, match="claims"):
        read_header(path)
    path.write_bytes(b"GGUF" + struct.pack("<IQQQ1sIQIQ", 3, 1, 0, 1, b"t", 1, 32, 999, 0) + bytes(64))
    assert read_header(path).tensors["t"].format == "type 999"


@pytest.mark.parametrize("format_name", FORMATS[1:])
def test_random_weights_have_mean_zero_and_the_asked_deviation(format_name):
    blocks = random_weights(np.random.default_rng(0), (256, 1024), format_name, 1 / 32).reshape(256, -1)
    values = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[format_name])
    assert values.std() == pytest.approx(1 / 32, rel=0.05) and abs(values.mean()) < 5e-4


@pytest.mark.parametrize(("name", "gigabytes"), [("qwen3-8b", 5.0), ("qwen3-30b-a3b", 18.6), ("qwen35-35b-a3b", 21.2)])
def test_the_large_shapes_have_the_size_of_the_real_models(name, gigabytes):
    assert sum(
        tensor.size for tensor in synthetic.synthetic_header(SHAPES[name], MIX).tensors.values()
    ) / 1e9 == pytest.approx(gigabytes, rel=0.005)


CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 1,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "vocab_size": 272,
    "eos_token_id": [2, 1],
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
        "original_max_position_embeddings": 64,
    },
}
LAYER = "model.layers.0."


def write_checkpoint(folder, **changes):
    sizes = {"model.embed_tokens": (272, 64), "lm_head": (272, 64), "model.norm": (64,)}
    sizes |= {LAYER + name: (64,) for name in ("input_layernorm", "post_attention_layernorm")}
    sizes |= {f"{LAYER}self_attn.{part}_proj": (rows, 64) for part, rows in zip("qkvo", (64, 32, 32, 64), strict=True)}
    sizes |= {f"{LAYER}mlp.gate_proj": (96, 64), f"{LAYER}mlp.up_proj": (96, 64), f"{LAYER}mlp.down_proj": (64, 96)}
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(len(size) == 1, 0.2, size).astype(np.float32) for name, size in sizes.items()}
    index, data = {}, b""
    for name, values in weights.items():
        index[f"{name}.weight"] = {
            "dtype": "F32",
            "shape": values.shape,
            "data_offsets": [len(data), len(data) + values.nbytes],
        }
        data += values.tobytes()
    listing = json.dumps(index).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(listing)) + listing + data)
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "c", "ab", "bc"]
    model = {
        "type": "BPE",
        "byte_fallback": True,
        "vocab": {piece: at for at, piece in enumerate(pieces)},
        "merges": ["b c", "a b"],
    }
    added = [{"id": at, "content": pieces[at], "special": True} for at in range(3)]
    (folder / "tokenizer.json").write_text(json.dumps({"model": model, "added_tokens": added}))
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return {name: torch.from_numpy(values) for name, values in weights.items()}


def reference_logits(weights, tokens):
    """The checkpoint's own maths: halves rotated, with Llama 3's frequency scaling."""

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, (64,), weights[name], 1e-5)

    def times(x, name):
        return x @ weights[f"{LAYER}{name}_proj"].T

    def scaled(frequency):
        blend = (64 / (2 * np.pi / frequency) - 1) / 3
        return (
            frequency if blend > 1 else frequency / 8 if blend < 0 else (1 - blend) * frequency / 8 + blend * frequency
        )

    angles = torch.outer(
        torch.arange(len(tokens)), torch.tensor([scaled(500 ** (-pair / 16)) for pair in range(16)]).float()
    ).repeat(1, 2)
    x = weights["model.embed_tokens"][tokens]
    q, k, v = (
        times(norm(x, LAYER + "input_layernorm"), f"self_attn.{part}").view(len(x), -1, 32).transpose(0, 1)
        for part in "qkv"
    )
    q, k = (t * angles.cos() + torch.cat([-t[..., 16:], t[..., :16]], -1) * angles.sin() for t in (q, k))
    attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    x = x + times(attended.transpose(0, 1).flatten(1), "self_attn.o")
    inner = norm(x, LAYER + "post_attention_layernorm")
    x = x + times(torch.nn.functional.silu(times(inner, "mlp.gate")) * times(inner, "mlp.up"), "mlp.down")
    return (norm(x, "model.norm") @ weights["lm_head"].T).numpy()


def test_a_converted_checkpoint_computes_what_the_checkpoint_does(tmp_path):
    weights, tokens = write_checkpoint(tmp_path), list(range(100, 140))
    convert_checkpoint(tmp_path, target := tmp_path / "out.gguf", "test", lambda _: None)
    with open_backend(target, {"engine": "llamacpp"}) as backend:
        np.testing.assert_allclose(backend.score(tokens), reference_logits(weights, tokens), atol=0.05)
    tokenizer = Tokenizer(target)
    assert [tokenizer.spelling(token) for token in tokenizer.encode("abc!")] == ["▁", "a", "bc", "<0x21>"]
    assert tokenizer.ends_turn(1) and tokenizer.ends_turn(2)


@pytest.mark.parametrize(
    "change", [{"rope_scaling": {"type": "dynamic", "factor": 2}}, {"sliding_window": 128}, {"hidden_act": "gelu"}]
)
def test_what_conversion_would_lose_is_refused(tmp_path, change):
    write_checkpoint(tmp_path, **change)
    with pytest.raises(RedkilnError, match="Cannot convert"):
        convert_checkpoint(tmp_path, tmp_path / "out.gguf", "test", lambda _: None)
    assert not list(tmp_path.glob("out*"))
