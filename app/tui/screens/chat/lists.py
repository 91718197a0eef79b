"""Dialogs that offer a list: the code pages of a file, and the personas."""

from collections.abc import Iterable, Sequence
from typing import ClassVar, TypeVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import OptionList, Static

from redkiln.app.chat.personas import Personas, describe_settings
from redkiln.app.chat.reading.text import Choice
from redkiln.app.chat.records import ChatOptions
from redkiln.app.common.display import one_line, printable
from redkiln.app.tui.common.errors import notify_error
from redkiln.app.tui.keys.bindings import with_keys
from redkiln.app.tui.screens.chat.dialogs import ask_for_persona_name
from redkiln.app.tui.screens.question import Question
from redkiln.engine.common.errors import RedkilnError

_Result = TypeVar("_Result")
_BACK = Binding("escape", "dismiss", "Back", id="back", tooltip="Go back")
_ABOUT_PERSONAS = "A persona is a saved system prompt with its sampling."


class _ListDialog(ModalScreen[_Result | None]):
    DEFAULT_CSS = """
    _ListDialog { align: center middle; }
    _ListDialog > Vertical {
        width: 100; max-width: 96%; height: 22; max-height: 90%; padding: 0 1;
        border: round $primary; background: $surface;
    }
    _ListDialog OptionList, _ListDialog OptionList:focus {
        height: 1fr; max-height: 100%; margin-top: 1; border: none; padding: 0; background: $surface;
        background-tint: transparent; text-wrap: nowrap; text-overflow: ellipsis;
    }
    _ListDialog #keys { color: $text-accent; }
    """

    def __init__(self, title: str) -> None:
        super().__init__()
        self._title, self._list = title, OptionList()
        self._about, self._keys = Static(markup=False), Static(id="keys", markup=False)

    def compose(self) -> ComposeResult:
        frame = Vertical(self._about, self._list, self._keys)
        frame.border_title = self._title
        yield frame

    def _fill(self, about: str, rows: Iterable[Content], keys: str) -> None:
        self._about.update(printable(about))
        self._list.set_options(rows)
        self._list.highlighted = 0 if self._list.option_count else None
        self._keys.update(with_keys(self, keys))


class CodePageDialog(_ListDialog[str]):
    BINDINGS: ClassVar[list[BindingType]] = [_BACK]

    def __init__(self, file: str, choices: Sequence[Choice]) -> None:
        super().__init__("Code page")
        self._file, self._choices = file, choices

    def on_mount(self) -> None:
        about = f"{self._file} is not in Unicode. Choose the line in which its words read right."
        about += with_keys(self, " The setting text_encoding ({settings}) answers this for every file.")
        self._fill(about, (Content(printable(str(one))) for one in self._choices), "Enter: attach   {back}: cancel")

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(self._choices[event.option_index].encoding)


class PersonaDialog(_ListDialog[str]):
    """Dismissed with the name of the one to use."""

    BINDINGS: ClassVar[list[BindingType]] = [
        _BACK,
        Binding("s", "save", "Save", id="save_persona", tooltip="Save this chat's system prompt and sampling"),
        Binding("d", "delete", "Delete", id="delete_persona", tooltip="Delete the persona"),
    ]

    def __init__(self, personas: Personas, options: ChatOptions) -> None:
        super().__init__("Personas")
        self._personas, self._options = personas, options
        self._names: list[str] = []

    def on_screen_resume(self) -> None:
        self._list_them()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return {"delete": bool(self._names), "save": self._options != ChatOptions()}.get(action, True)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(self._names[event.option_index])

    def action_save(self) -> None:
        self.app.push_screen(ask_for_persona_name(self._personas, self._options))

    @work
    async def action_delete(self) -> None:
        name = self._names[self._list.highlighted or 0]
        if await self.app.push_screen_wait(Question(f"{name}\nThe chats that use it keep their copies.", "Delete it?")):
            try:
                self._personas.delete(name)
            except RedkilnError as error:
                notify_error(self, error)
            self._list_them()

    def _list_them(self) -> None:
        saved: dict[str, ChatOptions] = {}
        try:
            saved = self._personas.all()
            about = _ABOUT_PERSONAS + " None is saved yet." * (not saved)
        except RedkilnError as error:
            about = str(error)
        self._names, may_save = list(saved), self.check_action("save", ())
        about += "" if may_save else " To make one, first type /system in the chat."
        rows = (
            Content.assemble(
                (one_line(name), "bold"), "  ", one_line(describe_settings(one)), "\n  ", one_line(one.system[:400])
            )
            for name, one in saved.items()
        )
        keys = (
            "Enter: use   {delete_persona}: delete   " * bool(saved) + "{save_persona}: save this chat's   " * may_save
        )
        self._fill(about, rows, keys + "{back}: back")
