"""The tables of the chats' file, version by version."""

import sqlite3

# Before version 2 a chat was one line of messages.
_IN_A_LINE = """SELECT id AS message,
    (SELECT max(id) FROM messages AS earlier WHERE earlier.chat = messages.chat AND earlier.id < messages.id) AS parent,
    0 AS is_passed_over, '' AS origin FROM messages"""
_PERSONAS = "personas (key TEXT PRIMARY KEY, name TEXT NOT NULL, options TEXT NOT NULL)"
_STEPS = (
    (
        """CREATE TABLE chats (
        id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL, title TEXT NOT NULL, model TEXT NOT NULL,
        model_path TEXT NOT NULL, options TEXT NOT NULL, created REAL NOT NULL, updated REAL NOT NULL)""",
        """CREATE TABLE messages (
        id INTEGER PRIMARY KEY AUTOINCREMENT, chat INTEGER NOT NULL REFERENCES chats ON DELETE CASCADE,
        role TEXT NOT NULL, created REAL NOT NULL, model TEXT NOT NULL, finished TEXT NOT NULL,
        text TEXT NOT NULL, reasoning TEXT NOT NULL, attachments TEXT NOT NULL)""",
        "CREATE INDEX messages_by_chat ON messages (chat)",
        "CREATE VIRTUAL TABLE words USING fts5 (body, tokenize = 'unicode61 remove_diacritics 2')",
        "CREATE TRIGGER forget_words AFTER DELETE ON messages BEGIN DELETE FROM words WHERE rowid = old.id; END",
    ),
    (
        # Apart from the messages, so that neither this step nor a look at another version rewrites their files.
        """CREATE TABLE branches (
        message INTEGER PRIMARY KEY, parent INTEGER, is_passed_over INTEGER NOT NULL, origin TEXT NOT NULL)""",
        f"INSERT INTO branches {_IN_A_LINE}",
        "CREATE TRIGGER forget_branch AFTER DELETE ON messages BEGIN DELETE FROM branches WHERE message = old.id; END",
        f"CREATE TABLE {_PERSONAS}",
    ),
)
SCHEMA_VERSION = len(_STEPS)


def migrate(connection: sqlite3.Connection, version: int) -> None:
    """Inside a transaction, so that a kill leaves the file at the old version or the new. An empty file is at 0."""
    if version < SCHEMA_VERSION:
        for statement in (statement for step in _STEPS[version:] for statement in step):
            connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")


def read_as_current(connection: sqlite3.Connection, version: int) -> None:
    """For this connection alone, since the file may be read-only."""
    if version < 2:
        connection.execute(f"CREATE TEMP VIEW branches AS {_IN_A_LINE}")
        connection.execute(f"CREATE TEMP TABLE {_PERSONAS}")
