"""A chat as a file: Markdown to read, JSON to process."""

import re
from pathlib import Path

import msgspec

from redkiln.app.chat.attachments import fenced
from redkiln.app.chat.markdown import reply_parser
from redkiln.app.chat.records import ChatMessage, SavedChat, timestamp
from redkiln.app.display import printable
from redkiln.engine.errors import RedkilnError, from_os_error
from redkiln.engine.storage import replacing

_FORMAT_VERSION = 1


def suggested_name(chat: SavedChat) -> str:
    return (re.sub(r"\W+", "-", chat.title.lower())[:48].strip("-") or "chat") + ".md"


def export(chat: SavedChat, path: Path, overwrite: bool = False) -> None:
    """The name's ending picks the format."""
    if path.suffix.lower() not in (".md", ".json"):
        raise RedkilnError(f"Cannot tell a format from {path.name!r}.", "End the name with .md or .json.")
    try:
        if path.exists() and not overwrite:
            raise RedkilnError(f"{path} exists already.", "Choose another name.")
        if not path.absolute().parent.is_dir():
            raise RedkilnError(f"There is no folder {path.parent}.")
        text = as_json(chat) if path.suffix.lower() == ".json" else as_markdown(chat)
        with replacing(path) as aside:
            aside.write_bytes(text.encode(errors="replace"))
    except OSError as error:
        raise from_os_error(error) from error


def as_json(chat: SavedChat) -> str:
    messages = [
        {key: getattr(message, key) for key in ("role", "text", "reasoning", "attachments", "model", "finished")}
        | {"created": timestamp(message.created)}
        for message in chat.messages
    ]
    head = {"format_version": _FORMAT_VERSION, "title": chat.title, "model": chat.model}
    record = head | {"created": timestamp(chat.created), **msgspec.structs.asdict(chat.options), "messages": messages}
    return msgspec.json.format(msgspec.json.encode(record).decode()) + "\n"


def as_markdown(chat: SavedChat) -> str:
    parts = [f"# {_inline(chat.title)}", timestamp(chat.created)]
    if chat.options.system:
        parts += ["## System prompt", fenced(chat.options.system)]
    for message in chat.messages:
        parts += _sections(message)
    return printable("\n\n".join(parts)) + "\n"


def _sections(message: ChatMessage) -> list[str]:
    """What people typed is not Markdown, and is fenced to stay as it was."""
    if message.role == "user":
        files = [part for file in message.attachments for part in (f"File {_inline(file.name)}:", fenced(file.text))]
        return ["## You", *files, *([fenced(message.text)] if message.text else [])]
    reasoning = ["Reasoning:", fenced(message.reasoning)] if message.reasoning else []
    return [f"## {_inline(message.model or 'Model')}", *reasoning, _closed(message.text)]


def _inline(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>&#~|])", r"\\\1", " ".join(text.split()))


def _closed(text: str) -> str:
    """A reply that was stopped inside a code block would swallow the rest of the file."""
    last = reply_parser().parse(f"{text}\n\nend")[-1]
    return f"{text.rstrip()}\n{last.markup}" if last.type == "fence" else text
