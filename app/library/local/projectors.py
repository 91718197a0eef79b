"""Which file a model reads images with. One that was made for another model of the same width loads, and misleads."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from redkiln.app.library.local.elsewhere import ollama_projector
from redkiln.app.library.local.headers import local_header
from redkiln.app.library.local.naming import QUANT_SUFFIX, SPLIT_SUFFIX, helper_kind, quant_of
from redkiln.app.library.local.store import RECORD, read_model_record
from redkiln.engine.api.errors import NoVision
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.gguf.projectors import projector_mismatch

_BEST_FIRST = ("F16", "FP16", "BF16", "Q8_0", "F32")
"""Not every GPU multiplies BF16 quickly, and F32 is only larger."""


def is_projector_name(file_name: str) -> bool:
    return "mmproj" in file_name.lower() and file_name.lower().endswith(".gguf")


def projectors_by_name(model: str, projectors: Iterable[str], models: Iterable[str]) -> list[str]:
    """Of files' names, the best first: those that name `model`, or name none where all `models` are its quants."""
    family = _family(model)
    is_alone = all(_family(other) == family for other in models)
    fitting = [name for name in projectors if _family(name) == family or (is_alone and _family(name) in family)]
    return sorted(fitting, key=lambda name: (_family(name) != family, precision_rank(name), name))


def precision_rank(file_name: str) -> int:
    quant = quant_of(re.sub(r"(?i)[-_.]?mmproj", "", SPLIT_SUFFIX.sub("", file_name)))
    return _BEST_FIRST.index(quant) if quant in _BEST_FIRST else len(_BEST_FIRST)


def find_projector(model: Path) -> Path | None:
    with suppress(RedkilnError, OSError):
        header = local_header(model)
        for path in _candidates(model):
            with suppress(RedkilnError, OSError):  # a neighbour's damage is not this model's
                if not projector_mismatch(header, local_header(path)):
                    return path
    return None


def named_projector(model: Path, name: str) -> Path:
    """From the setting `projector`."""
    path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111  (Path's own raises for an unknown user)
    if why := projector_mismatch(local_header(model), local_header(path)):
        cause = f"{path.name} cannot be the projector of {model.name}: {why}."
        raise NoVision(cause, "Name the mmproj file that was made for this model with --set projector=FILE.")
    return path


def _candidates(model: Path) -> Iterator[Path]:
    folder = model.parent
    if folder.name == "blobs":
        yield from filter(None, [ollama_projector(model)])
        return
    with suppress(RedkilnError, OSError):
        files = read_model_record(folder).files if (folder / RECORD).exists() else ()
        yield from (folder / name for name in files if files[0] == model.name and is_projector_name(name))
    # A repo keeps a split model in a folder that is named for its quant, and the projector above that.
    for place in (folder, folder.parent) if QUANT_SUFFIX.fullmatch(folder.name) else (folder,):
        names = [path.name for path in place.iterdir() if path.suffix.lower() == ".gguf"]
        models = (name for name in names if not helper_kind(name))
        yield from (place / name for name in projectors_by_name(model.name, filter(is_projector_name, names), models))


def _family(file_name: str) -> str:
    stem = re.sub(r"(?i)[-_.]?mmproj(-model)?", "", SPLIT_SUFFIX.sub("", file_name))
    return re.sub(r"[\W_]", "", QUANT_SUFFIX.sub("", stem).lower())
