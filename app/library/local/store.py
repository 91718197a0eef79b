"""The models on this machine. Each lives in a folder of its own, beside a record of where it came from."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from redkiln.app.config.file import preferences
from redkiln.app.library.local.known import OURS, Known, Unavailable, is_empty, known_models, remember
from redkiln.engine.api.events import Event
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.paths import models_dir
from redkiln.engine.common.storage import read_record, require_not_newer, write_record
from redkiln.engine.common.units import size
from redkiln.engine.gguf.header import part_paths

RECORD, DOWNLOAD_RECORD = "model.json", "download.json"
_FORMAT_VERSION = DOWNLOAD_VERSION = 1
Candidate = TypeVar("Candidate")


class ModelRecord(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = _FORMAT_VERSION
    name: str
    files: tuple[str, ...]
    """Names within the model's folder; the first is the one to load."""
    revision: str | None = None
    borrowed: tuple[str, ...] = ()
    """Those of `files` that were in the folder before we came. They are never deleted."""


class LocalModel(Event, frozen=True):
    """A model that is ready to load: the last event of a job that obtains one."""

    name: str
    path: str
    bytes: int
    revision: str | None = None

    @property
    def short_name(self) -> str:
        return self.name.rpartition("/")[2]


def library_root() -> Path:
    """Where new models go."""
    return Path(preferences().models_dir or models_dir())


def library_roots() -> list[Path]:
    """With those that `models_dir` named before, so that changing it loses no model."""
    earlier = [Path(model.root) for model in _known_or_none() if model.origin == OURS]
    return list({root.resolve(): root for root in reversed([library_root(), models_dir(), *earlier])}.values())


def is_in_library(folder: Path) -> bool:
    return any(root.resolve() in folder.resolve().parents[2:3] for root in library_roots())


def require_library() -> None:
    """Writing to where a drive is usually mounted would fill the system's disk, and be hidden once it is back."""
    root = library_root()
    away = [model.name for model in _known_or_none() if Path(model.root) == root and model.is_away]
    is_unreachable = not root.exists() and (root.is_symlink() or (root != models_dir() and not root.parent.exists()))
    if is_unreachable or (away and is_empty(root)):
        fix = "Connect it, or change the setting models_dir."
        fix += f" If it was only emptied, remove {', '.join(away)}." if away and not is_unreachable else ""
        raise RedkilnError(f"The models folder {root} is unavailable: its drive seems to be away.", fix)


def model_folder(source: str, variant: str) -> Path:
    """`source` is a Hub repo, `synthetic/SHAPE` or `_imported/NAME`; `variant` a quant.

    For a job that will write there, so a folder that a later release has filled is refused.
    """
    require_records_not_newer(folder := library_root() / source / variant)
    return folder


def require_no_newer_model(wanted: str) -> None:
    """A later release's record cannot be read, so its folder gives its name."""
    for folder in (*model_folders(), *_folders_holding(DOWNLOAD_RECORD)):
        name = "{}/{}:{}".format(*folder.parts[-3:]).lower()
        if wanted.lower() in (*spellings(name), *spellings(name.replace("synthetic/", "synthetic:"))):
            require_records_not_newer(folder)


def require_records_not_newer(folder: Path) -> None:
    require_not_newer(folder / RECORD, _FORMAT_VERSION)
    require_not_newer(folder / DOWNLOAD_RECORD, DOWNLOAD_VERSION)


def free_bytes() -> int:
    """On the drive that new models go to."""
    return shutil.disk_usage(
        next(folder for folder in (library_root(), *library_root().parents) if folder.exists())
    ).free


def require_room(name: str, needed: int, folder: Path) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        fix = "Free some space, or set models_dir to a folder on another drive."
        raise RedkilnError(f"{name} needs {size(needed)} more in {folder}, which has {size(free)} free.", fix)


