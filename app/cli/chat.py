"""`chat` and `ask`."""

import os
import sys
import threading
from pathlib import Path
from typing import Any

import click

from redkiln.app.cli.options import json_option, settings_option
from redkiln.engine.common.errors import RedkilnError

_QUIET_INPUT_S = 2.0


@click.command()
@click.argument("model", required=False)
@click.option("--system", help="A system prompt.")
@click.option("--open", "chat_id", metavar="ID", type=int, help="Go on with a chat that `redkiln chats` lists.")
@click.option("--continue", "-c", "continues", is_flag=True, help="Go on with the latest chat.")
@settings_option
def chat(
    model: str | None,
    system: str | None,
    assignments: tuple[str, ...],
    chat_id: int | None = None,
    continues: bool = False,
) -> None:
    """Chat in the terminal."""
    from redkiln.app.config.file import layered_overrides, parse_assignments
    from redkiln.app.library.hub.obtain import find_local

    # A mistake in the command or the config file is reported before the screen opens.
    overrides = parse_assignments(assignments)
    layered_overrides([], overrides)
    if continues or chat_id is not None:
        if model or system or (continues and chat_id is not None):
            raise click.UsageError("--open or --continue stands alone: a saved chat has its model and system prompt.")
        chat_id = _checked_chat_id(chat_id)
    if model:
        find_local(model)
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise RedkilnError("The chat needs a terminal.", "In a script or a pipe, use `redkiln ask`.")
    from redkiln.app.tui.common.collector import collect_rarely

    collect_rarely()
    from redkiln.app.tui.app import RedkilnApp

    app = RedkilnApp(model, overrides, system, chat_id=chat_id)
    app.run()
    sys.exit(app.return_code)


@click.command()
@click.argument("model")
@click.argument("prompt", required=False, default="")
@click.option("--max-tokens", metavar="N", help="End the reply after N tokens.")
@click.option("--temperature", metavar="T", help="0 always takes the likeliest token.")
@click.option("--system", help="A system prompt.")
@click.option("--attach", multiple=True, type=click.Path(path_type=Path), help="A text file. May be repeated.")
@click.option("--schema", metavar="FILE", type=click.Path(path_type=Path), help="A JSON Schema for the answer.")
@click.option("--reasoning/--no-reasoning", default=None, help="Turn reasoning on or off, where the model allows it.")
@settings_option
@json_option
def ask(
    model: str,
    prompt: str,
    system: str | None,
    assignments: tuple[str, ...],
    as_json: bool,
    attach: tuple[Path, ...] = (),
    schema: Path | None = None,
    reasoning: bool | None = None,
    **flags: str | None,
) -> None:
    """Print one reply. Piped input joins the prompt."""
    from redkiln.app.chat.attachments import read_attachment, with_attachments
    from redkiln.app.chat.conversation import Conversation
    from redkiln.app.cli.reply_view import print_reply, print_reply_json
    from redkiln.app.config.file import parse_assignments
    from redkiln.app.session.session import Session

    overrides = parse_assignments([*assignments, *(f"{key}={value}" for key, value in flags.items() if value)])
    constraint = _read_schema(schema) if schema else None
    files = [read_attachment(path) for path in attach]
    text = "\n\n".join(part for part in (prompt, _piped_input()) if part.strip())
    text = with_attachments(text, files)
    if not text:
        raise RedkilnError("There is no prompt.", "Give it after the model, or pipe it in.")
    with Session(model, overrides, sharing="borrows") as session:
        events = Conversation(session, system, reasoning, constraint).send(text)
        (print_reply_json if as_json else print_reply)(events, is_json=bool(schema))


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
