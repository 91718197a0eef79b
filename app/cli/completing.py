"""What Tab offers for a command line. The scripts in shells/ ask on each press, and only show the answer.

click's own scripts cannot serve: under bash they split a model's name at `:` and a setting at `=`.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import click
from click.shell_completion import CompletionItem, ShellComplete, split_arg_string

from redkiln.app.cli.suggestions import SUGGESTIONS, Suggest
from redkiln.engine.common.errors import RedkilnError

_CURSOR = "\0"


def answer(root: click.Command, line: str, replacing: str | None = None) -> str:
    """A line that says whether to offer `files` too or only `words`; then each word, a tab, and what it means."""
    *before, word = split_arg_string(line + _CURSOR)
    word = word.removesuffix(_CURSOR)
    for parameter in _parameters(root):
        if parameter.name in SUGGESTIONS:
            parameter.shell_complete = partial(_items, SUGGESTIONS[parameter.name])  # type: ignore[method-assign]
    items = ShellComplete(root, {}, "redkiln", "").get_completions(before[1:], word)
    option = "".join(word.partition("=")[:2]) if word.startswith("-") and "=" in word else ""
    kept = 0 if replacing is None else max(0, len(word) - len("".join(split_arg_string(replacing))))
    words = [
        f"{(option + item.value)[kept:]}\t{' '.join((item.help or '').split())}"
        for item in items
        if item.type == "plain" and item.value.isprintable()
    ]
    return "\n".join(["files" if any(item.type != "plain" for item in items) else "words", *words])


def _parameters(command: click.Command) -> Iterator[click.Parameter]:
    yield from command.params
    for inner in command.commands.values() if isinstance(command, click.Group) else ():
        yield from _parameters(inner)


def _items(suggest: Suggest, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
    items = []
    with suppress(RedkilnError, OSError):  # the command itself will say what is wrong
        for word, meaning in suggest(incomplete):
            if word is None:
                items.append(CompletionItem(incomplete, "file"))
            elif word.lower().startswith(incomplete.lower()):
                items.append(CompletionItem(word, help=meaning))
    return items
