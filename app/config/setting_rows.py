"""The settings screen's rows, derived from the two records, and the text that a user edits."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

import msgspec
from msgspec import inspect

from redkiln.app.config.explanations import SECTIONS
from redkiln.app.config.file import Config
from redkiln.app.config.preferences import PREFERENCE_FIELDS, Preferences, parse_preferences
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.paths import config_file
from redkiln.engine.common.units import size
from redkiln.engine.settings import ByteCount, Settings, parse_settings, spelled, value_of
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
    fields = {field.name: field for record in (Preferences, Settings) for field in msgspec.structs.fields(record)}
    notes = {name: (section, text) for section, texts in SECTIONS.items() for name, text in texts.items()}
    notes |= {name: ("Other", "") for name in fields if name not in notes}
    return [row for name, note in notes.items() for row in _rows_of(fields[name], *note, themes, keys)]


def _rows_of(
    field: msgspec.structs.FieldInfo,
    section: str,
    text: str,
    themes: Sequence[str],
    keys: Mapping[str, tuple[str, str]],
) -> Iterator[Row]:
    kinds = (field.type, *get_args(field.type))
    if field.name == "keys":
        for name, (default, purpose) in keys.items():
            yield Row(f"keys.{name}", section, f"{purpose} {text}", default)
    elif field.name == "tiles":
        for name, sizes in TILE_SIZES.items():
            yield Row(
                f"tiles.{name}", section, f"{text} Written as {'x'.join(sizes).upper().replace('X', 'x')}.", "auto"
            )
    elif field.name == "env":
        for name, variable in allowed_variables().items():
            acts_on = f"Acts on: {', '.join(variable.builds)}."
            yield Row(f"env.{name}", section, f"{text} {acts_on}", "auto", (*variable.values, UNSET))
    elif get_origin(field.type) is tuple:
        yield Row(field.name, section, text, "none", kind="list")
    elif ByteCount in kinds:
        yield Row(field.name, section, text, size(field.default) if field.default else "auto", kind="size")
    else:
        choices = [str(choice) for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
        choices += ["on", "off"] if bool in kinds else themes if field.name == "theme" else []
        yield Row(field.name, section, text, spelled(field.default), tuple(choices), limits=_limits(field.type))


def _limits(annotation: object) -> str:
    whole = inspect.type_info(annotation)
    for kind in whole.types if isinstance(whole, inspect.UnionType) else (whole,):
        if isinstance(kind, inspect.IntType | inspect.FloatType):
            bounds = {"from": kind.ge, "above": kind.gt, "up to": kind.le, "below": kind.lt}
            words = [f"{word} {bound}" for word, bound in bounds.items() if bound is not None]
            return " ".join(["a whole number" if isinstance(kind, inspect.IntType) else "a number", *words])
    return ""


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
