"""From a token's index to its position. With M-RoPE an image's tokens share positions, so the two part ways."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Positions:
    shifts: tuple[tuple[int, int], ...] = ()
    """From each of these indexes on, positions lag by so much."""

    def of(self, index: int) -> int:
        for start, lag in reversed(self.shifts):
            if start <= index:
                return index - lag
        return index

    def going_on_at(self, index: int, position: int) -> "Positions":
        return self if self.of(index) == position else Positions((*self.shifts, (index, index - position)))

    def cut_to(self, length: int) -> "Positions":
        return Positions(tuple(shift for shift in self.shifts if shift[0] <= length))
