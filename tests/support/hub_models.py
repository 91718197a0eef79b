"""Models of real sizes for the Hub's stand-in: a true header, and zeros for weights."""

import io
import math
import struct

from redkiln.app.library.fit.catalogue import catalogue
from redkiln.engine.convert.shapes import SHAPES
from redkiln.engine.convert.synthetic import synthetic_header
from redkiln.presets.formats import tensor_types
from support.hub import Sparse

# The nearest shape that can be written, for each entry that a first run may offer.
_LOOKALIKES = {
    "Qwen3.5 9B": ("qwen3-8b", "Q4_K_M"),
    "Qwen3.5 4B": ("qwen3-8b", "Q2_K"),
    "gpt-oss 20B": ("gpt-oss-20b", "MXFP4"),
    "Gemma 4 12B": ("gemma3-12b", "Q4_K_M"),
    "Qwen3.8 27B": ("gemma3-12b", "Q8_0"),
    "Gemma 4 26B-A4B": ("qwen3-30b-a3b", "Q4_K_M"),
    "Qwen3.6 35B-A3B": ("qwen35-35b-a3b", "Q4_K_M"),
}


def hollow(shape, format_name="Q4_K_M", metadata=None, vocabulary=None, extra_tensors=(), parts=1):
    """A list of `parts` files. In `metadata`, None removes a key."""
    header = synthetic_header(SHAPES[shape], format_name)
    tokens = [f"token {number}" for number in range(vocabulary or min(600, SHAPES[shape].vocabulary))]
    keys = header.metadata | {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.tokens": tokens}
    keys |= {"tokenizer.chat_template": "{{ messages }}"} | (metadata or {})
    tensors = [(name, one.shape, tensor_types()[one.format].number, one.size) for name, one in header.tensors.items()]
    tensors += [(name, (32,), kind, 128) for name, kind in extra_tensors]
    files = []
    for part in range(parts):
        split = {"split.no": part, "split.count": parts, "split.tensors.count": len(tensors)} if parts > 1 else {}
        files.append(_file((keys if part == 0 else {}) | split, tensors[part::parts]))
    return files


def write_sparse(path, file):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as output:
        output.write(file.head)
        output.truncate(file.size)
    return path


def stock_catalogue(hub):
    for listed in catalogue():
        if listed.title in _LOOKALIKES:
            hub.repos[listed.repo] = {f"model-{listed.quant}.gguf": hollow(*_LOOKALIKES[listed.title])[0]}


def _file(keys, tensors):
    keys = {key: value for key, value in keys.items() if value is not None}
    head, offset = io.BytesIO(), 0
    head.write(b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)))
    for key, value in keys.items():
        head.write(_encoded(key)[1] + b"".join(_encoded(value)))
    for name, shape, kind, size in tensors:
        head.write(_encoded(name)[1] + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, offset))
        offset += math.ceil(size / 32) * 32
    return Sparse(head.getvalue(), math.ceil(head.tell() / 32) * 32 + offset)


def _encoded(value):
    """Its type's code, and its bytes."""
    if isinstance(value, str):
        return struct.pack("<I", 8), struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        items = [_encoded(item) for item in value]
        return struct.pack("<I", 9), items[0][0] + struct.pack("<Q", len(items)) + b"".join(data for _, data in items)
    code, form = {bool: (7, "?"), int: (4, "I"), float: (6, "f")}[type(value)]
    return struct.pack("<I", code), struct.pack(f"<{form}", value)
