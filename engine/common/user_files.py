"""Files as people save them. Every text that a user hands us, by name or through a pipe, is read here."""

import codecs
import io
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.units import MIB, size

LARGEST_TEXT = 16 * MIB
_PIECE_BYTES = 1 << 16
_SAVE_AS_UTF8 = "Save it as UTF-8."


class WrongEncoding(RedkilnError):
    pass


class NotText(RedkilnError):
    pass


def read_text(path: Path, limit: int = LARGEST_TEXT) -> str:
    with path.open("rb") as file:
        return read_stream(file, str(path), limit)


def read_stream(stream: BinaryIO, name: str, limit: int = LARGEST_TEXT) -> str:
    """Stops reading past `limit`."""
    data = bytearray()
    while piece := stream.read(_PIECE_BYTES):
        data += piece
        if len(data) > limit:
            raise RedkilnError(f"{name} is too large: the limit is {size(limit)}.")
    return decode_text(bytes(data), name)


def decode_text(data: bytes, name: str, encoding: str | None = None) -> str:
    """With no `encoding`, UTF-8 with or without a BOM, or UTF-16 with one. Any kind of line end."""
    import webencodings  # a worker imports this file, and its runtime may be older than this package

    try:
        text = data.decode(encoding) if encoding else webencodings.decode(data, "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding or error.encoding, "replace").count("\n") + 1
        cause = f"{name} is not valid {encoding or 'UTF-8 or UTF-16'} text, at line {line}."
        raise WrongEncoding(cause, _SAVE_AS_UTF8) from error
    if "\0" in text:
        raise NotText(f"{name} is not a text file, or is UTF-32, or UTF-16 with no BOM.", _SAVE_AS_UTF8)
    return io.StringIO(text, newline=None).read()


def is_encoding(name: str) -> bool:
    """Python also has codecs for escapes and host names, which no file is saved in."""
    with suppress(LookupError, ValueError):
        "a".encode(name)
        return codecs.lookup(name).name not in ("unicode-escape", "raw-unicode-escape", "idna", "punycode", "utf-7")
    return False


def files_ending(folder: Path, suffix: str) -> list[Path]:
    """Sorted, and in any letter case. Hidden ones are editors' locks and other systems' side files."""
    return sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() == suffix)
