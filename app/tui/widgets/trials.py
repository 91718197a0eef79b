"""A tune's trials, a row each: the figures, and under them the reason."""

from collections.abc import Iterable

from textual.app import ComposeResult
from textual.containers import HorizontalGroup, VerticalGroup, VerticalScroll
from textual.widgets import Static

from redkiln.app.common.display import printable
from redkiln.app.profiles.trial import Trial
from redkiln.app.tuner.wording import COLUMNS, trial_cells, trial_remark
from redkiln.presets.knob import Knob

_HEADINGS = tuple(f"{name} tok/s" if name in ("Off", "On") else name for name in COLUMNS)
_TONES = {"won": "good", "adopted": "good", "running": "busy", "degraded": "bad", "failed": "bad", "void": "doubt"}


class Columns(HorizontalGroup):
    DEFAULT_CSS = """
    Columns Static { text-wrap: nowrap; text-overflow: ellipsis; }
    Columns .knob { width: 1fr; max-width: 34; }
    Columns .rate { width: 9; display: none; }
    Columns .off, Columns .on { width: 11; text-align: right; }
    Columns .gain { width: 8; text-align: right; }
    Columns .accuracy { width: 12; padding-left: 2; }
    Columns .verdict { width: 13; padding-left: 1; }
    """

    def __init__(self, texts: Iterable[str] = _HEADINGS, classes: str = "") -> None:
        super().__init__(classes=classes)
        self._cells = [
            Static(text, markup=False, classes=name.lower()) for name, text in zip(COLUMNS, texts, strict=True)
        ]

    def compose(self) -> ComposeResult:
        yield from self._cells

    def show(self, texts: Iterable[str]) -> None:
        for cell, text in zip(self._cells, texts, strict=True):
            cell.update(text)


class TrialRow(VerticalGroup):
    DEFAULT_CSS = """
    TrialRow .reason { padding-left: 2; color: $text-muted; }
    TrialRow.good .verdict, TrialRow.good .gain { color: $text-success; text-style: bold; }
    TrialRow.busy .verdict, TrialRow.busy .knob { color: $text-accent; }
    TrialRow.bad .verdict { color: $text-error; }
    TrialRow.doubt .verdict { color: $text-warning; }
    """

    def __init__(self, trial: Trial, knobs: list[Knob]) -> None:
        super().__init__()
        self._knobs = knobs
        self._columns, self._reason = Columns(), Static(markup=False, classes="reason")
        self.show(trial)

    def compose(self) -> ComposeResult:
        yield from (self._columns, self._reason)

    def show(self, trial: Trial) -> None:
        self._columns.show(map(printable, trial_cells(trial)))
        self._reason.update(printable(remark := trial_remark(trial, self._knobs)))
        self._reason.display = bool(remark)
        self.set_classes(_TONES.get(trial.verdict, ""))


class Trials(VerticalScroll):
    DEFAULT_CSS = "Trials { height: 1fr; scrollbar-size-vertical: 1; scrollbar-gutter: stable; }"

    def __init__(self) -> None:
        super().__init__()
        self._rows: dict[str, TrialRow] = {}

    async def reset(self, trials: Iterable[Trial], knobs: list[Knob]) -> None:
        await self.remove_children()
        self._rows = {trial.label: TrialRow(trial, knobs) for trial in trials}
        await self.mount_all(self._rows.values())

    def show(self, trial: Trial) -> None:
        if row := self._rows.get(trial.label):
            is_starting = trial.verdict == "running" and not row.has_class("busy")
            row.show(trial)
            if is_starting:
                self.call_after_refresh(row.scroll_visible, animate=False)
