"""More than one token a step: draft some, run them through the model together, keep those that it agrees with.

The model samples at every position as it always does, and a drafted token is kept only if it is the one sampled. So a
draft changes how far a step gets, and never what is drawn.
"""

import time
from collections.abc import Callable, Generator
from dataclasses import dataclass

from redkiln.engine.api.backend import Drafter, ReplySampler
from redkiln.engine.generation.pace import Pace

_LONG_MATCH, _SHORT_MATCH = 5, 2
_IMAGE = chr(0x10FFFF)


@dataclass
class DraftCounts:
    drafted: int = 0
    accepted: int = 0


class Lookup:
    """Guesses that the text goes on as it did when its last few tokens last stood together."""

    def __init__(self) -> None:
        self._text = ""
        """A character for each token: searching a string is quicker than building an index of a long prompt."""

    def may_draft(self, tokens: list[int]) -> bool:
        text = self._as_text(tokens)
        return text.rfind(text[-_SHORT_MATCH:], 0, -1) >= 0

    def draft(self, tokens: list[int], following: int, count: int) -> list[int]:
        text = self._as_text(tokens)
        for length in (_LONG_MATCH, _SHORT_MATCH):
            if (start := text.rfind(text[1 - length :] + chr(following))) >= 0:
                # A match close to the end repeats with that period.
                draft = ([*tokens[start + length : start + length + count], following] * count)[:count]
                return draft if min(draft) >= 0 else []
        return []

    def _as_text(self, tokens: list[int]) -> str:
        self._text += "".join([chr(token) if token >= 0 else _IMAGE for token in tokens[len(self._text) :]])
        return self._text


def drafted_steps(
    sampler: ReplySampler,
    drafter: Drafter,
    pace: Pace,
    tokens: list[int],
    end: int,
    counts: DraftCounts,
    clock: Callable[[], float] = time.perf_counter,
) -> Generator[list[int], None, None]:
    """Yield each step's tokens. The caller adds them to `tokens`, which never grows past `end`."""
    pace.begin_reply()
    plain_since, guess = None, list[int]()
    while len(tokens) < end:
        is_likely = drafter.may_draft(tokens)
        if is_likely and pace.allows_draft and end - len(tokens) > (count := pace.length):
            following, started = sampler.next_token(), clock()
            if draft := drafter.draft(tokens, following, count):
                accepted = sampler.verify(draft)
                counts.drafted, counts.accepted = counts.drafted + count, counts.accepted + accepted
                yield [following, *draft[:accepted]]
                pace.note_draft(count, accepted, clock() - started)
                plain_since, guess = None, []
                continue
        # A plain step returns while the GPU still works on it, so it is timed from one to the next.
        token, now = sampler.append_next(), clock()
        pace.note_plain(None if plain_since is None else now - plain_since)
        if guess:
            pace.note_guesses(1, guess == [token])
        plain_since, guess = now, drafter.draft(tokens, token, 1) if is_likely and pace.is_lookup else []
        yield [token]
