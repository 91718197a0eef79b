"""`chat` and `ask`."""

import os
import re
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from redkiln.app.cli.options import json_option, settings_option
from redkiln.engine.common.errors import RedkilnError

if TYPE_CHECKING:
    from redkiln.app.chat.attachments import Attachment
    from redkiln.app.chat.records import ChatOptions

_QUIET_INPUT_S = 2.0
_DEFAULT = "-"
_LIKE_A_MODEL = re.compile(r"[\w./\\:~@+-]+|.*\.gguf", re.ASCII | re.IGNORECASE)
_persona_option = click.option("--persona", metavar="NAME", help="A saved system prompt, with its sampling.")


@click.command()
@click.argument("model", required=False)
@click.option("--system", help="A system prompt.")
@_persona_option
@click.option("--open", "chat_id", metavar="ID", type=int, help="Go on with a chat that `redkiln chats` lists.")
@click.option("--continue", "-c", "continues", is_flag=True, help="Go on with the latest chat.")
@settings_option
def chat(
    model: str | None,
    system: str | None,
    assignments: tuple[str, ...],
    chat_id: int | None = None,
    continues: bool = False,
    persona: str | None = None,
) -> None:
    """Chat in the terminal."""
    from redkiln.app.config.file import layered_overrides, parse_assignments
    from redkiln.app.library.hub.obtain import find_local

    # A mistake in the command or the config file is reported before the screen opens.
    overrides = parse_assignments(assignments)
    layered_overrides([], overrides)
    if continues or chat_id is not None:
        if model or system or persona or (continues and chat_id is not None):
            raise click.UsageError("--open or --continue stands alone: a saved chat has its model and system prompt.")
        chat_id = _checked_chat_id(chat_id)
    if model:
        find_local(model)
    options = _options(persona, system, overrides)
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise RedkilnError("The chat needs a terminal.", "In a script or a pipe, use `redkiln ask`.")
    from redkiln.app.tui.common.collector import collect_rarely

    collect_rarely()
    from redkiln.app.tui.app import RedkilnApp

    app = RedkilnApp(model, overrides, options, chat_id=chat_id)
    app.run()
    sys.exit(app.return_code)


@click.command(context_settings={"allow_extra_args": True})
@click.argument("model", required=False)
@click.argument("prompt", required=False)
@click.option("--max-tokens", metavar="N", help="End the reply after N tokens.")
@click.option("--temperature", metavar="T", help="0 always takes the likeliest token.")
@click.option("--system", help="A system prompt.")
@_persona_option
@click.option(
    "--attach", multiple=True, type=click.Path(), help="A document, an image, a folder or a pattern. May be repeated."
)
@click.option("--schema", metavar="FILE", type=click.Path(path_type=Path), help="A JSON Schema for the answer.")
@click.option("--reasoning/--no-reasoning", default=None, help="Turn reasoning on or off, where the model allows it.")
@settings_option
@json_option
def ask(
    model: str | None,
    prompt: str | None,
    system: str | None,
    assignments: tuple[str, ...],
    as_json: bool,
    attach: tuple[str, ...] = (),
    persona: str | None = None,
    schema: Path | None = None,
    reasoning: bool | None = None,
    **flags: str | None,
) -> None:
    """Print one reply. Piped input joins the prompt.

    With no MODEL, or with - in its place, the default model answers.
    """
    from redkiln.app.chat.conversation import Conversation
    from redkiln.app.cli.reply_view import print_reply, print_reply_json
    from redkiln.app.config.file import parse_assignments
    from redkiln.app.session.session import Session

    _refuse_unquoted([word for word in (model, prompt, *click.get_current_context().args) if word is not None], attach)
    overrides = parse_assignments([*assignments, *(f"{key}={value}" for key, value in flags.items() if value)])
    constraint = _read_schema(schema) if schema else None
    options, (model, prompt) = _options(persona, system, overrides, reasoning), _model_and_prompt(model, prompt)
    files = _read_attachments(attach) if attach else []
    text = "\n\n".join(part for part in (prompt, _piped_input()) if part.strip())
    if not (text or files):
        raise RedkilnError("There is no prompt.", "Give it after the model, or pipe it in.")
    with Session(model, overrides, sharing="borrows") as session:
        conversation = Conversation(session, options.system, schema=constraint)
        conversation.options = options
        events = conversation.send(text, files=files)
        if as_json:
            print_reply_json(events, is_json=bool(schema))
        else:
            print_reply(events, is_json=bool(schema), has_files=bool(files))


