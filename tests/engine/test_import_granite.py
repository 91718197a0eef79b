"""A Granite mixture, converted by us and by llama.cpp's own converter."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download

from redkiln.engine.api.events import ignore_progress
from redkiln.engine.backends.llamacpp.tokenizer import Tokenizer
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.convert.checkpoint import convert_checkpoint
from redkiln.engine.gguf.header import read_header
from support.checkpoints import awq, write_checkpoint
from support.converted import SIZES, TOKENIZER
from support.llamacpp_source import BUILD, llamacpp_source

pytestmark = pytest.mark.slow


def tensors_of(path):
    """Not by the gguf package, which takes seconds to read a vocabulary."""
    return {
        name: (one.format, one.shape, np.fromfile(path, np.uint8, one.size, offset=one.offset))
        for name, one in read_header(path).tensors.items()
    }


def keys_of(path):
    return {key: value for key, value in read_header(path).metadata.items() if key.startswith("granitemoe.")}


def test_tensors_and_keys_are_those_of_llamacpps_converter(tmp_path):
    folder, ours, theirs = tmp_path / "source", tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    write_checkpoint(folder, "granitemoe", torch.bfloat16, vocab_size=SIZES["vocab_size"], tie_word_embeddings=True)
    tokenizer = snapshot_download(TOKENIZER, allow_patterns="tokenizer*", local_dir=BUILD / "tokenizer")
    for file in Path(tokenizer).glob("tokenizer*"):
        shutil.copy(file, folder)
    converter = llamacpp_source() / "convert_hf_to_gguf.py"
    subprocess.run([sys.executable, converter, folder, "--outfile", theirs, "--outtype", "bf16"], check=True)
    convert_checkpoint(folder, ours, "test", ignore_progress)

    np.testing.assert_equal(tensors_of(ours), tensors_of(theirs))
    implied = {f"granitemoe.attention.{part}_length": 32 for part in ("key", "value")}
    assert keys_of(ours) == implied | keys_of(theirs)
    text = "In  2024, 1,234 kilns\n\tweren't fired. 窑"
    assert Tokenizer(ours).encode(text) == Tokenizer(theirs).encode(text)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_experts_per_tok": 7}, "above its num_local_experts"),
        ({"num_local_experts": None}, "positive whole num_local_experts"),
        ({"num_local_experts": 5}, "router.layer.weight has the shape"),
        ({"residual_multiplier": 0}, "residual_multiplier is 0"),
        ({"attention_bias": True}, "attention_bias"),
        (awq(), "quantization_config"),
    ],
)
def test_what_the_file_would_lose_is_refused(tmp_path, changes, words):
    checkpoint = write_checkpoint(tmp_path / "source", "granitemoe")
    (checkpoint.folder / "config.json").write_text(json.dumps(checkpoint.config | changes))
    with pytest.raises(RedkilnError, match=words):
        convert_checkpoint(checkpoint.folder, tmp_path / "out.gguf", "test", ignore_progress)
