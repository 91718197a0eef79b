"""One line of the monitor each: a rate with its history, or a quantity against its limit."""

from collections.abc import Sequence

from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.widgets import Label, ProgressBar, Sparkline

from redkiln.app.common.display import rate


class _Meter(Horizontal):
    DEFAULT_CSS = """
    _Meter { height: 1; }
    _Meter .name { width: 9; color: $text-muted; }
    _Meter .figure { width: 16; text-style: bold; }
    _Meter .aside { width: 22; padding-left: 2; color: $text-muted; }
    _Meter Sparkline, _Meter ProgressBar, _Meter Bar { width: 1fr; }
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        self._labels = Label(name, classes="name"), Label(classes="figure"), Label(classes="aside")

    def _write(self, figure: str, aside: str) -> None:
        self._labels[1].update(figure)
        self._labels[2].update(aside)


class RateMeter(_Meter):
    DEFAULT_CSS = """
    RateMeter { height: 2; }
    RateMeter:first-child { margin-bottom: 1; }
    RateMeter Label { margin-top: 1; }
    RateMeter Sparkline { height: 2; }
    """

    def compose(self) -> ComposeResult:
        yield from (*self._labels[:2], Sparkline(), self._labels[2])

    def show(self, latest: float | None, history: Sequence[float]) -> None:
        self._write(
            f"{rate(latest)} tok/s", f"{rate(min(history))} to {rate(max(history))}" if len(history) > 1 else ""
        )
        line = self.query_one(Sparkline)
        # A Sparkline scales to its own range, which makes noise look dramatic; the zeros pin it, and set its pace.
        width = max(line.size.width, 2)
        line.data = [0.0] * max(width - len(history), 1) + list(history)[1 - width :]
        line.visible = bool(history)


class UsageMeter(_Meter):
    def compose(self) -> ComposeResult:
        yield from (*self._labels[:2], ProgressBar(1, show_eta=False, show_percentage=False), self._labels[2])

    def show(self, figure: str, used: float | None, limit: float | None, aside: str = "") -> None:
        self._write(figure, aside)
        bar = self.query_one(ProgressBar)
        bar.visible = used is not None and bool(limit)
        bar.update(total=limit or 1, progress=used or 0)
