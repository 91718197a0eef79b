"""Changes one key of the config file, and leaves the rest as its owner wrote it."""

import os
import tomllib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from redkiln.app.common.toml_text import LARGEST_TOML
from redkiln.app.config.file import parse_config
from redkiln.engine.common.errors import RedkilnError, from_os_error
from redkiln.engine.common.paths import config_file
from redkiln.engine.common.storage import locked, replacing
from redkiln.engine.common.user_files import read_text

_Path = tuple[str, ...]


def save_setting(key: str, value: object, model_names: Sequence[str] = ()) -> None:
    """None removes the key. With `model_names`, vaguest first, it goes into that model's table.

    Nothing is written unless the whole file is valid before and after.
    """
    try:
        with locked(config_file()):
            _save(config_file(), key, value, model_names)
    except OSError as error:
        raise RedkilnError(f"The setting was not saved: {from_os_error(error)}") from error


def _save(path: Path, key: str, value: object, model_names: Sequence[str]) -> None:
    before, raw = (read_text(path, LARGEST_TOML), path.read_bytes()) if path.exists() else ("", b"")
    parse_config(before)
    after = _edited(before, key, value, model_names)
    parse_config(after)
    if after == before:
        return
    if raw and not os.access(path, os.W_OK):
        raise RedkilnError(f"{path.resolve()} is read-only.", "Make it writable, or change it where it comes from.")
    with replacing(path) as aside:
        aside.write_text(after, "utf-8", newline="\r\n" if b"\r" in raw else "\n")


def _edited(text: str, key: str, value: object, model_names: Sequence[str]) -> str:
    stored = _leaves(tomllib.loads(text))
    path = _path_of(key, model_names, stored, is_removal=value is None)
    wanted = {place: one for place, one in (stored | {path: value}).items() if one is not None}
    if wanted == stored:
        return text
    # Among dotted keys and inline tables, tomlkit may put a new table where it takes in other keys.
    with suppress(ValueError, TOMLKitError):
        if _leaves(tomllib.loads(edited := _with_value(text, path, value))) == wanted:
            return edited
    raise RedkilnError(f"The layout of {config_file()} leaves no safe place for {key}.", "Change it by hand.")


def _leaves(table: Mapping[str, Any], above: _Path = ()) -> dict[_Path, Any]:
    leaves: dict[_Path, Any] = {}
    for name, value in table.items():
        leaves |= _leaves(value, (*above, name)) if isinstance(value, dict) else {(*above, name): value}
    return leaves


def _path_of(key: str, model_names: Sequence[str], stored: Collection[_Path], is_removal: bool) -> _Path:
    """In the most exact table that names the model; for a removal, the most exact one that has the key."""
    titles = dict.fromkeys(path[1] for path in stored if path[0] == "models")
    tables: list[_Path] = [
        ("models", title) for name in model_names for title in titles if title.lower() == name.lower()
    ]
    tables = tables or [("models", model_names[-1]) if model_names else ()]
    # A group's member is either a key of the group's table, or one quoted key.
    paths = [(*table, *form) for table in tables for form in ((key,), key.split(".", 1))]
    return next((path for path in reversed(paths if is_removal else paths[-2:]) if path in stored), paths[-1])


def _with_value(text: str, path: _Path, value: object) -> str:
    document = tomlkit.parse(text)
    table: Any = document
    while len(path) > 1 and path[0] in table:
        table, path = table[path[0]], path[1:]
    if value is None:
        del table[path[0]]
    else:
        table[path[0]] = reduce(lambda inner, name: {name: inner}, reversed(path[1:]), value)
    return tomlkit.dumps(document)
