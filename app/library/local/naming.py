"""What a model's file or folder says about its name and its quant."""

import glob
import re
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.gguf.header import Header

SPLIT_SUFFIX = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
PIECE_SUFFIX = re.compile(r"(?<=\.gguf)(\.part\d{1,4}of\d{1,4}|-split-[a-z])$", re.IGNORECASE)
"""Of a file that was cut at some byte, as against a model split into files that are each a GGUF."""
QUANT_SUFFIX = re.compile(r"(?<![A-Z0-9])((?:UD-)?(?:[IT]?Q\d\w*|B?F16|F32|FP16|MXFP4\w*))$", re.IGNORECASE)
_LONGEST_NAME = 96


def is_repo_id(text: str) -> bool:
    return bool(re.fullmatch(r"\w([\w.-]{0,94}\w)?/\w([\w.-]{0,94}\w)?", text, re.ASCII)) and not re.search(
        r"--|\.\.", text
    )


def quant_of(stem: str) -> str:
    """By a file's name; empty where that ends in none."""
    return match[1].upper() if (match := QUANT_SUFFIX.search(stem)) else ""


def helper_kind(file_name: str) -> str:
    """What a file is, if its name shows that it only accompanies a model."""
    name = file_name.lower()
    if "mmproj" in name:
        return "a vision or audio projector"
    if re.match(r"(mtp|eagle3|dflash|dspark)[-_.]", name):
        return "a draft head for another model"
    # Some models say in their names that they were quantised with one.
    return "a quantiser's statistics" if name.endswith("imatrix.gguf") and not re.search(r"q\d[_.-]", name) else ""


def require_whole(path: Path) -> None:
    """`path` may be one of the pieces, or the file that they would make."""
    whole = PIECE_SUFFIX.sub("", path.name)
    pieces = (one for one in path.parent.glob(f"{glob.escape(whole)}?*") if PIECE_SUFFIX.sub("", one.name) == whole)
    if whole != path.name or (whole.lower().endswith(".gguf") and not path.exists() and any(pieces)):
        join = "copy /b PIECE1 + PIECE2" if sys.platform == "win32" else "cat PIECE1 PIECE2 >"
        fix = f"Join all its pieces in order, with `{join} {whole}`, and give that file."
        raise RedkilnError(f"{path.parent / whole} is cut into pieces, which no engine reads.", fix)


def checked_name(name: str) -> str:
    """It becomes a folder, and is typed as MODEL."""
    if not re.fullmatch(r"\w([\w.-]*\w)?", name) or len(name) > _LONGEST_NAME or name.lower() == "synthetic":
        raise RedkilnError(
            f"{name!r} cannot be a model's name.",
            f"Give --name up to {_LONGEST_NAME} letters, digits and underscores, with dots or dashes between.",
        )
    return name


def folder_name(folder: Path) -> str:
    # The Hub's cache keeps a repo as models--OWNER--NAME/snapshots/COMMIT.
    is_cached = folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")
    return _tidied(folder.parent.parent.name.rpartition("--")[2] if is_cached else folder.name)


def gguf_name_and_quant(parts: list[Header]) -> tuple[str, str]:
    stem = SPLIT_SUFFIX.sub("", parts[0].path.name)
    # The file's name goes first: it tells apart mixes, such as UD-Q4_K_XL, that the header does not.
    if match := QUANT_SUFFIX.search(stem):
        return _tidied(stem[: match.start()]), match[1].upper()
    return _tidied(stem), quant_inside(parts)


def quant_inside(parts: list[Header]) -> str:
    """By the file's own word, or else the format that holds most bytes."""
    from gguf import LlamaFileType  # slow to import

    with suppress(KeyError, ValueError):
        if declared := LlamaFileType(parts[0].metadata["general.file_type"]).name.partition("_")[2]:
            return declared
    sizes: Counter[str] = Counter()
    for tensor in (tensor for part in parts for tensor in part.tensors.values()):
        sizes[tensor.format] += tensor.size or 0
    return _tidied(sizes.most_common(1)[0][0]).upper()


def _tidied(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text)[:_LONGEST_NAME].strip(".-") or "model"
