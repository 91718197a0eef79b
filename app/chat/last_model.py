"""The model to take when none is named."""

from contextlib import suppress
from pathlib import Path

from redkiln.app.chat.store import ChatStore
from redkiln.app.config.file import preferences
from redkiln.app.library.hub.obtain import find_local
from redkiln.app.library.local.store import LocalModel, find_model, list_models
from redkiln.app.library.local.suitability import kind_of_file
from redkiln.app.session.remembered import find_again
from redkiln.engine.common.cached_results import CachedResult
from redkiln.engine.common.errors import RedkilnError


def _noted() -> CachedResult[tuple[str, str]]:
    return CachedResult("notices", tuple[str, str], "last model")


def note_last_model(model: LocalModel) -> None:
    """Once it has loaded, so that one which fails is not tried at each start."""
    with suppress(UnicodeError):
        if _noted().get() != (last := (model.name, model.path)):
            _noted().put(last)


def remembered_model() -> str | None:
    """As MODEL: the preference, or else the one that the chat last loaded. An error if it is gone."""
    if spec := preferences().default_model:
        try:
            if not find_local(spec):
                raise RedkilnError(f"{spec} is not on this PC.", f"Get it with `redkiln pull {spec}`.")
        except RedkilnError as error:
            raise RedkilnError(f"The setting default_model cannot be used. {error.cause}", error.fix) from error
        return spec
    if not (last := _noted().get()):
        with suppress(RedkilnError):  # the chat reports a damaged store
            last = ChatStore().latest_model()
    if not last:
        return None
    model = find_again(*last)
    with suppress(RedkilnError):
        if (listed := find_model(model.name)) and listed.path == model.path:
            return model.name
    return model.path


def usual_model() -> str:
    """The remembered model, or else the library's only one. Nothing is downloaded."""
    if spec := remembered_model():
        return spec
    if len(names := [one.name for one in list_models()[0] if not kind_of_file(Path(one.path))]) == 1:
        return names[0]
    fix = "Name one that `redkiln models` lists, or set default_model in the config file."
    raise RedkilnError("No model is named, and there is no default yet.", fix)
