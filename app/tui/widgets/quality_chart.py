"""Quants as points: the higher the more accurate, and the further right the faster."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len
from textual.content import Content
from textual.widgets import Static

from redkiln.app.common.display import printable, rate

_AXIS_WIDTH, _LONGEST_LABEL = 6, 16


class Point(NamedTuple):
    label: str
    decode_tps: float
    top1: float
    is_current: bool = False


class QualityChart(Static):
    def __init__(self) -> None:
        super().__init__()
        self._points: Sequence[Point] = ()

    def show(self, points: Sequence[Point]) -> None:
        self._points = points
        self.on_resize()

    def on_resize(self) -> None:
        width, height = self.size.width - _AXIS_WIDTH, self.size.height - 2
        if not self._points or width < 3 * _LONGEST_LABEL or height < 2:
            self.update("")
            return
        fastest = max(point.decode_tps for point in self._points)
        lowest = min(0.95, *(point.top1 // 0.05 * 0.05 for point in self._points))
        span = width - _LONGEST_LABEL - 3
        lines: list[dict[int, Content]] = [{} for _ in range(height)]
        for point in sorted(self._points, key=lambda point: -point.top1):
            mark = Content.styled(
                f"● {printable(point.label)[:_LONGEST_LABEL]}", "bold $text-accent" if point.is_current else "$text"
            )
            x, y = round(span * point.decode_tps / fastest), round((height - 1) * (1 - point.top1) / (1 - lowest))
            # Where two would overlap, the less accurate takes the nearest free line.
            by_distance = sorted(range(height), key=lambda line: (abs(line - y), -line))
            if (free := next((line for line in by_distance if _has_room(lines[line], x, mark)), None)) is not None:
                lines[free][x] = mark
        scale = {0: "100%", height - 1: f"{lowest:.0%}"}
        drawn = [_line(f"{scale.get(y, ''):>{_AXIS_WIDTH - 2}} │", marks) for y, marks in enumerate(lines)]
        title = "↑ same next token    → decode, tok/s".center(span - 1)
        axis = f"{'└':>{_AXIS_WIDTH}}{'─' * span}┴\n{'0':>{_AXIS_WIDTH}}{title}{rate(fastest)}"
        self.update(Content("\n").join([*drawn, Content.styled(axis, "$text-muted")]))


def _has_room(marks: dict[int, Content], x: int, mark: Content) -> bool:
    return all(x > at + other.cell_length or at > x + mark.cell_length for at, other in marks.items())


def _line(axis: str, marks: dict[int, Content]) -> Content:
    line = Content.styled(axis, "$text-muted")
    for x, mark in sorted(marks.items()):
        line += " " * (cell_len(axis) + x - line.cell_length)
        line += mark
    return line
