"""What the engine, the installer and the app have reported, followed as it grows."""

from collections.abc import Sequence
from typing import ClassVar

from rich.cells import chop_cells
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.screen import Screen
from textual.widgets import Input, Log, Static

from redkiln.app.common.display import printable
from redkiln.app.common.log_tail import LogTail
from redkiln.app.tui.widgets.footer import FittedFooter
from redkiln.engine.common.errors import from_os_error
from redkiln.engine.common.paths import worker_log

_FOLLOW_S = 0.5
_MOST_LINES = 5000
_LEAST_WIDTH = 20
_SOURCES = {"Engine": "worker.log", "Setup": "setup.log", "Notices": None}


class LogScreen(Screen[None]):
    DEFAULT_CSS = """
    LogScreen #sources { padding: 0 1; }
    LogScreen #where { padding: 0 1; color: $text-muted; }
    LogScreen Log { height: 1fr; padding-left: 1; background: $surface; overflow: hidden scroll; }
    LogScreen Input { display: none; }
    """
    AUTO_FOCUS = "Log"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("n", "next_source", "Next log", id="log_next", tooltip="Show the engine's log, setup's, or notices"),
        Binding("slash", "filter", "Filter", priority=True, id="log_filter", tooltip="Show only lines with some text"),
        Binding("c", "copy", "Copy", id="log_copy", tooltip="Copy the lines that are shown"),
        Binding("escape", "back", "Back", id="back", tooltip="Go back"),
    ]

    def __init__(self, notices: Sequence[str]) -> None:
        super().__init__()
        self._notices = notices
        self._source = next(iter(_SOURCES))
        self._tail: LogTail | None = None
        self._text = ""
        self._view, self._filter = Log(), Input(placeholder="Show only lines with…", compact=True)
        self._sources, self._where = Static(id="sources"), Static(id="where", markup=False)

    def compose(self) -> ComposeResult:
        yield from (self._sources, self._where, self._view, self._filter, FittedFooter())

    def on_mount(self) -> None:
        self.call_after_refresh(self._open)
        self.set_interval(_FOLLOW_S, self._follow)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action not in ("next_source", "filter", "copy") or not self._filter.has_focus

    def action_next_source(self) -> None:
        names = list(_SOURCES)
        self._source = names[(names.index(self._source) + 1) % len(names)]
        self._open()

    def action_filter(self) -> None:
        self._filter.display = True
        self.set_focus(self._filter)  # at once, so that quick typing is not taken for commands

    def action_copy(self) -> None:
        lines = self._lines()
        self.app.copy_to_clipboard("\n".join(lines))
        self.notify(f"Sent {len(lines):,} lines to the clipboard.")

    def action_back(self) -> None:
        if self._filter.display:
            self._filter.value, self._filter.display = "", False
            self._view.focus()
        else:
            self.dismiss()

    def on_resize(self) -> None:
        self.call_after_refresh(self._redraw, to_end=True)

    def on_input_changed(self) -> None:
        self._redraw(to_end=True)

    def on_input_submitted(self) -> None:
        self._view.focus()

    def _open(self) -> None:
        name = _SOURCES[self._source]
        self._tail, self._text = LogTail(worker_log().with_name(name)) if name else None, ""
        titles = (
            (f" {one} ", "bold reverse $primary" if one == self._source else "$foreground-muted") for one in _SOURCES
        )
        self._sources.update(Content.assemble(("Log  ", "bold $primary"), *titles))
        self._where.update(printable(str(self._tail.path)) if self._tail else "Shown since the app started")
        self._read()
        self._redraw(to_end=True)

    def _follow(self) -> None:
        before = self._text
        self._read()
        if self._text != before:
            self._redraw(to_end=self._view.is_vertical_scroll_end)

    def _read(self) -> None:
        try:
            text = self._text + self._tail.more() if self._tail else "\n".join(self._notices)
        except OSError as error:
            text = str(from_os_error(error))
        self._text = "\n".join(text.split("\n")[-_MOST_LINES:])

    def _lines(self) -> list[str]:
        wanted = self._filter.value.casefold()
        return [line for line in printable(self._text).splitlines() if wanted in line.casefold()]

    def _redraw(self, to_end: bool) -> None:
        place = self._view.scroll_offset
        lines = self._lines() or ["No line has that text." if self._text else "Nothing has been reported yet."]
        width = max(self._view.scrollable_content_region.width, _LEAST_WIDTH)
        rows = [row for line in lines for row in chop_cells(line.expandtabs(), width) or [""]]
        self._view.clear().write_lines(rows, scroll_end=to_end)
        if not to_end:
            self._view.scroll_to(*place, animate=False, immediate=True)
