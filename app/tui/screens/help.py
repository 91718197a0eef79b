"""What redkiln does, and every key as it is mapped now."""

from collections.abc import Iterator
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.dom import DOMNode
from textual.screen import Screen
from textual.widgets import Static

from redkiln.app.tui.keymap import Place, bindings_by_id, places
from redkiln.app.tui.keys import key_for, keys_of
from redkiln.app.tui.widgets.key_bar import KeyBar
from redkiln.app.tui.widgets.pairs import Pairs

_JOBS = {
    "tune": ("Tune", "tries switches on your card, and offers those that are faster and as accurate."),
    "rates": ("Rates", "measures a row of speeds that you can share."),
}
_MAIN_SCREENS = ("Chat", "Chat list", "Models", "Tune", "Rates", "Monitor", "Doctor", "Settings", "Log")


class HelpScreen(Screen[None]):
    DEFAULT_CSS = """
    HelpScreen VerticalScroll { padding: 0 1; }
    HelpScreen .heading { color: $primary; text-style: bold; margin-top: 1; }
    HelpScreen .heading:first-child { margin-top: 0; }
    HelpScreen .muted { color: $text-muted; margin-top: 1; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", "Back", id="back", tooltip="Go back")]

    def __init__(self, opened_from: type[DOMNode]) -> None:
        super().__init__()
        self._opened_from = opened_from

    def compose(self) -> ComposeResult:
        yield VerticalScroll(*self._page())
        yield KeyBar()

    def _page(self) -> Iterator[Static]:
        known = bindings_by_id(type(self.app))
        jobs = [("Chat", "Type a message and press Enter. The model runs on this PC.")]
        jobs += [
            (title, f"{keys_of(self, known[name])[0]} in the chat {text}") for name, (title, text) in _JOBS.items()
        ]
        yield Static("redkiln", classes="heading")
        yield Pairs(jobs)
        for place in self._places():
            title = f"This screen: {place.title}" if place.screen is self._opened_from else place.title
            yield Static(title, classes="heading", markup=False)
            yield Pairs((", ".join(keys_of(self, one)), one.tooltip or one.description) for one in place.bindings)
        remapping = f"To change a key, press {key_for(self, 'settings')} and search for what it does."
        yield Static(f"Tab moves between a screen's parts. {remapping}", classes="muted", markup=False)

    def _places(self) -> list[Place]:
        """The screen that the user came from is first. Dialogs are left out, since each shows its own keys."""
        everywhere, *screens = places(type(self.app))
        here = [place for place in screens if place.screen is self._opened_from and place.bindings]
        main = [place for title in _MAIN_SCREENS for place in screens if place.title == title and place not in here]
        return [*here, everywhere, *main]
