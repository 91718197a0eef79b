"""The saved chats."""

import sqlite3
import threading
from pathlib import Path
from typing import Any, Self

import msgspec

from redkiln.app.chat.attachments import Attachment
from redkiln.app.chat.database import Database
from redkiln.app.chat.records import ChatMessage, ChatOptions, ChatSummary, SavedChat
from redkiln.app.chat.search import matching, search_terms
from redkiln.engine.errors import RedkilnError
from redkiln.engine.events import Finished
from redkiln.engine.paths import data_dir

_SUMMARIES = """SELECT id, title, model, updated, (SELECT count(*) FROM messages WHERE chat = chats.id)
    FROM chats ORDER BY updated DESC, id DESC"""
_MESSAGE_FIELDS = "role, text, reasoning, attachments, model, finished, created, id"
_LARGEST_ID = 2**63 - 1


class ChatStore:
    """For any thread. Making one opens nothing, and only one that has written needs closing."""

    def __init__(self, path: Path | None = None) -> None:
        self.database = Database(path or data_dir() / "chats.db")
        self._saving = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.database.close()

    def search(self, text: str = "", limit: int | None = None) -> list[ChatSummary]:
        """The latest first. With no text, every chat."""
        with self.database.reading() as connection:
            chats = [ChatSummary(*row) for row in connection.execute(_SUMMARIES)]
            return matching(connection, chats, terms, limit) if (terms := search_terms(text)) else chats[:limit]

    def load(self, chat_id: int) -> SavedChat:
        with self.database.reading() as connection:
            query = "SELECT model, model_path, options, name, created FROM chats WHERE id = ?"
            if not (abs(chat_id) <= _LARGEST_ID and (row := connection.execute(query, (chat_id,)).fetchone())):
                raise _no_such_chat(chat_id)
            model, model_path, options, name, created = row
            rows = connection.execute(f"SELECT {_MESSAGE_FIELDS} FROM messages WHERE chat = ? ORDER BY id", (chat_id,))
            messages = [_message(*fields) for fields in rows]
            options = msgspec.json.decode(options, type=ChatOptions)
            return SavedChat(model, model_path, options, messages, name, created, chat_id)

    def recent_prompts(self, count: int = 200) -> list[str]:
        """Of all chats, the oldest first."""
        with self.database.reading() as connection:
            query = "SELECT text FROM messages WHERE role = 'user' AND text != '' ORDER BY id DESC LIMIT ?"
            return list(dict.fromkeys(text for (text,) in connection.execute(query, (count,))))[::-1]

    def save(self, chat: SavedChat, durable: bool = True) -> None:
        """Write what has changed, all or nothing. After a failure, the next save makes up for it."""
        with self._saving:
            states, discarded = {message: message.state for message in list(chat.messages)}, list(chat.discarded)
            with self.database.writing(durable) as connection:
                chat_id = _write_chat(connection, chat)
                is_new = chat_id != chat.id
                connection.executemany("DELETE FROM messages WHERE id = ?", [(message.id,) for message in discarded])
                ids = {
                    message: _write_message(connection, chat_id, message, None if is_new else message.id)
                    for message, state in states.items()
                    if is_new or state != message.saved_state
                }
            chat.id = chat_id
            del chat.discarded[: len(discarded)]
            for message, message_id in ids.items():
                message.id, message.saved_state = message_id, states[message]

    def rename(self, chat_id: int, name: str) -> None:
        if not (name := " ".join(name.split())):
            raise RedkilnError("A title cannot be empty.")
        self._change(chat_id, "UPDATE chats SET name = :name, title = :name WHERE id = :id", name=name)

    def delete(self, chat_id: int) -> None:
        self._change(chat_id, "DELETE FROM chats WHERE id = :id")

    def _change(self, chat_id: int, statement: str, **values: str) -> None:
        with self.database.writing() as connection:
            if abs(chat_id) > _LARGEST_ID or not connection.execute(statement, values | {"id": chat_id}).rowcount:
                raise _no_such_chat(chat_id)


def _no_such_chat(chat_id: int) -> RedkilnError:
    return RedkilnError(f"There is no chat {chat_id}.", "`redkiln chats` lists those that are saved.")


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _message(role: Any, text: str, reasoning: str, files: str, model: str, finished: str, *rest: Any) -> ChatMessage:
    attachments = msgspec.json.decode(files, type=tuple[Attachment, ...])
    figures = msgspec.json.decode(finished, type=Finished | None)
    message = ChatMessage(role, text, reasoning, attachments, model, figures, *rest)
    message.saved_state = message.state
    return message


def _write_chat(connection: sqlite3.Connection, chat: SavedChat) -> int:
    """A chat that another copy of the app has deleted is written anew."""
    values = {
        "id": chat.id,
        "name": chat.name,
        "title": chat.title,
        "model": chat.model,
        "path": chat.model_path,
        "options": _json(chat.options),
        "created": chat.created,
        "updated": chat.messages[-1].created if chat.messages else chat.created,
    }
    update = """UPDATE chats SET title = CASE name WHEN '' THEN :title ELSE name END, model = :model,
        model_path = :path, options = :options, updated = max(updated, :updated) WHERE id = :id"""
    if chat.id is not None and connection.execute(update, values).rowcount:
        return chat.id
    insert = "INSERT INTO chats VALUES (NULL, :name, :title, :model, :path, :options, :created, :updated)"
    return connection.execute(insert, values).lastrowid or 0


def _write_message(connection: sqlite3.Connection, chat_id: int, message: ChatMessage, row: int | None) -> int:
    text, reasoning, finished = message.state
    fields = message.role, text, reasoning, _json(message.attachments), message.model, _json(finished), message.created
    insert = f"INSERT OR REPLACE INTO messages ({_MESSAGE_FIELDS}, chat) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
    row = connection.execute(insert, (*fields, row, chat_id)).lastrowid or 0
    body = "\n".join((text, *(f"{file.name}\n{file.text}" for file in message.attachments)))
    connection.execute("INSERT OR REPLACE INTO words (rowid, body) VALUES (?, ?)", (row, body))
    return row
