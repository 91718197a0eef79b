"""Reading knobs: ours, and the user's. A mistake is refused with its line."""

import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import msgspec

from redkiln.app.tuner.allow_list import check_shared
from redkiln.engine.errors import RedkilnError
from redkiln.engine.paths import knobs_dir
from redkiln.engine.settings import Overrides, nearest
from redkiln.engine.storage import check_version, read_text
from redkiln.presets.knob import Knob

THREAD_WORDS = ("cores", "half-cores", "all-threads")
_FORMAT_VERSION = 1
_HEADER = re.compile(r"\s*\[\[\s*knob\s*]]")


def load_catalogue(extra_files: Iterable[Path] = ()) -> list[Knob]:
    """A user's knob replaces one of ours with the same id."""
    ours = sorted(files("redkiln.presets").joinpath("knobs").iterdir(), key=lambda file: file.name)
    texts = [(file.name, file.read_text("utf-8")) for file in ours]
    texts += [(str(path), read_text(path)) for path in (*sorted(knobs_dir().glob("*.toml")), *extra_files)]
    return list({knob.id: knob for name, text in texts for knob in parse_knobs(name, text)}.values())


def named_knobs(catalogue: list[Knob], ids: Iterable[str]) -> list[Knob]:
    by_id = {knob.id: knob for knob in catalogue}
    for wanted in ids:
        if wanted not in by_id:
            raise RedkilnError(f"There is no knob {wanted!r}.", f"Did you mean {nearest(wanted, list(by_id))!r}?")
    return [by_id[wanted] for wanted in dict.fromkeys(ids)]


def changes_of(knob: Knob) -> list[Overrides]:
    """One for each value to try."""
    entries = knob.settings | {f"env.{name}": value for name, value in knob.env.items()}
    for key, values in entries.items():
        if isinstance(values, list):
            return [entries | {key: value} for value in values]
    return [dict(entries)]


def knob_for(name: str, change: Overrides, catalogue: Iterable[Knob]) -> Knob:
    """One that tries just `change`. It takes its words from our knob of that name, if that sets the same keys."""
    ours = (knob for knob in catalogue if knob.id == name and changes_of(knob)[0].keys() == change.keys())
    env = {key.removeprefix("env."): value for key, value in change.items() if key.startswith("env.")}
    settings = {key: value for key, value in change.items() if not key.startswith("env.")}
    return msgspec.structs.replace(next(ours, Knob(id=name)), settings=settings, env=env)


def parse_knobs(name: str, text: str) -> list[Knob]:
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        cause = str(error).replace("end of document", f"line {max(len(text.splitlines()), 1)}")
        raise RedkilnError(f"{name} is not valid TOML: {cause}.") from error
    lines = text.splitlines()

    def refusal(word: str, cause: str, fix: str = "", first_line: int = 0) -> RedkilnError:
        mention = re.compile(rf"^[^#]*?(?<![\w-]){re.escape(word)}[\"']?\s*[=.\]]")
        found = (number for number in range(first_line, len(lines)) if word and mention.search(lines[number]))
        return RedkilnError(f"{name}, line {next(found, first_line) + 1}: {cause}", fix)

    if not isinstance(version := table.pop("format_version", _FORMAT_VERSION), int):
        raise refusal("format_version", "format_version must be a whole number.")
    check_version(Path(name), version, _FORMAT_VERSION)
    entries = table.pop("knob", [])
    for stray in table:
        raise refusal(stray, f"{stray!r} is no part of a knob file.", "Each knob starts with a line [[knob]].")
    if not isinstance(entries, list) or not entries:
        raise refusal("knob", "There is no knob.", "Each knob starts with a line [[knob]].")

    starts = [number for number, line in enumerate(lines) if _HEADER.match(line)]
    knobs: list[Knob] = []
    for index, entry in enumerate(entries):
        try:
            knobs.append(_checked(entry, knobs))
        except _Mistake as mistake:
            raise refusal(
                mistake.key, mistake.cause, mistake.fix, starts[index] if index < len(starts) else 0
            ) from None
    return knobs


@dataclass
class _Mistake(Exception):
    key: str
    cause: str
    fix: str = ""


def _checked(entry: Any, earlier: list[Knob]) -> Knob:
    if isinstance(entry, dict) and isinstance(settings := entry.get("settings"), dict):
        tiles = settings.pop("tiles") if isinstance(settings.get("tiles"), dict) else {}
        settings |= {f"tiles.{field}": value for field, value in tiles.items()}
    try:
        knob = msgspec.convert(entry, Knob)
    except msgspec.ValidationError as error:
        at = re.search(r"unknown field `(.*?)`|at `\$.*?(\w+)(?:\[[^.]*|\[\.\.\.].*)?`", str(error))
        raise _Mistake(at[1] or at[2] if at else "", f"{error}.".replace("$.", "")) from None
    if any(knob.id == other.id for other in earlier):
        raise _Mistake("id", f"The id {knob.id!r} is used twice.")
    lists = [key for key, value in (knob.settings | knob.env).items() if isinstance(value, list)]
    if len(lists) > 1:
        raise _Mistake(lists[1], "Only one setting of a knob may be a list of values.")
    if not any(changes_of(knob)):
        raise _Mistake("id", f"The knob {knob.id!r} sets nothing.", "Give it `settings` or `env`.")
    for key, value in (pair for change in changes_of(knob) for pair in change.items()):
        try:
            check_shared({} if key == "threads" and value in THREAD_WORDS else {key: value})
        except RedkilnError as error:
            raise _Mistake(key.rpartition(".")[2], error.cause, error.fix) from None
    return knob
