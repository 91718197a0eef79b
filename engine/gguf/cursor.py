"""Steps through a GGUF header's values. It believes no count or length, so a lie costs neither time nor memory."""

import struct
from dataclasses import dataclass
from typing import Any, Protocol

from redkiln.engine.common.units import MIB, size

LARGEST_HEADER = 128 * MIB
_SCALAR_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LONGEST_NAME = 1024
_LONGEST_KEPT_ARRAY, _LONGEST_KEPT_STRING = 512, MIB
_MOST_STRINGS = 1 << 22
_MOST_KEPT_BYTES, _BYTES_OF_A_VALUE = 8 * MIB, 64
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
    """Also stands for a long string, such as a whole tokenizer.json."""

    length: int

    def __len__(self) -> int:
        return self.length


class Malformed(Exception):
    """Its text ends the sentence "FILE is a damaged GGUF file: "."""


class Cursor:
    def __init__(self, data: FileBytes, vocabularies: Vocabularies) -> None:
        self.data = data
        self.at = 0
        self._vocabularies = vocabularies
        self._strings = self._kept_bytes = 0

    def skip(self, count: int) -> int:
        """Move past `count` bytes; return where they start."""
        start, self.at = self.at, self.at + count
        if self.at > len(self.data):
            raise Malformed("it ends inside its header")
        if self.at > LARGEST_HEADER:
            raise Malformed(f"it claims a header of over {size(LARGEST_HEADER)}")
        return start

    def scalar(self, code: str) -> Any:
        start = self.skip(struct.calcsize(code))
        return struct.unpack("<" + code, self.data[start : self.at])[0]

    def bounded(self, code: str, limit: int, what: str) -> int:
        number: int = self.scalar(code)
        if number > limit:
            raise Malformed(f"it claims {number:,} {what}, and the limit is {limit:,}")
        return number

    def name(self) -> str:
        if not (length := self.bounded("Q", _LONGEST_NAME, "bytes in one name")):
            raise Malformed("it has an empty name, as where a file was filled with zeros")
        return self._text(length)

    def value(self, kind: int, is_needed: bool = False) -> Any:
        """A long array is skipped, unless it `is_needed` and holds numbers."""
        self._keep(_BYTES_OF_A_VALUE)
        if kind == _STRING:
            if (length := self.bounded("Q", LARGEST_HEADER, "bytes in one string")) <= _LONGEST_KEPT_STRING:
                return self._text(length)
            self.skip(length)
            return SkippedArray(length)
        if kind in _SCALAR_CODES:
            return self.scalar(_SCALAR_CODES[kind])
        if kind == _ARRAY:
            return self._array(is_needed)
        raise Malformed(f"it has a value of unknown type {kind}")

    def _keep(self, count: int) -> None:
        self._kept_bytes += count
        if self._kept_bytes > _MOST_KEPT_BYTES:
            raise Malformed(f"it has over {size(_MOST_KEPT_BYTES)} of names and values beside its vocabulary")

    def _text(self, length: int) -> str:
        self._keep(length)
        start = self.skip(length)
        return self.data[start : self.at].decode(errors="replace")

    def _array(self, is_needed: bool) -> list[Any] | SkippedArray:
        kind, length = self.scalar("I"), self.bounded("Q", LARGEST_HEADER, "items in one array")
        if kind != _STRING and kind not in _SCALAR_CODES:
            raise Malformed(f"it has an array of unknown type {kind}")
        if length <= _LONGEST_KEPT_ARRAY:
            return [self.value(kind) for _ in range(length)]
        if kind == _STRING:
            self._skip_strings(length)
            return SkippedArray(length)
        layout = struct.Struct(f"<{length}{_SCALAR_CODES[kind]}")
        start = self.skip(layout.size)
        if not is_needed:
            return SkippedArray(length)
        self._keep(layout.size)
        return list(layout.unpack(self.data[start : self.at]))

    def _skip_strings(self, count: int) -> None:
        """A vocabulary is megabytes of a header, and a model's quants share it: walk it once, then jump it."""
        self._strings += count
        if self._strings > _MOST_STRINGS:
            raise Malformed(f"it claims {self._strings:,} tokens and merges, and the limit is {_MOST_STRINGS:,}")
        start = self.at
        key = count, self.data[start : start + _SAMPLE_BYTES]
        span, ending = self._vocabularies.get(key, (0, b""))
        if span and self.data[start + span - _SAMPLE_BYTES : start + span] == ending:
            self.skip(span)
            return
        while count:
            window, offset = self.data[self.at : self.at + _WINDOW_BYTES], 0
            last = len(window) - _LENGTH.size
            while count and offset <= last:
                offset += _LENGTH.size + _LENGTH.unpack_from(window, offset)[0]
                count -= 1
            self.skip(offset or _LENGTH.size)
        self._vocabularies[key] = self.at - start, self.data[self.at - _SAMPLE_BYTES : self.at]
