"""A checkpoint's safetensors files. They are only ever read, and a tensor's bytes only when asked for."""

import math
from pathlib import Path

import gguf
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.convert.convertible import read_json

FLOAT_FORMATS = ("F32", "F16", "BF16")
_ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "I32": 4}
_LARGEST_HEADER = 100_000_000  # the format's own limit
_INDEX = "model.safetensors.index.json"
_FETCH_AGAIN = "Download it again; in a git clone, run `git lfs pull`."


def shard_paths(folder: Path) -> list[Path]:
    """A folder can hold an earlier save too. As in Transformers, a single file wins, and then the index."""
    if (single := folder / "model.safetensors").exists():
        return [single]
    listed = read_json(folder / _INDEX, required=False).get("weight_map")
    if not isinstance(listed, dict) or not listed:
        if paths := sorted(folder.glob("model*.safetensors")):
            return paths
        raise RedkilnError(
            f"{folder} has no model*.safetensors file.", "redkiln reads no .bin or .pt weights, and no adapters."
        )
    paths = sorted({folder / Path(str(name)).name for name in listed.values()})
    if missing := [path.name for path in paths if not path.is_file()]:
        raise RedkilnError(f"The checkpoint has no {missing[0]}, which its index lists.", _FETCH_AGAIN)
    return paths


def read_shards(folder: Path) -> dict[str, LocalTensor]:
    return {name: tensor for path in shard_paths(folder) for name, tensor in _read_shard(path).items()}


def _read_shard(path: Path) -> dict[str, LocalTensor]:
    try:
        with path.open("rb") as file:
            start = file.read(9)
        # The library would read as many bytes as the file claims, which may be all of it.
        if (header_bytes := int.from_bytes(start[:8], "little")) > _LARGEST_HEADER or start[8:] != b"{":
            raise ValueError("no header")
        tensors, file_bytes = SafetensorsLocal(path).tensors, path.stat().st_size
        for name, tensor in tensors.items():
            span = tensor.data_range
            if not all(type(n) is int and n >= 0 for n in (*tensor.shape, span.size, span.offset - 8 - header_bytes)):
                raise RedkilnError(f"{path.name} is damaged: {name} has an impossible shape or place.", _FETCH_AGAIN)
            if span.offset + span.size > file_bytes:
                raise RedkilnError(f"{path.name} is cut short, inside {name}.", _FETCH_AGAIN)
            if tensor.dtype in _ITEM_BYTES and span.size != math.prod(tensor.shape) * _ITEM_BYTES[tensor.dtype]:
                raise RedkilnError(f"{path.name} is damaged: {name} does not fill its shape.", _FETCH_AGAIN)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise RedkilnError(f"{path.name} is not a safetensors file.", _FETCH_AGAIN) from error
    return tensors


def read_rows(tensor: LocalTensor) -> NDArray[np.uint8]:
    """The bytes of each row, mapped until the array is dropped."""
    span = tensor.data_range
    return np.asarray(np.memmap(span.filename, np.uint8, "r", span.offset, span.size)).reshape(tensor.shape[0], -1)


def read_floats(tensor: LocalTensor) -> NDArray[np.float32]:
    values = gguf.quants.dequantize(read_rows(tensor).reshape(-1), gguf.GGMLQuantizationType[tensor.dtype])
    return values.reshape(tensor.shape)
