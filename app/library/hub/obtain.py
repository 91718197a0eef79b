"""From what the user typed as MODEL to a file on this machine."""

import difflib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from redkiln.app.library.local.elsewhere import OLLAMA_PREFIX
from redkiln.app.library.local.inventory import take_stock
from redkiln.app.library.local.known import Unavailable
from redkiln.app.library.local.naming import require_whole
from redkiln.app.library.local.store import (
    LocalModel,
    ModelRecord,
    bytes_of,
    delete_files,
    find_model,
    model_folder,
    register,
    require_library,
    require_no_newer_model,
)
from redkiln.app.library.local.suitability import require_chat_model
from redkiln.engine.api.events import Event, Progress
from redkiln.engine.common.errors import RedkilnError, Stopped
from redkiln.engine.convert.shapes import parse_shape
from redkiln.engine.gguf.header import require_gguf
from redkiln.engine.settings import Overrides, parse_settings
from redkiln.engine.worker.client import Worker
from redkiln.engine.worker.messages import Synthesise

STARTER = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
SYNTHETIC = "synthetic:"


def find_local(spec: str) -> LocalModel | None:
    """The chat model if it is here, None if it can be downloaded or written, an error if it is neither."""
    if model := find_file(spec):
        require_chat_model(model)
    return model


def find_file(spec: str) -> LocalModel | None:
    """Likewise, whatever kind of GGUF it is."""
    if is_synthetic(spec):
        name = SYNTHETIC + ":".join(parse_shape(spec[len(SYNTHETIC) :]))
        return find_model(name) or _find_elsewhere(name, Path(name))
    path = Path(os.path.expanduser(spec))  # noqa: PTH111  (Path's own raises for an unknown user)
    is_named = not path.is_file() or path.name.startswith("sha256-")  # one of Ollama's has a better name than that
    if is_named and (model := find_model(spec) or _find_elsewhere(spec, path)):
        return model
    if (path / "config.json").is_file():
        raise RedkilnError(f"{path} is a checkpoint's folder, not a GGUF file.", "Convert it with `redkiln import`.")
    if path.exists() or _looks_like_path(spec):
        require_whole(path)
        require_gguf(path)
        return LocalModel(path.stem, str(path.absolute()), bytes_of(path))
    require_no_newer_model(spec)
    if "/" in spec and not spec.lower().startswith(OLLAMA_PREFIX):
        return None
    fix = "Give a name that `redkiln models` lists, a GGUF's path, OWNER/NAME on the Hub, or synthetic:SHAPE."
    raise RedkilnError(f"There is no model or file {spec!r}.", _guess(spec) + fix)


def require_local(spec: str) -> LocalModel:
    """For a model that was here once, and is not to be downloaded again unasked."""
    if model := find_local(spec):
        return model
    raise RedkilnError(f"{spec} is no longer on this PC: it was deleted.", "Choose another model, or get it again.")


def with_draft_path(overrides: Overrides) -> Overrides:
    """`draft_model` is written as any MODEL is, and an engine takes only a path."""
    if "draft_model" not in overrides or not (
        spec := parse_settings({"draft_model": overrides["draft_model"]}).draft_model
    ):
        return overrides
    if not (drafter := find_file(spec)):
        raise RedkilnError(f"The draft_model {spec} is not on this PC.", f"Get it with `redkiln pull {spec}`.")
    return overrides | {"draft_model": drafter.path}


def is_synthetic(spec: str) -> bool:
    return spec.lower().startswith(SYNTHETIC)


def names_something_local(spec: str) -> bool:
    """By its form, as against a Hub repo or words to search for."""
    return spec.lower().startswith((SYNTHETIC, OLLAMA_PREFIX)) or _looks_like_path(spec)


def obtain(spec: str, stop: threading.Event | None = None, patience_s: float = 0) -> Iterator[Event]:
    """Yield progress, then the `LocalModel`. A model that is here needs no network. `patience_s` is `pull`'s."""
    if model := find_local(spec):
        yield model
        return
    if is_synthetic(spec):
        events = _synthesise(*parse_shape(spec[len(SYNTHETIC) :]), stop)
    else:
        from redkiln.app.library.hub.pulling import pull  # the Hub's client is slow to import

        events = pull(spec, stop, patience_s)
    for event in events:
        if stop and stop.is_set():
            raise Stopped
        yield event


def _guess(spec: str) -> str:
    """A name here that `spec` is part of, or is a slip of. An unrelated one would only mislead."""
    names = {name.lower(): name for name in (one.model.name.rpartition("/")[2] for one in take_stock().entries)}
    wanted = spec[:100].lower()
    near = [name for name in names if wanted in name] or difflib.get_close_matches(wanted, names, n=1, cutoff=0.5)
    return f"Did you mean {names[near[0]]!r}? " if near else ""


def _find_elsewhere(spec: str, path: Path) -> LocalModel | None:
    """Among other programs' files. Raises for a model, ours too, whose drive is away."""
    if (entry := take_stock().find(spec, path)) is None:
        return None
    if not entry.is_available:
        raise Unavailable(entry.model)
    return LocalModel(entry.model.name, entry.model.path, entry.model.bytes)


def _looks_like_path(spec: str) -> bool:
    if spec.lower().startswith(OLLAMA_PREFIX):
        return False
    return spec.lower().endswith(".gguf") or spec.startswith((".", "/", "~")) or "\\" in spec or spec.count("/") > 1


def _synthesise(shape: str, format_name: str, stop: threading.Event | None) -> Iterator[Event]:
    require_library()
    folder, file_name = model_folder(f"synthetic/{shape}", format_name), f"{shape}-{format_name}.gguf"
    yield Progress(f"Writing {SYNTHETIC}{shape}")
    try:
        with Worker() as worker:
            yield from worker.run(Synthesise(shape, format_name, str(folder / file_name)), stop)
    except BaseException:
        # A killed worker leaves gigabytes that cannot be resumed.
        delete_files(folder, [file_name, *(path.name for path in folder.glob(f"{file_name}.*.new"))])
        raise
    yield register(folder, ModelRecord(name=f"{SYNTHETIC}{shape}:{format_name}", files=(file_name,)))
