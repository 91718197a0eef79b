"""The latest chats, as prompts to time."""

from redkiln.app.chat.records import turns_of
from redkiln.app.chat.store import ChatStore
from redkiln.engine.api.messages import Message


def recent_turns(limit: int) -> list[list[Message]]:
    """The newest first, each as the model was told it up to the last question, but with no images."""
    store, found = ChatStore(), []
    for summary in store.search(limit=limit):
        chat = store.load(summary.id)
        if asked := [at for at, message in enumerate(chat.messages) if message.role == "user"]:
            found.append(turns_of(chat.messages[: asked[-1] + 1], chat.options.system, sees_images=False))
    return found
