"""Plain text. Bytes do not say which code page they are in, so the user does."""

import re
from contextlib import suppress
from typing import NamedTuple

from redkiln.app.chat.reading.refusal import Unreadable
from redkiln.engine.common.user_files import NotText, WrongEncoding, decode_text

_CODE_PAGES = {
    "cp1252": "Western European",
    "cp1250": "Central European",
    "cp1251": "Cyrillic",
    "cp1253": "Greek",
    "cp1254": "Turkish",
    "cp1255": "Hebrew",
    "cp1256": "Arabic",
    "cp1257": "Baltic",
    "cp1258": "Vietnamese",
    "cp874": "Thai",
    "cp932": "Japanese",
    "gbk": "Simplified Chinese",
    "cp950": "Traditional Chinese",
    "cp949": "Korean",
    "cp850": "Windows console",
    "mac-roman": "Old Mac",
}
_SAMPLE = re.compile(r"[^\n\r]{0,12}[^\x00-\x7f][^\n\r]{0,24}")
_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]")


class Choice(NamedTuple):
    encoding: str
    language: str
    sample: str

    def __str__(self) -> str:
        return f"{self.encoding:<10}{self.language:<21}{self.sample}"


class NeedsEncoding(Unreadable):
    def __init__(self, title: str, cause: str, data: bytes) -> None:
        super().__init__("not UTF-8", cause, "Save it as UTF-8.")
        self.title, self._data = title, data

    def choices(self) -> list[Choice]:
        """Each code page that can read the file, with its first words beyond ASCII as they then read."""
        found = []
        for encoding, language in _CODE_PAGES.items():
            with suppress(UnicodeError):
                text = self._data.decode(encoding)
                first = _BEYOND_ASCII.search(text)
                if first and (sample := _SAMPLE.search(text, max(first.start() - 12, 0))):
                    found.append(Choice(encoding, language, " ".join(sample[0].split())))
        return found


def plain_text(data: bytes, title: str, encoding: str | None) -> tuple[str, str | None]:
    """The text, and `encoding` if it was needed: a file that is valid Unicode is read as that."""
    try:
        try:
            return decode_text(data, title), None
        except (WrongEncoding, NotText):
            if not encoding:
                raise
        return decode_text(data, title, encoding), encoding
    except (WrongEncoding, NotText) as error:
        if isinstance(error, WrongEncoding) and b"\0" not in data:
            raise NeedsEncoding(title, error.cause, data) from error
        if isinstance(error, WrongEncoding) and data[:2] in (b"\xff\xfe", b"\xfe\xff"):
            raise Unreadable("damaged", error.cause, error.fix) from error
        raise binary(title) from error


def binary(title: str) -> Unreadable:
    cause = f"{title} is a binary file. You can attach text, PDF, .docx, HTML and images."
    return Unreadable("binary", cause, "If it is text in UTF-32, or in UTF-16 with no BOM, save it as UTF-8.")
