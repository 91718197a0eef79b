"""A chat as a file: Markdown to read, JSON to process."""

import re
from pathlib import Path

import msgspec

from redkiln.app.chat.attachments import Attachment, fenced
from redkiln.app.chat.markdown import reply_parser
from redkiln.app.chat.records import ChatMessage, SavedChat, timestamp
from redkiln.app.chat.store import ChatStore
from redkiln.app.common.destination import Destination
from redkiln.app.common.display import printable
from redkiln.engine.common.errors import RedkilnError

_FORMAT_VERSION = 1


def suggested_name(chat: SavedChat) -> str:
    return (re.sub(r"\W+", "-", chat.title.lower())[:48].strip("-") or "chat") + ".md"


def export(chat: SavedChat, path: Path, force: bool = False) -> Path:
    """The name's ending picks the format. A pipe or a device has none, and gets Markdown."""
    ending = path.suffix.lower()
    if ending not in (".md", ".json") and (path.is_file() or not path.exists()):
        raise RedkilnError(f"Cannot tell a format from {path.name!r}.", "End the name with .md or .json.")
    destination = Destination(path, force, inputs=[ChatStore().database.path])
    destination.write(as_json(chat) if ending == ".json" else as_markdown(chat))
    return destination.path


def as_json(chat: SavedChat) -> str:
    numbers = {message: number for number, message in enumerate(chat.parents, 1)}
    keys = ("role", "text", "reasoning", "attachments", "model", "finished", "origin")
    entries = {
        message: {key: getattr(message, key) for key in keys}
        | {"created": timestamp(message.created), "number": numbers[message], "follows": parent and numbers[parent]}
        for message, parent in chat.parents.items()
    }
    messages = [entries.pop(message) for message in chat.messages]
    head = {"format_version": _FORMAT_VERSION, "title": chat.title, "model": chat.model}
    record: dict[str, object] = head | {
        "created": timestamp(chat.created),
        **msgspec.structs.asdict(chat.options),
        "messages": messages,
    }
    record["other_versions"] = list(entries.values())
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
        files = [part for file in message.attachments for part in _file(file)]
        return ["## You", *files, *([fenced(message.text)] if message.text else [])]
    reasoning = ["Reasoning:", fenced(message.reasoning)] if message.reasoning else []
    title = "Summary" if message.role == "summary" else _inline(message.model or "Model")
    return [f"## {title}{' (edited)' * (message.origin == 'edited')}", *reasoning, _closed(message.text)]


def _file(file: Attachment) -> list[str]:
    return [f"Attached: {_inline(file.label)}"] if file.image else [f"File {_inline(file.name)}:", fenced(file.text)]


def _inline(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>&#~|])", r"\\\1", " ".join(text.split()))


def _closed(text: str) -> str:
    """A reply that was stopped inside a code block would swallow the rest of the file."""
    last = reply_parser().parse(f"{text}\n\nend")[-1]
    return f"{text.rstrip()}\n{last.markup}" if last.type == "fence" else text
