"""Which quant to take: all of a model's files on this PC, measured here, with quality against speed."""

import threading
from functools import partial
from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import Static

from redkiln.app.common.display import printable
from redkiln.app.library.fit.quant_families import as_model
from redkiln.app.library.local.inventory import Entry
from redkiln.app.tui.common.background import in_batches, on_thread
from redkiln.app.tui.keys.advice import with_app_keys
from redkiln.app.tui.widgets.activity import Activity
from redkiln.app.tui.widgets.footer import FittedFooter
from redkiln.app.tui.widgets.quality_chart import Point, QualityChart
from redkiln.app.tui.widgets.table import Column, Row, TableWithDetails, Tone
from redkiln.app.tuner import quant_wording as wording
from redkiln.app.tuner.quant_grade import QuantGrade, QuantGrader, described
from redkiln.engine.api.events import Progress
from redkiln.engine.common.errors import RedkilnError, Stopped
from redkiln.engine.runtimes.race import WorkerStarter
from redkiln.engine.settings import Overrides

_COLUMNS = tuple(
    Column(title, title not in ("Quant", "Loss"), title == "Loss", title in ("Answers", "Prefill"))
    for title in wording.COLUMNS
)
_TONES: dict[str, Tone] = {
    "none": "success",
    "negligible": "success",
    "clear": "warning",
    "large": "error",
    "failed": "error",
}


class CompareScreen(Screen[str | None]):
    """Dismissed with the MODEL to use, or with None, once no file is loaded any more."""

    DEFAULT_CSS = """
    CompareScreen > Static { padding: 0 1; }
    CompareScreen #title { color: $primary; text-style: bold; }
    CompareScreen QualityChart { height: 33%; }
    CompareScreen #news.bad { color: $text-error; }
    """
    AUTO_FOCUS = "TextTable"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "choose", "Chat", priority=True, id="compare_choose", tooltip="Chat with this quant"),
        Binding("escape", "cancel", "Cancel", id="compare_cancel", tooltip="Stop measuring, and keep what is done"),
        Binding("escape", "dismiss", "Back", id="back", tooltip="Go back"),
    ]

    def __init__(self, entries: list[Entry], overrides: Overrides, start: WorkerStarter) -> None:
        """The others are compared with the first of `entries`."""
        super().__init__()
        self._entries, self._overrides, self._start = entries, overrides, start
        self._rows: dict[str, QuantGrade] = {}
        self._stop: threading.Event | None = threading.Event()
        self._list, self._chart, self._activity = TableWithDetails(_COLUMNS), QualityChart(), Activity()
        self._news = Static(id="news", markup=False)

    def compose(self) -> ComposeResult:
        title = printable(f"Quants compared with {self._entries[0].title}")
        yield from (Static(title, id="title", markup=False), self._chart, self._list, self._news, self._activity)
        yield FittedFooter()

    def on_mount(self) -> None:
        self._tell("Each file is loaded, timed and graded in turn.")
        self._measure()

    def on_unmount(self) -> None:
        self.action_cancel()

    def on_data_table_row_highlighted(self) -> None:
        measured = (one for one in self._rows.values() if one.decode_tps)
        self._chart.show(
            [Point(one.quant, one.decode_tps or 0, one.top1 or 1, one.path == self._list.current) for one in measured]
        )

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        is_busy = bool(self._stop)
        return {"cancel": is_busy, "dismiss": not is_busy, "choose": bool(self._rows) and not is_busy}.get(action, True)

    def action_cancel(self) -> None:
        if self._stop:
            self._stop.set()

    def action_choose(self) -> None:
        self.dismiss(self._entries[self._list.table.cursor_row].spec)

    @work
    async def _measure(self) -> None:
        better, *others = models = [as_model(entry) for entry in self._entries]
        try:
            self._rows = await on_thread(lambda: {model.path: described(model) for model in models})
            self._redraw()
            grader = await on_thread(partial(QuantGrader, better, self._overrides, self._start, self._stop))
            async for batch in in_batches(grader.run(others)):
                for event in batch:
                    if isinstance(event, QuantGrade):
                        self._rows[event.path] = event
                        self._redraw()
                    elif isinstance(event, Progress):
                        self._activity.show(Progress("Stopping") if self._stop and self._stop.is_set() else event)
            self._tell(wording.advice(list(self._rows.values())) or "No other quant could be judged.")
        except (Stopped, RedkilnError) as error:
            self._tell(str(error) or "Cancelled.", is_bad=not isinstance(error, Stopped))
        self._stop = None
        self._activity.show(None)
        self.refresh_bindings()

    def _redraw(self) -> None:
        better = next(iter(self._rows.values()))
        self._list.show(
            [
                Row(
                    one.path,
                    wording.quant_cells(one),
                    (one.model, *wording.describe_quant(one, better)),
                    _TONES.get(wording.loss_of(one), ""),
                )
                for one in self._rows.values()
            ]
        )
        self.on_data_table_row_highlighted()

    def _tell(self, text: str, is_bad: bool = False) -> None:
        self._news.update(printable(with_app_keys(self, text)))
        self._news.set_class(is_bad, "bad")
