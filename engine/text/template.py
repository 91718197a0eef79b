"""A model's own chat template, rendered in Jinja's sandbox."""

import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser

from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.units import MIB
from redkiln.engine.text.assignment import ASSIGN, FieldAssignment, assign
from redkiln.engine.text.sandbox import BoundedSandbox, Overrun

_LONGEST_SOURCE = MIB // 2
# Each limit on a rendering has a fixed part, and one that grows with the conversation.
_SECONDS, _MESSAGES_IN_A_SECOND = 2, 200
_OUTPUT, _OUTPUT_FACTOR = MIB, 8
_MEMORY, _MEMORY_FACTOR = 256 * MIB, 64
_MARKUP_OF_A_MESSAGE = 100
_SECONDS_TO_COMPILE = 10


class TemplateOverrun(RedkilnError):
    """As against a template's own refusal, which another form of the conversation may avoid."""

    def __init__(self, deed: object) -> None:
        super().__init__(
            f"The model's chat template {deed}, which no sound one does.", "Use another file of the model."
        )


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training; here it only has to pass its body through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML, which the models were not trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _joined(pieces: Iterable[str], limit: int) -> str:
    kept, length = [], 0
    for piece in pieces:
        if (length := length + len(piece)) > limit:
            raise Overrun(f"writes over {limit:,} characters")
        kept.append(piece)
    return "".join(kept)


class ChatTemplate:
    def __init__(self, source: str, bos_token: str, eos_token: str) -> None:
        self.source = source
        if len(source) > _LONGEST_SOURCE:
            raise TemplateOverrun(f"has over {_LONGEST_SOURCE:,} characters")
        self._environment = environment = BoundedSandbox(
            {"tojson": _to_json, ASSIGN: assign},
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[loopcontrols, _GenerationTag, FieldAssignment],
        )
        environment.globals |= {
            "raise_exception": _raise_exception,
            "strftime_now": lambda layout: datetime.now().strftime(layout),
            "bos_token": bos_token,
            "eos_token": eos_token,
            # Firefunction's template takes these for granted.
            "functions": "",
            "datetime": datetime.now().strftime("%b %d %Y"),
        }
        try:
            with environment.limited(_SECONDS_TO_COMPILE, _MEMORY):  # Jinja works out constants as it compiles
                self._template = environment.paced_template(source)
        except Overrun as error:
            raise TemplateOverrun(error) from error
        except Exception as error:  # deep nesting also fails in Python's own compiler
            raise RedkilnError(f"The model's chat template cannot be read: {error!s:.500}.") from error

    def render(
        self,
        messages: Sequence[Mapping[str, str]],
        opens_reply: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        length = sum(len(message.get("content", "")) + _MARKUP_OF_A_MESSAGE for message in messages)
        # Gemma 4's template looks back from each message, so its time grows as the square.
        seconds = _SECONDS + (len(messages) / _MESSAGES_IN_A_SECOND) ** 2
        copies = [dict(message) for message in messages]  # a template may change what it is given
        try:
            with self._environment.limited(seconds, _MEMORY + _MEMORY_FACTOR * length):
                pieces = self._template.generate(variables or {}, messages=copies, add_generation_prompt=opens_reply)
                return _joined(pieces, _OUTPUT + _OUTPUT_FACTOR * length)
        except Overrun as error:
            raise TemplateOverrun(error) from error
        except Exception as error:  # a template is a stranger's program, and can raise anything
            raise RedkilnError(f"The model's chat template refused this conversation: {error!s:.500}") from error