def register(folder: Path, record: ModelRecord) -> LocalModel:
    """Written last, the record is what makes a folder a model."""
    write_record(folder / RECORD, record)
    model = describe(folder, record)
    if is_in_library(folder):
        remember([as_known(model)])
    return model


def as_known(model: LocalModel) -> Known:
    root = str(Path(model.path).parents[3])
    return Known(name=model.name, path=model.path, bytes=model.bytes, origin=OURS, root=root)


def list_models() -> tuple[list[LocalModel], list[RedkilnError]]:
    """The usable models, and what is wrong with each of the others."""
    models, problems = [], []
    for folder in model_folders():
        try:
            models.append(describe(folder, read_model_record(folder)))
        except RedkilnError as problem:
            problems.append(problem)
    for folder in _folders_holding(DOWNLOAD_RECORD):
        try:
            require_not_newer(folder / DOWNLOAD_RECORD, DOWNLOAD_VERSION)
        except RedkilnError as problem:
            problems.append(problem)
    try:
        problems += [Unavailable(model) for model in known_models() if model.origin == OURS and model.is_away]
    except RedkilnError as problem:
        problems.append(problem)
    remember(map(as_known, models))
    return models, problems


def model_folders() -> list[Path]:
    return _folders_holding(RECORD)


def _folders_holding(record: str) -> list[Path]:
    folders: list[Path] = []
    for root in library_roots():
        with suppress(OSError):  # a network drive that has gone
            folders += [path.parent for path in root.glob(f"*/*/*/{record}")]
    return sorted(folders, key=lambda folder: folder.parts[-3:])


def read_model_record(folder: Path) -> ModelRecord:
    return read_record(folder / RECORD, ModelRecord, _FORMAT_VERSION)


def own_files(folder: Path) -> list[str]:
    """Those that we put there for a finished model."""
    record = read_model_record(folder) if (folder / RECORD).exists() else None
    return [name for name in record.files if name not in record.borrowed] if record else []


def delete_files(folder: Path, names: Iterable[str]) -> None:
    """Only these, and none outside a model's `folder`. Then the folders above it that this leaves empty."""
    for name in names:
        if (folder / name).parent == folder and not (folder / name).is_dir():
            (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        for emptied in (folder, *folder.parents[:2]):
            emptied.rmdir()


def bytes_of(path: Path) -> int:
    """With the further parts that are here."""
    return path.stat().st_size + sum(part.stat().st_size for part in part_paths(path)[1:] if part.is_file())


def spellings(name: str) -> list[str]:
    """The ways to name a model, vaguest first: its owner and its quant may be left out."""
    short = name.rpartition("/")[2]
    return [short.rpartition(":")[0] or short, name.rpartition(":")[0] or name, short, name]


def find_model(wanted: str) -> LocalModel | None:
    return pick(wanted, ((model, model.name) for model in list_models()[0]))


def pick(wanted: str, named: Iterable[tuple[Candidate, str]]) -> Candidate | None:
    """The candidate that `wanted` names. Of copies with one name, the first."""
    matches = [(one, name) for one, name in named if wanted.lower() in spellings(name.lower())]
    matches = [(one, name) for one, name in matches if name.lower() == wanted.lower()] or matches
    if len(names := dict.fromkeys(name for _, name in matches)) > 1:
        raise RedkilnError(f"{wanted!r} matches several models in the library.", f"Use one of: {', '.join(names)}.")
    return matches[0][0] if matches else None


def describe(folder: Path, record: ModelRecord) -> LocalModel:
    paths = [folder / name for name in record.files]
    if not paths or not all(path.is_file() for path in paths):
        fix = f"Pull it again, or clear it away with `redkiln remove {record.name}`."
        raise RedkilnError(f"{record.name} has lost a file from {folder}.", fix)
    return LocalModel(record.name, str(paths[0]), sum(path.stat().st_size for path in paths), record.revision)


def _known_or_none() -> tuple[Known, ...]:
    try:
        return known_models()
    except RedkilnError:  # list_models() reports it
        return ()
