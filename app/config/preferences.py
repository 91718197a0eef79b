"""The config file's keys that concern the app and no engine. They never reach a worker or a rates record."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from redkiln.engine.common.errors import RedkilnError, quoted
from redkiln.engine.common.user_files import is_encoding
from redkiln.engine.settings.declaration import About, declarations

_Text = Annotated[str, Meta(min_length=1, pattern=r"\A[^\x00]*\Z")]


class Preferences(msgspec.Struct, frozen=True, kw_only=True):
    theme: Annotated[
        _Text,
        About(
            "The app",
            "The colours: `redkiln`, `redkiln-light`, or one of Textual's, such as `nord`. `ansi-dark` and "
            "`ansi-light` use your terminal's own.",
        ),
    ] = "redkiln"
    default_model: Annotated[
        _Text | None,
        About(
            "The app",
            "The model that the chat starts on, and that `ask` and `serve` take when you name none.",
            auto="the one that you last chatted with",
            see="chat.md#the-default-model",
        ),
    ] = None
    text_encoding: Annotated[
        _Text | None,
        About(
            "The app",
            "The code page of attached text that is not Unicode, such as `cp1252`.",
            auto="you are asked",
            see="attachments.md#code-pages",
        ),
    ] = None
    idle_unload_minutes: Annotated[
        Annotated[float, Meta(gt=0, le=10**6)] | None,
        About(
            "The app",
            "Frees the model's memory after this many minutes with no key, click or reply. The next message loads it "
            "again.",
            auto="never",
        ),
    ] = None
    models_dir: Annotated[
        _Text | None,
        About(
            "The app",
            "The folder that downloads and imports go into. Models in the old one are not moved.",
            auto="`models` in the data folder",
            see="models.md#folders-and-drives",
        ),
    ] = None
    model_folders: Annotated[
        tuple[_Text, ...], About("The app", "More folders to search for GGUF files, which are used in place.")
    ] = ()
    serve_port: Annotated[
        int, Meta(ge=0, le=65535), About("The app", "The server's port. 0 takes any free one.", see="server.md")
    ] = 8080
    keys: Annotated[
        dict[str, _Text], About("Keys", "One key, or several with commas between them, such as `ctrl+t` or `f9`.")
    ] = {}


PREFERENCE_FIELDS = declarations(Preferences)
_FIXES = {
    "default_model": "Give a name that `redkiln models` lists, or a GGUF's path.",
    "text_encoding": 'Give a code page, such as "cp1252".',
    "models_dir": 'Give a folder, such as "~/models".',
    "model_folders": 'Give a list of folders, such as ["~/models", "/mnt/gguf"].',
    "theme": 'Give a theme\'s name, such as "redkiln".',
    "idle_unload_minutes": "Give a number of minutes above 0, or auto for never.",
    "serve_port": "Give a port's number, such as 8080.",
    "keys": 'Write a table [keys], with lines such as new_chat = "ctrl+t".',
}


def parse_preferences(table: Mapping[str, Any], beside: Path) -> Preferences:
    """Folders come out absolute: `~` is the user's home, and a relative one starts at `beside`."""
    chosen = {key: value for key, value in table.items() if not (isinstance(value, str) and value.lower() == "auto")}
    given = Preferences(**{key: _parse_value(key, value) for key, value in chosen.items()})
    if given.text_encoding and not is_encoding(given.text_encoding):
        raise RedkilnError(f"Setting 'text_encoding' cannot be {quoted(given.text_encoding)}.", _FIXES["text_encoding"])
    return msgspec.structs.replace(
        given,
        theme=given.theme.lower(),
        models_dir=given.models_dir and _absolute(given.models_dir, beside),
        model_folders=tuple(_absolute(folder, beside) for folder in given.model_folders),
    )


def _parse_value(key: str, given: object) -> Any:
    value = [given] if key == "model_folders" and isinstance(given, str) else given
    try:
        return msgspec.convert(value, PREFERENCE_FIELDS[key].type, strict=False)
    except msgspec.ValidationError as error:
        raise RedkilnError(f"Setting {key!r} cannot be {quoted(given)}.", _FIXES[key]) from error


def _absolute(folder: str, beside: Path) -> str:
    if min(folder) < " ":  # in double quotes, D:\temp\new holds a tab and a line end
        fix = r"Put a path with backslashes in single quotes, such as 'D:\models'."
        raise RedkilnError(f"The folder {quoted(folder)} holds a control character.", fix)
    try:
        return str(beside / Path(folder).expanduser())
    except RuntimeError as error:
        raise RedkilnError(f"The folder {quoted(folder)} names no known user's home.", "Give its full path.") from error
