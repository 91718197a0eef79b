"""Bring a checkpoint folder or a GGUF file on this machine into the library. The source is only ever read."""

import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from redkiln.app.library.local.converting import convert, room_to_convert
from redkiln.app.library.local.known import remember
from redkiln.app.library.local.naming import checked_name, folder_name, gguf_name_and_quant, require_whole
from redkiln.app.library.local.projectors import find_projector
from redkiln.app.library.local.store import (
    LocalModel,
    ModelRecord,
    as_known,
    describe,
    library_root,
    list_models,
    model_folder,
    register,
    require_library,
    require_room,
)
from redkiln.app.library.local.suitability import require_chat_checkpoint, require_chat_model
from redkiln.engine.api.events import Event, Progress
from redkiln.engine.common.errors import RedkilnError, Stopped
from redkiln.engine.common.storage import move, replacing
from redkiln.engine.common.units import MIB
from redkiln.engine.convert.convertible import check_convertible, choose_quant, read_json
from redkiln.engine.convert.shards import shard_paths
from redkiln.engine.gguf.header import read_header

# No Hub owner has this name. The models' own names have no owner, so that none is taken for a repo.
_OWNER = "_imported"
_PIECE_BYTES = 8 * MIB
_WHAT_PATH_IS = "Give a checkpoint's folder or a .gguf file."


@dataclass(frozen=True)
class _Import:
    name: str
    quant: str
    files: tuple[str, ...]
    room: int
    write: Callable[[Path], Iterator[Event]]
    """Puts `files` into the given folder."""


def import_model(path: str, quant: str = "", name: str = "", stop: threading.Event | None = None) -> Iterator[Event]:
    """Yield progress, then the `LocalModel`. An empty `quant` or `name` is taken from the source."""
    source = Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111  (a link keeps its own name)
    if not path or not source.exists():
        raise RedkilnError(f"There is no file or folder {path!r}.", f"{_WHAT_PATH_IS} For a Hub repo, use `pull`.")
    plan = _plan_conversion if source.is_dir() else _plan_copy
    job = plan(source, quant.upper(), name and checked_name(name), stop)
    record = ModelRecord(name=f"{checked_name(job.name)}:{job.quant}", files=job.files)
    folder = model_folder(f"{_OWNER}/{job.name}", job.quant)
    with _workbench() as unfinished:
        _require_unused(record.name, folder)
        require_room(record.name, job.room, unfinished)
        yield from job.write(unfinished)
        register(unfinished, record)
        folder.parent.mkdir(exist_ok=True)
        move(unfinished, folder)
    model = describe(folder, record)
    remember([as_known(model)])
    yield model


@contextmanager
def _workbench() -> Iterator[Path]:
    """An empty folder in which a model is not listed. All imports use it, so each clears what a killed one left."""
    require_library()
    home = library_root() / _OWNER
    home.mkdir(parents=True, exist_ok=True)
    lock, unfinished = FileLock(home / ".lock"), home / ".unfinished"
    try:
        lock.acquire(timeout=0)
    except Timeout as error:
        raise RedkilnError("Another import is running.", "Try again when it has ended.") from error
    try:
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir()
        yield unfinished
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
        lock.release()


def _require_unused(name: str, folder: Path) -> None:
    # Names are looked up without regard to case.
    is_taken = any(model.name.lower() == name.lower() for model in list_models()[0])
    if is_taken or folder.exists():
        remedy = f"run `redkiln remove {name}`" if is_taken else f"delete {folder}"
        raise RedkilnError(f"The library already has {name}.", f"Choose another name with --name, or {remedy}.")


def _plan_conversion(folder: Path, quant: str, name: str, stop: threading.Event | None) -> _Import:
    file_names = sorted(path.name for path in folder.iterdir())
    if "config.json" not in file_names:
        gguf = next((file for file in file_names if file.lower().endswith(".gguf")), None)
        fix = f"To import a GGUF, name the file: {folder / gguf}" if gguf else _WHAT_PATH_IS
        raise RedkilnError(f"{folder} has no config.json, so it is not a checkpoint.", fix)
    config = read_json(folder / "config.json")
    require_chat_checkpoint(str(folder), config, file_names)
    check_convertible(config, file_names)
    name, quant = name or folder_name(folder), choose_quant(config, quant)
    size = sum(path.stat().st_size for path in (*shard_paths(folder), folder / "tokenizer.json"))
    file = f"{name}-{quant}.gguf"

    def write(into: Path) -> Iterator[Event]:
        return convert(folder, config, into / file, name, quant, stop)

    return _Import(name, quant, (file,), room_to_convert(config, quant, size), write)


def _plan_copy(path: Path, quant: str, name: str, stop: threading.Event | None) -> _Import:
    if path.suffix.lower() in (".safetensors", ".json"):
        raise RedkilnError(f"{path.name} is only one file of a checkpoint.", f"Give its folder: {path.parent}")
    require_whole(path)
    header = read_header(path)
    parts = [header, *header.further_parts()]
    if header.metadata.get("split.count", 1) not in (0, len(parts)):
        raise RedkilnError(f"{path.name} is one part of a split model.", "Give the part named ...-00001-of-0000N.gguf.")
    require_chat_model(LocalModel(path.name, str(path), header.file_bytes))
    own_name, own_quant = gguf_name_and_quant(parts)
    if quant not in ("", own_quant):
        raise RedkilnError(f"A GGUF is added as it is, and this one is {own_quant}, not {quant}.", "Leave out --quant.")
    name, count = name or own_name, len(parts)
    endings = [f"-{number:05}-of-{count:05}" for number in range(1, count + 1)] if count > 1 else [""]
    sources = {f"{name}-{own_quant}{ending}.gguf": part.path for ending, part in zip(endings, parts, strict=True)}
    if projector := find_projector(path):
        sources[f"mmproj-{name}.gguf"] = projector
    size = sum(source.stat().st_size for source in sources.values())
    return _Import(name, own_quant, tuple(sources), size, lambda into: _copy(sources, into, size, stop))


def _copy(sources: dict[str, Path], into: Path, total: int, stop: threading.Event | None) -> Iterator[Progress]:
    done = 0
    for file, source in sources.items():
        with replacing(into / file) as aside, source.open("rb") as reader, aside.open("wb") as writer:
            while piece := reader.read(_PIECE_BYTES):
                if stop and stop.is_set():
                    raise Stopped
                done += writer.write(piece)
                yield Progress(f"Copying {source.name}", done, total, "bytes")
