"""The turns of one chat. They live in the app, so they outlast any worker."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import asdict, replace

from redkiln.app.chat.attachments import Attachment, user_turn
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
    system: Message | None = None
    """It also holds for one system prompt, and so for one summary."""
    by_length: dict[int, int] = field(default_factory=dict)
    """By the number of turns that the chat then had."""

    def forget_after(self, length: int) -> None:
        self.by_length = {at: dropped for at, dropped in self.by_length.items() if at <= length}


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

    def send(self, text: str, stop: threading.Event | None = None, files: Sequence[Attachment] = ()) -> Iterator[Event]:
        """Yield the reply's events. The exchange is kept once the reply has begun, however it then ends."""
        asked = user_turn(text, files)
        answer: list[str] = []
        try:
            for event in self._reply_to([*self.turns, asked], stop):
                if isinstance(event, Fragment):
                    answer.append(event.answer)
                yield event
        finally:
            if answer:
                self.turns += [asked, Message("assistant", "".join(answer))]

    def _load(self, stop: threading.Event | None, images: bool = False) -> Iterator[Event]:
        for event in self.session.load(stop, images=images):
            if isinstance(event, Loaded):
                in_force = asdict(sampling_for(self.session, self.options.sampling))
                event = replace(event, settings=replace(event.settings, **in_force))
            yield event

    def _reply_to(
        self, turns: Sequence[Message], stop: threading.Event | None, begun: Message | None = None
    ) -> Iterator[Event]:
        yield from self._load(stop, any(turn.images for turn in turns))
        loaded, system = self.session.loaded, turns[0] if turns[0].is_instruction else None
        if self.dropped.loaded is not loaded or self.dropped.system != system:
            self.dropped = DroppedTurns(loaded, system)
        # What was dropped for a later message, or for the one that this replaces, does not count.
        by_length = self.dropped.by_length
        own = len(turns) + bool(begun)
        dropped = by_length.get(max((length for length in by_length if length < own), default=0), 0)
        has_begun = False
        job = Request(
            tuple(turns),
            sampling_for(self.session, self.options.sampling),
            self.options.reasoning,
            dropped,
            constraint=self._schema,
        )
        for event in self.session.run(replace(job, begun=begun) if begun else job, stop):
            if isinstance(event, Fitted):
                dropped = event.dropped_turns
            elif isinstance(event, Fragment) and not has_begun:  # a message that is taken back must push nothing out
                self.dropped.forget_after(len(turns))
                self.dropped.by_length[len(turns)], has_begun = dropped, True
            yield event
