import struct

import gguf
import numpy as np
import pytest

from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.convert import synthetic
from redkiln.engine.convert.random_blocks import random_weights
from redkiln.engine.convert.shapes import FORMATS, MIX, SHAPES
from redkiln.engine.gguf.header import read_header
from redkiln.engine.models.reading import read_spec
from support.ggml_types import dequantised


def test_a_shape_with_no_file_gives_the_same_kernels_as_its_file(tiny_model):
    assert read_spec(synthetic.synthetic_header(SHAPES["tiny-llama"], "Q8_0")) == read_spec(read_header(tiny_model))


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
    values = dequantised(blocks, format_name)
    assert values.std() == pytest.approx(1 / 32, rel=0.05) and abs(values.mean()) < 5e-4


@pytest.mark.parametrize(("name", "gigabytes"), [("qwen3-8b", 5.0), ("qwen3-30b-a3b", 18.6), ("qwen35-35b-a3b", 21.2)])
def test_the_large_shapes_have_the_size_of_the_real_models(name, gigabytes):
    assert sum(
        tensor.size for tensor in synthetic.synthetic_header(SHAPES[name], MIX).tensors.values()
    ) / 1e9 == pytest.approx(gigabytes, rel=0.005)
