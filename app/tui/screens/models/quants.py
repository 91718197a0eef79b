"""A Hub repo's quants, each with how it would run here."""

import threading
from functools import partial
from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import Static

from redkiln.app.common.display import printable
from redkiln.app.library.fit.assess import Machine
from redkiln.app.library.fit.browsing import Quant, browse
from redkiln.app.library.fit.wording import ESTIMATE_NOTE
from redkiln.app.library.local.store import free_bytes
from redkiln.app.tui.common.background import in_batches, on_thread
from redkiln.app.tui.common.downloads import downloads_of
from redkiln.app.tui.keys.advice import with_app_keys
from redkiln.app.tui.screens.models.machine_line import MachineLine
from redkiln.app.tui.screens.models.rows import QUANT_COLUMNS, quant_row
from redkiln.app.tui.screens.question import Question
from redkiln.app.tui.widgets.footer import FittedFooter
from redkiln.app.tui.widgets.table import TableWithDetails
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.units import GIB, size
from redkiln.engine.settings import Overrides


class QuantsScreen(Screen[Quant | None]):
    """Dismissed with the quant to download, or to use if it is here."""

    DEFAULT_CSS = """
    QuantsScreen TableWithDetails { margin-top: 1; }
    QuantsScreen #note { height: 1; padding: 0 1; color: $text-muted; }
    """
    AUTO_FOCUS = "TextTable"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "choose", "Download", priority=True, id="download_quant", tooltip="Download this quant"),
        Binding("enter", "use", "Chat", priority=True, id="use_quant", tooltip="Chat with this quant, which is here"),
        Binding("r", "retry", "Retry", id="retry", tooltip="Ask the Hub again"),
        Binding("escape", "dismiss", "Back", id="back", tooltip="Go back"),
    ]

    def __init__(self, spec: str, overrides: Overrides) -> None:
        """`spec` is `OWNER/NAME`. With `:QUANT`, the cursor starts there."""
        super().__init__()
        self._spec, self._overrides = spec, overrides
        self._quants: dict[str, Quant] = {}
        self._has_failed = False
        self._stop = threading.Event()
        self._heading, self._list = MachineLine(spec.partition(":")[0]), TableWithDetails(QUANT_COLUMNS)

    def compose(self) -> ComposeResult:
        yield from (self._heading, self._list, Static(id="note"), FittedFooter())

    def on_mount(self) -> None:
        self._read()

    def on_unmount(self) -> None:
        self._stop.set()

    def on_data_table_row_selected(self) -> None:
        self.action_choose()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        quant = self._quants.get(self._list.current or "")
        allowed = {
            "choose": bool(quant and not quant.here),
            "use": bool(quant and quant.here),
            "retry": self._has_failed,
        }
        return allowed.get(action, True)

    def action_retry(self) -> None:
        self._read()

    def action_use(self) -> None:
        self.action_choose()

    def action_choose(self) -> None:
        quant = self._quants[self._list.current or ""]
        notes = with_app_keys(self, "\n".join(quant.fit.notes if quant.fit else ()))
        if quant.fit and quant.fit.verdict == "not_chat":
            self.notify(printable(notes), severity="warning", markup=False)
        elif quant.here or not quant.fit or quant.fit.runs or quant.fit.verdict == "unknown":
            self.dismiss(quant)
        else:
            self.app.push_screen(Question(notes, f"Download {size(quant.bytes)} anyway?"), partial(self._take, quant))

    def _take(self, quant: Quant, is_wanted: bool | None) -> None:
        if is_wanted:
            self.dismiss(quant)

    @work(exclusive=True)
    async def _read(self) -> None:
        self._has_failed = False
        self._list.say("Asking the Hub…")
        try:
            machine = await on_thread(partial(Machine, self._overrides))
            self._heading.show(machine)
            note = f"{ESTIMATE_NOTE} Free disk: {await on_thread(free_bytes) / GIB:,.0f} GiB"
            self.query_one("#note", Static).update(note)
            async for batch in in_batches(browse(self._spec, machine, self._stop)):
                if quants := {one.spec: one for one in batch if isinstance(one, Quant)}:
                    before = next((one.spec for one in self._quants.values() if one.is_default), None)
                    has_moved = before is not None and self._list.current != before
                    self._quants |= quants
                    self._list.say("")
                    self._redraw()
                    for quant in (one for one in quants.values() if one.is_default and not has_moved):
                        self._list.table.move_to(quant.spec)
        except RedkilnError as error:
            self._has_failed = True
            self._list.say(f"{error}\n", is_problem=True)
            self._redraw()
        self.refresh_bindings()

    def _redraw(self) -> None:
        downloads = downloads_of(self.app)
        rows = [quant_row(one, downloads.get(one.spec), not self._has_failed) for one in self._quants.values()]
        self._list.show(rows)
