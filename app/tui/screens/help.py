"""What redkiln does, and every key as it is mapped now."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.dom import DOMNode
from textual.screen import Screen
from textual.widgets import Static

from redkiln.app.tui.keys.bindings import key_for, keys_of
from redkiln.app.tui.keys.keymap import ScreenKeys, bindings_by_id
from redkiln.app.tui.widgets.footer import FittedFooter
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

    def __init__(self, screens: Sequence[ScreenKeys], opened_from: type[DOMNode]) -> None:
        super().__init__()
        self._screens, self._opened_from = screens, opened_from

    def compose(self) -> ComposeResult:
        yield VerticalScroll(*self._page())
        yield FittedFooter()

    def _page(self) -> Iterator[Static]:
        known = bindings_by_id(self._screens)
        jobs = [("Chat", "Type a message and press Enter. The model runs on this PC.")]
        jobs += [
            (title, f"{keys_of(self, known[name])[0]} in the chat {text}") for name, (title, text) in _JOBS.items()
        ]
        yield Static("redkiln", classes="heading")
        yield Pairs(jobs)
        for keys in self._sections():
            title = f"This screen: {keys.title}" if keys.screen is self._opened_from else keys.title
            yield Static(title, classes="heading", markup=False)
            yield Pairs((", ".join(keys_of(self, one)), one.tooltip or one.description) for one in keys.bindings)
        remapping = f"To change a key, press {key_for(self, 'settings')} and search for what it does."
        yield Static(f"Tab moves between a screen's parts. {remapping}", classes="muted", markup=False)

    def _sections(self) -> list[ScreenKeys]:
        """The screen that the user came from is first. Dialogs are left out, since each shows its own keys."""
        everywhere, *screens = self._screens
        here = [keys for keys in screens if keys.screen is self._opened_from and keys.bindings]
        main = [keys for title in _MAIN_SCREENS for keys in screens if keys.title == title and keys not in here]
        return [*here, everywhere, *main]
