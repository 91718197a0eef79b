"""Syntaxes whose arguments are JSON."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from redkiln.engine.api.messages import Tool
from redkiln.engine.text.calls.syntax import Calls, Syntax, object_schema, repeated
from redkiln.engine.text.grammar import Grammar
from redkiln.engine.text.reader import Parsing, Reader


@dataclass(frozen=True)
class JsonObjects(Syntax):
    """`{"name": ..., "arguments": ...}`, alone or in a list. Either is read, whichever the template writes."""

    start: str
    end: str
    is_list: bool
    other_starts: tuple[str, ...] = ()

    def written(self, calls: Sequence[tuple[str, Any]]) -> str:
        """For a template that does not write calls itself."""
        objects = [{"name": name, "arguments": arguments} for name, arguments in calls]
        return self.start + json.dumps(objects, ensure_ascii=False) + self.end

    def read(self, reader: Reader, calls: Calls) -> Parsing[None]:
        is_list = yield from reader.take("[")
        while (yield from reader.take("{")):
            yield from self._read_object(reader, calls)
            yield from reader.take(",")
        if is_list:
            yield from reader.take("]")
        yield from reader.take_all(self.end)

    def _read_object(self, reader: Reader, calls: Calls) -> Parsing[None]:
        name, held, was_passed = "", "{}", False
        while (yield from reader.peek()) == '"':
            key = _decoded((yield from _whole_value(reader)))
            yield from reader.take(":")
            if key in ("arguments", "parameters") and not was_passed:
                if name and (yield from reader.peek()) == "{":
                    was_passed = True
                    yield from reader.json_value(calls.add)
                else:
                    held = yield from _whole_value(reader)
            elif (value := _decoded((yield from _whole_value(reader)))) and key == "name" and not name:
                calls.begin(name := value)
            yield from reader.take(",")
        is_closed = yield from reader.take("}")
        if name and not was_passed and (is_closed or held != "{}"):
            calls.add("{}" if held == "null" else _decoded(held) or held)  # some models write the JSON in a string

    def grammar(self, grammar: Grammar, tools: Sequence[Tool], parallel: bool) -> str:
        heads = (f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "arguments": ' for tool in tools)
        objects = [
            f'{grammar.literal(head[:-1])} " "? {grammar.json(object_schema(tool))} "}}"'
            for head, tool in zip(heads, tools, strict=True)
        ]
        start, end = f"{grammar.marker(self.start)} {grammar.SPACE}", grammar.markers(self.end)
        if self.is_list:
            listed = repeated(grammar, objects, parallel, f'"," {grammar.SPACE}')
            return f'{start} "[" {listed} "]" {end}'
        return repeated(grammar, [f"{start} {grammar.either(objects)} {end}"], parallel)


@dataclass(frozen=True)
class NamedJson(Syntax):
    """The name stands between markers, and the JSON follows."""

    start: str
    name_end: str

    def read(self, reader: Reader, calls: Calls) -> Parsing[None]:
        if (name := (yield from reader.word())) and (yield from reader.take(self.name_end)):
            calls.begin(name)
            yield from reader.json_value(calls.add)

    def grammar(self, grammar: Grammar, tools: Sequence[Tool], parallel: bool) -> str:
        start, name_end = grammar.marker(self.start), grammar.marker(self.name_end)
        options = [
            f"{start} {grammar.literal(one.name)} {name_end} {grammar.json(object_schema(one))}" for one in tools
        ]
        return repeated(grammar, options, parallel)


class Harmony(NamedJson):
    """gpt-oss addresses a message to the function, and ends its turn with it. `channels` reads every such header."""

    def __init__(self) -> None:
        super().__init__("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>")

    def grammar(self, grammar: Grammar, tools: Sequence[Tool], parallel: bool) -> str:
        return super().grammar(grammar, tools, parallel=False)


def _whole_value(reader: Reader) -> Parsing[str]:
    parts: list[str] = []
    yield from reader.json_value(parts.append)
    return "".join(parts)


def _decoded(value: str) -> str:
    """A JSON string's text. Anything else has none."""
    try:
        return str(json.loads(value)).encode(errors="replace").decode() if value.startswith('"') else ""
    except ValueError:
        return ""
