"""The rates rows: measure one, look back, copy, save and compare."""

import asyncio
import threading
from collections.abc import Iterable
from itertools import cycle
from pathlib import Path
from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.content import Content
from textual.screen import Screen
from textual.widgets import Static

from redkiln.app.common.display import duration, printable
from redkiln.app.rates.borrowing import read_checked, same_setup
from redkiln.app.rates.caption import device_title, engine_title, model_title
from redkiln.app.rates.compare import compare, describe_comparison
from redkiln.app.rates.export import copy_to_clipboard, exported, save_all
from redkiln.app.rates.record import Record, saved_records
from redkiln.app.rates.sweep import DEFAULT_BUDGET_S, Sweep, SweepPlan, SweepRequest, Swept
from redkiln.app.session.session import Session
from redkiln.app.tui.common.background import in_batches
from redkiln.app.tui.keys.advice import with_app_keys
from redkiln.app.tui.keys.bindings import key_for, with_keys
from redkiln.app.tui.widgets.activity import Activity
from redkiln.app.tui.widgets.footer import FittedFooter
from redkiln.app.tui.widgets.rate_chart import RateChart
from redkiln.app.tui.widgets.table import Column, Row, TextTable
from redkiln.engine.api.events import Event, Progress
from redkiln.engine.common.errors import RedkilnError, Stopped, from_os_error

_NO_ROW = "There is no rates row yet. Press {rates_bench} to measure one."
_FIRST_ROW = "Measuring your first row. It shows here as it fills."
_ABOUT = """\
A row says how fast this PC reads a prompt (prefill) and writes a reply (decode), at several prompt lengths. \
It names the card, the model and the settings, and holds no user name or path. You see it here before you \
share it."""
_COLUMNS = (Column(""),) * 5
_TIERS = (None, ["1K"], ["1K", "4K"])
_MARKED = "Marked as A. Move to another row to compare; {rates_mark} here clears the mark."
_SENT = "Sent the Markdown to the terminal's clipboard. If it does not paste, press {rates_save} to save it."
_DONE = "Done. {rates_copy} copies the row, and {rates_save} saves it with its card."


