"""Saved chats for a test."""

from itertools import cycle

from redkiln.app.chat.records import ChatMessage, SavedChat
from redkiln.app.chat.store import ChatStore
from redkiln.engine.api.events import Finished

FINISHED = Finished("end_of_turn", 100, 0, 20, 900.0, 50.0, 0.1)


def chat_of(*texts, model=None, **fields):
    """`texts` are the user's and the model's in turn. `model` is a GGUF's path."""
    name = model.stem if model else "model"
    messages = [
        ChatMessage("user", text) if is_users else ChatMessage("assistant", text, model=name, finished=FINISHED)
        for text, is_users in zip(texts, cycle((True, False)))
    ]
    return SavedChat(name, str(model or ""), messages=messages, **fields)


def saved_chat(*texts, **fields):
    with ChatStore() as store:
        store.save(chat := chat_of(*texts, **fields))
    return chat


def limit_growth(store):
    """SQLite reports a full disk until the store next opens its file, which it does after any failure."""
    store.database.prepare()
    store.database._writer.execute("PRAGMA max_page_count = 1")
