"""A conversation that saves itself as it goes, and can answer a message again."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import zip_longest

from redkiln.app.chat.attachments import Attachment
from redkiln.app.chat.conversation import Conversation
from redkiln.app.chat.records import ChatMessage, ChatOptions, SavedChat
from redkiln.app.chat.store import ChatStore
from redkiln.app.session.session import Session
from redkiln.engine.api.events import Event, Finished, Fragment
from redkiln.engine.api.messages import Message
from redkiln.engine.common.errors import RedkilnError

_SAVE_INTERVAL_S = 0.4


@dataclass
class Exchange:
    asked: ChatMessage
    replaces: list[ChatMessage]
    """These go only once the new reply has begun."""
    is_new: bool
    """False where an earlier message is answered again."""
    reply: ChatMessage | None = None


class RecordedConversation(Conversation):
    """A failure to save never ends a reply: it is kept in `save_failure`, and the next save tries all again."""

    def __init__(self, session: Session, store: ChatStore, chat: SavedChat) -> None:
        super().__init__(session)
        self.store, self.chat = store, chat
        self.save_failure: RedkilnError | None = None
        self.was_copied = False
        """Another window changed the chat first, so this one is now saved apart from it."""
        self._taken_back: list[ChatMessage] = []
        self._before_copy: SavedChat | None = None
        self.set_options(chat.options)

    @classmethod
    def new(cls, session: Session, store: ChatStore, options: ChatOptions) -> "RecordedConversation":
        return cls(session, store, SavedChat(session.spec, options=options))

    def set_options(self, options: ChatOptions) -> None:
        self.options = self.chat.options = options
        self.turns = self._as_turns(self.chat.messages)

    @property
    def latest_question(self) -> ChatMessage | None:
        return next((message for message in reversed(self.chat.messages) if message.role == "user"), None)

    def branch_before(self, message: ChatMessage) -> "RecordedConversation":
        """A new chat with all that came before `message`. This one stays as it is."""
        earlier = self.chat.messages[: self.chat.messages.index(message)]
        copies = [replace(one, id=None, saved_state=None) for one in earlier]
        name = f"{self.chat.title.removesuffix(' (edited)')} (edited)" if earlier else ""
        branch = RecordedConversation(
            self.session, self.store, SavedChat(self.chat.model, "", self.options, copies, name)
        )
        branch.dropped = replace(self.dropped, by_length=dict(self.dropped.by_length))
        return branch

    def ask(self, text: str, attachments: Sequence[Attachment] = (), instead_of: ChatMessage | None = None) -> Exchange:
        """Add a message. `save` it at once: its reply may have to wait for a load."""
        replaces = self.chat.messages[self.chat.messages.index(instead_of) :] if instead_of else []
        self._discard_taken_back()
        self._before_copy = replace(self.chat, messages=[replace(message) for message in self.chat.messages])
        self.chat.messages.append(asked := ChatMessage("user", text, attachments=tuple(attachments)))
        return Exchange(asked, replaces, is_new=True)

    def ask_again(self) -> Exchange | None:
        if not (asked := self.latest_question):
            return None
        self._discard_taken_back()
        return Exchange(asked, self.chat.messages[self.chat.messages.index(asked) + 1 :], is_new=False)

    def leading_to(self, exchange: Exchange) -> list[ChatMessage]:
        return [message for message in self.chat.messages if message not in exchange.replaces]

    def send(self, text: str, stop: threading.Event | None = None) -> Iterator[Event]:
        exchange = self.ask(text)
        self.save()
        try:
            yield from self.answer(exchange, stop)
        finally:
            self.forget_taken_back()

    def answer(self, exchange: Exchange, stop: threading.Event | None = None) -> Iterator[Event]:
        """Yield the reply's events. A new message that gets no reply is taken back: see `forget_taken_back`."""
        saved_at = 0.0
        try:
            for event in self._reply_to(self._as_turns(self.leading_to(exchange)), stop):
                if isinstance(event, Fragment):
                    reply = exchange.reply or self._begin_reply(exchange)
                    reply.text += event.answer
                    reply.reasoning += event.reasoning
                    if time.monotonic() - saved_at >= _SAVE_INTERVAL_S:
                        self.save(durable=False)
                        saved_at = time.monotonic()
                elif isinstance(event, Finished) and exchange.reply:
                    exchange.reply.finished = event
                yield event
        finally:
            if exchange.reply:
                self.save()
            elif exchange.is_new:
                self.chat.messages.remove(exchange.asked)
                self._taken_back.append(exchange.asked)
            self.turns = self._as_turns(self.chat.messages)

    def forget_taken_back(self) -> None:
        """Call it once the message is safe elsewhere. Until then it stays in the store, so that no kill loses it."""
        if not self._taken_back:
            return
        chat, before = self.chat, self._before_copy
        if before and before.id and chat.id and chat.id != before.id:  # the copy was made for that message alone
            with suppress(RedkilnError):
                self.store.delete(chat.id)
            chat.id, chat.name, chat.revision, chat.saved_head = (
                before.id,
                before.name,
                before.revision,
                before.saved_head,
            )
            for message, earlier in zip(chat.messages, before.messages, strict=True):
                message.id, message.saved_state = earlier.id, earlier.saved_state
            self._taken_back, self.was_copied = [], False
        self._discard_taken_back()
        self.save()

    def save(self, durable: bool = True) -> None:
        if model := self.session.model:
            self.chat.model, self.chat.model_path = model.name, model.path
        else:
            self.chat.model, self.chat.model_path = self.session.spec, ""
        try:
            before = self.chat.id
            self.store.save(self.chat, durable)
            self.was_copied |= bool(before and self.chat.id and self.chat.id != before)
            self.save_failure = None
        except RedkilnError as failure:
            self.save_failure = failure

    def _begin_reply(self, exchange: Exchange) -> ChatMessage:
        assert self.session.model
        exchange.reply = ChatMessage("assistant", "", model=self.session.model.name)
        self.chat.messages = [*self.leading_to(exchange), exchange.reply]
        self.chat.discarded += exchange.replaces
        return exchange.reply

    def _discard_taken_back(self) -> None:
        self.chat.discarded += self._taken_back
        self._taken_back = []

    def _as_turns(self, messages: Sequence[ChatMessage]) -> list[Message]:
        """A message that a crash left unanswered is not part of what the model is told later."""
        system = [Message("system", self.options.system)] if self.options.system else []
        pairs = zip_longest(messages, messages[1:])
        return system + [one.turn for one, after in pairs if not (after and one.role == after.role == "user")]
