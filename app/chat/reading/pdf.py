"""The text of a PDF, through PDFium."""

import threading
from collections.abc import Callable
from contextlib import closing
from typing import Any

import pypdfium2
from pypdfium2 import raw

from redkiln.app.chat.attachments import counted, some_of
from redkiln.app.chat.reading.refusal import Unreadable, damaged, locked
from redkiln.engine.common.units import size
from redkiln.engine.common.user_files import LARGEST_TEXT

MOST_PAGES = 2000
_SAMPLED_CHARACTERS = 40
_STAMP_LENGTH = 80
"""Characters. A scanner's mark or a page number is no longer."""
_BROKEN_WORDS = str.maketrans(dict.fromkeys("\x02\ufffe", "-\n") | {"\r": None, "\0": None})
_OCR = "Run it through text recognition (OCR) first, or attach its pages as images to a model that has vision."
_pdfium = threading.Lock()  # it is not safe for threads


def pdf_text(data: bytes, title: str, check_stop: Callable[[], None]) -> tuple[str, str, str]:
    """The text, how many pages it has, and a warning if some were not read."""
    try:
        with _pdfium, closing(pypdfium2.PdfDocument(data)) as document:
            pages = _pages(document, title, check_stop)
    except pypdfium2.PdfiumError as error:
        is_locked = error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY)
        raise (locked(title) if is_locked else damaged(title, "a PDF")) from error
    text = "\n\n".join(f"[Page {number}]\n{page}" for number, (page, _) in enumerate(pages, 1) if page)
    if not text:
        raise Unreadable("no text", f"{title} has no text that can be read. It may be a scan.", _OCR)
    unread = [str(number) for number, (_, is_unread) in enumerate(pages, 1) if is_unread]
    warning = f"{title} has {counted(len(unread), 'page')} with little or no text that can be read, as in a scan: "
    return text, counted(len(pages), "page"), f"{warning}{some_of(unread, 10)}." if unread else ""


def _pages(document: Any, title: str, check_stop: Callable[[], None]) -> list[tuple[str, bool]]:
    if len(document) > MOST_PAGES:
        cause = f"{title} has {len(document):,} pages, and the limit is {MOST_PAGES:,}."
        raise Unreadable("too large", cause, "Print the pages that you need to a new PDF.")
    document.init_forms()
    pages, length = [], 0
    for number in range(len(document)):
        check_stop()
        if document.formenv:  # what was typed into a form is no part of the page until then
            with closing(document[number]) as page:
                page.flatten()
        with closing(document[number]) as page:
            pages.append(_page(page))
        if (length := length + len(pages[-1][0])) > LARGEST_TEXT:
            raise Unreadable("too large", f"{title} has too much text: the limit is {size(LARGEST_TEXT)}.")
    return pages


def _page(page: Any) -> tuple[str, bool]:
    """Its text, and whether it shows something in place of text."""
    with closing(page.get_textpage()) as characters:
        text = characters.get_text_range(errors="replace").translate(_BROKEN_WORDS).strip()
        count = characters.count_chars()
        sample = range(0, count, max(count // _SAMPLED_CHARACTERS, 1))
        # Some fonts do not say which letters their shapes are. Their text would come out as nonsense.
        if 2 * sum(raw.FPDFText_HasUnicodeMapError(characters, at) == 1 for at in sample) > len(sample):
            return "", True
    if len(text) > _STAMP_LENGTH:
        return text, False
    kinds = [raw.FPDF_PAGEOBJ_IMAGE] + [raw.FPDF_PAGEOBJ_PATH] * (not text)
    return text, next(page.get_objects(kinds), None) is not None
