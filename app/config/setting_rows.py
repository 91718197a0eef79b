"""The settings screen's rows, derived from the settings' declarations, and the text that a user edits."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from redkiln.app.config.file import Config
from redkiln.app.config.preferences import PREFERENCE_FIELDS, parse_preferences
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.paths import config_file
from redkiln.engine.settings import DECLARED, parse_settings, spelled, value_of
from redkiln.engine.settings.declaration import ENGINE_TITLES, About, Declaration, Group
from redkiln.presets.tiles import TILE_SIZES
from redkiln.presets.variables import UNSET, allowed_variables

_ESCAPES = {"\\": "\\\\", "\n": "\\n", "\t": "\\t", "\r": "\\r"}


@dataclass(frozen=True)
class Row:
    key: str
    section: str
    explanation: str
    default: str
    choices: tuple[str, ...] = ()
    """Empty where the value is typed."""
    kind: Literal["single", "size", "list"] = "single"
    limits: str = ""
    """For a number, what it may be."""

    @property
    def is_preference(self) -> bool:
        return self.key.partition(".")[0] in PREFERENCE_FIELDS


def setting_rows(themes: Sequence[str], keys: Mapping[str, tuple[str, str]]) -> list[Row]:
    """`keys` gives each binding's default keys and its purpose, by its id."""
    declared = (*PREFERENCE_FIELDS.values(), *DECLARED.values())
    grouped = sorted(declared, key=lambda one: get_args(Group).index(one.about.group))
    return [row for one in grouped for row in _rows_of(one, themes, keys)]


def _rows_of(declared: Declaration, themes: Sequence[str], keys: Mapping[str, tuple[str, str]]) -> Iterator[Row]:
    name, section, text = declared.name, declared.about.group, _explanation(declared.about)
    if name == "keys":
        for member, (default, purpose) in keys.items():
            yield Row(f"keys.{member}", section, f"{purpose} {text}", default)
    elif name == "tiles":
        for member, sizes in TILE_SIZES.items():
            yield Row(f"tiles.{member}", section, f"{text} Written as {'x'.join(map(str.upper, sizes))}.", "auto")
    elif name == "env":
        for member, variable in allowed_variables().items():
            acts_on = f"Acts on: {', '.join(variable.builds)}."
            yield Row(f"env.{member}", section, f"{text} {acts_on}", "auto", (*variable.values, UNSET))
    elif declared.is_list:
        escapes = r" Write \n for a new line." if name == "stop" else ""
        yield Row(name, section, text + escapes, declared.default_text, kind="list")
    else:
        choices = tuple(themes) if name == "theme" else declared.choices
        kind: Literal["single", "size"] = "size" if declared.is_size else "single"
        yield Row(name, section, text, declared.default_text, choices, kind, declared.limits)


def _explanation(about: About) -> str:
    auto = f" auto: {about.auto}." if about.auto else ""
    only = f" {ENGINE_TITLES[about.engine]} only." if about.engine else ""
    return f"{about.explanation}{auto}{only}".replace("`", "")


def stored_value(config: Config, key: str, model_names: Sequence[str] = ()) -> Any:
    """What the config file says at the top, or in that model's tables. None where it says nothing."""
    if key.partition(".")[0] in PREFERENCE_FIELDS:
        group, _, member = key.partition(".")
        value = getattr(config.preferences, group)
        return value.get(member) if member else None if value == PREFERENCE_FIELDS[key].default else value
    tables = [config.per_model.get(name.lower(), {}) for name in model_names] or [config.settings]
    return next((table[key] for table in reversed(tables) if key in table), None)


def as_text(row: Row, value: Any) -> str:
    """A list has an entry on each line."""
    if row.kind != "list":
        return "" if value is None else f"{value:g}" if row.key == "idle_unload_minutes" else spelled(value)
    entries = [value] if isinstance(value, str) else value or ()
    return "\n".join(entry.translate(str.maketrans(_ESCAPES)) if row.key == "stop" else entry for entry in entries)


def from_text(row: Row, text: str) -> object:
    """The value to store, checked by the parser that will read it. None stands for the default."""
    value: Any = text.strip()
    if row.kind == "list":
        lines = [_unescaped(line) if row.key == "stop" else line.strip() for line in text.split("\n")]
        value = list(filter(None, lines))
    if not value or (isinstance(value, str) and value.lower() == "auto"):
        return None
    if row.key.startswith("keys."):
        return value
    try:
        if row.is_preference:
            parsed = getattr(parse_preferences({row.key: value}, config_file().parent), row.key)
        else:
            parsed = value_of(parse_settings({row.key: value}), row.key)
    except RedkilnError as error:
        raise RedkilnError(error.cause, f"Give {row.limits}, or auto." if row.limits else error.fix) from error
    # Sizes and folders stay as they were typed: "12GiB" and "~/models" read better than what they stand for.
    return parsed if isinstance(parsed, int | float) and row.kind == "single" else value


def _unescaped(line: str) -> str:
    characters = {escape: character for character, escape in _ESCAPES.items()}
    return re.sub(r"\\[\\ntr]", lambda match: characters[match[0]], line)
