"""Model files made or altered for a test."""

import ctypes
import dataclasses
import os

import gguf
import numpy as np

from redkiln.engine.files.header import read_header
from redkiln.engine.files.shapes import SHAPES
from redkiln.engine.files.synthetic import write_synthetic
from redkiln.engine.files.writing import PlannedTensor, write_gguf
from redkiln.engine.llamacpp.library import llama


def write_tiny(folder, kind, format_name="Q8_0", **changes):
    path = folder / f"{kind}-{format_name}.gguf"
    write_synthetic(path, "tiny", dataclasses.replace(SHAPES[f"tiny-{kind}"], **changes), format_name)
    return path


def rewrite(path, metadata=None, tensors=None):
    """Add or replace metadata and float32 tensors in a small GGUF. None removes one."""
    reader = gguf.GGUFReader(path)
    kept = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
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
