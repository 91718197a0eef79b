"""The turns of one chat. They live in the app, so they outlast any worker."""

import threading
from collections.abc import Iterator

from redkiln.app.chat.runner import ModelRunner
from redkiln.engine.events import Event, Fragment
from redkiln.engine.text.turns import Turn
from redkiln.engine.worker.messages import Chat


class Conversation:
    def __init__(self, runner: ModelRunner, system: str | None = None) -> None:
        self.runner = runner
        self.turns: list[Turn] = [Turn("system", system)] if system else []

    def send(self, text: str, stop: threading.Event | None = None) -> Iterator[Event]:
        """Yield the reply's events. The exchange is kept once the reply has begun, however it then ends."""
        yield from self.runner.load(stop)
        assert self.runner.loaded
        asked = Turn("user", text)
        answer: list[str] = []
        try:
            for event in self.runner.run(Chat((*self.turns, asked), self.runner.loaded.settings.sampling()), stop):
                if isinstance(event, Fragment):
                    answer.append(event.answer)
                yield event
        finally:
            if answer:
                self.turns += [asked, Turn("assistant", "".join(answer))]
