"""A model's own chat template, rendered in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from redkiln.engine.errors import RedkilnError

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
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


class ChatTemplate:
    def __init__(self, source: str, bos_token: str, eos_token: str) -> None:
        self.source = source
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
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
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise RedkilnError(f"The model's chat template cannot be read: {error}.") from error

    def render(
        self,
        messages: Sequence[Mapping[str, str]],
        opens_reply: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        try:
            return self._template.render(variables or {}, messages=messages, add_generation_prompt=opens_reply)
        except Exception as error:  # a template is a stranger's program, and can raise anything
            raise RedkilnError(f"The model's chat template refused this conversation: {error}") from error
