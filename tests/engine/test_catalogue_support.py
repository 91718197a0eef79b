"""The Triton engine takes every model of the catalogue.

The files are far too large to fetch, so each header is built from its model's published sizes by our own writer. That
shows that no size or format is refused. It cannot show a key or a tensor that only the real file has.
"""

import itertools
import math
from dataclasses import replace

import pytest

from redkiln.app.library.fit.catalogue import catalogue
from redkiln.engine.backends.triton.support import check_supported
from redkiln.engine.convert.shapes import SHAPES, DeltaNet, Shape
from redkiln.engine.convert.synthetic import synthetic_header
from redkiln.engine.gguf.writing import stored_size
from redkiln.engine.models.reading import is_matrix
from redkiln.engine.models.refusals import Unsupported
from redkiln.engine.settings import parse_settings
from redkiln.presets.formats import tensor_types
from redkiln.presets.preset import load_preset

QWEN35_9B = Shape("qwen35", 32, 4096, 12288, 16, 4, 256, 248_320, delta_net=DeltaNet(16, 32, 128))
REAL_SHAPES = {
    "Qwen3.5 9B": QWEN35_9B,
    "Gemma 4 E4B": SHAPES["gemma4-e4b"],
    "Qwen3.5 4B": replace(QWEN35_9B, hidden=2560, feed_forward=9216, tied=True),
    "gpt-oss 20B": SHAPES["gpt-oss-20b"],
    "Gemma 4 12B": SHAPES["gemma4-12b"],
    "Qwen3.8 27B": replace(SHAPES["qwen35-27b"], has_draft_layer=True),
    "Gemma 4 26B-A4B": SHAPES["gemma4-26b-a4b"],
    "Qwen3.6 35B-A3B": SHAPES["qwen35-35b-a3b"],
    "gpt-oss 120B": replace(SHAPES["gpt-oss-20b"], layers=36, experts=128),
    "Qwen3.5 122B-A10B": replace(
        SHAPES["qwen35-35b-a3b"], layers=48, hidden=3072, feed_forward=1024, heads=32, delta_net=DeltaNet(16, 64, 128)
    ),
    "Qwen3.8 Flash-Next": SHAPES["flash-next"],
    "SmolLM2 135M": Shape("llama", 30, 576, 1536, 9, 3, 64, 49_152, 8192, 1e5, tied=True),
}
# What unsloth's mixes choose from, tensor by tensor, down to UD-IQ2_S.
MIXED = (
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q5_0", "Q5_1", "Q8_0", "MXFP4", "IQ4_NL", "IQ4_XS"),
    *("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "Q2_0", "BF16"),
)


def header_of(entry):
    return synthetic_header(REAL_SHAPES[entry.title], entry.quant if entry.quant in tensor_types() else "Q4_K_M")


def mixed(header, formats):
    """Each matrix, but for the routers and the embeddings, takes the next of `formats` that can hold its rows."""
    tensors, turns = dict(header.tensors), itertools.cycle(formats)
    for name, tensor in header.tensors.items():
        if is_matrix(name, tensor.shape) and tensor.format != "F32" and "embd" not in name:
            chosen = next(one for one in turns if tensor.shape[-1] % tensor_types()[one].block_weights == 0)
            tensors[name] = replace(tensor, format=chosen, size=stored_size(tensor.shape, chosen))
    return replace(header, tensors=tensors)


def check(header):
    check_supported(header, parse_settings(), load_preset("rx7900xtx"))


@pytest.mark.parametrize("entry", catalogue(), ids=lambda entry: entry.title)
def test_an_entry_is_supported_in_its_own_quant_and_in_a_mix(entry):
    header = header_of(entry)
    weights = sum(math.prod(tensor.shape) for tensor in header.tensors.values())
    if header.architecture == "qwen4exp":  # its published size leaves the n-gram table out
        weights -= math.prod(header.tensors["per_layer_token_embd.weight"].shape)
    assert weights / 1e9 == pytest.approx(entry.billions, rel=0.07)
    check(header)
    check(mixed(header, MIXED))
    with pytest.raises(Unsupported, match="format NVFP4"):
        check(mixed(header, (*MIXED, "NVFP4")))
