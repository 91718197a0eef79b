"""The scrolling record of a chat. It follows the newest text until the user scrolls away."""

from typing import Literal

from textual.containers import VerticalScroll
from textual.widgets import Static

from redkiln.app.display import printable


class Transcript(VerticalScroll):
    DEFAULT_CSS = """
    Transcript { height: 1fr; scrollbar-size-vertical: 1; }
    Transcript > Static { padding: 0 2; margin-bottom: 1; }
    Transcript > .user { padding: 0 1; border-left: outer $primary; background: $surface; }
    Transcript > .info { color: $text-muted; }
    Transcript > .warning { color: $text-warning; }
    Transcript > .error { padding: 0 1; border-left: outer $error; color: $text-error; }
    """

    def on_mount(self) -> None:
        self.anchor()

    async def add_user_message(self, text: str) -> Static:
        message = Static(printable(text), markup=False, classes="user")
        await self.mount(message)
        self.anchor()
        return message

    async def add_notice(self, text: str, kind: Literal["info", "warning", "error"] = "info") -> None:
        await self.mount(Static(printable(text), markup=False, classes=kind))

    def turn_page(self, direction: int) -> None:
        self.release_anchor()
        self.scroll_relative(y=direction * (self.size.height - 1), animate=False, immediate=True)
        if self.is_vertical_scroll_end:
            self.anchor()
