"""A chat's messages as rows of the database."""

import sqlite3
from typing import Any

import msgspec

from redkiln.app.chat.attachments import Attachment
from redkiln.app.chat.records import ChatMessage, Parents
from redkiln.engine.api.events import Finished

_FIELDS = "role, text, reasoning, attachments, model, finished, created, id"


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def read_messages(connection: sqlite3.Connection, chat_id: int) -> Parents:
    query = f"SELECT parent, is_passed_over, origin, {_FIELDS} FROM messages JOIN branches ON message = id"
    by_id: dict[int | None, ChatMessage] = {}
    parents: Parents = {}
    for parent, is_passed_over, origin, *fields in connection.execute(f"{query} WHERE chat = ? ORDER BY id", [chat_id]):
        message = _message(*fields)
        message.is_passed_over, message.origin = bool(is_passed_over), origin
        parents[message], by_id[message.id] = by_id.get(parent), message
    return parents


def write_message(
    connection: sqlite3.Connection,
    chat_id: int | None,
    message: ChatMessage,
    state: tuple[Any, ...],
    row: int | None,
    parent: int | None,
) -> int:
    text, reasoning, finished = state
    files, figures = as_json(message.attachments), as_json(finished)
    fields = message.role, text, reasoning, files, message.model, figures, message.created
    insert = f"INSERT OR REPLACE INTO messages ({_FIELDS}, chat) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
    row = connection.execute(insert, (*fields, row, chat_id)).lastrowid or 0
    connection.execute("INSERT OR IGNORE INTO branches VALUES (?, ?, 0, ?)", (row, parent, message.origin))
    body = "\n".join((text, *(f"{file.name}\n{file.text}" for file in message.attachments)))
    connection.execute("INSERT OR REPLACE INTO words (rowid, body) VALUES (?, ?)", (row, body))
    return row


def revision_of(connection: sqlite3.Connection, chat_id: int | None) -> object:
    """None for a chat that is not stored. No id is used twice, and only the newest message can grow."""
    ids = [row for (row,) in connection.execute("SELECT id FROM messages WHERE chat = ? ORDER BY id", (chat_id,))]
    query = "SELECT length(text), length(reasoning), finished FROM messages WHERE id = ?"
    return (ids, connection.execute(query, ids[-1:]).fetchone()) if ids else None


def _message(role: Any, text: str, reasoning: str, files: str, model: str, finished: str, *rest: Any) -> ChatMessage:
    attachments = msgspec.json.decode(files, type=tuple[Attachment, ...])
    figures = msgspec.json.decode(finished, type=Finished | None)
    message = ChatMessage(role, text, reasoning, attachments, model, figures, *rest)
    message.saved_state = message.state
    return message
