"""What a search of the Hub found."""

from textual import work
from textual.widgets import Input

from redkiln.app.tui.common.background import on_thread
from redkiln.app.tui.screens.models.rows import SEARCH_COLUMNS
from redkiln.app.tui.widgets.table import Row, TableWithDetails
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.units import MISSING

_HOW = (
    "Type words and press Enter to search the Hub for GGUF models.\n"
    "OWNER/NAME opens that repo, and a GGUF's path uses that file."
)


class SearchBox(Input):
    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """At either end of the text, an arrow is left to the screen, which turns the tab."""
        at_end = {"cursor_left": self.cursor_position == 0, "cursor_right": self.cursor_position == len(self.value)}
        return not at_end.get(action, False)

    def key_down(self) -> None:
        self.screen.focus_next()


class HubSearch(TableWithDetails):
    def __init__(self) -> None:
        super().__init__(SEARCH_COLUMNS)

    def on_mount(self) -> None:
        self.say(_HOW)

    @work(exclusive=True)
    async def search(self, words: str) -> None:
        self.show([])
        self.say("Searching…")
        try:
            rows = await on_thread(lambda: _found(words))
        except RedkilnError as error:
            self.say(f"{error}\nThe models on this PC need no network.", is_problem=True)
            return
        self.say("" if rows else f"The Hub has no GGUF repo that matches {words!r}.")
        self.show(rows)
        if rows and self.display:
            self.table.focus()


def _found(words: str) -> list[Row]:
    from redkiln.app.library.hub import search as hub  # slow to import

    rows = []
    for hit in hub.search(words):
        gate = "Gated: accept its terms on the Hub, and set HF_TOKEN." if hit.gated else ""
        details = (hit.id, gate, "Enter lists its quants, each with its fit and its speed on this PC.")
        downloads = MISSING if hit.downloads is None else f"{hit.downloads:,}"
        rows.append(Row(hit.id, (hit.id, downloads, hit.remarks), details, "warning"))
    return rows
