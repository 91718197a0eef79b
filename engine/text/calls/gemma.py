"""Gemma 4's calls: JSON with bare keys, and a special token for the quotation mark."""

import re
from collections.abc import Sequence
from typing import Any

from redkiln.engine.api.messages import Tool
from redkiln.engine.text.calls.syntax import Calls, Syntax, arguments_of, bare_strings, repeated
from redkiln.engine.text.calls.tagged import escaped
from redkiln.engine.text.grammar import Grammar
from redkiln.engine.text.reader import Parsing, Reader

_QUOTE, _END = '<|"|>', "<tool_call|>"
_LITERAL = re.compile(r"true|false|null|-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?")
_BARE_KEY = re.compile(r"\w+")


class Gemma(Syntax):
    start = "<|tool_call>"
    end_of_reply = "<|tool_response>"

    def read(self, reader: Reader, calls: Calls) -> Parsing[None]:
        if not (yield from reader.take("call:")) or not (name := (yield from reader.word())):
            return
        if (yield from reader.peek()) != "{":
            return
        calls.begin(name)
        opened: list[str] = []
        expects_key = False
        while (first := (yield from reader.peek())) and (
            sign := (yield from reader.take(*"{}[],:", _QUOTE, _END))
        ) != _END:
            if sign == _QUOTE:
                calls.add('"')
                calls.add('"' if (yield from reader.until([_QUOTE], lambda text: calls.add(escaped(text)))) else "")
            elif sign:
                calls.add(sign)
                opened = [*opened, sign] if sign in "{[" else opened[:-1] if sign in "}]" else opened
                expects_key = sign in "{," and opened[-1:] == ["{"]
                if not opened:
                    yield from reader.take(_END)
                    return
            elif first == '"':
                yield from reader.json_value(calls.add)
            else:
                parts: list[str] = []
                end = yield from reader.until([":"] if expects_key else [*",}]", _END], parts.append)
                word, reader.text = "".join(parts).strip(), (end or "") + reader.text
                word = "null" if word == "None" and not expects_key else word
                calls.add(word if _LITERAL.fullmatch(word) and not expects_key else f'"{escaped(word)}"')

    def grammar(self, grammar: Grammar, tools: Sequence[Tool], parallel: bool) -> str:
        options = []
        for tool in tools:
            # From the last argument back: `first` has no comma before it, and `later` has.
            first = later = '""'
            for key, schema, is_required in sorted(arguments_of(tool), key=lambda one: one[0], reverse=True):
                name = grammar.literal(f"{key}:" if _BARE_KEY.fullmatch(key) else f'"{escaped(key)}":')
                body = grammar.rule(f"{name} {self._value(grammar, schema)} {later}")
                first = body if is_required else grammar.either([body, first])
                later = grammar.either([f'"," {body}', *[later] * (not is_required)])
            call = f'{grammar.literal(f"call:{tool.name}{{")} {first} "}}"'
            options.append(f"{grammar.marker(self.start)} {call} {grammar.marker(_END)}")
        return repeated(grammar, options, parallel)

    def _value(self, grammar: Grammar, schema: dict[str, Any]) -> str:
        quote = grammar.marker(_QUOTE)
        if (choices := bare_strings(schema)) is None:
            return grammar.json(schema)
        if choices:
            return f"{quote} {grammar.either(list(map(grammar.literal, choices)))} {quote}"
        return f"{quote} {grammar.text_until(_QUOTE)}"
