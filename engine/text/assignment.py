"""`{% set message.content = ... %}`. Jinja assigns only to a namespace's fields, and llama.cpp to any object's."""

from collections.abc import Iterator
from typing import Any

from jinja2 import TemplateRuntimeError, nodes
from jinja2.ext import Extension
from jinja2.lexer import Token, TokenStream
from jinja2.parser import Parser
from jinja2.utils import Namespace

ASSIGN = "assign_by_redkiln"


def assign(owner: Any, field: Any, value: Any) -> None:
    """The filter that such a statement becomes."""
    if not isinstance(owner, dict | Namespace):
        raise TemplateRuntimeError(f"it sets {field!r} on something that has no fields")
    owner[field] = value


class FieldAssignment(Extension):
    tags = {ASSIGN}  # noqa: RUF012

    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        """Jinja parses `set` itself, so those that name a field get another tag."""
        for token in stream:
            yield token
            if token.type == "block_begin" and stream.current.test("name:set"):
                tag, target = next(stream), []
                while not stream.current.test_any("assign", "block_end", "eof"):
                    target.append(next(stream))
                kinds = {part.type for part in target}
                is_field = stream.current.test("assign") and kinds & {"dot", "lbracket"}
                yield Token(tag.lineno, "name", ASSIGN) if is_field and not kinds & {"comma", "pipe"} else tag
                yield from target

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        target = parser.parse_expression()
        parser.stream.expect("assign")
        if not isinstance(target, nodes.Getattr | nodes.Getitem):
            parser.fail("this cannot be assigned to", line)
        field = nodes.Const(target.attr) if isinstance(target, nodes.Getattr) else target.arg
        call = nodes.Filter(target.node, ASSIGN, [field, parser.parse_tuple()], [], None, None)
        return nodes.ExprStmt(call).set_lineno(line)