class RatesScreen(Screen[None]):
    DEFAULT_CSS = """
    RatesScreen TextTable {
        height: auto; max-height: 30%; border: round $panel-lighten-2; border-title-color: $primary;
    }
    RatesScreen > RateChart { padding: 0 2; }
    RatesScreen VerticalScroll {
        height: 1fr; padding: 0 1; border: round $panel-lighten-2; border-title-color: $primary;
        scrollbar-size-vertical: 1;
    }
    RatesScreen TextTable:focus, RatesScreen VerticalScroll:focus { border: round $primary; }
    RatesScreen > Static { padding: 0 1; }
    RatesScreen #news.bad { color: $text-error; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("b", "bench", "Measure", id="rates_bench", tooltip="Measure a new rates row for this model"),
        Binding("c", "copy", "Copy", id="rates_copy", tooltip="Copy this row as Markdown"),
        Binding("s", "save", "Save", id="rates_save", tooltip="Save this row as Markdown, CSV, JSON and a card"),
        Binding("escape", "cancel", "Cancel", id="rates_cancel", tooltip="Stop measuring, and keep what is done"),
        Binding("escape", "dismiss", "Back", id="back", tooltip="Go back"),
        Binding("m", "mark", "Compare", id="rates_mark", tooltip="Mark this row, to compare the others with it"),
        Binding("t", "next_tiers", "Lengths", show=False, id="rates_tiers", tooltip="Choose the prompt lengths"),
        Binding("a", "extend", "Add lengths", id="rates_extend", tooltip="Measure longer prompts for this row"),
    ]

    def __init__(self, session: Session, measure_now: bool = False) -> None:
        """`session` is the chat's, which must let go of the model while another worker holds it."""
        super().__init__()
        self._session, self._measure_now = session, measure_now
        self._records: list[tuple[Path, Record]] = []
        self._marked: tuple[Path, Record] | None = None
        self._stop: threading.Event | None = None
        self._history, self._chart, self._activity = TextTable(_COLUMNS, name_column=2), RateChart(), Activity()
        self._text, self._news = Static(markup=False), Static(id="news", markup=False)
        self._pane, self._options = VerticalScroll(self._text), Static()
        self._tier_choices = cycle(_TIERS)
        self._tiers: list[str] | None = None

    def compose(self) -> ComposeResult:
        yield from (self._options, self._history, self._chart, self._pane, self._news, self._activity)
        yield FittedFooter()

    def on_mount(self) -> None:
        self._history.border_title = "Your rows"
        self.action_next_tiers()
        self._tell("")
        self._list_records()
        if self._measure_now:
            self.action_bench()

    def on_unmount(self) -> None:
        self.action_cancel()

    @property
    def _selected(self) -> tuple[Path, Record] | None:
        return self._records[self._history.cursor_row] if self._history.current else None

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        is_busy, has_record = bool(self._stop), bool(self._records)
        allowed = {
            "cancel": is_busy,
            "dismiss": not is_busy,
            "bench": not is_busy,
            "next_tiers": not is_busy,
            "extend": has_record and not is_busy,
        }
        return (allowed | {"copy": has_record, "save": has_record, "mark": len(self._records) > 1}).get(action, True)

    def on_data_table_row_highlighted(self) -> None:
        self._show_selected()

    def action_bench(self) -> None:
        self._sweep(SweepRequest(self._tiers))

    def action_next_tiers(self) -> None:
        self._tiers = next(self._tier_choices)
        tiers = ", ".join(self._tiers) if self._tiers else f"all that fit in {duration(DEFAULT_BUDGET_S)}"
        option = f"   [{key_for(self, 'rates_tiers')}] prompt lengths: {tiers}"
        self._options.update(Content.assemble(("Rates", "bold $primary"), (option, "$foreground-muted")))

    def action_extend(self) -> None:
        self._sweep(SweepRequest(self._tiers, extends=self._selected))

    def action_cancel(self) -> None:
        if self._stop:
            self._stop.set()

    def action_mark(self) -> None:
        self._marked = None if self._marked == self._selected else self._selected
        self._tell(with_keys(self, _MARKED) if self._marked else "")
        self._show_records(self._selected and self._selected[0])

    async def action_copy(self) -> None:
        assert self._selected
        text = exported([self._selected[1]], "markdown")
        self.app.copy_to_clipboard(text)
        try:
            await asyncio.to_thread(copy_to_clipboard, text)
            self._tell("Copied the Markdown.")
        except RedkilnError:  # a terminal does not say whether it took the text
            self._tell(with_keys(self, _SENT))

    def action_save(self) -> None:
        assert self._selected
        try:
            self._tell(f"Saved {save_all(*self._selected)}.md, .csv, .json and .svg")
        except (OSError, RedkilnError) as error:
            self._tell(str(from_os_error(error) if isinstance(error, OSError) else error), is_bad=True)

    @work
    async def _sweep(self, request: SweepRequest) -> None:
        session, self._stop = self._session, threading.Event()
        assert session.model
        session.close()
        self._show_selected()
        self.refresh_bindings()
        try:
            overrides = (same_setup(read_checked(request.extends[0])) if request.extends else {}) | session.command_line
            await self._follow(Sweep(session.model, overrides, request, session.start).run(self._stop))
        except (OSError, Stopped, RedkilnError) as error:
            self._tell(str(error) or "Cancelled.", is_bad=not isinstance(error, Stopped))
        self._stop = None
        self._activity.show(None)
        if not self._records:
            self._show_selected()
        self.refresh_bindings()

    async def _follow(self, events: Iterable[Event]) -> None:
        failures, ending = [], "No run was finished."
        async for batch in in_batches(events):
            for event in batch:
                if isinstance(event, Progress):
                    self._activity.show(Progress("Stopping") if self._stop and self._stop.is_set() else event)
                elif isinstance(event, SweepPlan) and event.tiers:
                    plan = f"Measuring {', '.join(event.tiers)}: about {duration(event.estimate_s)}."
                    self._tell(f"{plan} {key_for(self, 'rates_cancel')} keeps the runs that are done.")
                elif isinstance(event, SweepPlan):
                    ending = "No prompt length is left that fits the context."
                elif isinstance(event, Swept) and event.news:
                    failures += [event.news] * event.is_failure
                    ending = ending if event.is_failure else with_keys(self, _DONE)
                    self._list_records(Path(event.path) if event.path else None)
        assert isinstance(event, Swept)
        self._list_records(Path(event.path) if event.path else None)
        if event.unsaved_because:  # the list reads the disk, so this row is shown from memory
            self._records.insert(0, (Path(event.path or "unsaved"), event.record))
            self._show_records(None)
            failures.append(f"The row was not saved. {event.unsaved_because}")
            ending = with_keys(self, "Press {rates_copy} to copy it.")
        self._tell("\n".join([*failures, ending]), is_bad=bool(failures))

    def _list_records(self, chosen: Path | None = None) -> None:
        self._records, problems = saved_records()
        if problems:
            self._tell(str(problems[0]), is_bad=True)
        self._show_records(chosen)

    def _show_records(self, chosen: Path | None) -> None:
        marked, titles = self._marked and self._marked[0], (model_title, engine_title, device_title)
        rows = [
            Row(str(path), ("A" * (path == marked), one.created or "", *(title(one) for title in titles)))
            for path, one in self._records
        ]
        self._history.show(rows)
        self._history.display = bool(rows)
        if rows:
            paths = [path for path, _ in self._records]
            self._history.move_cursor(row=paths.index(chosen) if chosen in paths else 0)
            self._history.focus()
        self._show_selected()
        self.refresh_bindings()

    def _show_selected(self) -> None:
        selected, marked = self._selected, self._marked
        self._chart.show(selected and selected[1])
        if selected and marked and selected[0] != marked[0]:
            title, text = "A, against this row as B", describe_comparison(compare(marked[1], selected[1]), ("A", "B"))
        elif selected:
            title, text = with_keys(self, "What {rates_copy} copies"), exported([selected[1]], "markdown")
        else:
            title, text = "Your rows", f"{_FIRST_ROW if self._stop else with_keys(self, _NO_ROW)}\n\n{_ABOUT}"
        self._pane.border_title = Content(title)
        self._text.update(text)

    def _tell(self, text: str, is_bad: bool = False) -> None:
        self._news.update(printable(with_app_keys(self, text)))
        self._news.set_class(is_bad, "bad").display = bool(text)
