"""Write a GGUF one tensor at a time, so that a model never has to fit in memory."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

import gguf
import numpy as np
from numpy.typing import NDArray

from redkiln.engine.api.events import Progress, Report
from redkiln.engine.common.storage import replacing
from redkiln.presets.formats import tensor_types


class Wide(list[int]):
    """A key's array of unsigned 64-bit numbers."""


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    shape: tuple[int, ...]
    format: str
    make: Callable[[], NDArray[Any]] | None
    """Returns the tensor's bytes as the file holds them. None leaves a hole: zeros that take no room on disk."""

    @property
    def size(self) -> int:
        return stored_size(self.shape, self.format)


@dataclass(frozen=True)
class _Hole:
    """As much of an array as gguf's writer uses."""

    nbytes: int

    def tofile(self, file: BinaryIO) -> None:
        file.seek(self.nbytes - 1, os.SEEK_CUR)
        file.write(b"\0")


def stored_size(shape: Sequence[int], format_name: str) -> int:
    _, block_weights, block_bytes = tensor_types()[format_name]
    return math.prod(shape) // block_weights * block_bytes


def write_gguf(
    path: Path, metadata: Mapping[str, Any], tensors: Sequence[PlannedTensor], stage: str, report: Report
) -> None:
    with replacing(path) as aside:
        writer = gguf.GGUFWriter(aside, metadata["general.architecture"])
        for key, value in metadata.items():
            if key != "general.architecture":
                _add_value(writer, key, value)
        for tensor in tensors:
            kind = cast(gguf.GGMLQuantizationType, tensor_types()[tensor.format].number)  # it only writes the number
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.size, kind)
        total, done = sum(tensor.size for tensor in tensors), 0
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for tensor in tensors:
                report(Progress(stage, done, total, "bytes"))
                writer.write_tensor_data(tensor.make() if tensor.make else cast(Any, _Hole(tensor.size)))
                done += tensor.size
        finally:
            writer.close()


def _add_value(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    if isinstance(value, Wide):
        writer.add_key_value(key, value, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
        return
    # llama.cpp insists that counts are unsigned; gguf would guess signed.
    kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
    writer.add_key_value(key, value, kind)
