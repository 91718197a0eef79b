"""The dialog in which one setting gets its value. It stays open until the value is saved."""

from collections.abc import Callable
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content
from textual.events import Key
from textual.screen import ModalScreen
from textual.widgets import OptionList, Static, TextArea

from redkiln.app.common.display import printable
from redkiln.app.config.setting_rows import Row
from redkiln.app.tui.keys.advice import with_app_keys
from redkiln.app.tui.keys.bindings import key_for
from redkiln.engine.common.errors import RedkilnError


class _Field(TextArea):
    def __init__(self, text: str, row: Row, submit: Callable[[str], None]) -> None:
        super().__init__(text, placeholder=row.default, highlight_cursor_line=False)
        self._is_list, self._submit = row.kind == "list", submit

    def on_mount(self) -> None:
        if self._is_list:
            self.move_cursor(self.document.end)
        else:
            self.select_all()

    def on_key(self, event: Key) -> None:
        if event.key == "enter":
            event.prevent_default().stop()
            self._submit(self.text)
        elif event.key in ("ctrl+j", "shift+enter") and self._is_list:
            event.prevent_default().stop()
            self.insert("\n")


class SettingEditor(ModalScreen[bool]):
    DEFAULT_CSS = """
    SettingEditor { align: center middle; }
    SettingEditor > Vertical {
        width: 72; max-width: 100%; height: auto; max-height: 100%; padding: 0 1;
        border: round $primary; border-title-style: bold; background: $surface;
    }
    SettingEditor OptionList, SettingEditor TextArea {
        height: auto; max-height: 11; border: round $panel-lighten-2; background: $surface;
    }
    SettingEditor OptionList:focus, SettingEditor TextArea:focus { border: round $primary; }
    SettingEditor #problem { color: $text-error; display: none; }
    SettingEditor #keys { color: $text-muted; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss(False)", "Back", id="back", tooltip="Go back")]

    def __init__(
        self, row: Row, text: str, save: Callable[[str], None], preview: Callable[[str], None] | None = None
    ) -> None:
        """`save` raises RedkilnError for a value that it refuses."""
        super().__init__()
        self._row, self._text, self._save, self._preview = row, text, save, preview
        self._choices = [*([] if preview else ["auto"]), *row.choices] if row.choices else []
        self._problem = Static(id="problem", markup=False)

    def compose(self) -> ComposeResult:
        row = self._row
        hint = "" if self._choices else "One on each line; Ctrl+J adds a line. " if row.kind == "list" else ""
        with Vertical() as box:
            box.border_title = Content(row.key)
            yield Static(row.explanation, markup=False)
            if self._choices:
                yield (choices := OptionList(*map(Content, self._choices)))
                chosen = self._text or (row.default if self._preview else "auto")
                choices.highlighted = self._choices.index(chosen) if chosen in self._choices else 0
            else:
                yield _Field(printable(self._text), row, self._submit)
            yield self._problem
            yield Static(f"{hint}Enter saves. {key_for(self, 'back')} cancels.", id="keys", markup=False)

    def on_option_list_option_highlighted(self, event: OptionList.OptionHighlighted) -> None:
        if self._preview:
            self._preview(self._choices[event.option_index])

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self._submit(self._choices[event.option_index])

    def _submit(self, text: str) -> None:
        if not self.is_active:  # Enter came twice
            return
        try:
            self._save(text)
        except RedkilnError as error:
            self._problem.update(printable(with_app_keys(self, str(error))))
            self._problem.display = True
        else:
            self.dismiss(True)
