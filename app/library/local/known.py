"""The models that were seen before, so that one on a drive that is away is not taken for deleted."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.paths import data_dir, models_dir
from redkiln.engine.common.storage import locked, read_record, write_record

OURS = "redkiln"
_FORMAT_VERSION = 1


class Known(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    path: str
    bytes: int
    origin: str
    """Who keeps it: redkiln, LM Studio, Ollama, Hub cache or Folder."""
    root: str
    """The folder in which it was looked for."""
    source: str | None = None
    """`OWNER/NAME:QUANT`, where another program's folders tell."""
    mount: str = ""

    @property
    def is_here(self) -> bool:
        return os.path.isfile(self.path)  # noqa: PTH113  (Path's own raises for a stale network drive)

    @property
    def has_text_path(self) -> bool:
        """On Linux a name may be in another encoding, which no record and no message to a worker can hold."""
        return self.path.encode(errors="replace").decode() == self.path

    @property
    def is_away(self) -> bool:
        """Its file is missing, and not because only that was deleted."""
        if self.is_here:
            return False
        path = Path(self.path)
        try:
            is_unmounted = self.mount and not (os.path.ismount(self.mount) and Path(self.mount).exists())
            if is_unmounted or any(one.is_symlink() and not one.exists() for one in (path, *path.parents)):
                return True
        except OSError:
            return True
        # Where a drive was mounted, an empty folder stays behind.
        return Path(self.root) != models_dir() and is_empty(Path(self.root))


class Unavailable(RedkilnError):
    def __init__(self, model: Known) -> None:
        cause = f"{model.name} is unavailable: the drive or folder that holds {model.path} is away."
        super().__init__(cause, "Connect it, and the model is back. If it is gone for good, remove the model.")
        self.model = model


class _Index(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = _FORMAT_VERSION
    models: tuple[Known, ...] = ()


def known_models() -> tuple[Known, ...]:
    try:
        return read_record(_index_path(), _Index, _FORMAT_VERSION, "Delete it; no model is lost.").models
    except (FileNotFoundError, NotADirectoryError):
        return ()


def remember(seen: Iterable[Known]) -> None:
    """Also forgets those that were deleted."""
    current = {one.path: msgspec.structs.replace(one, mount=_mount_of(Path(one.path))) for one in seen}

    def merged(before: tuple[Known, ...]) -> Iterable[Known]:
        return ({one.path: one for one in before if one.is_here or one.is_away} | current).values()

    # A listing goes on without it, and reports an index that it cannot read.
    with suppress(OSError, RedkilnError, UnicodeError):
        _change(merged)


def forget(path: str) -> None:
    _change(lambda before: (one for one in before if one.path != path))


def is_empty(folder: Path) -> bool:
    try:
        return next(folder.iterdir(), None) is None
    except OSError:
        return True


def _change(edit: Callable[[tuple[Known, ...]], Iterable[Known]]) -> None:
    if tuple(edit(before := known_models())) == before:
        return
    with locked(_index_path()):
        write_record(_index_path(), _Index(models=tuple(edit(known_models()))))


def _index_path() -> Path:
    return data_dir() / "known_models.json"


def _mount_of(path: Path) -> str:
    return next((str(folder) for folder in path.resolve().parents if os.path.ismount(folder)), "")
