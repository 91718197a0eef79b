"""The header of a file on the Hub, read by Range requests."""

from functools import partial
from pathlib import Path

from redkiln.app.library.hub.remote import Passing, RemoteFile, Repo, read_span
from redkiln.app.library.hub.variants import Variant
from redkiln.app.library.local.headers import cached_header, joined
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.units import MIB, size
from redkiln.engine.gguf.cursor import LARGEST_HEADER
from redkiln.engine.gguf.header import Header, Vocabularies, parse_header

_FIRST_FETCH, _LARGEST_FETCH = MIB // 8, 2 * MIB
_vocabularies: Vocabularies = {}


class _RemoteBytes:
    """Holds one stretch of the file, which grows by doubling steps while it is read in order."""

    def __init__(self, repo: Repo, file: RemoteFile, length: int) -> None:
        """Of a GGUF that was cut into pieces, `file` is the first and `length` the whole's."""
        self._repo, self._file, self._length = repo, file, length
        self._start, self._held = 0, bytearray()

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, span: slice, /) -> bytes:
        start, end = span.start, min(span.stop, self._file.size)
        if start >= end:
            return b""
        if not self._start <= start <= self._start + len(self._held):
            self._start, self._held = start, bytearray()
        if end > (held_end := self._start + len(self._held)):
            step = min(max(len(self._held), _FIRST_FETCH), _LARGEST_FETCH)
            self._fetch(held_end, min(max(end, held_end + step), self._file.size))
        return bytes(self._held[start - self._start : end - self._start])

    def _fetch(self, start: int, end: int) -> None:
        if start > LARGEST_HEADER:
            raise RedkilnError(f"{self._file.name} claims a header of over {size(LARGEST_HEADER)}, so it is damaged.")
        for place, piece in read_span(self._repo, self._file, start, end):
            self._held += piece[max(start - place, 0) : max(end - place, 0)]
            if place + len(piece) > end:  # a server that ignores Range would send the whole model
                break
        if self._start + len(self._held) < end:
            raise Passing(f"The header of {self._file.name} broke off.", "Try again.")


def remote_header(repo: Repo, variant: Variant) -> Header:
    variant.require_all_parts()
    parts = []
    for file in variant.files[:1] if variant.joined_name else variant.files:
        length = variant.bytes if variant.joined_name else file.size
        read = partial(parse_header, Path(file.name), _RemoteBytes(repo, file, length), _vocabularies)
        parts.append(cached_header(Path(file.name), (file.sha256 or (repo.id, repo.revision, file), length), read))
    return joined(parts)
