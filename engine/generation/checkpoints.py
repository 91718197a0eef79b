"""Copies of a recurrent state or a sliding window. Neither can give back what it has read, so a rewind needs one."""

from redkiln.engine.api.backend import Snapshot


class Checkpoints:
    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self._states: dict[int, Snapshot] = {}
        """By the number of tokens, in order."""

    def __contains__(self, length: int) -> bool:
        return length in self._states

    @property
    def nbytes(self) -> int:
        return sum(state.nbytes for state in self._states.values())

    def copy(self) -> "Checkpoints":
        other = Checkpoints(self.budget_bytes)
        other._states = dict(self._states)
        return other

    def make_room(self, size: int) -> bool:
        """Drop those that are cheapest to rebuild from the one before. False if one alone would pass the budget."""
        while self._states and self.nbytes + size > self.budget_bytes:
            lengths = list(self._states)
            gaps = {length: length - before for before, length in zip([0, *lengths], lengths, strict=False)}
            del self._states[min(lengths[:-1] or lengths, key=gaps.__getitem__)]
        return size <= self.budget_bytes

    def add(self, length: int, state: Snapshot) -> None:
        self._states[length] = state

    def latest(self, length: int) -> tuple[int, Snapshot | None]:
        """The last at or before `length`, or 0 and None."""
        return next(((kept, state) for kept, state in reversed(self._states.items()) if kept <= length), (0, None))

    def forget_after(self, length: int) -> None:
        self._states = {kept: state for kept, state in self._states.items() if kept <= length}
