"""Small PDFs and Word documents, written from their formats' specifications."""

import io
import zipfile

_WORD = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
_LOCK = f"<< /Filter /Standard /V 1 /R 2 /P -4 /O <{'11' * 32}> /U <{'22' * 32}> >>"


def pdf(*pages, is_locked=False):
    """A page is its text. One of None shows a picture, as a scan does."""
    kids = " ".join(f"{5 + 2 * at} 0 R" for at in range(len(pages)))
    bodies = ["<< /Type /Catalog /Pages 2 0 R >>", f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>"]
    bodies += ["<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>", _LOCK]
    for text in pages:
        if text is None:
            drawn = "500 0 0 700 50 50 cm BI /W 1 /H 1 /CS /G /BPC 8 ID x EI"
        else:
            drawn = "BT /F 10 Tf 14 TL 50 760 Td " + " ".join(f"({line}) '" for line in text.splitlines()) + " ET"
        page = "/Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Resources << /Font << /F 3 0 R >> >>"
        bodies.append(f"<< {page} /Contents {len(bodies) + 2} 0 R >>")
        bodies.append(f"<< /Length {len(drawn)} >>\nstream\n{drawn}\nendstream")
    file, offsets = "%PDF-1.4\n", ""
    for number, body in enumerate(bodies, 1):
        offsets += f"{len(file):010} 00000 n \n"
        file += f"{number} 0 obj\n{body}\nendobj\n"
    trailer = f"/Size {len(bodies) + 1} /Root 1 0 R" + " /Encrypt 4 0 R /ID [<00> <00>]" * is_locked
    table = f"xref\n0 {len(bodies) + 1}\n0000000000 65535 f \n{offsets}trailer\n<< {trailer} >>\n"
    return f"{file}{table}startxref\n{len(file)}\n%%EOF\n".encode("cp1252")


def run(text):
    return f'<w:r><w:t xml:space="preserve">{text}</w:t></w:r>'


def docx(body):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("word/document.xml", f"<w:document {_WORD}><w:body>{body}</w:body></w:document>")
    return file.getvalue()
