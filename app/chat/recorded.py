"""A conversation that saves itself as it goes, and keeps every version of a message."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from redkiln.app.chat.attachments import Attachment
from redkiln.app.chat.conversation import Conversation
from redkiln.app.chat.records import ChatMessage, ChatOptions, SavedChat, since_summary, turns_of
from redkiln.app.chat.store import ChatStore
from redkiln.app.chat.summary import summarised
from redkiln.app.session.sampling import sampling_for
from redkiln.app.session.session import Session
from redkiln.engine.api.events import Event, Finished, Fragment
from redkiln.engine.api.messages import Message
from redkiln.engine.common.errors import RedkilnError

_SAVE_INTERVAL_S = 0.4


class ImagesLeftOut(Event, frozen=True):
    """The model has no vision, and is told only that earlier messages had images."""


@dataclass
class Exchange:
    context: list[ChatMessage]
    """All that the reply follows."""
    asked: ChatMessage | None = None
    """The new message, if there is one."""
    instead_of: ChatMessage | None = None
    """What the new message, or else the reply, is a version of."""
    continues: bool = False
    summarises: bool = False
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
        self._rows_before_copy: dict[ChatMessage, tuple[int | None, object]] = {}
        self.set_options(chat.options)

    @classmethod
    def new(cls, session: Session, store: ChatStore, options: ChatOptions) -> "RecordedConversation":
        return cls(session, store, SavedChat(session.spec, options=options))

    def set_options(self, options: ChatOptions) -> None:
        self.options = self.chat.options = options
        self._note_branch()

    @property
    def latest_question(self) -> ChatMessage | None:
        return next((message for message in reversed(self.chat.messages) if message.role == "user"), None)

    def ask(self, text: str, attachments: Sequence[Attachment] = (), instead_of: ChatMessage | None = None) -> Exchange:
        """Add a message. `save` it at once: its reply may have to wait for a load."""
        self._discard_taken_back()
        self._before_copy = replace(self.chat)
        self._rows_before_copy = {message: (message.id, message.saved_state) for message in self.chat.parents}
        asked = ChatMessage("user", text, attachments=tuple(attachments))
        if instead_of:
            self.chat.add_version(asked, instead_of)
        else:
            self.chat.messages.append(asked)
        return Exchange(list(self.chat.messages), asked, instead_of)

    def ask_again(self) -> Exchange:
        self._discard_taken_back()
        *earlier, last = self.chat.messages
        if last.role == "user":
            return Exchange([*earlier, last])
        return Exchange(earlier, instead_of=last, summarises=last.role == "summary")

    def ask_to_continue(self) -> Exchange:
        return replace(self.ask_again(), continues=True)

    def ask_for_summary(self) -> Exchange:
        if self.chat.messages[-1].role == "summary":
            return self.ask_again()
        self._discard_taken_back()
        return Exchange(list(self.chat.messages), summarises=True)

    def show(self, message: ChatMessage) -> None:
        self.chat.show(message)
        self._note_branch()

    def edit_reply(self, reply: ChatMessage, text: str) -> ChatMessage:
        """As a new version. The rest of the chat follows both."""
        later = self.chat.messages[self.chat.messages.index(reply) + 1 :]
        edited = ChatMessage(reply.role, text, reply.reasoning, model=reply.model, origin="edited")
        self.chat.add_version(edited, reply)
        self.chat.messages = self.chat.messages + [replace(one, id=None, saved_state=None) for one in later]
        self._note_branch()
        return edited

    def send(self, text: str, stop: threading.Event | None = None, files: Sequence[Attachment] = ()) -> Iterator[Event]:
        exchange = self.ask(text, files)
        self.save()
        try:
            yield from self.answer(exchange, stop)
        finally:
            self.forget_taken_back()

    def answer(self, exchange: Exchange, stop: threading.Event | None = None) -> Iterator[Event]:
        """Yield the reply's events. A new message that gets no reply is taken back: see `forget_taken_back`."""
        saved_at = 0.0
        try:
            for event in (self._summary if exchange.summarises else self._reply)(exchange, stop):
                if isinstance(event, Fragment):
                    reply = exchange.reply or self._begin_reply(exchange)
                    reply.text += event.answer
                    reply.reasoning += event.reasoning
                    if time.monotonic() - saved_at >= _SAVE_INTERVAL_S:
                        self.save(durable=False)
                        saved_at = time.monotonic()
                elif isinstance(event, Finished):
                    if exchange.continues and not exchange.reply and event.stop_reason == "end_of_turn":
                        self._begin_reply(exchange)  # there was nothing to add
                    if exchange.reply:
                        exchange.reply.finished = event
                yield event
        finally:
            if exchange.reply:
                self.save()
            elif exchange.asked:
                if exchange.instead_of:
                    self.chat.show(exchange.instead_of)
                self.chat.take_out(exchange.asked)
                self._taken_back.append(exchange.asked)
            self.turns = turns_of(self.chat.messages, self.options.system)

    def forget_taken_back(self) -> None:
        """Call it once the message is safe elsewhere. Until then it stays in the store, so that no kill loses it."""
        if not self._taken_back:
            return
        chat, before = self.chat, self._before_copy
        if before and before.id and chat.id and chat.id != before.id:  # the copy was made for that message alone
            with suppress(RedkilnError):
                self.store.delete(chat.id)
            chat.id, chat.name, chat.revision = before.id, before.name, before.revision
            chat.saved_head, chat.saved_passed_over = before.saved_head, before.saved_passed_over
            for message, row in self._rows_before_copy.items():
                message.id, message.saved_state = row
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

    def _reply(self, exchange: Exchange, stop: threading.Event | None) -> Iterator[Event]:
        turns = turns_of(exchange.context, self.options.system)
        if any(turn.images for turn in turns) and not turns[-1].images and not self.session.may_see():
            turns = turns_of(exchange.context, self.options.system, sees_images=False)
            yield ImagesLeftOut()
        cut = exchange.instead_of if exchange.continues else None
        yield from self._reply_to(turns, stop, Message("assistant", cut.text, cut.reasoning) if cut else None)

    def _summary(self, exchange: Exchange, stop: threading.Event | None) -> Iterator[Event]:
        yield from self._load(stop)
        earlier, turns = since_summary(exchange.context, sees_images=False)
        yield from summarised(self.session, earlier, turns, sampling_for(self.session, self.options.sampling), stop)

    def _begin_reply(self, exchange: Exchange) -> ChatMessage:
        assert self.session.model
        reply = ChatMessage("summary" if exchange.summarises else "assistant", "", model=self.session.model.name)
        exchange.reply, earlier = reply, None if exchange.asked else exchange.instead_of
        if not earlier:
            self.chat.messages = [*self.chat.messages, reply]
            return reply
        if exchange.continues:
            reply.text, reply.reasoning, reply.origin = earlier.text, earlier.reasoning, "continued"
        self.chat.add_version(reply, earlier)
        if exchange.continues:  # the new row holds all of the old, and only the newest row of a chat may grow
            self.chat.take_out(earlier)
            self.chat.discarded.append(earlier)
        return reply

    def _note_branch(self) -> None:
        """What was dropped on another branch says nothing of this one."""
        before, self.turns = self.turns, turns_of(self.chat.messages, self.options.system)
        pairs = enumerate(zip(before, self.turns, strict=False))
        self.dropped.forget_after(next((at for at, (old, new) in pairs if old != new), len(self.turns)))

    def _discard_taken_back(self) -> None:
        self.chat.discarded += self._taken_back
        self._taken_back = []
