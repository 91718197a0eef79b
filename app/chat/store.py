"""The saved chats."""

import sqlite3
import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec

from redkiln.app.chat.database import Database
from redkiln.app.chat.records import ChatOptions, ChatSummary, SavedChat
from redkiln.app.chat.rows import as_json, read_messages, revision_of, write_message
from redkiln.app.chat.search import matching, search_terms
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.paths import data_dir

_SUMMARIES = """SELECT id, title, model, updated, (SELECT count(*) FROM messages WHERE chat = chats.id)
    FROM chats ORDER BY updated DESC, id DESC"""
_LARGEST_ID = 2**63 - 1
_COPY = " (copy)"


class WordsRemain(RedkilnError):
    """The chat itself was deleted."""


class ChatStore:
    """For any thread. Making one opens nothing, and only one that has written needs closing."""

    def __init__(self, path: Path | None = None) -> None:
        self.database = Database(path or data_dir() / "chats.db")
        self._saving = threading.Lock()
        self._has_deleted = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._has_deleted:
            with suppress(RedkilnError):  # whatever is erased next takes these words along
                self._erase_deleted()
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
            options = msgspec.json.decode(options, type=ChatOptions)
            chat = SavedChat(model, model_path, options, [], name, created, chat_id)
            chat.arrange(parents := read_messages(connection, chat_id))
            chat.saved_passed_over = frozenset(message.id for message in parents if message.is_passed_over)
            chat.saved_head, chat.revision = _head(chat), revision_of(connection, chat_id)
            return chat

    def latest_model(self) -> tuple[str, str] | None:
        """Its name and its path."""
        with self.database.reading() as connection:
            query = "SELECT model, model_path FROM chats WHERE model_path != '' ORDER BY updated DESC, id DESC LIMIT 1"
            row: tuple[str, str] | None = connection.execute(query).fetchone()
            return row

    def is_behind(self, chat: SavedChat) -> bool:
        """Whether another window has changed the chat's messages, and has finished its reply."""
        with self.database.reading() as connection:
            query = """SELECT finished != 'null' OR origin = 'edited' FROM messages JOIN branches ON message = id
                WHERE chat = ? ORDER BY id DESC LIMIT 1"""
            is_at_rest = connection.execute(query, (chat.id,)).fetchone() == (True,)
            return is_at_rest and revision_of(connection, chat.id) != chat.revision

    def recent_prompts(self, count: int = 200) -> list[str]:
        """Of all chats, the oldest first."""
        with self.database.reading() as connection:
            query = "SELECT text FROM messages WHERE role = 'user' AND text != '' ORDER BY id DESC LIMIT ?"
            return list(dict.fromkeys(text for (text,) in connection.execute(query, (count,))))[::-1]

    def save(self, chat: SavedChat, durable: bool = True) -> None:
        """Write what has changed, all or nothing. After a failure, the next save makes up for it.

        If another window has changed or deleted the chat meanwhile, new messages make it a chat of its own.
        """
        with self._saving:
            parents, discarded = chat.parents, list(chat.discarded)
            states = {message: message.state for message in parents}
            changed = [message for message, state in states.items() if state != message.saved_state]
            ids = {message: message.id for message in parents}
            passed_over, was_passed_over = [one for one in parents if one.is_passed_over], chat.saved_passed_over
            shows_others = {one.id for one in passed_over} != was_passed_over
            head, chat_id, name, revision = _head(chat), chat.id, chat.name, chat.revision
            if not (changed or (chat_id and (discarded or shows_others or head != chat.saved_head))):
                return
            with self.database.writing(durable) as connection:
                stored = revision_of(connection, chat_id)
                if is_current := stored is not None and stored == revision:
                    connection.executemany("DELETE FROM messages WHERE id = ?", [(one.id,) for one in discarded])
                    self._has_deleted |= bool(discarded)
                if changed and not is_current:
                    name = f"{chat.title.removesuffix(_COPY)}{_COPY}" if stored else name
                    chat_id, changed = _insert_chat(connection, chat, name, head), list(states)
                    ids, was_passed_over = dict.fromkeys(parents), frozenset()
                else:
                    _update_chat(connection, chat, dict(head.items() - chat.saved_head.items()), is_current)
                for one in changed:
                    parent = ids[above] if (above := parents[one]) else None
                    ids[one] = write_message(connection, chat_id, one, states[one], ids[one], parent)
                now_passed_over = frozenset(ids[one] for one in passed_over)
                if is_current and not states:  # its only message was taken back
                    connection.execute("DELETE FROM chats WHERE id = ?", (chat_id,))
                    chat_id = None
                if is_current or changed:
                    flipped = [(row in now_passed_over, row) for row in now_passed_over ^ was_passed_over]
                    connection.executemany("UPDATE branches SET is_passed_over = ? WHERE message = ?", flipped)
                    revision = revision_of(connection, chat_id)
            chat.id, chat.name, chat.saved_head, chat.revision = chat_id, name, head, revision
            chat.saved_passed_over = now_passed_over
            del chat.discarded[: len(discarded)]
            for message in changed:
                message.id, message.saved_state = ids[message], states[message]

    def rename(self, chat_id: int, name: str) -> None:
        if not (name := " ".join(name.split())):
            raise RedkilnError("A title cannot be empty.")
        self._change(chat_id, "UPDATE chats SET name = :name, title = :name WHERE id = :id", name=name)

    def delete(self, chat_id: int) -> None:
        self._change(chat_id, "DELETE FROM chats WHERE id = :id")
        self._has_deleted = True
        try:
            self._erase_deleted()
        except RedkilnError as error:
            cause = f"The chat is deleted, but its words stay in the file until the next deletion. {error.cause}"
            raise WordsRemain(cause, error.fix) from error

    def _erase_deleted(self) -> None:
        self.database.erase_deleted()
        self._has_deleted = False

    def _change(self, chat_id: int, statement: str, **values: str) -> None:
        with self.database.writing() as connection:
            if abs(chat_id) > _LARGEST_ID or not connection.execute(statement, values | {"id": chat_id}).rowcount:
                raise _no_such_chat(chat_id)


def _no_such_chat(chat_id: int) -> RedkilnError:
    return RedkilnError(f"There is no chat {chat_id}.", "`redkiln chats` lists those that are saved.")


def _head(chat: SavedChat) -> dict[str, str]:
    return {"model": chat.model, "model_path": chat.model_path, "options": as_json(chat.options)}


def _updated(chat: SavedChat) -> float:
    return max(message.created for message in (*chat.messages, *chat.hidden))


def _insert_chat(connection: sqlite3.Connection, chat: SavedChat, name: str, head: dict[str, str]) -> int | None:
    values = {"name": name, "title": name or chat.title, "created": chat.created, "updated": _updated(chat)}
    insert = "INSERT INTO chats VALUES (NULL, :name, :title, :model, :model_path, :options, :created, :updated)"
    return connection.execute(insert, head | values).lastrowid


def _update_chat(connection: sqlite3.Connection, chat: SavedChat, head: dict[str, str], is_current: bool) -> None:
    """Only what this window changed, so that it does not undo what another did."""
    for column, value in head.items():
        connection.execute(f"UPDATE chats SET {column} = ? WHERE id = ?", (value, chat.id))
    if is_current and chat.messages:
        update = "UPDATE chats SET title = CASE name WHEN '' THEN ? ELSE name END, updated = ? WHERE id = ?"
        connection.execute(update, (chat.title, _updated(chat), chat.id))
