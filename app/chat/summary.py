"""A summary of a chat that may be far longer than the context. It is written a part at a time."""

import threading
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from redkiln.app.chat.counting import CHARACTERS_PER_TOKEN, count_tokens
from redkiln.app.session.session import Session
from redkiln.engine.api.events import Event, Fragment, Progress
from redkiln.engine.api.messages import Message, Request
from redkiln.engine.common.errors import RedkilnError, Stopped
from redkiln.engine.settings import Sampling

_LONGEST_SUMMARY = 1024
_SHORTEST_PART = 100
_TASK = (
    "Summarise the conversation above, so that it can go on from the summary alone. Keep every fact, name, number, "
    "decision and open question, from its start to its end. Use the conversation's language. Write only the summary."
)


def summarised(
    session: Session, earlier: str, turns: Sequence[Message], sampling: Sampling, stop: threading.Event | None
) -> Iterator[Event]:
    """`earlier` sums up what came before `turns`. Only the last part's events, those of the whole, are passed on."""
    assert session.loaded
    context = session.loaded.settings.context or 0
    length = min(context // 4, _LONGEST_SUMMARY)
    sampling, room = replace(sampling, max_tokens=length, stop=()), context - length
    text, done = "\n\n".join(f"{turn.role.capitalize()}: {turn.text}" for turn in turns), 0
    while True:
        yield Progress("Summarising", done, len(text))
        request, taken = _fitting(session, earlier, text[done : done + CHARACTERS_PER_TOKEN * room], sampling, room)
        events = (event for event in session.run(request, stop) if not isinstance(event, Progress))
        if (done := done + taken) >= len(text):
            yield from events
            return
        earlier = "".join(event.answer for event in events if isinstance(event, Fragment))
        if stop and stop.is_set():
            raise Stopped
        if not earlier.strip():
            raise RedkilnError("The model wrote no summary.", "Try again, or with another model.")


def _fitting(session: Session, earlier: str, text: str, sampling: Sampling, room: int) -> tuple[Request, int]:
    """The request for as much of `text` as fits, and how many characters that is."""
    start = f"Summary of the start: {earlier}\n\n" if earlier else ""
    while True:
        prompt = f"<conversation>\n{start}{text}\n</conversation>\n\n{_TASK}"
        request = Request((Message("user", prompt),), sampling, reasoning=False)
        if (tokens := count_tokens(session, request)) <= room:
            return request, len(text)
        if len(text := text[: int(len(text) * 0.9 * room / tokens)]) < _SHORTEST_PART:
            raise RedkilnError("The context is too small to write a summary in.", "Raise it with --set context=N.")
