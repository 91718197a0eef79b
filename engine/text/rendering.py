"""The child process that runs templates. Each line in is a task, and each line out is its outcome."""

import json
import sys
from collections.abc import Iterable
from datetime import datetime
from functools import cache, lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser

from redkiln.engine.text.assignment import ASSIGN, FieldAssignment, assign
from redkiln.engine.text.sandbox import BoundedSandbox, Overrun


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training; here it only has to pass its body through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML, which the models were not trained on. Its `map` gives a generator.
    options.setdefault("default", list)
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _joined(pieces: Iterable[str], limit: int) -> str:
    kept, length = [], 0
    for piece in pieces:
        if (length := length + len(piece)) > limit:
            raise Overrun(f"writes over {limit:,} characters")
        kept.append(piece)
    return "".join(kept)


@cache
def _sandbox() -> BoundedSandbox:
    sandbox = BoundedSandbox(
        {"tojson": _to_json, ASSIGN: assign},
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[loopcontrols, _GenerationTag, FieldAssignment],
    )
    sandbox.globals |= {
        "raise_exception": _raise_exception,
        "strftime_now": lambda layout: datetime.now().strftime(layout),
        # Firefunction's template takes these for granted.
        "functions": "",
        "datetime": datetime.now().strftime("%b %d %Y"),
    }
    return sandbox


@lru_cache(maxsize=128)
def _compiled(source: str) -> jinja2.Template:
    return _sandbox().paced_template(source)


def _outcome(source: str, variables: dict[str, Any] | None, seconds: float, memory: int, output: int) -> list[str]:
    """With no `variables` it only compiles, which needs limits too: Jinja works out constants as it does."""
    try:
        with _sandbox().limited(seconds, memory):
            template = _compiled(source)
            return ["text", "" if variables is None else _joined(template.generate(variables), output)]
    except Overrun as error:
        return ["overrun", str(error)]
    except Exception as error:  # a template is a stranger's program, and can raise anything
        return ["error", f"{error!s:.500}"]


if __name__ == "__main__":
    for line in sys.stdin:  # the pipe closes when the parent ends, however it ends
        print(json.dumps(_outcome(*json.loads(line))), flush=True)
