"""Whatever a model file holds, it is read rightly or refused in plain words, at once and with little memory."""

import struct
import tracemalloc
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from redkiln.app.library.fit.assess import Machine
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.units import GIB, MIB
from redkiln.engine.convert.shapes import SHAPES
from redkiln.engine.convert.shards import read_shards
from redkiln.engine.convert.synthetic import synthetic_header
from redkiln.engine.gguf.header import SkippedArray, parse_header
from redkiln.engine.memory.traffic import token_traffic
from support import sysfs
from support.gguf_bytes import TYPE_NAMES, gguf_bytes, header_fields, joined, tensor_bytes
from support.properties import EDGES, examples, spoiled

names = st.text("abé窯._", min_size=1, max_size=5)
scalars = st.booleans() | st.sampled_from(EDGES) | st.floats(width=32, allow_nan=False) | names
arrays = st.builds(lambda item, count: [item] * count, scalars, st.sampled_from((1, 3, 512, 513)))
metadata = st.dictionaries(names.map("x.".__add__), scalars | arrays, max_size=3)
shapes = st.sampled_from([(256,), (3, 256), (2, 1, 512), (1, 2, 3, 256)])
tensors = st.dictionaries(names, st.tuples(shapes, st.sampled_from(list(TYPE_NAMES))), max_size=3)
SMALL = (
    {"general.architecture": "llama", "llama.block_count": 1, "sections": [1, 2], "words": ["a", "b"]},
    {"token_embd.weight": ((4, 256), 8), "blk.0.ffn_up.weight": ((3, 256), 12), "output_norm.weight": ((256,), 0)},
)


class Hollow:
    """A file of any size, with zeros after its start. It notes how much was read."""

    def __init__(self, start, size):
        self._start, self._size, self.bytes_read = start, size, 0

    def __len__(self):
        return self._size

    def __getitem__(self, span):
        length = max(min(span.stop, self._size) - span.start, 0)
        self.bytes_read += length
        assert self.bytes_read < 48 * MIB
        return self._start[span].ljust(length, b"\0")


def parsed(data):
    return parse_header(Path("m.gguf"), data, {})


def assert_refused_or_sound(data):
    try:
        header = parsed(data)
    except RedkilnError as refusal:
        assert "m.gguf" in refusal.cause and len(refusal.cause) < 600
        return
    end = 0
    for tensor in header.tensors.values():
        assert tensor.offset >= end and tensor.offset % 32 == 0 and tensor.shape
        end = tensor.offset + (tensor.size or 0)
    assert end <= len(data)


@examples(40)
@given(metadata, tensors)
def test_what_was_written_is_read(keys, planned):
    header = parsed(gguf_bytes(keys, planned))
    is_long = {key: isinstance(value, list) and len(value) > 512 for key, value in keys.items()}
    assert header.metadata == {key: SkippedArray(len(value)) if is_long[key] else value for key, value in keys.items()}
    assert {name: (one.shape, one.format, one.size) for name, one in header.tensors.items()} == {
        name: (shape, TYPE_NAMES[kind], tensor_bytes(shape, kind)) for name, (shape, kind) in planned.items()
    }


@examples(40)
@given(metadata, tensors, st.data())
def test_a_file_cut_anywhere_is_refused(keys, planned, data):
    whole = gguf_bytes(keys, planned)
    with pytest.raises(RedkilnError, match=r"m\.gguf"):
        parsed(whole[: -data.draw(st.integers(1, len(whole)))])


@examples(150)
@given(spoiled(joined(header_fields(*SMALL)[0])))
def test_spoiled_bytes_are_refused_or_describe_a_sound_file(start):
    assert_refused_or_sound(Hollow(start, header_fields(*SMALL)[1]))


@examples(40)
@given(st.sampled_from(EDGES) | st.integers(0, 600), st.booleans())
@example(2**22, True)
def test_a_lie_in_any_field_costs_little_even_in_a_huge_file(lie, is_huge):
    fields, size = header_fields(*SMALL)
    for at, (what, truth) in enumerate(fields):
        if what != "text" and (false := (lie % 256 ** len(truth)).to_bytes(len(truth), "little")) != truth:
            file = Hollow(joined([*fields[:at], (what, false), *fields[at + 1 :]]), 100 * GIB if is_huge else size)
            assert_refused_or_sound(file)
            assert file.bytes_read < 2 * MIB
            if what == "offset":
                with pytest.raises(RedkilnError, match="starts at"):
                    parsed(file)


