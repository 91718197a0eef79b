"""Which old turns a long chat leaves out. Any change makes the model read all the rest again, so changes are rare."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from redkiln.engine.api.events import Event
from redkiln.engine.api.messages import Message

_LONGEST_RESERVE = 8192


class Fitted(Event, frozen=True):
    """What the model is about to read."""

    prompt_tokens: int
    context: int
    dropped_turns: int
    """The oldest ones after the system prompt."""


def without_oldest(turns: Sequence[Message], dropped: int) -> list[Message]:
    start = _system_turns(turns)
    return [*turns[:start], *turns[start + dropped :]]


def never_dropped(turns: Sequence[Message]) -> list[Message]:
    """The system prompt, and all from the latest question on."""
    return without_oldest(turns, max(_questions(turns), default=0))


def turns_to_drop(
    turns: Sequence[Message],
    dropped: int,
    count_tokens: Callable[[list[Message]], int],
    context: int,
    max_tokens: int | None,
) -> int:
    """`dropped` is what this returned last time. It stands while the prompt leaves room for a reply."""

    def length(cut: int) -> int:
        return count_tokens(without_oldest(turns, cut))

    questions = _questions(turns)
    dropped = min(dropped, max(questions, default=0))
    cuts = [at for at in questions if at > dropped]
    limit = context - min(max_tokens or _LONGEST_RESERVE, context // 4)
    if not cuts or length(dropped) <= limit:
        return dropped
    must_go = cuts[min(bisect_left(cuts, True, key=lambda cut: length(cut) <= limit), len(cuts) - 1)]
    # More goes, so that the next drop is far off. But half of the room stays in use, and half of the messages stay.
    half_full = (length(cuts[-1]) + limit) // 2
    may_go = cuts[: bisect_left(cuts, True, key=lambda cut: length(cut) <= half_full)]
    middle = (dropped + len(turns) - _system_turns(turns)) // 2
    return max([must_go, *(cut for cut in may_go if cut <= middle or must_go > middle)])


def _questions(turns: Sequence[Message]) -> list[int]:
    """Their places, counted from after the system prompt."""
    return [at for at, turn in enumerate(turns[_system_turns(turns) :]) if turn.role == "user"]


def _system_turns(turns: Sequence[Message]) -> int:
    return next((at for at, turn in enumerate(turns) if not turn.is_instruction), len(turns))
