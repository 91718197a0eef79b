"""What a saved chat holds."""

import time
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

import msgspec

from redkiln.app.chat.attachments import Attachment, with_attachments
from redkiln.engine.api.events import Finished
from redkiln.engine.api.messages import Message

_TITLE_LENGTH = 60


@dataclass(eq=False)
class ChatMessage:
    role: Literal["user", "assistant"]
    text: str
    reasoning: str = ""
    attachments: tuple[Attachment, ...] = ()
    model: str = ""
    """The one that wrote a reply."""
    finished: Finished | None = None
    """None for a reply that is being written, or was cut off by a crash."""
    created: float = field(default_factory=time.time)
    id: int | None = None
    saved_state: object = None
    """The `state` that the store holds."""

    @property
    def state(self) -> tuple[str, str, Finished | None]:
        """All that changes while a reply is written."""
        return self.text, self.reasoning, self.finished

    @property
    def turn(self) -> Message:
        return Message(self.role, with_attachments(self.text, self.attachments))


class ChatOptions(msgspec.Struct, frozen=True):
    system: str = ""
    sampling: dict[str, Any] = {}
    """Only what was set for this chat."""
    reasoning: bool | None = None
    """None leaves it to the model's template."""


@dataclass(eq=False)
class SavedChat:
    model: str
    model_path: str = ""
    """Empty until the model is on this machine."""
    options: ChatOptions = field(default_factory=ChatOptions)
    messages: list[ChatMessage] = field(default_factory=list)
    name: str = ""
    """A title that the user gave."""
    created: float = field(default_factory=time.time)
    id: int | None = None
    discarded: list[ChatMessage] = field(default_factory=list)
    """Messages that the next save removes."""
    saved_head: dict[str, str] = field(default_factory=dict)
    """The model and the options, as this window last read or wrote them."""
    revision: object = None
    """What the stored messages then were. Another window's writes change that."""

    @property
    def title(self) -> str:
        if self.name or not self.messages:
            return self.name or "New chat"
        first = self.messages[0]
        return one_line(first.text or ", ".join(file.name for file in first.attachments), _TITLE_LENGTH)


@dataclass(frozen=True)
class ChatSummary:
    id: int
    title: str
    model: str
    updated: float
    messages: int
    excerpt: str = ""
    """From the message that a search found."""
    message_id: int | None = None


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")


def one_line(text: str, length: int) -> str:
    line = " ".join(text.lstrip()[: 8 * length].split())
    return line if len(line) <= length else line[: length - 1].rstrip() + "…"
