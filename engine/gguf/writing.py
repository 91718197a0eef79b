"""Write a GGUF one tensor at a time, so that a model never has to fit in memory."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import gguf
import numpy as np
from numpy.typing import NDArray

from redkiln.engine.api.events import Progress, Report
from redkiln.engine.common.storage import replacing
from redkiln.presets.formats import tensor_types


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    shape: tuple[int, ...]
    format: str
    make: Callable[[], NDArray[Any]]
    """Returns the tensor's bytes as the file holds them."""

    @property
    def size(self) -> int:
        return stored_size(self.shape, self.format)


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
                writer.write_tensor_data(tensor.make())
                done += tensor.size
        finally:
            writer.close()


def _add_value(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    # llama.cpp insists that counts are unsigned; gguf would guess signed.
    kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
    writer.add_key_value(key, value, kind)