def real_shaped(shape, changes=None):
    header = synthetic_header(SHAPES[shape], "Q8_0")
    codes = {name: code for code, name in TYPE_NAMES.items()}
    keys = header.metadata | {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["a"]} | (changes or {})
    fields, size = header_fields(keys, {name: (one.shape, codes[one.format]) for name, one in header.tensors.items()})
    return Hollow(joined(fields), size)


def test_any_hyperparameter_gets_a_verdict_from_the_planner_on_both_engines(machine):
    machine(sysfs.RX_9070)
    machines = [Machine({"engine": engine, "gpu": "none"}) for engine in ("llamacpp", "triton")] + [Machine({})]
    own_keys = {shape: list(parsed(real_shaped(shape)).metadata) for shape in SHAPES if shape.startswith("tiny-")}
    rare = ("nextn_predict_layers", "expert_count", "attention.sliding_window", "attention.sliding_window_pattern")

    @examples(100)
    @given(st.data(), st.sampled_from(list(own_keys)), scalars | arrays | st.integers(0, 70))
    def check(data, shape, value):
        further = [*(f"{SHAPES[shape].architecture}.{key}" for key in rare), "split.tensors.count"]
        key = data.draw(st.sampled_from([*own_keys[shape], *further]))
        with suppress(RedkilnError):
            header = parsed(real_shaped(shape, {key: value}))
            assert token_traffic(header).weight_bytes >= 0
            for one in machines:
                assert (one.fit(header, "m").memory_bytes or 0) >= 0

    check()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"llama.block_count": 2**31}, "block_count is 2147483648, not a count up to 512"),
        ({"llama.block_count": "2"}, "block_count is '2'"),
        ({"llama.block_count": 400}, "tensors for 2 layers"),
        ({"llama.block_count": 1}, "tensors for 2 layers"),
        ({"llama.embedding_length": 4096}, "4,096, and token_embd.weight has 256"),
        ({"llama.feed_forward_length": 4096}, "4,096, and blk.0.ffn_down.weight has 512"),
        ({"llama.attention.head_count": 3}, "head_count times key_length is 192"),
        ({"llama.attention.head_count_kv": 3}, "head_count_kv times key_length is 192"),
        ({"llama.attention.layer_norm_rms_epsilon": -1.0}, "epsilon is -1"),
        ({"llama.attention.head_count": 0}, "head_count is 0"),
        ({"llama.attention.head_count_kv": [2, 2**30]}, "head_count_kv is 1073741824"),
        ({"llama.context_length": -1}, "context_length is -1"),
        ({"llama.expert_count": 4, "llama.expert_used_count": 5}, "expert_used_count is 5"),
        ({"llama.expert_used_count": 2}, "only one of expert_count"),
        ({"llama.rope.freq_base": float("nan")}, "freq_base is not a number"),
        ({"general.alignment": 48}, "alignment is 48"),
        ({"split.tensors.count": "many"}, "split.tensors.count"),
    ],
)
def test_a_false_hyperparameter_is_named(changes, words):
    with pytest.raises(RedkilnError, match=words):
        parsed(real_shaped("tiny-llama", changes))


def test_a_long_string_is_passed_over_and_many_values_are_refused():
    assert parsed(gguf_bytes({"json": "x" * (MIB + 1)}, {})).metadata == {"json": SkippedArray(MIB + 1)}
    with pytest.raises(RedkilnError, match="over 8 MiB of names and values"):
        parsed(gguf_bytes({str(number): "x" * MIB for number in range(9)}, {}))
    endless = b"GGUF" + struct.pack("<IQQQ1sIIQ", 3, 0, 1, 1, b"k", 9, 8, 2**22 + 1)
    with pytest.raises(RedkilnError, match="tokens and merges"):
        parsed(Hollow(endless, GIB))


@pytest.mark.parametrize(
    ("claimed", "text", "words"),
    [
        (120 * MIB, b"{", "not a safetensors file"),
        (0, b"", "not a safetensors file"),
        (None, b'{"w": {"dtype": "F16", "shape": [2], "data_offsets": [-4, 0]}}', "impossible"),
        (None, b'{"w": {"dtype": "F16", "shape": [-1, -2], "data_offsets": [0, 4]}}', "impossible"),
        (None, b'{"w": {"dtype": "F16", "shape": ["x", 99999999], "data_offsets": [0, 4]}}', "impossible"),
    ],
)
def test_a_lying_checkpoint_is_refused_with_little_memory(tmp_path, claimed, text, words):
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text) if claimed is None else claimed) + text)
        file.truncate(128 * MIB)
    tracemalloc.start()
    try:
        with pytest.raises(RedkilnError, match=words):
            read_shards(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 8 * MIB
    finally:
        tracemalloc.stop()
