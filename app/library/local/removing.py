"""Taking a model out of the library. Only files that redkiln itself wrote are ever deleted."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from redkiln.app.library.local.elsewhere import HUB_CACHE, LM_STUDIO, OLLAMA, OLLAMA_PREFIX
from redkiln.app.library.local.inventory import Entry, take_stock
from redkiln.app.library.local.known import forget
from redkiln.app.library.local.partials import Partial, discard, list_partials
from redkiln.app.library.local.store import (
    RECORD,
    delete_files,
    model_folders,
    own_files,
    pick,
    read_model_record,
    require_no_newer_model,
)
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.units import size


@dataclass(frozen=True)
class Removal:
    name: str
    freed_bytes: int
    effect: str
    """What `run` will do, to be confirmed first."""
    run: Callable[[], None]


def plan_removal(spec: str) -> Removal:
    """`spec` names a model, whole or not, or an unfinished download."""
    require_no_newer_model(spec)
    folders = []
    for folder in model_folders():
        with suppress(RedkilnError):  # a record that we cannot read does not say which files are ours
            folders.append((folder, read_model_record(folder).name))
    removals = [(partial(_removal_of_folder, folder, name), name) for folder, name in folders]
    removals += [(partial(plan_discarding, unfinished), unfinished.name) for unfinished in list_partials()]
    if plan := pick(spec, removals):
        return plan()
    if entry := take_stock().find(spec, path := Path(os.path.expanduser(spec))):  # noqa: PTH111
        return plan_removal_of(entry)
    if path.is_file():
        raise RedkilnError(f"redkiln did not download {path}, so it does not delete it.")
    raise RedkilnError(f"There is no model or unfinished download {spec!r}.", "`redkiln models` lists them.")


def plan_removal_of(entry: Entry) -> Removal:
    model = entry.model
    if not entry.is_available:
        effect = f"{model.name} is unavailable, so this only takes it off the list. It is back if its file returns."
        return Removal(model.name, 0, effect, partial(forget, model.path))
    if entry.is_ours:
        return _removal_of_folder(Path(model.path).parent, model.name)
    fixes = {
        LM_STUDIO: "Delete it in LM Studio, under My Models.",
        OLLAMA: f"Delete it with `ollama rm {model.name.removeprefix(OLLAMA_PREFIX)}`.",
        HUB_CACHE: "Delete it with `hf cache rm`.",
    }
    fix = fixes.get(model.origin, f"Its file is {model.path}.")
    raise RedkilnError(f"redkiln did not download {entry.title}, so it does not delete it.", fix)


def plan_discarding(unfinished: Partial) -> Removal:
    effect = f"This deletes the {size(unfinished.done)} of {unfinished.name} that were downloaded so far."
    return Removal(unfinished.name, unfinished.done, effect, partial(discard, unfinished))


def _removal_of_folder(folder: Path, name: str) -> Removal:
    record, names = read_model_record(folder), own_files(folder)
    freed = sum((folder / name).lstat().st_size for name in names if (folder / name).is_file())
    effect = f"This deletes redkiln's copy of {name}, {size(freed)} in {folder}."
    if record.borrowed:
        effect += f" It keeps {', '.join(record.borrowed)}, which redkiln did not download."

    def run() -> None:
        delete_files(folder, [*names, RECORD])  # the record last: while it is there, a failed removal can be repeated
        with suppress(RedkilnError):
            for first in record.files[:1]:
                forget(str(folder / first))

    return Removal(name, freed, effect, run)
