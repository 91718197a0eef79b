"""The limits on a JSON Schema in a request. They are checked as the request is made, before it waits."""

from collections.abc import Iterator
from typing import Any

from redkiln.engine.common.errors import RedkilnError

DEEPEST = 64
"""Levels of objects and lists."""
LARGEST = 1 << 18
"""Characters."""
MOST_KEYS = 1000
"""Of one object. The time to compile its grammar grows as their square."""


def check_size(schema: Any, title: str) -> None:
    size = 0
    for depth, level in enumerate(levels(schema)):
        size += sum(len(one) + 1 if isinstance(one, str | dict | list) else 1 for one in level)
        if size > LARGEST:
            raise RedkilnError(f"{title} has over {LARGEST:,} characters.", "Make it smaller.")
        if depth > DEEPEST:
            raise RedkilnError(f"{title} is nested over {DEEPEST} levels deep.", "Move its inner parts to $defs.")
        if any(isinstance(one, dict) and len(one) > MOST_KEYS for one in level):
            raise RedkilnError(f"{title} has an object with over {MOST_KEYS:,} keys.", "Make it smaller.")


def levels(value: Any) -> Iterator[list[Any]]:
    """A JSON value, then all its keys and members, then all of theirs."""
    level = [value]
    while level:
        yield level
        level = [inner for one in level for inner in _members(one)]


def _members(value: Any) -> list[Any]:
    return [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else []
