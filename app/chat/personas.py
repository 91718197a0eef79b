"""Saved system prompts, each with its sampling and its choice of reasoning."""

from collections.abc import Collection

import msgspec

from redkiln.app.chat.database import Database
from redkiln.app.chat.records import ChatOptions
from redkiln.engine.common.errors import RedkilnError, quoted
from redkiln.engine.settings import nearest, spelled

_LONGEST_NAME = 40


class NameTaken(RedkilnError):
    pass


class Personas:
    """A name is the same in any letter case."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self) -> dict[str, ChatOptions]:
        with self._database.reading() as connection:
            rows = connection.execute("SELECT name, options FROM personas ORDER BY key")
            return {name: msgspec.json.decode(options, type=ChatOptions) for name, options in rows}

    def find(self, name: str) -> tuple[str, ChatOptions]:
        saved = self.all()
        if found := next((one for one in saved.items() if _key(one[0]) == _key(name)), None):
            return found
        fix = f"Did you mean {nearest(name, list(saved))!r}?" if saved else "None is saved yet."
        raise RedkilnError(f"There is no persona {quoted(name)}.", fix)

    def save(self, name: str, options: ChatOptions, force: bool = False) -> None:
        if not 0 < len(name := " ".join(name.split())) <= _LONGEST_NAME or not name.isprintable():
            raise RedkilnError(f"A persona's name must have 1 to {_LONGEST_NAME} printable characters.")
        if options == ChatOptions():
            raise RedkilnError("There is nothing to save: no system prompt, sampling or reasoning is set.")
        with self._database.writing() as connection:
            if not force and connection.execute("SELECT 1 FROM personas WHERE key = ?", (_key(name),)).fetchone():
                raise NameTaken(f"There is a persona {name!r} already.", "Choose another name, or add --force.")
            row = _key(name), name, msgspec.json.encode(options).decode()
            connection.execute("INSERT OR REPLACE INTO personas VALUES (?, ?, ?)", row)

    def delete(self, name: str) -> None:
        self.find(name)
        with self._database.writing() as connection:
            connection.execute("DELETE FROM personas WHERE key = ?", (_key(name),))


def overridden(options: ChatOptions, system: str | None, keys: Collection[str], reasoning: bool | None) -> ChatOptions:
    """What a command line gives comes before a persona. `keys` are the settings that it sets."""
    sampling = {key: value for key, value in options.sampling.items() if key not in keys}
    reasoning = options.reasoning if reasoning is None else reasoning
    return ChatOptions(options.system if system is None else system, sampling, reasoning)


def describe_settings(options: ChatOptions) -> str:
    values = options.sampling | ({} if options.reasoning is None else {"reasoning": options.reasoning})
    return " ".join(f"{key}={value if key == 'stop' else spelled(value)}" for key, value in values.items())


def _key(name: str) -> str:
    return " ".join(name.split()).casefold()
