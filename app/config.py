"""The user's settings: the config file's global table, its table for the model, then `--set`."""

import tomllib
from collections.abc import Iterable, Mapping
from typing import Any

from redkiln.engine.errors import RedkilnError
from redkiln.engine.paths import config_file
from redkiln.engine.settings import Overrides, Settings, flattened, parse_settings
from redkiln.engine.storage import check_version, read_text

_FORMAT_VERSION = 1


def parse_assignments(assignments: Iterable[str]) -> Overrides:
    """`KEY=VALUE` texts as checked overrides. `stop` may be given several times."""
    overrides: Overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise RedkilnError(f"--set takes KEY=VALUE, not {assignment!r}.", "For example: --set context=4096.")
        key = key.strip()
        overrides[key] = [*overrides.get(key, []), value] if key == "stop" else value
    parse_settings(overrides)
    return overrides


def layered_overrides(model_names: Iterable[str], command_line: Mapping[str, Any]) -> Overrides:
    """`model_names` are the spellings under which the config file may know the model."""
    overrides, per_model = _read_config()
    for name in model_names:
        overrides |= per_model.get(name.lower(), {})
    return overrides | dict(command_line)


def machine_settings(command_line: Mapping[str, Any]) -> Settings:
    """For a job that concerns no model."""
    return parse_settings(layered_overrides([], command_line))


def _read_config() -> tuple[Overrides, dict[str, Overrides]]:
    path = config_file()
    try:
        table = tomllib.loads(read_text(path))
    except FileNotFoundError:
        return {}, {}
    except ValueError as error:
        raise RedkilnError(f"{path} is not valid TOML: {error}.") from error
    version, models = table.pop("format_version", _FORMAT_VERSION), table.pop("models", {})
    if not isinstance(version, int):
        raise RedkilnError(f"In {path}, format_version must be a whole number.")
    check_version(path, version, _FORMAT_VERSION)
    if not isinstance(models, dict) or not all(isinstance(entry, dict) for entry in models.values()):
        raise RedkilnError(f'In {path}, a model\'s settings go in a table named [models."NAME"].')
    try:
        parse_settings(table, *models.values())
    except RedkilnError as error:
        raise RedkilnError(f"In {path}: {error.cause}", error.fix) from error
    return flattened(table), {name.lower(): flattened(entry) for name, entry in models.items()}
