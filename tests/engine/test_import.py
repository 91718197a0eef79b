import json
import tracemalloc

import gguf
import numpy as np
import pytest
import torch

from redkiln.engine import open_backend
from redkiln.engine.api.events import ignore_progress
from redkiln.engine.backends.llamacpp.quantise import quantise_file
from redkiln.engine.backends.llamacpp.tokenizer import Tokenizer
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.convert import awq as awq_format
from redkiln.engine.convert.checkpoint import convert_checkpoint
from redkiln.engine.gguf.header import read_header
from support.checkpoints import awq, reference_logits, write_checkpoint, write_safetensors

TOKENS = list(range(100, 140))
EXACT = {"engine": "llamacpp", "gpu": "none", "kv_type": "f32", "flash_attention": False, "threads": 1, "context": 256}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
LLAMA3 |= {"original_max_position_embeddings": 64}
UP = "model.layers.1.mlp.up_proj"


@pytest.fixture
def write(tmp_path):
    return lambda family, **changes: write_checkpoint(tmp_path / "source", family, **changes)


def converted(checkpoint):
    convert_checkpoint(checkpoint.folder, target := checkpoint.folder.with_name("out.gguf"), "test", ignore_progress)
    return target


def logit_error(checkpoint):
    # Expanded to F32, since llama.cpp rounds the activations that meet any other format.
    quantise_file(converted(checkpoint), expanded := checkpoint.folder.with_name("expanded.gguf"), "F32")
    with open_backend(expanded, EXACT) as backend:
        return np.abs(backend.score(TOKENS) - reference_logits(checkpoint, TOKENS)).max()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_refused(checkpoint, words):
    with pytest.raises(RedkilnError, match=words):
        converted(checkpoint)
    assert not list(checkpoint.folder.parent.glob("out*"))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rope_scaling": LLAMA3}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"rope_type": "linear", "factor": 2}}),
        ("mistral", {"head_dim": 64, "dtype": torch.float16}),
        ("qwen2", {"dtype": torch.bfloat16, "shards": 3}),
        ("qwen2", {"tie_word_embeddings": True, "rope_scaling": {"rope_type": "yarn", "factor": 4}}),
        ("qwen3", {"tie_word_embeddings": True, "dtype": torch.bfloat16}),
        ("qwen3", {"rope_scaling": YARN | {"beta_fast": 32}}),
        ("qwen3", {"rope_scaling": YARN | {"attention_factor": 1.3}}),
    ],
)
def test_a_converted_checkpoint_computes_what_the_checkpoint_does(write, family, changes):
    assert logit_error(write(family, **changes)) < 1e-3


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_an_awq_checkpoint_computes_what_its_weights_do_on_both_engines(write, real_kernels, family):
    checkpoint = write(family, dtype=torch.float16, **awq())
    assert logit_error(checkpoint) < 0.03
    with open_backend(converted(checkpoint), {"engine": "triton", "context": 256}) as backend:
        np.testing.assert_allclose(backend.prefill(TOKENS), reference_logits(checkpoint, TOKENS)[-1], atol=0.15)


def test_a_wrong_nibble_order_would_be_noticed(write, monkeypatch):
    monkeypatch.setattr(awq_format, "NIBBLE_ORDER", (0, 4, 1, 5, 2, 6, 3, 7))  # the right one's inverse
    assert logit_error(write("qwen3", dtype=torch.float16, **awq())) > 1


@pytest.mark.parametrize(
    ("family", "group", "dtype"),
    [("llama", 32, torch.float16), ("qwen2", -1, torch.float16), ("qwen3", 64, torch.bfloat16)],
)
def test_awq_codes_are_kept_and_the_other_matrices_are_untouched(write, family, group, dtype):
    scheme = awq(group_size=group, version="GEMM", modules_to_not_convert=["0.mlp.down_proj"])
    checkpoint = write(family, dtype=dtype, shards=2, **scheme)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(converted(checkpoint)).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    assert len(checkpoint.codes) == 13
    for name, weights in checkpoint.weights.items():
        tensor, rows = tensors[names.get_name(name, (".weight", ".bias"))], np.arange(len(weights))
        if family == "llama" and ("q_proj" in name or "k_proj" in name):
            rows = rows // 32 * 32 + rows % 32 // 2 + rows % 2 * 16
        error = np.abs(gguf.quants.dequantize(tensor.data, tensor.tensor_type) - weights.numpy()[rows])
        if name not in checkpoint.codes:
            assert not error.any()
            continue
        blocks = tensor.data.reshape(len(rows), -1, 20)
        codes = np.concatenate([blocks[..., 4:] & 15, blocks[..., 4:] >> 4], -1).reshape(len(rows), -1)
        np.testing.assert_array_equal(codes, checkpoint.codes[name][rows])
        offsets = blocks[..., 2:4].copy().view(np.float16)
        assert (error.reshape(len(rows), -1, 32) <= np.abs(np.spacing(offsets)) / 2).all()


def test_conversion_holds_one_tensor_at_a_time(write):
    checkpoint = write("qwen3", num_hidden_layers=16, hidden_size=256, intermediate_size=512, **awq())
    tracemalloc.start()
    target = converted(checkpoint)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < target.stat().st_size / 3


