"""Model files made or altered for a test."""

import ctypes
import dataclasses
import os

import gguf
import numpy as np

from redkiln.engine.backends.llamacpp.library import llama
from redkiln.engine.convert.shapes import SHAPES
from redkiln.engine.convert.synthetic import write_synthetic
from redkiln.engine.gguf.header import read_header
from redkiln.engine.gguf.writing import PlannedTensor, Wide, write_gguf


def write_tiny(folder, kind, format_name="Q8_0", **changes):
    path = folder / f"{kind}-{format_name}.gguf"
    write_synthetic(path, "tiny", dataclasses.replace(SHAPES[f"tiny-{kind}"], **changes), format_name)
    return path


def rewrite(path, metadata=None, tensors=None):
    """Add or replace metadata and float32 tensors in a small GGUF. None removes one."""
    reader = gguf.GGUFReader(path)
    kept = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    wide = [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64]
    kept |= {key: Wide(kept[key]) for key, field in reader.fields.items() if field.types == wide}
    planned = {
        tensor.name: PlannedTensor(
            tensor.name, tuple(map(int, tensor.shape[::-1])), tensor.tensor_type.name, np.array(tensor.data).copy
        )
        for tensor in reader.tensors
    }
    planned |= {
        name: PlannedTensor(name, values.shape, "F32", values.astype(np.float32).copy)
        for name, values in (tensors or {}).items()
        if values is not None
    }
    planned = {name: tensor for name, tensor in planned.items() if (tensors or {}).get(name, tensor) is not None}
    changed = {key: value for key, value in (kept | (metadata or {})).items() if value is not None}
    target = path.with_stem(path.stem + "-changed")
    write_gguf(target, changed, list(planned.values()), "", lambda _: None)
    return target


def first_layers(path, count, target):
    dropped = [*range(count, read_header(path).hyperparameter("block_count")), -1]
    parameters = llama.llama_model_quantize_default_params()
    parameters.only_copy = True
    parameters.prune_layers = (ctypes.c_int32 * len(dropped))(*dropped)
    assert llama.llama_model_quantize(os.fsencode(path), os.fsencode(target), ctypes.byref(parameters)) == 0
    return target


def split(path, tensors_each):
    """Return the first part."""
    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(path.with_stem("split"), read_header(path).architecture, split_max_tensors=tensors_each)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, np.array(tensor.data), raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(path.parent.glob("split-*.gguf"))
