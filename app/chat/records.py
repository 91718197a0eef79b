"""What a saved chat holds."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import zip_longest
from typing import Any, Literal

import msgspec

from redkiln.app.chat.attachments import Attachment, user_turn
from redkiln.engine.api.events import Finished
from redkiln.engine.api.messages import Message

_TITLE_LENGTH = 60
_SUMMARY_FOLLOWS = "A summary of this conversation so far:"


@dataclass(eq=False)
class ChatMessage:
    role: Literal["user", "assistant", "summary"]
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
    origin: Literal["", "edited", "continued"] = ""
    is_passed_over: bool = False
    """Another version was chosen in its place."""

    @property
    def state(self) -> tuple[str, str, Finished | None]:
        """All that changes while a reply is written."""
        return self.text, self.reasoning, self.finished

    @property
    def is_cut(self) -> bool:
        """A reply that the model did not end itself."""
        return self.role == "assistant" and not (self.finished and self.finished.stop_reason == "end_of_turn")

    @property
    def sums_up(self) -> bool:
        """The model is told this in place of all before it. A summary that was stopped would leave too much out."""
        is_whole = self.finished.stop_reason != "cancelled" if self.finished else self.origin == "edited"
        return self.role == "summary" and is_whole and bool(self.text.strip())

    def turn(self, sees_images: bool = True) -> Message:
        is_users = self.role == "user"
        return user_turn(self.text, self.attachments, sees_images) if is_users else Message("assistant", self.text)


Parents = dict[ChatMessage, ChatMessage | None]
"""For each message, the one that it follows."""


class ChatOptions(msgspec.Struct, frozen=True):
    system: str = ""
    sampling: dict[str, Any] = {}
    """Only what was set for this chat."""
    reasoning: bool | None = None
    """None leaves it to the model's template."""


@dataclass(eq=False)
class SavedChat:
    """A tree of messages. Those that follow the same one are versions of each other."""

    model: str
    model_path: str = ""
    """Empty until the model is on this machine."""
    options: ChatOptions = field(default_factory=ChatOptions)
    messages: list[ChatMessage] = field(default_factory=list)
    """The branch that is shown."""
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
    hidden: Parents = field(default_factory=dict)
    """The messages of the other branches."""
    saved_passed_over: frozenset[int | None] = frozenset()

    @property
    def parents(self) -> Parents:
        """Of every message, a parent before its children, and versions from the oldest on."""
        shown = list(self.messages)
        every = self.hidden | dict(zip(shown, [None, *shown], strict=False))
        ordered: Parents = {}
        for message in sorted(every, key=lambda one: (one.id or math.inf, one.created)):
            line: list[ChatMessage] = []
            above: ChatMessage | None = message
            while above and above not in ordered:
                line.append(above)
                above = every[above]
            ordered.update((one, every[one]) for one in reversed(line))
        return ordered

    def versions(self) -> dict[ChatMessage, list[ChatMessage]]:
        """For each message that has others in its place, all of them."""
        children = _children(self.parents) if self.hidden else {}
        return {one: group for group in children.values() if len(group) > 1 for one in group}

    def add_version(self, message: ChatMessage, of: ChatMessage) -> None:
        self.hidden = self.hidden | {message: self.parents[of]}
        self.show(message)

    def show(self, message: ChatMessage) -> None:
        """The branch through it. Below it, that goes by the versions that were last chosen."""
        children = _children(parents := self.parents)
        chosen: ChatMessage | None = message
        while chosen:
            for version in children[parents[chosen]]:
                version.is_passed_over = version is not chosen
            chosen = parents[chosen]
        self.arrange(parents)

    def next_branch(self, step: int) -> ChatMessage | None:
        """The last message of the branch before this one (-1) or after it (1). Such steps pass every version."""
        children = _children(self.parents)
        for parent, message in reversed(list(zip([None, *self.messages], self.messages, strict=False))):
            if 0 <= (at := children[parent].index(message) + step) < len(children[parent]):
                last = children[parent][at]
                while children[last]:
                    last = children[last][-1 if step < 0 else 0]
                return last
        return None

    @property
    def tokens_in_use(self) -> int | None:
        """As the latest reply counted them. None if it was edited, or cut off by a crash."""
        last = next((one for one in reversed(self.messages) if one.role != "summary" or one.sums_up), None)
        if not (last and last.finished):
            return None if last else 0
        return last.finished.generated_tokens + last.finished.prompt_tokens * (last.role != "summary")

    def take_out(self, last: ChatMessage) -> None:
        """Nothing may follow it."""
        self.messages = [message for message in self.messages if message is not last]
        self.hidden = {message: parent for message, parent in self.hidden.items() if message is not last}

    def arrange(self, parents: Parents) -> None:
        children, shown = _children(parents), list[ChatMessage]()
        while versions := children[shown[-1] if shown else None]:
            shown.append(next((one for one in reversed(versions) if not one.is_passed_over), versions[-1]))
        self.hidden = parents  # a save on another thread finds every message at each step
        self.messages, in_view = shown, set(shown)
        self.hidden = {message: parent for message, parent in parents.items() if message not in in_view}

    @property
    def title(self) -> str:
        if self.name or not self.messages:
            return self.name or "New chat"
        first = self.messages[0]
        names = dict.fromkeys(file.source or file.name for file in first.attachments)
        return one_line(first.text or ", ".join(names), _TITLE_LENGTH)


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


def since_summary(messages: Sequence[ChatMessage], sees_images: bool = True) -> tuple[str, list[Message]]:
    """The latest summary, if any, and the turns after it. A message that a crash left unanswered is not one."""
    at = max((at for at, message in enumerate(messages) if message.sums_up), default=-1)
    said = [message for message in messages[at + 1 :] if message.role != "summary"]
    pairs = zip_longest(said, said[1:])
    turns = [one.turn(sees_images) for one, after in pairs if not (after and one.role == after.role == "user")]
    return messages[at].text if at >= 0 else "", turns


def turns_of(messages: Sequence[ChatMessage], system: str, sees_images: bool = True) -> list[Message]:
    """What the model is told. A summary joins the system prompt, which a full context never drops."""
    summary, turns = since_summary(messages, sees_images)
    system = "\n\n".join(filter(None, [system, summary and f"{_SUMMARY_FOLLOWS}\n{summary}"]))
    return [Message("system", system), *turns] if system else turns


def _children(parents: Parents) -> defaultdict[ChatMessage | None, list[ChatMessage]]:
    children = defaultdict(list)
    for message, parent in parents.items():
        children[parent].append(message)
    return children


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")


def one_line(text: str, length: int) -> str:
    line = " ".join(text.lstrip()[: 8 * length].split())
    return line if len(line) <= length else line[: length - 1].rstrip() + "…"
