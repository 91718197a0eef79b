"""Dialogs that ask for one line: a title, a file to attach, a file to export to."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalGroup
from textual.screen import ModalScreen
from textual.suggester import Suggester
from textual.widgets import Input, Static

from redkiln.app.chat.attachments import Attachment, read_attachment, typed_path
from redkiln.app.chat.export import export, suggested_name
from redkiln.app.chat.records import SavedChat
from redkiln.app.common.destination import AlreadyThere
from redkiln.app.common.display import printable
from redkiln.app.tui.screens.question import Question
from redkiln.engine.common.errors import RedkilnError


class NeedsConsent(Exception):
    """A dialog asks `question`, and on a yes calls `go_on` in place of `accept`."""

    def __init__(self, cause: str, question: str, go_on: Callable[[], str | None]) -> None:
        super().__init__(cause)
        self.cause, self.question, self.go_on = cause, question, go_on


class _PathSuggester(Suggester):
    def __init__(self) -> None:
        super().__init__(use_cache=False, case_sensitive=True)

    async def get_suggestion(self, value: str) -> str | None:
        return await asyncio.to_thread(self._complete, value)

    def _complete(self, value: str) -> str | None:
        folder, start = os.path.split(value)
        with suppress(OSError, ValueError):
            paths = (path for path in typed_path(folder).iterdir() if path.name.startswith(start))
            if first := min((path for path in paths if path.name.isprintable()), default=None):
                return value + first.name.removeprefix(start) + os.sep * first.is_dir()
        return None


class LineDialog(ModalScreen[None]):
    """`accept` may return a message to show. If it fails, the dialog stays and says why."""

    DEFAULT_CSS = """
    LineDialog { align: center middle; }
    LineDialog > VerticalGroup {
        width: 76; max-width: 100%; padding: 1 2; border: round $primary; background: $surface;
    }
    LineDialog Input, LineDialog Input:focus { margin: 1 0; padding: 0 1; background: $panel; }
    LineDialog #problem { color: $text-error; display: none; margin-bottom: 1; }
    LineDialog #keys { color: $text-accent; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss", "Cancel", id="back", tooltip="Go back"),
        Binding("tab", "complete", "Complete", id="complete_path", tooltip="Complete the path"),
    ]

    def __init__(
        self, question: str, verb: str, accept: Callable[[str], str | None], value: str = "", is_path: bool = False
    ) -> None:
        super().__init__()
        self._question, self._accept = question, accept
        self._keys = f"Enter: {verb}   {'Tab: complete   ' * is_path}Esc: cancel"
        self._input = Input(printable(value), suggester=_PathSuggester() if is_path else None, compact=True)

    def compose(self) -> ComposeResult:
        with VerticalGroup():
            yield Static(printable(self._question), markup=False)
            yield self._input
            yield Static(id="problem", markup=False)
            yield Static(self._keys, id="keys")

    def action_complete(self) -> None:
        self._input.action_end()
        self._input.action_cursor_right()

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if event.value.strip():
            self._attempt(lambda: self._accept(event.value))

    def _attempt(self, deed: Callable[[], str | None]) -> None:
        try:
            outcome = deed()
        except NeedsConsent as need:
            go_on = partial(self._attempt, need.go_on)
            self.app.push_screen(Question(need.cause, need.question), lambda agrees: go_on() if agrees else None)
        except RedkilnError as error:
            problem = self.query_one("#problem", Static)
            problem.update(printable(str(error)))
            problem.display = True
        else:
            if outcome:
                self.notify(printable(outcome), markup=False)
            self.dismiss()


def ask_for_attachment(attach: Callable[[Attachment], None]) -> LineDialog:
    question = "Attach a text file. Type its path, or drop it here."
    return LineDialog(question, "attach", lambda text: attach(read_attachment(typed_path(text))), is_path=True)


def ask_where_to_export(chat: SavedChat) -> LineDialog:
    def save(path: Path, force: bool = False) -> str:
        return f"Saved {export(chat, path, force).absolute()}"

    def accept(text: str) -> str:
        try:
            return save(path := typed_path(text))
        except AlreadyThere as error:
            raise NeedsConsent(error.cause, "Replace it?", lambda: save(path, force=True)) from error

    question = "Export this chat. A name that ends in .md gives Markdown, and .json gives JSON."
    return LineDialog(question, "export", accept, suggested_name(chat), is_path=True)
