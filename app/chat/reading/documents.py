"""Web pages and Word documents as Markdown, which keeps their headings, lists and tables."""

import io
import zipfile
from typing import Any

import webencodings
from bs4.dammit import EncodingDetector
from markdownify import ATX, MarkdownConverter

from redkiln.app.chat.reading.refusal import Unreadable, damaged
from redkiln.engine.common.units import MIB, size

LARGEST_MARKUP = 8 * MIB
_KIND = "a Word document"


class _Converter(MarkdownConverter):
    def convert_img(self, el: Any, text: str, parent_tags: Any) -> str:
        """Its address may be the whole picture, in base64."""
        return f"[Image: {words}]" if (words := el.get("alt")) else ""

    def convert_template(self, el: Any, text: str, parent_tags: Any) -> str:
        return ""

    def convert_title(self, el: Any, text: str, parent_tags: Any) -> str:
        return f"\n\n{text}\n\n"

    def convert_sup(self, el: Any, text: str, parent_tags: Any) -> str:
        """Or ten to the power of 6 would read as 106."""
        return f"^{text}" if text.strip() else text

    def convert_option(self, el: Any, text: str, parent_tags: Any) -> str:
        return f" {text} "

    convert_button = convert_label = convert_option
    convert_header = convert_footer = convert_nav = convert_main = convert_aside = convert_summary = convert_title


def declared_encoding(html: bytes) -> str | None:
    label = EncodingDetector.find_declared_encoding(html, is_html=True)
    encoding = webencodings.lookup(label) if label else None
    return encoding.codec_info.name if encoding and encoding.name[:3] not in ("utf", "rep", "x-u") else None


def html_text(html: str, title: str) -> str:
    if html.count("<") > LARGEST_MARKUP // 32:  # the time goes by tags, and a page may hold its pictures
        raise _too_large(title, f"{LARGEST_MARKUP // 32:,} tags")
    # A browser closes <p>, <li> and <td> by itself. So does lxml, and Python's own parser does not.
    converter = _Converter(bs4_options="lxml", heading_style=ATX, escape_asterisks=False, escape_underscores=False)
    try:
        return converter.convert(f"<html>{html}")
    except RecursionError as error:
        raise Unreadable("damaged", f"{title} has its tags nested too deeply.", "Print it to a PDF.") from error


def docx_text(data: bytes, title: str) -> tuple[str, str]:
    """The text with its tracked changes accepted, and a warning if some was not read."""
    import mammoth

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            parts = (part for part in archive.infolist() if part.filename.endswith((".xml", ".rels")))
            if sum(part.file_size for part in parts) > LARGEST_MARKUP:
                raise _too_large(title, f"{size(LARGEST_MARKUP)} without its pictures")
        no_picture = mammoth.images.img_element(lambda _picture: {})
        result = mammoth.convert_to_html(io.BytesIO(data), convert_image=no_picture, include_embedded_style_map=False)
    except Unreadable:
        raise
    except Exception as error:  # whatever its parsers for ZIP and XML raise
        raise damaged(title, _KIND) from error
    has_equations = any("oMath" in message.message for message in result.messages)
    return html_text(result.value, title), f"The equations in {title} are left out." if has_equations else ""


def _too_large(title: str, limit: str) -> Unreadable:
    return Unreadable("too large", f"{title} is too large: the limit is {limit}.", "Print it to a PDF.")
