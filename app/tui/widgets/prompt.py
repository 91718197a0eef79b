"""Where a message is typed."""

from dataclasses import dataclass
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.events import Key
from textual.message import Message
from textual.widgets import TextArea


class Prompt(TextArea):
    DEFAULT_CSS = """
    Prompt { height: auto; max-height: 10; border: round $panel-lighten-2; background: $background; }
    Prompt:focus { border: round $primary; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        # Many terminals cannot send Shift+Enter.
        Binding("ctrl+j,shift+enter", "new_line", "New line", id="new_line"),
    ]

    @dataclass
    class Submitted(Message):
        text: str

    def __init__(self) -> None:
        super().__init__(placeholder="Type a message, and press Enter to send it", highlight_cursor_line=False)

    def on_key(self, event: Key) -> None:
        # Not a priority binding: that would overtake characters which are still queued for this widget.
        if event.key == "enter":
            event.prevent_default()
            event.stop()
            if self.text.strip():
                self.post_message(self.Submitted(self.text))
                self.clear()
        elif event.key in ("ctrl+j", "shift+enter"):
            event.stop()
            self.action_new_line()

    def action_new_line(self) -> None:
        self.replace("\n", *self.selection, maintain_selection_offset=False)

    def restore(self, text: str) -> None:
        """Put an unsent message back, ahead of whatever was typed since."""
        self.insert(text + "\n" if self.text else text, (0, 0))
        self.move_cursor(self.document.end)
