"""A GGUF header reader that skips long arrays. The gguf package's takes 16 s on a large vocabulary."""

import math
import mmap
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from redkiln.engine.common.errors import RedkilnError, quoted
from redkiln.engine.gguf.cursor import Cursor, Malformed
from redkiln.engine.gguf.cursor import FileBytes as FileBytes
from redkiln.engine.gguf.cursor import SkippedArray as SkippedArray
from redkiln.engine.gguf.cursor import Vocabularies as Vocabularies
from redkiln.engine.gguf.plausibility import check_plausible
from redkiln.presets.formats import tensor_types

_MOST_TENSORS, _MOST_KEYS = 1 << 16, 1 << 14
_LONGEST_DIMENSION = 1 << 40
_MOST_WEIGHTS_A_BYTE = 16
_LFS_POINTER = b"version https://git-lfs"
_FETCH_AGAIN = "Download it again."
SUPPRESS_TOKENS = "tokenizer.ggml.suppress_tokens"


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    """Outermost first, as in numpy: a matrix is (rows, columns)."""
    format: str
    """GGUF's name for the type, or `type N` for one that only llama.cpp may know."""
    offset: int
    size: int | None
    within: str | None = None
    """The stored tensor, where these are only some of its rows."""


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]
    file_bytes: int = 0
    known_parts: tuple["Header", ...] | None = None
    """The further parts, where they cannot be read from beside `path`."""

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    def hyperparameter(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def further_parts(self) -> list["Header"]:
        """The other files of a model that is split as `NAME-00001-of-0000N.gguf`."""
        if self.known_parts is not None:
            return list(self.known_parts)
        return [read_header(path) for path in part_paths(self.path)[1:]]


def part_paths(path: Path) -> list[Path]:
    """`path`, and if it is the first part of a split model, the others."""
    first = re.fullmatch(r"(.*)-00001(-of-(\d{5})\.gguf)", path.name, re.IGNORECASE)
    names = (f"{first[1]}-{part:05}{first[2]}" for part in range(2, int(first[3]) + 1)) if first else ()
    return [path, *map(path.with_name, names)]


def require_gguf(path: Path) -> None:
    """The cheap half of `read_header`: the file is there, and starts as a GGUF does."""
    if not path.is_file():
        cause = f"{path} is a folder, not a GGUF file." if path.is_dir() else f"There is no file {path}."
        raise RedkilnError(cause, "Check the path, or list your models with `redkiln models`.")
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
    if not start:
        raise RedkilnError(f"{path} is not a GGUF file: it is empty.", _FETCH_AGAIN)
    if start == _LFS_POINTER:
        raise RedkilnError(f"{path} is not a GGUF file, but Git LFS's pointer to one.", "Run `git lfs pull`.")
    if not start.startswith(b"GGUF"):
        raise RedkilnError(f"{path} is not a GGUF file.", "Give a .gguf model, or a Hub repo such as OWNER/NAME.")


def read_header(path: Path) -> Header:
    require_gguf(path)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return parse_header(path, data, {})


def parse_header(path: Path, data: FileBytes, vocabularies: Vocabularies) -> Header:
    """Asks `data` for the header's bytes only, so the file may be elsewhere. Adds to `vocabularies`."""
    if data[0:4] != b"GGUF":
        raise RedkilnError(f"{path} is not a GGUF file.")
    if data[4:8] == (3).to_bytes(4, "big"):
        raise RedkilnError(f"{path} is a big-endian GGUF file, made for IBM Z.", "Get the model's usual file.")
    try:
        metadata, tensors = _parse(Cursor(data, vocabularies))
        check_plausible(metadata, {name: tensor.shape for name, tensor in tensors.items()})
    except Malformed as error:
        raise RedkilnError(f"{path} is a damaged GGUF file: {error}.", _FETCH_AGAIN) from error
    return Header(path, metadata, tensors, len(data))


def _parse(cursor: Cursor) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
    cursor.skip(4)
    if (version := cursor.scalar("I")) not in (2, 3):
        raise Malformed(f"its version is {version}, not 2 or 3")
    tensor_count = cursor.bounded("Q", _MOST_TENSORS, "tensors")
    metadata: dict[str, Any] = {}
    for _ in range(cursor.bounded("Q", _MOST_KEYS, "metadata keys")):
        key = _new_name(cursor, metadata)
        metadata[key] = cursor.value(cursor.scalar("I"), is_needed=key == SUPPRESS_TOKENS)
    entries: dict[str, tuple[tuple[int, ...], int, int]] = {}
    for _ in range(tensor_count):
        name, dimensions = _new_name(cursor, entries), cursor.bounded("I", 4, "dimensions in one tensor")
        shape = [cursor.bounded("Q", _LONGEST_DIMENSION, "weights along one dimension") for _ in range(dimensions)]
        entries[name] = tuple(reversed(shape)) or (1,), cursor.scalar("I"), cursor.scalar("Q")
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise Malformed(f"its alignment is {quoted(alignment)}")
    start = _padded(cursor.at, alignment)
    tensors = {name: _describe(name, shape, kind, start + offset) for name, (shape, kind, offset) in entries.items()}
    _check_layout(tensors, start, alignment, len(cursor.data))
    return metadata, tensors


def _new_name(cursor: Cursor, seen: dict[str, Any]) -> str:
    if (name := cursor.name()) in seen:
        raise Malformed(f"it has {quoted(name)} twice")
    return name


def _padded(offset: int, alignment: int) -> int:
    return offset + -offset % alignment


def _check_layout(tensors: dict[str, TensorInfo], start: int, alignment: int, file_bytes: int) -> None:
    """Each follows the one before, as llama.cpp demands. So a false shape, type or offset shows as a gap."""
    end, is_exact = start, True
    for name, tensor in tensors.items():
        expected = _padded(end, alignment)
        if tensor.offset < expected or tensor.offset % alignment or (is_exact and tensor.offset > expected):
            raise Malformed(f"its tensor {quoted(name)} starts at byte {tensor.offset:,}, not {expected:,}")
        is_exact = tensor.size is not None
        end = tensor.offset + (tensor.size or math.prod(tensor.shape) // _MOST_WEIGHTS_A_BYTE)
    if tensors and end > file_bytes:
        raise Malformed(f"it is cut short, at {file_bytes:,} of {end:,} bytes")


def _describe(name: str, shape: tuple[int, ...], kind: int, offset: int) -> TensorInfo:
    if kind not in _block_sizes():
        return TensorInfo(shape, f"type {kind}", offset, None)
    format_name, block_weights, block_bytes = _block_sizes()[kind]
    if shape[-1] % block_weights:
        raise Malformed(f"its tensor {quoted(name)} has rows of {shape[-1]:,}, which {format_name} cannot hold")
    return TensorInfo(shape, format_name, offset, math.prod(shape) // block_weights * block_bytes)


@cache
def _block_sizes() -> dict[int, tuple[str, int, int]]:
    return {kind.number: (name, kind.block_weights, kind.block_bytes) for name, kind in tensor_types().items()}
