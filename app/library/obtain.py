"""From what the user typed as MODEL to a file on this machine."""

import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

from redkiln.app.library.store import LocalModel, ModelRecord, find_model, list_models, model_folder, register
from redkiln.engine.errors import RedkilnError, Stopped
from redkiln.engine.events import Event, Progress
from redkiln.engine.files.header import require_gguf
from redkiln.engine.files.shapes import parse_shape
from redkiln.engine.settings import nearest
from redkiln.engine.worker.client import Worker
from redkiln.engine.worker.messages import Synthesise

STARTER = "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0"
SYNTHETIC = "synthetic:"


def find_local(spec: str) -> LocalModel | None:
    """The model if it is here, None if it can be downloaded or written, an error if it is neither."""
    if spec.lower().startswith(SYNTHETIC):
        return find_model(SYNTHETIC + ":".join(parse_shape(spec[len(SYNTHETIC) :])))
    path = Path(os.path.expanduser(spec))  # noqa: PTH111  (Path's own raises for an unknown user)
    if not path.is_file() and (model := find_model(spec)):
        return model
    if (path / "config.json").is_file():
        raise RedkilnError(f"{path} is a checkpoint's folder, not a GGUF file.", "Convert it with `redkiln import`.")
    if path.exists() or _looks_like_path(spec):
        require_gguf(path)
        return LocalModel(path.stem, str(path.absolute()), path.stat().st_size)
    if "/" in spec:
        return None
    names = [model.short_name for model in list_models()[0]]
    hint = f"Did you mean {nearest(spec, names)!r}? " if names else ""
    fix = f"{hint}MODEL is a library name, a GGUF path, OWNER/NAME on the Hub, or synthetic:SHAPE."
    raise RedkilnError(f"There is no model or file {spec!r}.", fix)


def obtain(spec: str, stop: threading.Event | None = None) -> Iterator[Event]:
    """Yield progress, then the `LocalModel`. A model that is here needs no network."""
    if model := find_local(spec):
        yield model
        return
    if spec.lower().startswith(SYNTHETIC):
        events = _synthesise(*parse_shape(spec[len(SYNTHETIC) :]), stop)
    else:
        from redkiln.app.library.pulling import pull  # the Hub's client is slow to import

        events = pull(spec, stop)
    for event in events:
        if stop and stop.is_set():
            raise Stopped
        yield event


def _looks_like_path(spec: str) -> bool:
    return spec.lower().endswith(".gguf") or spec.startswith((".", "/", "~")) or "\\" in spec or spec.count("/") > 1


def _synthesise(shape: str, format_name: str, stop: threading.Event | None) -> Iterator[Event]:
    folder, file_name = model_folder(f"synthetic/{shape}", format_name), f"{shape}-{format_name}.gguf"
    yield Progress(f"Writing {SYNTHETIC}{shape}")
    try:
        with Worker() as worker:
            yield from worker.run(Synthesise(shape, format_name, str(folder / file_name)), stop)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)  # a killed worker leaves gigabytes that cannot be resumed
        raise
    yield register(folder, ModelRecord(name=f"{SYNTHETIC}{shape}:{format_name}", files=(file_name,)))
