"""More than one token a step: draft some, run them through the model together, keep those that it agrees with.

The model samples at every position as it always does, and a drafted token is kept only if it is the one sampled. So a
draft changes how far a step gets, and never what is drawn.
"""

import statistics
import time
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass

from redkiln.engine.api.backend import Drafter, ReplySampler

_MATCH_LENGTHS = (5, 2)
_PLAIN_STEPS_FIRST = 4
_FADING = 0.9
_TOLERATED_STEPS = 3.0
_LONGEST_PAUSE = 128


@dataclass
class DraftCounts:
    drafted: int = 0
    accepted: int = 0


class Lookup:
    """Guesses that the text goes on as it did when its last few tokens last stood together."""

    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}
        self._indexed = 0

    def may_draft(self, tokens: list[int]) -> bool:
        self._index(tokens, len(tokens) - 1)
        return tuple(tokens[-_MATCH_LENGTHS[-1] :]) in self._ends

    def draft(self, tokens: list[int], following: int, count: int) -> list[int]:
        self._index(tokens, len(tokens))
        endings = ((*tokens[1 - length :], following) for length in _MATCH_LENGTHS)
        if (end := next(filter(None, map(self._ends.get, endings)), None)) is None:
            return []
        # A match close to the end repeats with that period.
        return ([*tokens[end : end + count], following] * count)[:count]

    def _index(self, tokens: list[int], length: int) -> None:
        for size in _MATCH_LENGTHS:
            first = max(self._indexed + 1, size)
            columns = (tokens[first - size + offset : length - size + offset + 1] for offset in range(size))
            self._ends.update(zip(zip(*columns, strict=False), range(first, length + 1), strict=False))
        self._indexed = max(self._indexed, length)


class Pace:
    """Counts the plain steps that drafts have saved. Below zero it pauses drafting, each time for twice as long."""

    def __init__(self) -> None:
        self._plain_s: deque[float] = deque(maxlen=9)
        self._balance = 0.0
        self._pause, self._paused_for = _PLAIN_STEPS_FIRST, _PLAIN_STEPS_FIRST

    @property
    def allows_draft(self) -> bool:
        return self._paused_for <= 0 and bool(self._plain_s)

    def note_plain(self, seconds: float | None) -> None:
        self._paused_for -= 1
        if seconds:
            self._plain_s.append(seconds)

    def note_draft(self, tokens: int, seconds: float) -> None:
        saved = tokens - seconds / statistics.median(self._plain_s)
        self._balance = _FADING * self._balance + saved
        if self._balance < -_TOLERATED_STEPS:
            self._balance, self._paused_for = -_TOLERATED_STEPS, self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        elif self._balance > 0:
            self._pause = _PLAIN_STEPS_FIRST


def drafted_steps(
    sampler: ReplySampler,
    drafter: Drafter,
    tokens: list[int],
    end: int,
    count: int,
    counts: DraftCounts,
    clock: Callable[[], float] = time.perf_counter,
) -> Generator[list[int], None, None]:
    """Yield each step's tokens. The caller adds them to `tokens`, which never grows past `end`."""
    pace, plain_since = Pace(), None
    while len(tokens) < end:
        if end - len(tokens) > count and pace.allows_draft and drafter.may_draft(tokens):
            following, started = sampler.next_token(), clock()
            if draft := drafter.draft(tokens, following, count):
                accepted = sampler.verify(draft)
                counts.drafted, counts.accepted = counts.drafted + count, counts.accepted + accepted
                yield [following, *draft[:accepted]]
                pace.note_draft(1 + accepted, clock() - started)
                plain_since = None
                continue
        # A plain step returns while the GPU still works on it, so it is timed from one to the next.
        token, now = sampler.append_next(), clock()
        pace.note_plain(None if plain_since is None else now - plain_since)
        plain_since = now
        yield [token]
