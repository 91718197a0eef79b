"""Finding the model that a chat used before."""

from contextlib import suppress
from pathlib import Path

from redkiln.app.library.hub.obtain import find_local
from redkiln.app.library.local.known import Unavailable
from redkiln.app.library.local.store import LocalModel, find_model, library_root
from redkiln.app.library.local.suitability import require_chat_model
from redkiln.engine.common.errors import RedkilnError


class ModelGone(RedkilnError):
    pass


def find_again(name: str, path: str) -> LocalModel:
    """Where it was, or else under the very same name in another folder. Nothing is downloaded."""
    if _is_there(Path(path)):
        listed = None
        with suppress(RedkilnError, OSError):
            listed = find_model(name)
        if listed and listed.path == path:
            require_chat_model(listed)
            return listed
        if model := find_local(path):
            return model
    was_ours = Path(path).is_relative_to(library_root()) and _is_there(library_root())
    seems_away = not (was_ours or _is_there(Path(path).parent))
    doubt = ", or its folder was deleted"
    try:
        if (moved := find_local(name)) and moved.name == name:
            return moved
    except Unavailable:
        seems_away, doubt = True, ""
    except (RedkilnError, OSError):  # the library knows no such name
        pass
    if seems_away:
        cause = f"The model {name} is unavailable: the drive that holds {path} is away{doubt}."
        raise ModelGone(cause, "Connect the drive, or choose another model.")
    raise ModelGone(f"The model {name} is gone: {path} was deleted or moved.", "Choose another model.")


def _is_there(path: Path) -> bool:
    with suppress(OSError):  # such as a network drive that has gone stale
        return path.exists()
    return False
