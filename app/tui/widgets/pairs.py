"""Terms and what they mean, in two columns, of which the second wraps."""

from collections.abc import Iterable
from typing import ClassVar

from rich.table import Table
from rich.text import Text
from textual.widgets import Static

_TERM_WIDTH = 12


class Pairs(Static):
    COMPONENT_CLASSES: ClassVar[set[str]] = {"pairs--term"}
    DEFAULT_CSS = "Pairs > .pairs--term { color: $text-accent; text-style: bold; }"

    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        super().__init__()
        self._pairs = list(pairs)

    def render(self) -> Table:
        table = Table.grid(padding=(0, 1))
        table.add_column(width=_TERM_WIDTH, style=self.get_component_rich_style("pairs--term"), overflow="fold")
        for term, meaning in self._pairs:
            table.add_row(Text(term), Text(meaning))
        return table
