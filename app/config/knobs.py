"""Reading knobs: ours, and the user's. A mistake is refused with its line."""

import re
from collections.abc import Container, Iterable
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from redkiln.app.common.toml_text import LARGEST_TOML, parse_toml
from redkiln.app.config.allow_list import check_shared
from redkiln.engine.common.errors import RedkilnError, quoted
from redkiln.engine.common.paths import knobs_dir
from redkiln.engine.common.user_files import files_ending, read_text
from redkiln.engine.settings import Overrides, nearest
from redkiln.presets.knob import Knob

THREAD_WORDS = ("cores", "half-cores", "all-threads")
_FORMAT_VERSION = 1
_AS_WRITTEN = ("id", "description", "danger", "source")
_HEADER = re.compile(r"\s*\[\[\s*knob\s*]]")


def load_catalogue(extra_files: Iterable[Path] = ()) -> list[Knob]:
    """A user's knob replaces one of ours with the same id."""
    ours = sorted(files("redkiln.presets").joinpath("knobs").iterdir(), key=lambda file: file.name)
    texts = [(file.name, file.read_text("utf-8")) for file in ours]
    texts += [
        (str(path), read_text(path, LARGEST_TOML)) for path in (*files_ending(knobs_dir(), ".toml"), *extra_files)
    ]
    return list({knob.id: knob for name, text in texts for knob in parse_knobs(name, text)}.values())


def named_knobs(catalogue: list[Knob], ids: Iterable[str]) -> list[Knob]:
    by_id = {knob.id: knob for knob in catalogue}
    for wanted in ids:
        if wanted not in by_id:
            raise RedkilnError(f"There is no knob {wanted!r}.", f"Did you mean {nearest(wanted, list(by_id))!r}?")
    return [by_id[wanted] for wanted in dict.fromkeys(ids)]


def changes_of(knob: Knob) -> list[Overrides]:
    """One for each value to try."""
    entries = _entries(knob)
    for key, values in entries.items():
        if isinstance(values, list):
            return [entries | {key: value} for value in values]
    return [dict(entries)]


def knob_for(name: str, change: Overrides, catalogue: Iterable[Knob]) -> Knob:
    """One that tries just `change`. It takes its words from our knob of that name, if that sets the same keys."""
    ours = (knob for knob in catalogue if knob.id == name and changes_of(knob)[0].keys() == change.keys())
    env = {key.removeprefix("env."): value for key, value in change.items() if key.startswith("env.")}
    settings = {key: value for key, value in change.items() if not key.startswith("env.")}
    return replace(next(ours, Knob(id=name)), settings=settings, env=env)


def parse_knobs(name: str, text: str) -> list[Knob]:
    table, lines = parse_toml(name, text, _FORMAT_VERSION), text.split("\n")

    def refusal(word: str, cause: str, fix: str = "", first_line: int = 0) -> RedkilnError:
        mention = re.compile(rf"^[^#]*?(?<![\w-]){re.escape(word[:200])}[\"']?\s*[=.\]]")
        found = (number for number in range(first_line, len(lines)) if word and mention.search(lines[number]))
        return RedkilnError(f"{name}, line {next(found, first_line) + 1}: {cause}", fix)

    entries = table.pop("knob", [])
    for stray in table:
        raise refusal(stray, f"{quoted(stray)} is no part of a knob file.", "Each knob starts with a line [[knob]].")
    if not isinstance(entries, list) or not entries:
        raise refusal("knob", "There is no knob.", "Each knob starts with a line [[knob]].")

    starts = [number for number, line in enumerate(lines) if _HEADER.match(line)]
    knobs: dict[str, Knob] = {}
    for index, entry in enumerate(entries):
        try:
            knob = _checked(entry, knobs)
        except _Mistake as mistake:
            raise refusal(
                mistake.key, mistake.cause, mistake.fix, starts[index] if index < len(starts) else 0
            ) from None
        knobs[knob.id] = knob
    return list(knobs.values())


@dataclass
class _Mistake(Exception):
    key: str
    cause: str
    fix: str = ""


def _checked(entry: Any, earlier_ids: Container[str]) -> Knob:
    if isinstance(entry, dict) and isinstance(settings := entry.get("settings"), dict):
        tiles = settings.pop("tiles") if isinstance(settings.get("tiles"), dict) else {}
        settings |= {f"tiles.{field}": value for field, value in tiles.items()}
    try:
        knob = msgspec.convert(_in_lower_case(entry), Knob)
    except RecursionError:
        raise _Mistake("", "The knob is nested too deeply.") from None
    except msgspec.ValidationError as error:
        at = re.search(r"unknown field `(.*?)`|at `\$.*?(\w+)(?:\[[^.]*|\[\.\.\.].*)?`", str(error))
        raise _Mistake(at[1] or at[2] or "" if at else "", f"{str(error)[-300:]}.".replace("$.", "")) from None
    if knob.id in earlier_ids:
        raise _Mistake("id", f"The id {knob.id!r} is used twice.")
    lists = [key for key, value in (*knob.settings.items(), *knob.env.items()) if isinstance(value, list)]
    if len(lists) > 1:
        raise _Mistake(lists[1], "Only one setting of a knob may be a list of values.")
    entries = _entries(knob)
    if not entries or [] in entries.values():
        raise _Mistake("id", f"The knob {knob.id!r} sets nothing.", "Give it `settings` or `env`.")
    for key, value in ((key, one) for key, given in entries.items() for one in _as_list(given)):
        try:
            check_shared({} if key == "threads" and value in THREAD_WORDS else {key: value})
        except RedkilnError as error:
            raise _Mistake(key.rpartition(".")[2], error.cause, error.fix) from None
    return knob


def _entries(knob: Knob) -> Overrides:
    return knob.settings | {f"env.{name}": value for name, value in knob.env.items()}


def _as_list(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]


def _in_lower_case(given: Any) -> Any:
    """Its values, not its keys. Trials and cards are matched by their spelling."""
    if isinstance(given, dict):
        return {key: value if key in _AS_WRITTEN else _in_lower_case(value) for key, value in given.items()}
    if isinstance(given, list):
        return [_in_lower_case(one) for one in given]
    return given.strip().lower() if isinstance(given, str) else given
