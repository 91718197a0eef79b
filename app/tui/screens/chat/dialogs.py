"""Dialogs that ask for one line: a title, a file to attach, a file to export to."""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalGroup
from textual.screen import ModalScreen
from textual.suggester import Suggester
from textual.widgets import Input, Static

from redkiln.app.chat.export import export, suggested_name
from redkiln.app.chat.personas import NameTaken, Personas
from redkiln.app.chat.reading.targets import Target, completions, targets_in_line, typed_path
from redkiln.app.chat.records import ChatOptions, SavedChat
from redkiln.app.common.destination import AlreadyThere
from redkiln.app.common.display import printable
from redkiln.app.tui.keys.advice import with_app_keys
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
        paths = await asyncio.to_thread(completions, value)
        return next((path for path in paths if path.startswith(value)), None)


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
            problem.update(printable(with_app_keys(self, str(error))))
            problem.display = True
        else:
            if outcome:
                self.notify(printable(outcome), markup=False)
            self.dismiss()


def ask_for_attachment(attach: Callable[[list[Target]], None]) -> LineDialog:
    question = "Attach text, PDF, .docx, HTML or images. Type the paths of files or folders, or a pattern such as *.md."
    question += " You can also drop files here."
    return LineDialog(question, "attach", lambda text: attach(targets_in_line(text)), is_path=True)


def ask_for_persona_name(personas: Personas, options: ChatOptions, name: str = "") -> LineDialog:
    def save(name: str, force: bool = False) -> str:
        try:
            personas.save(name, options, force)
        except NameTaken as error:
            raise NeedsConsent(error.cause, "Replace it?", lambda: save(name, force=True)) from error
        return f"Saved. In any chat, /persona {name.strip()} uses it."

    return LineDialog("Save this chat's system prompt and sampling as a persona. Name it.", "save", save, name)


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
