"""Changes one key of the config file, and leaves the rest as its owner wrote it."""

import codecs
import os
import re
import shutil
from collections import Counter
from collections.abc import MutableMapping, Sequence
from typing import Any

import tomlkit

from redkiln.app.config import parse_config
from redkiln.engine.errors import RedkilnError, from_os_error
from redkiln.engine.paths import config_file
from redkiln.engine.storage import read_text, replacing

_Table = MutableMapping[str, Any]
_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
# Strings are matched only so that a # inside one is not taken for a comment.
_STRING_OR_COMMENT = re.compile(
    r'''"""(?:\\.|[^\\])*?"{3,5}|\'\'\'.*?'{3,5}|"(?:\\.|[^"\\])*"|'[^']*'|(#[^\n]*)''', re.S
)


def save_setting(key: str, value: object, model_names: Sequence[str] = ()) -> None:
    """None removes the key. With `model_names`, vaguest first, it goes into that model's table.

    Nothing is written unless the whole file is valid before and after.
    """
    path = config_file().resolve()  # a link into someone's dotfiles stays a link
    try:
        raw, before = (path.read_bytes(), read_text(path)) if path.exists() else (b"", "")
        parse_config(before)
        after = _edited(before, key, value, model_names)
        parse_config(after)
        if after == before:
            return
        if raw and not os.access(path, os.W_OK):
            raise RedkilnError(f"{path} is read-only.", "Make it writable, or change it where it comes from.")
        with replacing(path) as aside:
            aside.write_bytes(_encoded_like(raw, after))
            if path.exists():
                shutil.copymode(path, aside)
    except OSError as error:
        raise RedkilnError(f"The setting was not saved: {from_os_error(error)}") from error


def _edited(text: str, key: str, value: object, model_names: Sequence[str]) -> str:
    document = tomlkit.parse(text)
    table = _model_table(document, key, value, model_names) if model_names else document
    table, name = _holder(table, key)
    if value is not None:
        table[name] = value
    elif name in table:
        del table[name]
    else:
        return text
    return _with_lost_comments(text, tomlkit.dumps(document))


def _model_table(document: _Table, key: str, value: object, names: Sequence[str]) -> _Table:
    """The most exact table that names the model; to remove a key, the most exact one that has it."""
    models = document.setdefault("models", tomlkit.table(is_super_table=True))
    tables: list[_Table] = [models[title] for name in names for title in models if title.lower() == name.lower()]
    if value is None:
        tables = [table for table in tables if _has(table, key)] or [{}]
    if tables:
        return tables[-1]
    models[names[-1]] = {}
    created: _Table = models[names[-1]]
    return created


def _has(table: _Table, key: str) -> bool:
    group, _, member = key.partition(".")
    return key in table or bool(member and member in table.get(group, ()))


def _holder(table: _Table, key: str) -> tuple[_Table, str]:
    """A group's member is either one quoted key, or a key of the group's table."""
    group, _, member = key.partition(".")
    if not member or key in table:
        return table, key
    if group not in table:
        table[group] = {}
    return table[group], member


def _with_lost_comments(before: str, after: str) -> str:
    """A comment on a removed line, or inside a replaced list, gets a line of its own in that place."""
    lost = Counter(_comments(before)) - Counter(_comments(after))
    lines = after.split("\n")
    place = next((at for at, (old, new) in enumerate(zip(before.split("\n"), lines, strict=False)) if old != new), -1)
    return "\n".join([*lines[:place], *lost.elements(), *lines[place:]])


def _comments(text: str) -> list[str]:
    return [comment.rstrip() for comment in _STRING_OR_COMMENT.findall(text) if comment]


def _encoded_like(raw: bytes, text: str) -> bytes:
    mark = next(filter(raw.startswith, _MARKS), b"")
    encoding = _MARKS.get(mark, "utf-8")
    return mark + (text.replace("\n", "\r\n") if "\r\n".encode(encoding) in raw else text).encode(encoding)
