"""Copies of a recurrent state. It cannot give back what it has read, so a rewind goes to the copy before."""

from typing import Any


class Checkpoints:
    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self._states: dict[int, Any] = {}
        """By the number of tokens, in order. A state has `nbytes`."""

    def __contains__(self, length: int) -> bool:
        return length in self._states

    @property
    def nbytes(self) -> int:
        return sum(state.nbytes for state in self._states.values())

    def make_room(self, size: int) -> bool:
        """Drop those that are cheapest to rebuild from the one before. False if one alone would pass the budget."""
        while self._states and self.nbytes + size > self.budget_bytes:
            lengths = list(self._states)
            gaps = {length: length - before for before, length in zip([0, *lengths], lengths, strict=False)}
            del self._states[min(lengths[:-1] or lengths, key=gaps.__getitem__)]
        return size <= self.budget_bytes

    def add(self, length: int, state: Any) -> None:
        self._states[length] = state

    def rewind(self, length: int) -> tuple[int, Any]:
        """Forget those past `length`, whose tokens are going. Return the last that is left, or 0 and None."""
        self._states = {kept: state for kept, state in self._states.items() if kept <= length}
        return next(reversed(self._states.items()), (0, None))
