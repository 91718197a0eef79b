"""Finding the model that a chat used before."""

from contextlib import suppress
from pathlib import Path

from redkiln.app.library.obtain import find_local
from redkiln.app.library.store import LocalModel, find_model
from redkiln.engine.errors import RedkilnError


class ModelGone(RedkilnError):
    pass


def find_again(name: str, path: str) -> LocalModel:
    """By its name if the library still has it, even in another folder, and else by its path."""
    listed = None
    with suppress(RedkilnError, OSError):
        listed = find_model(name)
    if listed and (listed.path == path or (listed.name == name and not _is_there(path))):
        return listed
    if _is_there(path) and (model := find_local(path)):
        return model
    if _is_there(Path(path).parent):
        raise ModelGone(f"The model {name} is gone: {path} was deleted or moved.", "Choose another model.")
    raise ModelGone(
        f"The model {name} is unavailable: the drive that holds {path} is away, or its folder was deleted.",
        "Connect the drive, or choose another model.",
    )


def _is_there(path: str | Path) -> bool:
    try:
        return Path(path).exists()
    except OSError:  # such as a network drive that has gone stale
        return False
