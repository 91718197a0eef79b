"""A yes-or-no question."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Static

from redkiln.app.common.display import printable
from redkiln.app.tui.keys.bindings import with_keys


class Question(ModalScreen[bool]):
    DEFAULT_CSS = """
    Question { align: center middle; }
    Question VerticalScroll {
        width: 74; max-width: 100%; height: auto; max-height: 100%; padding: 1 2;
        border: round $primary; background: $surface;
    }
    Question #keys { margin-top: 1; color: $text-accent; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "dismiss(True)", "Yes", id="yes", tooltip="Answer a question with yes"),
        Binding("n,escape", "dismiss(False)", "No", id="no", tooltip="Answer a question with no"),
    ]

    def __init__(self, text: str, question: str) -> None:
        super().__init__()
        self._text, self._question = text, question

    def compose(self) -> ComposeResult:
        with VerticalScroll():
            yield Static(printable(self._text), markup=False)
            yield Static(self._question + with_keys(self, "  {yes}: yes   {no}: no"), id="keys", markup=False)
