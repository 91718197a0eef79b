"""How long a draft should be, from the share of drafted tokens that were kept lately and from what steps took."""

import statistics
from collections import deque
from collections.abc import Sequence

_LOOKUP_FADING, _DRAFTER_FADING = 0.9, 0.96
"""A text turns to quoting from one line to the next. A drafter's skill changes slowly."""
_WORTHWHILE = 1.05
_HOPED_COST, _USUAL_COST = 0.1, 0.3
"""Of a drafted token, in plain steps: until it has been timed, and where no clock may decide."""
_SHORTEST_PAUSE, _LONGEST_PAUSE = 4, 128
_DRAFTS_BETWEEN_TIMINGS = 128


class Pace:
    """Takes the length that promises most tokens a second. Where none gains it pauses, each time for twice as long."""

    def __init__(self, lengths: Sequence[int], is_lookup: bool, is_timed: bool = True) -> None:
        """Lookup's guesses are checked against plain steps at no cost. Unless it `is_timed`, it repeats itself."""
        self.is_lookup, self._is_timed = is_lookup, is_timed
        self._samples: dict[int, deque[float]] = {}
        self._costs: dict[int, float] = {}
        self._forget_costs(sorted(lengths))
        self._plain_s: deque[float] = deque(maxlen=9)
        self._kept, self._tried = (0.3 if is_lookup else 1.2), 2.0
        self._pause, self._plain_steps, self._untimed_drafts, self._drafts = _SHORTEST_PAUSE, 0, 0, 0
        self._choose()

    @property
    def acceptance(self) -> float:
        """The chance that a drafted token is kept, if those before it were."""
        return self._kept / self._tried

    @property
    def allows_draft(self) -> bool:
        if self._is_timed and (len(self._plain_s) < 2 or self._untimed_drafts >= _DRAFTS_BETWEEN_TIMINGS):
            return False
        # After a pause one draft is tried, since the text or the machine's load may have changed.
        return self._gains or (self._plain_steps >= self._pause and (not self.is_lookup or self.acceptance > 0.5))

    @property
    def length(self) -> int:
        return self._best

    def begin_reply(self) -> None:
        """Plain steps are timed again, since they slow down with the context. Costs are counted in them, and stay."""
        self._plain_s.clear()

    def note_plain(self, seconds: float | None) -> None:
        self._plain_steps += 1
        if seconds:
            self._plain_s.append(seconds)
            self._untimed_drafts = 0

    def note_guesses(self, drafted: int, accepted: int) -> None:
        fading = _LOOKUP_FADING if self.is_lookup else _DRAFTER_FADING
        self._kept = fading * self._kept + accepted
        self._tried = fading * self._tried + min(accepted + 1, drafted)
        self._choose()

    def note_draft(self, drafted: int, accepted: int, seconds: float) -> None:
        cost = self._costs[drafted]
        if self._is_timed:
            self._samples[drafted].append(cost := seconds / statistics.median(self._plain_s))
            self._costs[drafted] = statistics.median_low(self._samples[drafted])
        if 1 + accepted > cost:  # it paid, so the next need not wait
            self._pause = self._plain_steps = _SHORTEST_PAUSE
        else:
            self._pause, self._plain_steps = min(self._pause * (1 if self._gains else 2), _LONGEST_PAUSE), 0
        self._untimed_drafts, self._drafts = self._untimed_drafts + 1, self._drafts + 1
        if self._drafts % _DRAFTS_BETWEEN_TIMINGS == 0:  # a length may have been timed under a passing load
            self._forget_costs([length for length in self._costs if length != drafted])
        self.note_guesses(drafted, accepted)

    def _forget_costs(self, lengths: list[int]) -> None:
        for length in lengths:
            self._costs[length] = 1 + length * (_HOPED_COST if self._is_timed else _USUAL_COST)
            self._samples[length] = deque([self._costs[length]], maxlen=5)

    def _choose(self) -> None:
        chance = self.acceptance
        gains = {length: sum(chance**kept for kept in range(length + 1)) / cost for length, cost in self._costs.items()}
        self._best = max(gains, key=gains.__getitem__)
        self._gains = gains[self._best] > _WORTHWHILE