def _options(
    persona: str | None, system: str | None, overrides: dict[str, Any], reasoning: bool | None = None
) -> "ChatOptions":
    from redkiln.app.chat.personas import Personas, overridden
    from redkiln.app.chat.records import ChatOptions
    from redkiln.app.chat.store import ChatStore

    saved = ChatOptions() if persona is None else Personas(ChatStore().database).find(persona)[1]
    return overridden(saved, system, overrides, reasoning)


def _refuse_unquoted(words: list[str], attach: tuple[str, ...]) -> None:
    """The shell splits a prompt with no quotes, and gives --attach only the first file of a pattern."""
    suffixes = {Path(name).suffix for name in attach} - {""}
    if stray := [word for word in words if Path(word).suffix in suffixes and os.path.isfile(word)]:  # noqa: PTH113
        example = f'--attach "*{Path(stray[0]).suffix}"'
        raise click.UsageError(f"{stray[0]} has no --attach of its own. Put a pattern in quotes, as in {example}.")
    if len(words) > 2:
        raise click.UsageError('Put the prompt in quotes, as in: redkiln ask "What is a kiln?"')


def _model_and_prompt(first: str | None, second: str | None) -> tuple[str, str]:
    """A lone word is always the model, so that a misspelt name is an error and not a question."""
    from redkiln.app.chat.last_model import usual_model
    from redkiln.app.library.hub.obtain import find_local

    if first is None or first == _DEFAULT:
        return usual_model(), second or ""
    if second is not None:
        return first, second
    try:
        if find_local(first) or _LIKE_A_MODEL.fullmatch(first):
            return first, ""
    except (RedkilnError, OSError) as error:
        if isinstance(error, RedkilnError) and first.isalpha() and first.isascii():
            error.fix += f" To ask the default model this one word, write: redkiln ask {_DEFAULT} {first}"
        if _LIKE_A_MODEL.fullmatch(first) or os.path.lexists(os.path.expanduser(first)):  # noqa: PTH111
            raise
    return usual_model(), first


def _read_attachments(names: tuple[str, ...]) -> list["Attachment"]:
    from redkiln.app.chat.attachments import labels
    from redkiln.app.chat.reading.collecting import Collection
    from redkiln.app.chat.reading.targets import target_of
    from redkiln.app.chat.reading.text import NeedsEncoding
    from redkiln.app.cli.output import print_aside, print_status

    collection = Collection()
    for target in [target_of(name) for name in names]:
        try:
            collection.add(target)
        except NeedsEncoding as error:
            if choices := error.choices():
                error.fix = f"Name its code page, as in --attach {target}:{choices[0].encoding}. In each, it reads:"
                error.fix += "".join(f"\n  {choice}" for choice in choices)
            raise
    print_status(f"Attached: {', '.join(labels(collection.attachments))}")
    for warning in collection.warnings:
        print_aside(warning)
    return collection.attachments


def _read_schema(path: Path) -> dict[str, Any]:
    import msgspec

    from redkiln.engine.api.schemas import check_size
    from redkiln.engine.common.user_files import read_text

    try:
        schema = msgspec.json.decode(read_text(path), type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        fix = 'Give a JSON object, such as {"type": "string"}.'
        raise RedkilnError(f"{path} is not a JSON Schema: {error}.", fix) from error
    check_size(schema, str(path))
    return schema


def _checked_chat_id(chat_id: int | None) -> int:
    """None stands for the latest."""
    from redkiln.app.chat.store import ChatStore

    if chat_id is not None:
        ChatStore().load(chat_id)
        return chat_id
    if not (latest := ChatStore().search(limit=1)):
        raise RedkilnError("No chat is saved yet.", "Start one with `redkiln`.")
    return latest[0].id


def _piped_input() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    from redkiln.app.cli.output import print_aside
    from redkiln.engine.common.user_files import read_stream

    # A slow program in a pipe looks just like an input that nobody will write to, and must not be cut off.
    waiting = f"Waiting for the piped input to end. If there is none, add <{os.devnull} to the command."
    (notice := threading.Timer(_QUIET_INPUT_S, print_aside, [waiting])).start()
    try:
        return read_stream(sys.stdin.buffer, "The piped input").rstrip("\n")
    finally:
        notice.cancel()
