"""A table to choose a row from, with that row's details under it. Every cell is plain text."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from textual.app import ComposeResult
from textual.containers import Vertical, VerticalScroll
from textual.content import Content
from textual.message import Message
from textual.widgets import OptionList, Static
from textual.widgets.option_list import Option

from redkiln.app.common.display import printable

Tone = Literal["", "success", "warning", "error", "muted"]
_GAP = "  "
_MARGINS = 3  # the padding, and a scrollbar
_NAME_WIDTH = 30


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


class Listing(Vertical):
    DEFAULT_CSS = """
    Listing > .heading { height: 1; padding: 0 1; color: $text-muted; text-style: bold; text-wrap: nowrap; }
    Listing > OptionList, Listing > OptionList:focus {
        height: auto; max-height: 65%; padding: 0 1; border: none; background: $background; background-tint: 0%;
        text-wrap: nowrap; text-overflow: ellipsis;
    }
    Listing > .message { padding: 1 1 0 1; height: auto; color: $text-muted; }
    Listing > .message.problem { color: $text-error; }
    Listing > VerticalScroll { height: 1fr; padding: 0 1; border-top: solid $panel; }
    """

    class Moved(Message):
        pass

    class Chosen(Message):
        pass

    def __init__(self, columns: Sequence[Column]) -> None:
        super().__init__()
        self._columns = columns
        self._rows: list[Row] = []
        self._heading, self._message = Static(classes="heading"), Static(classes="message", markup=False)
        self._details = Static(markup=False)
        self._pane = VerticalScroll(self._details)
        self._message.display = self._pane.display = False
        self.options = OptionList()

    def compose(self) -> ComposeResult:
        yield from (self._message, self._heading, self.options, self._pane)

    @property
    def current(self) -> str | None:
        index = self.options.highlighted
        return self._rows[index].key if index is not None and index < len(self._rows) else None

    def show(self, rows: Sequence[Row]) -> None:
        """The cursor stays on its row."""
        before, keys = self._rows, [row.key for row in rows]
        if list(rows) == before:
            return
        wanted, index = self.current, self.options.highlighted or 0
        self._rows = list(rows)
        if keys != [row.key for row in before]:
            self.options.set_options(Option("") for _ in rows)
        if rows:
            self.options.highlighted = keys.index(wanted) if wanted in keys else min(index, len(rows) - 1)
        self._draw()
        self.post_message(self.Moved())

    def move_to(self, key: str) -> None:
        self.options.highlighted = [row.key for row in self._rows].index(key)

    def say(self, text: str, is_problem: bool = False) -> None:
        """Above the rows."""
        self._message.display = bool(text)
        self._message.set_class(is_problem, "problem").update(printable(text))

    def on_resize(self) -> None:
        self._draw()

    def on_option_list_option_highlighted(self) -> None:
        self._draw()
        self.post_message(self.Moved())

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        event.stop()
        if self.current is not None:
            self.post_message(self.Chosen())

    def _draw(self) -> None:
        table = [[Content(column.title) for column in self._columns]]
        table += [[Content(" ".join(printable(cell).split())) for cell in row.cells] for row in self._rows]
        widths = self._widths(table)
        self._heading.update(self._line(table[0], widths, "") if self._rows else "")
        for index, (row, cells) in enumerate(zip(self._rows, table[1:], strict=True)):
            # A tone would be hard to read on the cursor's colour.
            line = self._line(cells, widths, "" if index == self.options.highlighted else row.tone)
            drawn = self.options.get_option_at_index(index).prompt
            if not (isinstance(drawn, Content) and line.is_same(drawn)):
                self.options.replace_option_prompt_at_index(index, line)
        self._pane.display = bool(self._rows)
        self._draw_details()

    def _widths(self, table: list[list[Content]]) -> dict[int, int]:
        """By column. The first takes what is left."""
        widths = {
            index: max(cell.cell_length for cell in cells) for index, cells in enumerate(zip(*table, strict=True))
        }
        name = widths.pop(0)

        def left() -> int:
            return (self.size.width or self.app.size.width) - _MARGINS - sum(len(_GAP) + one for one in widths.values())

        for index, column in reversed(list(enumerate(self._columns))):
            if column.is_spare and left() < min(name, _NAME_WIDTH):
                del widths[index]
        return {0: min(name, max(left(), _NAME_WIDTH * 2 // 3))} | widths

    def _line(self, cells: list[Content], widths: dict[int, int], tone: Tone) -> Content:
        parts = []
        for index, width in widths.items():
            cell, column = cells[index], self._columns[index]
            if cell.cell_length > width:  # a name's end, with its quant, tells most
                cell = (cell[: (width - 1) // 2] + "…" + cell[-(width // 2) :]).truncate(width)
            cell = cell.pad_left(width - cell.cell_length) if column.is_number else cell.truncate(width, pad=True)
            is_toned = tone == "muted" or (tone and column.is_toned)
            parts.append(cell.stylize("dim" if tone == "muted" else f"$text-{tone}") if is_toned else cell)
        return Content(_GAP).join(parts)

    def _draw_details(self) -> None:
        details = next((row.details for row in self._rows if row.key == self.current), ())
        first, *rest = [Content(printable(line)) for line in details if line] or [Content()]
        self._details.update(Content("\n").join([first.stylize("bold"), *rest]))
