"""The turns of one chat. They live in the app, so they outlast any worker."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import asdict, replace

from redkiln.app.chat.records import ChatOptions
from redkiln.app.session.sampling import sampling_for
from redkiln.app.session.session import Session
from redkiln.engine.api.events import Event, Fragment, Loaded
from redkiln.engine.api.messages import Message, Request
from redkiln.engine.text.window import Fitted


@dataclass
class DroppedTurns:
    """How many turns a full context has cost a chat. It holds for one load, since another may have more room."""

    loaded: Loaded | None = None
    by_length: dict[int, int] = field(default_factory=dict)
    """By the number of turns that the chat then had."""


class Conversation:
    def __init__(
        self,
        session: Session,
        system: str | None = None,
        reasoning: bool | None = None,
        schema: dict[str, Any] | None = None,
    ) -> None:
        self.session, self._schema = session, schema
        self.turns: list[Message] = [Message("system", system)] if system else []
        self.options = ChatOptions(system or "", {}, reasoning)
        self.dropped = DroppedTurns()

    def send(self, text: str, stop: threading.Event | None = None) -> Iterator[Event]:
        """Yield the reply's events. The exchange is kept once the reply has begun, however it then ends."""
        asked = Message("user", text)
        answer: list[str] = []
        try:
            for event in self._reply_to([*self.turns, asked], stop):
                if isinstance(event, Fragment):
                    answer.append(event.answer)
                yield event
        finally:
            if answer:
                self.turns += [asked, Message("assistant", "".join(answer))]

    def _reply_to(self, turns: Sequence[Message], stop: threading.Event | None) -> Iterator[Event]:
        for event in self.session.load(stop):
            if isinstance(event, Loaded):
                in_force = asdict(sampling_for(self.session, self.options.sampling))
                event = replace(event, settings=replace(event.settings, **in_force))
            yield event
        loaded = self.session.loaded
        if self.dropped.loaded is not loaded:
            self.dropped = DroppedTurns(loaded)
        # What was dropped for a later message, or for the one that this replaces, does not count.
        by_length = self.dropped.by_length
        dropped = by_length.get(max((length for length in by_length if length < len(turns)), default=0), 0)
        job = Request(
            tuple(turns),
            sampling_for(self.session, self.options.sampling),
            self.options.reasoning,
            dropped,
            constraint=self._schema,
        )
        for event in self.session.run(job, stop):
            if isinstance(event, Fitted):
                dropped = event.dropped_turns
            elif isinstance(event, Fragment):  # a message that is taken back must push nothing out
                by_length[len(turns)] = dropped
            yield event
