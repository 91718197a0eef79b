"""The user's settings: the config file's global table, its table for the model, then `--set`."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from redkiln.app.common.toml_text import LARGEST_TOML, parse_toml
from redkiln.app.config.preferences import PREFERENCE_FIELDS, Preferences, parse_preferences
from redkiln.engine.common.errors import RedkilnError, quoted
from redkiln.engine.common.paths import config_file
from redkiln.engine.common.user_files import read_text
from redkiln.engine.settings import DECLARED, Overrides, Settings, flattened, nearest, parse_settings

_FORMAT_VERSION = 1
_OWN_KEYS = (*PREFERENCE_FIELDS, "models", "format_version")


class Config(NamedTuple):
    settings: Overrides
    per_model: dict[str, Overrides]
    """By the table's name, in lower case."""
    preferences: Preferences


def parse_assignments(assignments: Iterable[str]) -> Overrides:
    """`KEY=VALUE` texts as checked overrides. `stop` may be given several times."""
    overrides: Overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise RedkilnError(f"--set takes KEY=VALUE, not {assignment!r}.", "For example: --set context=4096.")
        key = key.strip()
        overrides[key] = [*overrides.get(key, []), value] if key == "stop" else value
    _check_settings(overrides)
    return overrides


def layered_overrides(model_names: Iterable[str], command_line: Mapping[str, Any]) -> Overrides:
    """`model_names` are the spellings under which the config file may know the model."""
    overrides, per_model, _ = read_config()
    for name in model_names:
        overrides |= per_model.get(name.lower(), {})
    return overrides | dict(command_line)


def machine_settings(command_line: Mapping[str, Any]) -> Settings:
    """For a job that concerns no model."""
    return parse_settings(layered_overrides([], command_line))


def preferences() -> Preferences:
    return read_config().preferences


def read_config() -> Config:
    try:
        return parse_config(read_text(config_file(), LARGEST_TOML))
    except FileNotFoundError:
        _refuse_misnamed_file()
        return Config({}, {}, Preferences())


def parse_config(text: str) -> Config:
    """`text` is what the config file holds, or is about to."""
    path = config_file()
    table = parse_toml(str(path), text, _FORMAT_VERSION)
    models = table.pop("models", {})
    if not isinstance(models, dict) or not all(isinstance(entry, dict) for entry in models.values()):
        raise RedkilnError(f'In {path}, a model\'s settings go in a table named [models."NAME"].')
    per_model: dict[str, Overrides] = {}
    for name, entry in models.items():
        for key, value in flattened(entry).items():
            if isinstance(value, dict) and key.lower() not in (*DECLARED, *PREFERENCE_FIELDS):
                fix = f'A name with a dot needs quotes: [models."{name}.{key}"].'
                raise RedkilnError(f"In {path}, {quoted(key)} is a table inside a model's table.", fix)
        per_model.setdefault(name.lower(), {}).update(flattened(entry))
    try:
        chosen = parse_preferences({key: table.pop(key) for key in PREFERENCE_FIELDS if key in table}, path.parent)
        _check_settings(table, *models.values())
    except RedkilnError as error:
        raise RedkilnError(f"In {path}: {error.cause}", error.fix) from error
    return Config(flattened(table), per_model, chosen)


def _refuse_misnamed_file() -> None:
    """Its owner would wonder why it has no effect. Notepad adds .txt, and Explorer hides that."""
    path = config_file()
    for other in path.parent.glob("[cC]*"):
        if other.name != path.name and other.name.lower() in (path.name, f"{path.name}.txt"):
            raise RedkilnError(f"{other} is not read under that name.", f"Rename it to {path.name}.")


def _check_settings(*layers: Mapping[str, Any]) -> None:
    """The engine's check, which knows nothing of the app's own keys."""
    unknown = (key for layer in layers for key in layer if key.partition(".")[0] not in DECLARED)
    if (key := next(unknown, None)) is not None:
        meant = nearest(key, [*DECLARED, *_OWN_KEYS])
        if key in PREFERENCE_FIELDS:
            raise RedkilnError(f"{key!r} is a setting of the whole app.", "Put it at the top of the config file.")
        if meant in _OWN_KEYS and meant != key:
            raise RedkilnError(f"Unknown setting {quoted(key)}.", f"Did you mean {meant!r}?")
    parse_settings(*layers)
