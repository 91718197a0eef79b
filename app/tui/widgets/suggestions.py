"""What the word being typed may become. It shows above the prompt, which keeps the focus."""

import asyncio
from collections.abc import Callable, Sequence
from typing import NamedTuple

from textual.content import Content
from textual.widgets import OptionList

from redkiln.app.common.display import one_line

_MOST = 200


class Suggestion(NamedTuple):
    start: int
    """Where the text that it replaces begins. That ends at the cursor."""
    text: str
    label: str
    meaning: str = ""


class Suggestions(OptionList, can_focus=False):
    DEFAULT_CSS = """
    Suggestions {
        display: none; height: auto; max-height: 6; border: none; padding: 0 1; background: $surface;
        text-wrap: nowrap; text-overflow: ellipsis;
    }
    Suggestions > .option-list--option-highlighted { background: $primary 35%; color: $foreground; }
    """

    def __init__(self, suggest: Callable[[str], Sequence[Suggestion]]) -> None:
        """`suggest` gets the text before the cursor, on a thread."""
        super().__init__()
        self._suggest = suggest
        self._offered: Sequence[Suggestion] = ()
        self._typed: str | None = None
        self.was_moved = False
        """Only then does Enter take a suggestion."""

    @property
    def chosen(self) -> Suggestion | None:
        return self._offered[self.highlighted or 0] if self._offered else None

    async def offer(self, typed: str) -> None:
        if typed != self._typed:
            self._show((await asyncio.to_thread(self._suggest, typed))[:_MOST])
            self._typed = typed

    def close(self) -> None:
        self._typed = None
        self._show(())

    def move(self, rows: int) -> None:
        self.highlighted, self.was_moved = ((self.highlighted or 0) + rows) % len(self._offered), True

    def _show(self, offered: Sequence[Suggestion]) -> None:
        self.was_moved = False
        if offered or self._offered:
            self._offered, self.display = offered, bool(offered)
            rows = (
                Content.assemble(one_line(one.label).ljust(19), " ", (one_line(one.meaning), "dim")) for one in offered
            )
            self.set_options(rows)
            self.highlighted = 0 if offered else None
