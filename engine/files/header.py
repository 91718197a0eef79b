"""A GGUF header reader that skips long arrays. The gguf package's takes 16 s on a large vocabulary."""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from redkiln.engine.errors import RedkilnError

_SCALAR_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LONGEST_KEPT_ARRAY = 512
_MOST_ENTRIES = 1 << 20
_LONGEST_STRING = 1 << 26
_LENGTH = struct.Struct("<Q")
_WINDOW_BYTES, _SAMPLE_BYTES = 1 << 16, 1 << 10

Vocabularies = dict[tuple[int, bytes], tuple[int, bytes]]
"""Long arrays of strings that were walked before: from their count and first bytes, to their size and last bytes."""


class FileBytes(Protocol):
    """A file's content, mapped or fetched as it is asked for."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> bytes: ...


@dataclass(frozen=True)
class SkippedArray:
    length: int

    def __len__(self) -> int:
        return self.length


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    """Outermost first, as in numpy: a matrix is (rows, columns)."""
    format: str
    """GGUF's name for the type, or `type N` for one that only llama.cpp may know."""
    offset: int
    size: int | None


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
    first = re.fullmatch(r"(.*)-00001-of-(\d{5})\.gguf", path.name)
    names = (f"{first[1]}-{part:05}-of-{first[2]}.gguf" for part in range(2, int(first[2]) + 1)) if first else ()
    return [path, *map(path.with_name, names)]


class _Malformed(Exception):
    pass


class _Cursor:
    def __init__(self, data: FileBytes, vocabularies: Vocabularies) -> None:
        self.data = data
        self._vocabularies = vocabularies
        self.at = 0

    def skip(self, size: int) -> int:
        """Move past `size` bytes; return where they start."""
        start, self.at = self.at, self.at + size
        if self.at > len(self.data):
            raise _Malformed("it ends inside its header")
        return start

    def scalar(self, code: str) -> Any:
        start = self.skip(struct.calcsize(code))
        return struct.unpack("<" + code, self.data[start : self.at])[0]

    def bounded(self, code: str, limit: int, what: str) -> int:
        number: int = self.scalar(code)
        if number > limit:
            raise _Malformed(f"it claims {number:,} {what}")
        return number

    def string(self) -> str:
        start = self.skip(self.bounded("Q", _LONGEST_STRING, "bytes in one string"))
        return self.data[start : self.at].decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind in _SCALAR_CODES:
            return self.scalar(_SCALAR_CODES[kind])
        if kind == _ARRAY:
            return self._array()
        raise _Malformed(f"it has a value of unknown type {kind}")

    def _array(self) -> list[Any] | SkippedArray:
        kind, length = self.scalar("I"), self.bounded("Q", 1 << 24, "items in one array")
        if kind != _STRING and kind not in _SCALAR_CODES:
            raise _Malformed(f"it has an array of unknown type {kind}")
        if length <= _LONGEST_KEPT_ARRAY:
            return [self.value(kind) for _ in range(length)]
        if kind == _STRING:
            self._skip_strings(length)
        else:
            self.skip(length * struct.calcsize(_SCALAR_CODES[kind]))
        return SkippedArray(length)

    def _skip_strings(self, count: int) -> None:
        """A vocabulary is megabytes of a header, and a model's quants share it: walk it once, then jump it."""
        start = self.at
        key = count, self.data[start : start + _SAMPLE_BYTES]
        size, ending = self._vocabularies.get(key, (0, b""))
        if size and self.data[start + size - _SAMPLE_BYTES : start + size] == ending:
            self.skip(size)
            return
        while count:
            window, offset = self.data[self.at : self.at + _WINDOW_BYTES], 0
            last = len(window) - _LENGTH.size
            while count and offset <= last:
                offset += _LENGTH.size + _LENGTH.unpack_from(window, offset)[0]
                count -= 1
            self.skip(offset or _LENGTH.size)
        self._vocabularies[key] = self.at - start, self.data[self.at - _SAMPLE_BYTES : self.at]


def require_gguf(path: Path) -> None:
    """The cheap half of `read_header`: the file is there, and starts as a GGUF does."""
    if not path.is_file():
        cause = f"{path} is a folder, not a GGUF file." if path.is_dir() else f"There is no file {path}."
        raise RedkilnError(cause, "Check the path, or list your models with `redkiln models`.")
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise RedkilnError(f"{path} is not a GGUF file.", "Give a .gguf model, or a Hub repo such as OWNER/NAME.")


def read_header(path: Path) -> Header:
    require_gguf(path)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return parse_header(path, data, {})


def parse_header(path: Path, data: FileBytes, vocabularies: Vocabularies) -> Header:
    """Asks `data` for the header's bytes only, so the file may be elsewhere. Adds to `vocabularies`."""
    if data[0:4] != b"GGUF":
        raise RedkilnError(f"{path} is not a GGUF file.")
    try:
        return Header(path, *_parse(_Cursor(data, vocabularies)), len(data))
    except _Malformed as error:
        raise RedkilnError(f"{path} is a damaged GGUF file: {error}.", "Download it again.") from error


def _parse(cursor: _Cursor) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
    cursor.skip(4)
    if (version := cursor.scalar("I")) not in (2, 3):
        raise _Malformed(f"its version is {version}, not 2 or 3")
    tensor_count = cursor.bounded("Q", _MOST_ENTRIES, "tensors")
    key_count = cursor.bounded("Q", _MOST_ENTRIES, "metadata keys")
    metadata = {cursor.string(): cursor.value(cursor.scalar("I")) for _ in range(key_count)}
    entries = []
    for _ in range(tensor_count):
        name = cursor.string()
        dimensions = [cursor.scalar("Q") for _ in range(cursor.bounded("I", 4, "dimensions in one tensor"))]
        entries.append((name, tuple(reversed(dimensions)), cursor.scalar("I"), cursor.scalar("Q")))
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise _Malformed(f"its alignment is {alignment!r}")
    data_start = math.ceil(cursor.at / alignment) * alignment
    tensors = {name: _describe(shape, kind, data_start + offset) for name, shape, kind, offset in entries}
    end = max((tensor.offset + (tensor.size or 0) for tensor in tensors.values()), default=0)
    if end > len(cursor.data):
        raise _Malformed(f"it is cut short, at {len(cursor.data):,} of {end:,} bytes")
    return metadata, tensors


def _describe(shape: tuple[int, ...], kind: int, offset: int) -> TensorInfo:
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType  # slow to import, and require_gguf() does without

    try:
        known = GGMLQuantizationType(kind)
    except ValueError:
        return TensorInfo(shape, f"type {kind}", offset, None)
    block_weights, block_bytes = GGML_QUANT_SIZES[known]
    return TensorInfo(shape, known.name, offset, math.prod(shape) // block_weights * block_bytes)