def test_a_tied_head_that_is_stored_twice_is_dropped_unless_it_differs(write):
    checkpoint = write("qwen3", tie_word_embeddings=True)
    for offset, is_kept in ((0, False), (1, True)):
        checkpoint.stored["lm_head.weight"] = checkpoint.stored["model.embed_tokens.weight"] + offset
        checkpoint.save()
        assert ("output.weight" in read_header(converted(checkpoint)).tensors) == is_kept


def test_yarn_added_to_a_newer_config_lengthens_the_context(write):
    newer = {"rope_parameters": {"rope_type": "default", "rope_theta": 9000}}
    header = read_header(converted(write("qwen3", rope_scaling=YARN, **newer)))
    keys = "context_length", "rope.freq_base", "rope.scaling.type"
    assert [header.hyperparameter(key) for key in keys] == [1024, 9000, "yarn"]


def test_a_sentencepiece_tokenizer_keeps_its_merge_order_and_its_ends(write):
    tokenizer = Tokenizer(converted(write("llama")))
    assert [tokenizer.spelling(token) for token in tokenizer.encode("abc!")] == ["▁", "a", "bc", "<0x21>"]
    assert tokenizer.ends_turn(1) and tokenizer.ends_turn(2)


def test_qwens_tokenizer_splits_digits_and_is_padded_to_the_model(write):
    checkpoint = write("qwen2")
    options = {"chat_template": "{{ 1 }}", "added_tokens_decoder": {"263": {"content": "</think>", "special": False}}}
    (checkpoint.folder / "tokenizer_config.json").write_text(json.dumps(options))
    tokenizer = Tokenizer(target := converted(checkpoint))
    pieces = [tokenizer.piece(token) for token in tokenizer.encode("<think>ab ab12</think><|im_end|>", True)]
    assert pieces == [b"<think>", b"ab", b" ab", b"1", b"2", b"</think>", b"<|im_end|>"]
    assert (tokenizer.size, tokenizer.piece(271), tokenizer.adds_bos) == (272, b"", False)
    assert (tokenizer.eos, tokenizer.chat_template) == (260, "{{ 1 }}")
    assert read_header(target).metadata["tokenizer.ggml.normalizer.nfc"] is True
    target.unlink()
    edit_json(checkpoint.folder / "tokenizer.json", normalizer={"type": "Lowercase"})
    assert_refused(checkpoint, "normalises text with Lowercase")


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE scaling"),
        ("qwen2", {"rope_scaling": LLAMA3}, "RoPE scaling"),
        ("qwen3", {"rope_scaling": YARN | {"beta_fast": 16}}, "RoPE scaling"),
        ("mistral", {"sliding_window": 128}, "sliding_window = 128"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("qwen2", {"head_dim": 64}, "head_dim = 64"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3", {"model_type": "qwen3_moe"}, "'qwen3_moe'"),
        ("qwen3", {"hidden_size": "64"}, "hidden_size, and has '64'"),
        ("qwen3", {"rms_norm_eps": None}, "malformed"),
        ("qwen3", {"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ("qwen3", {"num_hidden_layers": 1}, "model.layers.1.* no place for"),
        ("qwen3", {"intermediate_size": 96}, r"\(128, 64\), but config.json implies \(96, 64\)"),
        ("qwen3", {"quantization_config": {"quant_method": "fp8"}}, "with fp8"),
        ("qwen3", {"quantization": {"bits": 4}}, "the key quantization"),
        ("qwen3", awq(version="gemv"), "version = 'gemv'"),
        ("qwen3", awq(format="marlin"), "format = 'marlin'"),
        ("qwen3", awq(backend="llm-awq"), "backend"),
        ("qwen3", awq(bits=8), "bits = 8"),
        ("qwen3", awq(zero_point=False), "zero_point"),
        ("qwen3", awq(group_size=16), "group_size = 16"),
    ],
)
def test_what_conversion_would_lose_is_refused(write, family, changes, words):
    checkpoint = write(family)
    edit_json(checkpoint.folder / "config.json", **changes)
    assert_refused(checkpoint, words)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        (f"{UP}.scales", lambda scales: scales * 1e7, "too large for fp16"),
        (f"{UP}.qweight", lambda words: words.T, "has the shape"),
        (f"{UP}.qzeros", lambda words: words.to(torch.int8), "which is I8"),
        ("lm_head.weight", None, "lacks the tensor lm_head"),
    ],
)
def test_a_bad_tensor_is_named(write, name, change, words):
    checkpoint = write("qwen3", **awq())
    tensor = checkpoint.stored.pop(name)
    checkpoint.stored |= {name: change(tensor)} if change else {}
    checkpoint.save()
    assert_refused(checkpoint, words)


def test_the_index_decides_which_shards_count_and_a_bad_one_is_named(write):
    checkpoint = write("qwen2", shards=2)
    shard = checkpoint.folder / "model-00002-of-00002.safetensors"
    write_safetensors(shard.with_name("model-00003-of-00003.safetensors"), {"model.norm.weight": torch.zeros(64)})
    whole = shard.read_bytes()
    for content, words in [(whole[:-1], "cut short"), (b"version https://git-lfs", "git lfs pull"), (b"", "not a")]:
        shard.write_bytes(content)
        assert_refused(checkpoint, words)
    shard.unlink()
    assert_refused(checkpoint, f"has no {shard.name}")
    shard.write_bytes(whole)
    assert logit_error(checkpoint) < 1e-3
