"""The models on this machine. Each lives in a folder of its own, beside a record of where it came from."""

import shutil
from pathlib import Path

import msgspec

from redkiln.engine.errors import RedkilnError
from redkiln.engine.events import Event
from redkiln.engine.paths import models_dir
from redkiln.engine.storage import read_record, write_record
from redkiln.engine.units import size

_RECORD = "model.json"
_FORMAT_VERSION = 1


class ModelRecord(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = _FORMAT_VERSION
    name: str
    files: tuple[str, ...]
    """Names within the model's folder; the first is the one to load."""
    revision: str | None = None


class LocalModel(Event, frozen=True):
    """A model that is ready to load: the last event of a job that obtains one."""

    name: str
    path: str
    bytes: int
    revision: str | None = None

    @property
    def short_name(self) -> str:
        return self.name.rpartition("/")[2]


def model_folder(source: str, variant: str) -> Path:
    """`source` is a Hub repo, `synthetic/SHAPE` or `_imported/NAME`; `variant` a quant."""
    return models_dir() / source / variant


def require_room(name: str, needed: int, folder: Path) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        fix = "Free some space, or move the library with REDKILN_HOME."
        raise RedkilnError(f"{name} needs {size(needed)} more in {folder}, which has {size(free)} free.", fix)


def register(folder: Path, record: ModelRecord) -> LocalModel:
    """Written last, the record is what makes a folder a model."""
    write_record(folder / _RECORD, record)
    return describe(folder, record)


def list_models() -> tuple[list[LocalModel], list[RedkilnError]]:
    """The usable models, and what is wrong with each of the others."""
    models, problems = [], []
    for path in sorted(models_dir().glob(f"*/*/*/{_RECORD}")):
        try:
            models.append(describe(path.parent, read_record(path, ModelRecord, _FORMAT_VERSION)))
        except RedkilnError as problem:
            problems.append(problem)
    return models, problems


def spellings(name: str) -> list[str]:
    """The ways to name a model, vaguest first: its owner and its quant may be left out."""
    short = name.rpartition("/")[2]
    return [short.rpartition(":")[0] or short, name.rpartition(":")[0] or name, short, name]


def find_model(wanted: str) -> LocalModel | None:
    matches = [model for model in list_models()[0] if wanted.lower() in spellings(model.name.lower())]
    matches = [model for model in matches if model.name.lower() == wanted.lower()] or matches
    if len(matches) > 1:
        names = ", ".join(model.name for model in matches)
        raise RedkilnError(f"{wanted!r} matches several models in the library.", f"Use one of: {names}.")
    return matches[0] if matches else None


def describe(folder: Path, record: ModelRecord) -> LocalModel:
    paths = [folder / name for name in record.files]
    if not paths or not all(path.is_file() for path in paths):
        raise RedkilnError(
            f"{record.name} has lost a file from {folder}.", "Delete that folder, and pull or import it again."
        )
    return LocalModel(record.name, str(paths[0]), sum(path.stat().st_size for path in paths), record.revision)
