"""The bottom line: the keys that apply now. Help and the palette always have room, and list the rest."""

from typing import Any

from rich.cells import cell_len
from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.screen import Screen
from textual.widgets import Footer

from redkiln.app.tui.keys.bindings import commands_on

_ALWAYS = ("command_palette", "help")
_GAP = 2


def _width(key: Any) -> int:
    return cell_len(f"{key.key_display} {key.description}") + _GAP


class FittedFooter(Footer):
    """Textual's footer would cut its last key in half, and push Help out of view."""

    DEFAULT_CSS = """
    FittedFooter { padding: 0 1; }
    FittedFooter.-compact > FooterKey { margin: 0 2 0 0; }
    FittedFooter.-compact > Horizontal { dock: right; width: auto; }
    FittedFooter.-compact > Horizontal > FooterKey { margin: 0 0 0 2; }
    """

    def __init__(self) -> None:
        super().__init__(show_command_palette=False, compact=True)
        self._drawn_for: object = None

    def compose(self) -> ComposeResult:
        # Textual orders them by key, so that one which a text field also binds would come first.
        order = [command.binding.action for command in commands_on(self.screen)]
        keys: list[Any] = [key for key in super().compose() if getattr(key, "action", None) in order]
        keys.sort(key=lambda key: order.index(key.action))
        always = [key for action in _ALWAYS for key in keys if key.action == action]
        room = self.app.size.width - sum(map(_width, always))
        for key in (key for key in keys if key not in always):
            if (room := room - _width(key)) >= 0:
                yield key
        yield Horizontal(*always)

    def on_resize(self) -> None:
        self.bindings_changed(self.screen)

    def bindings_changed(self, screen: Screen[Any]) -> None:
        """Its widgets are made anew only if they would differ: a list asks at each move of its cursor."""
        shown = [active.binding for active in screen.active_bindings.values() if active.binding.show]
        if (state := (shown, self.app.size.width, self.app.app_focus)) != self._drawn_for:
            self._drawn_for = state
            super().bindings_changed(screen)
