"""Syntaxes that put each argument between tags, as Qwen's XML does. Only the schema says which values are strings."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from redkiln.engine.api.messages import Tool
from redkiln.engine.text.calls.syntax import Calls, Syntax, arguments_of, bare_strings, repeated
from redkiln.engine.text.grammar import Grammar
from redkiln.engine.text.reader import Parsing, Reader

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_TYPES = {dict: "object", list: "array", bool: "boolean", int: "integer", float: "number", type(None): "null"}


@dataclass(frozen=True)
class Tagged(Syntax):
    """Where a field has several markers, spaces part them."""

    start: str
    name_start: str
    name_end: str
    key_start: str
    key_end: str
    value_start: str
    value_end: str
    end: str
    padding: str = ""
    """On each side of a value."""

    def read(self, reader: Reader, calls: Calls) -> Parsing[None]:
        if not (yield from reader.take_all(self.name_start)) or not (name := (yield from reader.word())):
            return
        if not (yield from reader.take_all(self.name_end)) or (yield from reader.peek()) != "<":
            return
        calls.begin(name)
        calls.add("{")
        separator = ""
        while (yield from reader.take(self.key_start)):
            key: list[str] = []
            yield from reader.until([self.key_end], key.append)
            yield from reader.take_all(self.value_start)
            calls.add(f"{separator}{json.dumps(''.join(key), ensure_ascii=False)}: ")
            if not (yield from self._read_value(reader, calls, calls.schema_of("".join(key)))):
                return  # a call that was cut off must not look whole
            separator = ", "
        if (yield from reader.take(self.end.split()[0])):
            calls.add("}")
            yield from reader.take_all(self.end.partition(" ")[2])

    def _read_value(self, reader: Reader, calls: Calls, schema: dict[str, Any]) -> Parsing[str | None]:
        if self.padding:
            yield from reader.take(self.padding, skips_space=False)
        if calls.is_forced and bare_strings(schema) is None:
            yield from reader.json_value(calls.add)
            return (yield from reader.take(self.value_end))
        ends = {self.padding + self.value_end, self.value_end}
        if _types_of(schema) == {"string"}:
            calls.add('"')
            end = yield from reader.until(ends, lambda text: calls.add(escaped(text)))
            calls.add('"' if end else "")
            return end
        parts: list[str] = []
        end = yield from reader.until(ends, parts.append)
        calls.add(_as_json("".join(parts), _types_of(schema)))
        return end

    def grammar(self, grammar: Grammar, tools: Sequence[Tool], parallel: bool) -> str:
        start = f"{grammar.marker(self.start)} {grammar.markers(self.name_start)}"
        options = []
        for tool in tools:
            arguments = (
                f"({self._argument(grammar, key, schema)})" + "?" * (not is_required)
                for key, schema, is_required in arguments_of(tool)
            )
            name = f"{grammar.literal(tool.name)} {grammar.marker(self.name_end)}"
            options.append(f"{start} {name} {' '.join(arguments)} {grammar.markers(self.end)}")
        return repeated(grammar, options, parallel)

    def _argument(self, grammar: Grammar, key: str, schema: dict[str, Any]) -> str:
        head = f"{grammar.markers(self.key_start)} {grammar.literal(key)} {grammar.marker(self.key_end)}"
        head += f" {grammar.markers(self.value_start)} {grammar.marker(self.padding)}"
        if (choices := bare_strings(schema)) == []:
            return f"{head} {grammar.text_until(self.value_end)}"
        value = grammar.either(list(map(grammar.literal, choices))) if choices else grammar.json(schema)
        return f"{head} {value} {grammar.marker(self.padding + self.value_end)}"


def escaped(text: str) -> str:
    """As the inside of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _types_of(schema: Any) -> set[str]:
    """Empty where the schema does not say."""
    if not isinstance(schema, dict):
        return set()
    if named := schema.get("type"):
        return set(map(str, named if isinstance(named, list) else [named]))
    if isinstance(choices := schema.get("enum"), list):
        return {_TYPES.get(type(choice), "string") for choice in choices}
    options = schema.get("anyOf") or schema.get("oneOf")
    kinds = list(map(_types_of, options)) if isinstance(options, list) else []
    return set().union(*kinds) if all(kinds) else set()


def _as_json(text: str, types: set[str]) -> str:
    written = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        kind = _TYPES.get(type(msgspec.json.decode(written)))
    except (msgspec.DecodeError, RecursionError):
        kind = None
    is_meant = "string" not in types or kind in types or (kind == "integer" and "number" in types)
    return written if kind and is_meant else f'"{escaped(text)}"'
