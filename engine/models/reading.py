"""Which files the Triton engine runs, read from the header alone. Never imports torch.

Whatever no architecture's file accounts for sends a model to llama.cpp.
"""

import dataclasses
import math
import re

from redkiln.engine.gguf.header import Header, TensorInfo
from redkiln.engine.gguf.parts import joined
from redkiln.engine.models import gemma4_assistant
from redkiln.engine.models.architectures import ARCHITECTURES
from redkiln.engine.models.keys import Keys
from redkiln.engine.models.parts import Shapes
from redkiln.engine.models.refusals import Unsupported
from redkiln.engine.models.spec import ASSISTANT, MERGED_TENSORS, ModelSpec
from redkiln.engine.models.streams import NGRAM_TABLE
from redkiln.presets.formats import WEIGHT_FORMATS

FORMATS = tuple(WEIGHT_FORMATS)
_FLOAT_FORMATS = tuple(name for name, stored in WEIGHT_FORMATS.items() if stored.is_float)


def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """Whether it stays in its own format. All other tensors are read as float32."""
    return name.endswith("inp_shexp.weight") or (len(shape) > 1 and name.endswith(".weight") and "conv1d" not in name)


def read_spec(header: Header, drafting: bool = False) -> ModelSpec:
    """Raise `Unsupported` unless the engine implements each key and tensor. With `drafting`, its draft layer too."""
    header = joined(header)
    if header.architecture not in ARCHITECTURES:
        raise Unsupported(f"does not implement the architecture {header.architecture!r}")
    if "token_embd.weight" not in header.tensors:
        raise Unsupported("needs the tensor token_embd.weight, which this file lacks")
    keys = Keys(header)
    spec = ARCHITECTURES[header.architecture](keys)
    keys.refuse_the_rest()
    if not spec.layers:
        raise Unsupported("finds no layer in this file")
    if drafting and header.hyperparameter("nextn_predict_layers") and not spec.draft:
        raise Unsupported("does not implement this model's draft layers", "Use --set speculation=lookup.")
    spec = spec if drafting else dataclasses.replace(spec, draft=None)
    for part in (header.known_parts or ()) if drafting else ():
        if part.architecture == gemma4_assistant.ARCHITECTURE:
            spec = dataclasses.replace(spec, assistant=gemma4_assistant.describe(part, spec))
    _check_tensors(header, spec)
    return spec


def unmerged(header: Header) -> Header:
    """With the tensors of every part of the file, each as the spec names it."""
    header = joined(header)
    expected = ARCHITECTURES[header.architecture](Keys(header)).tensors()
    return dataclasses.replace(header, tensors=_split_merged(header.tensors, expected))


def _split_merged(stored: dict[str, TensorInfo], expected: Shapes) -> dict[str, TensorInfo]:
    tensors = dict(stored)
    for name, tensor in stored.items():
        merged = re.fullmatch(r"(blk\.\d+\.)(\w+)(\.\w+)", name)
        if name in expected or not merged or not tensor.size:
            continue
        parts = [f"{merged[1]}{part}{merged[3]}" for part in MERGED_TENSORS.get(merged[2], ())]
        rows = {part: expected[part][0] for part in parts if part in expected and part not in stored}
        if not parts or len(rows) < len(parts) or sum(rows.values()) != tensor.shape[0]:
            continue
        offset, row_bytes = tensor.offset, tensor.size // tensor.shape[0]
        for part, count in rows.items():
            tensors[part] = TensorInfo((count, *tensor.shape[1:]), tensor.format, offset, count * row_bytes, name)
            offset += count * row_bytes
        del tensors[name]
    return tensors


def is_drafting_tensor(name: str, header: Header) -> bool:
    """Of the layers for multi-token prediction, which follow the model's own, or of an assistant."""
    if name.startswith(ASSISTANT):
        return True
    layer, drafting = re.match(r"blk\.(\d+)\.", name), header.hyperparameter("nextn_predict_layers", 0)
    return bool(layer and drafting and int(layer[1]) >= header.hyperparameter("block_count") - drafting)


def _check_tensors(header: Header, spec: ModelSpec) -> None:
    expected = spec.tensors()
    tensors = _split_merged(header.tensors, expected)
    for name, tensor in tensors.items():
        if name in spec.unused or (not (spec.draft or spec.assistant) and is_drafting_tensor(name, header)):
            continue
        if name not in expected:
            raise Unsupported(f"does not implement the tensor {name}")
        if tensor.format not in (FORMATS if is_matrix(name, expected[name]) else _FLOAT_FORMATS):
            raise Unsupported(f"does not implement the format {tensor.format}, which {name} has")
        stored = WEIGHT_FORMATS[tensor.format]
        unit = stored.block if is_matrix(name, expected[name]) else 1
        # Kernels count a matrix's words in 32 bits: a float each, or eight weights.
        most_weights = 2**31 if stored.is_float else 2**33
        is_too_large = math.prod(tensor.shape) >= most_weights and not (spec.ngrams and name == NGRAM_TABLE)
        is_alike = [n for n in tensor.shape if n != 1] == [n for n in expected[name] if n != 1]
        if not is_alike or tensor.shape[-1] % unit or is_too_large:
            raise Unsupported(f"does not implement {name} in the shape {tensor.shape}")
    if missing := sorted(expected.keys() - tensors.keys()):
        raise Unsupported(f"needs the tensor {missing[0]}, which this file lacks")
