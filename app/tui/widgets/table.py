"""Tables to choose a row from. Every cell is plain text, never markup."""

from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple, get_args

from rich.cells import cell_len, set_cell_size
from rich.style import Style
from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Vertical, VerticalScroll
from textual.content import Content
from textual.coordinate import Coordinate
from textual.widgets import DataTable, Static

from redkiln.app.common.display import printable
from redkiln.app.tui.keys.advice import with_app_keys

Tone = Literal["", "success", "warning", "error", "muted"]
_PADDING, _SCROLLBAR = 2, 1
_NAME_WIDTH, _LEAST_NAME_WIDTH = 30, 20


class Column(NamedTuple):
    title: str
    is_number: bool = False
    is_toned: bool = False
    is_spare: bool = False
    """Left out where it would cut the names short."""


class Row(NamedTuple):
    key: str
    cells: tuple[str, ...]
    details: tuple[str, ...] = ()
    tone: Tone = ""


def _shortened(text: str, width: int) -> str:
    """Without its middle: a name's end, with its quant, tells most."""
    if cell_len(text) <= width:
        return text
    return f"{set_cell_size(text, (width - 1) // 2)}…{set_cell_size(text[::-1], width // 2)[::-1]}"


class TextTable(DataTable[Text]):
    """Its columns fit its width. One of them holds names, and takes what the others leave."""

    COMPONENT_CLASSES: ClassVar[set[str]] = {f"tone-{tone}" for tone in get_args(Tone) if tone}
    DEFAULT_CSS = """
    TextTable, TextTable:focus { background: $background; background-tint: 0%; overflow-x: hidden; }
    TextTable > .datatable--header, TextTable:focus > .datatable--header, TextTable:ansi > .datatable--header {
        color: $text-muted; background: $background; background-tint: 0%;
    }
    TextTable > .tone-success { color: $text-success; }
    TextTable > .tone-warning { color: $text-warning; }
    TextTable > .tone-error { color: $text-error; }
    TextTable > .tone-muted { text-style: dim; }
    """

    def __init__(self, columns: Sequence[Column], name_column: int = 0) -> None:
        super().__init__(cursor_type="row", show_header=False)
        self._layout_columns, self._name_column = columns, name_column
        self.shown: list[Row] = []
        self._widths: dict[int, int] = {}
        self._tones: dict[str, Style] = {}
        self._drawn: list[Row] = []

    @property
    def current(self) -> Row | None:
        return self.shown[self.cursor_row] if 0 <= self.cursor_row < len(self.shown) else None

    def show(self, rows: Sequence[Row]) -> None:
        """The cursor stays on its row."""
        if list(rows) != self.shown:
            before, place, keys = self.current, self.cursor_row, [row.key for row in rows]
            self.shown = list(rows)
            self._draw()
            self.move_cursor(row=keys.index(before.key) if before and before.key in keys else place, scroll=False)

    def move_to(self, key: str) -> None:
        self.move_cursor(row=[row.key for row in self.shown].index(key))

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda _: self.app.call_after_refresh(self._draw))

    def on_resize(self) -> None:
        self._draw()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Left and Right are for the screen."""
        return action not in ("cursor_left", "cursor_right")

    def action_scroll_home(self) -> None:
        self.action_scroll_top()

    def action_scroll_end(self) -> None:
        self.action_scroll_bottom()

    def _draw(self) -> None:
        if not self.is_attached:
            return
        rows = [row._replace(cells=tuple(" ".join(printable(one).split()) for one in row.cells)) for row in self.shown]
        widths = self._fitted_widths(rows)
        tones = {name: self.get_component_rich_style(name, partial=True) for name in TextTable.COMPONENT_CLASSES}
        is_same_shape = (widths, tones, len(rows)) == (self._widths, self._tones, len(self._drawn))
        before, self._drawn, self._widths, self._tones = self._drawn, rows, widths, tones
        if is_same_shape:
            for at in (at for at, row in enumerate(rows) if row != before[at]):
                for column, cell in enumerate(self._cells(rows[at])):
                    self.update_cell_at(Coordinate(at, column), cell)
            return
        cursor, scrolled = self.cursor_row, self.scroll_y
        self.clear(columns=True)
        self.show_header = bool(rows) and any(column.title for column in self._layout_columns)
        titles = Row("", tuple(column.title for column in self._layout_columns))
        for title, width in zip(self._cells(titles), widths.values(), strict=True):
            self.add_column(title, width=width)
        self.add_rows(map(self._cells, rows))
        self.move_cursor(row=cursor)
        self.scroll_to(y=scrolled, animate=False, immediate=True)

    def _fitted_widths(self, rows: Sequence[Row]) -> dict[int, int]:
        """By column, for those that are shown."""
        columns = list(enumerate(self._layout_columns))
        widths = {at: max(map(cell_len, (one.title, *(row.cells[at] for row in rows)))) for at, one in columns}
        name = widths[self._name_column]
        room = (self.size.width or self.app.size.width) - _SCROLLBAR
        left = room + name - sum(width + _PADDING for width in widths.values())
        for at, column in reversed(columns):
            if column.is_spare and left < min(name, _NAME_WIDTH):
                left += widths.pop(at) + _PADDING
        return widths | {self._name_column: min(name, max(left, _LEAST_NAME_WIDTH))}

    def _cells(self, row: Row) -> list[Text]:
        cells = []
        for at, width in self._widths.items():
            column = self._layout_columns[at]
            is_toned = row.tone == "muted" or (row.tone and column.is_toned)
            cell = Text(_shortened(row.cells[at], width), justify="right" if column.is_number else "left", end="")
            cell.stylize(self._tones[f"tone-{row.tone}"] if is_toned else "")
            cells.append(cell)
        return cells


class TableWithDetails(Vertical):
    """A message above the table, and the current row's details under it."""

    DEFAULT_CSS = """
    TableWithDetails > TextTable { max-height: 65%; }
    TableWithDetails > .message { padding: 1 1 0 1; height: auto; color: $text-muted; }
    TableWithDetails > .message.problem { color: $text-error; }
    TableWithDetails > VerticalScroll { height: 1fr; padding: 0 1; border-top: solid $panel; }
    """

    def __init__(self, columns: Sequence[Column]) -> None:
        super().__init__()
        self.table = TextTable(columns)
        self._message, self._details = Static(classes="message", markup=False), Static()
        self._pane = VerticalScroll(self._details)
        self._message.display = self._pane.display = False

    def compose(self) -> ComposeResult:
        yield from (self._message, self.table, self._pane)

    @property
    def current(self) -> str | None:
        return row.key if (row := self.table.current) else None

    def show(self, rows: Sequence[Row]) -> None:
        if list(rows) != self.table.shown:
            self.table.show(rows)
            self.on_data_table_row_highlighted()

    def say(self, text: str, is_problem: bool = False) -> None:
        self._message.display = bool(text)
        self._message.set_class(is_problem, "problem").update(printable(with_app_keys(self, text)))

    def on_data_table_row_highlighted(self) -> None:
        row = self.table.current
        lines = (with_app_keys(self, line) for line in (row.details if row else ()) if line)
        first, *rest = [Content(printable(line)) for line in lines] or [Content()]
        self._details.update(Content("\n").join([first.stylize("bold"), *rest]))
        self._pane.display = bool(row)
        self.refresh_bindings()
