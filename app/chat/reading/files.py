"""One file as an attachment."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from redkiln.app.chat.attachments import Attachment
from redkiln.app.chat.reading.refusal import Unreadable, locked
from redkiln.app.chat.reading.text import binary, plain_text
from redkiln.engine.api import images
from redkiln.engine.common.errors import RedkilnError, from_os_error
from redkiln.engine.common.units import MIB, size
from redkiln.engine.common.user_files import LARGEST_TEXT

LARGEST_DOCUMENT = 128 * MIB
_PIECE = 1 << 16
_PDF, _OLD_OFFICE, _RTF = b"%PDF-", b"\xd0\xcf\x11\xe0", b"{\\rtf"
_IMAGE_STARTS = (b"\x89PNG\r\n", b"\xff\xd8\xff")
_HTML = (".html", ".htm", ".xhtml")
_TO_CONVERT = {
    **dict.fromkeys((".doc", ".odt", ".rtf", ".pages", ".mht", ".mhtml", ".epub"), ".docx or PDF"),
    **dict.fromkeys((".xls", ".xlsx", ".ods", ".numbers"), "CSV"),
    **dict.fromkeys((".ppt", ".pptx", ".odp"), "PDF"),
    **dict.fromkeys((".heic", ".heif", ".avif", ".tif", ".tiff"), "JPEG or PNG"),
}


@dataclass(frozen=True)
class Manner:
    encoding: str | None = None
    """For text that is not Unicode, where the user named one for this file."""
    usual_encoding: str | None = None
    keeps_source: bool = False
    """HTML stays as it is written."""
    check_stop: Callable[[], None] = lambda: None


def read_file(path: Path, name: str, manner: Manner) -> tuple[Attachment, str]:
    """With a warning if part of it was left out."""
    title, name = str(path), name.encode(errors="replace").decode()
    try:
        kind, data = _content(path)
    except OSError as error:
        raise Unreadable("not readable", from_os_error(error).cause) from error
    if kind == "image":
        return _image(data, title, name), ""
    if kind == "pdf":
        from redkiln.app.chat.reading.pdf import pdf_text  # like those below, slow to import

        text, detail, warning = pdf_text(data, title, manner.check_stop)
    elif kind == "docx":
        from redkiln.app.chat.reading.documents import docx_text

        (text, warning), detail = docx_text(data, title), ""
    else:
        (text, detail), warning = _text(data, title, kind == "html" and not manner.keeps_source, manner), ""
    if not text.strip():
        if kind == "html" and data.strip():
            fix = f"Print the page to a PDF, or attach {path.name}:source for its HTML."
            raise Unreadable("no text", f"{title} shows no text without its scripts.", fix)
        raise Unreadable("empty", f"{title} {'has no text' if kind == 'docx' and data else 'is empty'}.")
    return Attachment(name, text, detail), warning


def _content(path: Path) -> tuple[str, bytes]:
    with path.open("rb") as file:
        kind = _kind(path, start := file.read(1024))
        limit = {"pdf": LARGEST_DOCUMENT, "docx": LARGEST_DOCUMENT, "image": images.LARGEST_FILE}.get(
            kind, LARGEST_TEXT
        )
        pieces = islice(iter(partial(file.read, _PIECE), b""), limit // _PIECE)  # one read would reserve all the limit
        if path.stat().st_size <= limit and len(data := b"".join((start, *pieces))) <= limit:
            return kind, data
    if kind == "text" and b"\0" in start and start.strip(b"\0") and start[:2] not in (b"\xff\xfe", b"\xfe\xff"):
        raise binary(str(path))
    raise Unreadable("too large", f"{path} is too large: the limit is {size(limit)}.")


def _kind(path: Path, start: bytes) -> str:
    suffix = path.suffix.lower()
    if not start:
        return "text"
    if start.startswith(_PDF) or suffix == ".pdf":
        return "pdf"
    if start.startswith(_IMAGE_STARTS) or suffix in images.SUFFIXES:
        return "image"
    if suffix == ".docx":
        if start.startswith(_OLD_OFFICE):  # Word keeps an encrypted document in its old container
            raise locked(str(path))
        return "docx"
    if suffix in _TO_CONVERT and (b"\0" in start or start.startswith(_RTF) or suffix.startswith(".mht")):
        cause = f"{path} cannot be attached: redkiln does not read {suffix} files."
        raise Unreadable("unknown format", cause, f"Save it as {_TO_CONVERT[suffix]}, and attach that.")
    return "html" if suffix in _HTML else "text"


def _text(data: bytes, title: str, is_page: bool, manner: Manner) -> tuple[str, str]:
    if is_page:
        from redkiln.app.chat.reading.documents import declared_encoding, html_text

        text, used = plain_text(data, title, manner.encoding or declared_encoding(data) or manner.usual_encoding)
        text = html_text(text, title)
    else:
        text, used = plain_text(data, title, manner.encoding or manner.usual_encoding)
    return text, f"read as {used}" if used else ""


def _image(data: bytes, title: str, name: str) -> Attachment:
    try:
        width, height = images.dimensions(images.checked_image(data, title))
    except RedkilnError as error:
        raise Unreadable("damaged", error.cause, error.fix) from error
    return Attachment(name, "", f"image, {width}x{height}", image=data)
