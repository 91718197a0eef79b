"""What every syntax of tool calls has in common."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from redkiln.engine.api.events import CallDelta
from redkiln.engine.api.messages import Tool
from redkiln.engine.common.errors import RedkilnError, quoted
from redkiln.engine.text.grammar import Grammar
from redkiln.engine.text.reader import Parsing, Reader

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_DEFINITIONS = ("$defs", "definitions")


class Calls:
    """Collects a reply's calls as they are read."""

    def __init__(self, tools: Sequence[Tool], is_forced: bool, most: int | None = None) -> None:
        self._tools, self.is_forced, self._most = {tool.name: tool for tool in tools}, is_forced, most
        self.count = 0
        self._name = self._id = ""
        self._pending: dict[tuple[int, str, str], list[str]] = {}

    @property
    def is_full(self) -> bool:
        return self._most is not None and self.count >= self._most

    def begin(self, name: str) -> None:
        self.count, self._name, self._id = self.count + 1, name, f"call_{secrets.token_hex(12)}"
        self._pending[self.count - 1, self._id, name] = []

    def add(self, arguments: str) -> None:
        if arguments and (self._most is None or self.count <= self._most):
            self._pending.setdefault((self.count - 1, self._id, self._name), []).append(arguments)

    def take(self) -> tuple[CallDelta, ...]:
        pending, self._pending = self._pending, {}
        deltas = (CallDelta(*call, "".join(parts)) for call, parts in pending.items())
        return tuple(delta for delta in deltas if self._most is None or delta.index < self._most)

    def schema_of(self, key: str) -> dict[str, Any]:
        """Of one argument of the present call."""
        properties = tool.parameters.get("properties") if (tool := self._tools.get(self._name)) else None
        schema = properties.get(key) if isinstance(properties, dict) else None
        return schema if isinstance(schema, dict) else {}


class Syntax(ABC):
    start: str
    """The marker that ends the answer's text."""
    other_starts: tuple[str, ...] = ()
    """What models write for `start`, against their own template."""
    end_of_reply = ""
    """What the model writes when it waits for the results, if that may not end its turn."""

    @abstractmethod
    def read(self, reader: Reader, calls: Calls) -> Parsing[None]:
        """What follows `start`. If it begins no call, it is text after all."""

    @abstractmethod
    def grammar(self, grammar: Grammar, tools: Sequence[Tool], parallel: bool) -> str:
        """Of one call or more, with `start`."""


def repeated(grammar: Grammar, options: list[str], parallel: bool, separator: str = Grammar.SPACE) -> str:
    call = grammar.either(options)
    return f"{call} ({separator} {call})*" if parallel else call


def object_schema(tool: Tool) -> dict[str, Any]:
    """A model is not led to invent arguments, unless the schema invites them."""
    is_closed = tool.parameters.keys() <= {"type", "properties", "required", *_DEFINITIONS, *_ANNOTATIONS}
    is_closed &= all(key in tool.parameters.get("properties", ()) for key in tool.parameters.get("required", ()))
    return {"type": "object"} | ({"additionalProperties": False} if is_closed else {}) | tool.parameters


def bare_strings(schema: dict[str, Any]) -> list[str] | None:
    """Whether a forced value needs no JSON: the strings that it may be, or an empty list for any. Else None."""
    rules = {key: value for key, value in schema.items() if key not in (*_ANNOTATIONS, *_DEFINITIONS)}
    choices = rules.pop("enum", [])
    is_plain = isinstance(choices, list) and all(isinstance(one, str) and one.isprintable() and one for one in choices)
    return choices if rules == {"type": "string"} and is_plain and (choices or "enum" not in schema) else None


def arguments_of(tool: Tool) -> Iterator[tuple[str, dict[str, Any], bool]]:
    """For a syntax that writes them one by one: each key, its schema, and whether it is required."""
    parameters = tool.parameters
    known = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *_ANNOTATIONS}
    refused = sorted(parameters.keys() - known) + ["$ref"] * ("'$ref': '#'" in repr(parameters))
    properties, required = parameters.get("properties", {}), parameters.get("required", [])
    if refused:
        raise RedkilnError(
            f"This model's calls cannot be held to {quoted(refused[0])} in the parameters of {quoted(tool.name)}.",
            "Leave that keyword out, or let the model choose its tools.",
        )
    definitions = {key: parameters[key] for key in _DEFINITIONS if key in parameters}
    others = parameters.get("additionalProperties", True)
    for key in dict.fromkeys([*properties, *required]):
        schema = properties.get(key, others)
        if schema is not False:
            yield key, (schema if isinstance(schema, dict) else {}) | definitions, key in required
