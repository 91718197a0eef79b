"""Picking a message or a code block of this chat, to copy it or to edit it."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import OptionList, Static

from redkiln.app.chat.markdown import code_blocks
from redkiln.app.chat.records import ChatMessage, one_line
from redkiln.app.common.display import printable
from redkiln.app.tui.keys.bindings import with_keys
from redkiln.engine.common.errors import RedkilnError

_PREVIEW_LENGTH = 2000


class _Piece(NamedTuple):
    label: str
    noun: str
    text: str
    editable: ChatMessage | None = None


def _pieces(message: ChatMessage) -> Iterator[_Piece]:
    if message.role == "user":
        yield _Piece("You", "message", message.text, message)
    else:
        yield _Piece("Reply", "reply", message.text)
        if message.reasoning:
            yield _Piece("  reasoning", "reasoning", message.reasoning)
    for block in code_blocks(message.text):
        yield _Piece(f"  {one_line(printable(block.language), 9) or 'code'}", "code block", block.code)


class MessagePicker(ModalScreen[ChatMessage | None]):
    """Dismissed with the message to edit, if any."""

    DEFAULT_CSS = """
    MessagePicker { align: center middle; }
    MessagePicker > Vertical {
        width: 120; max-width: 96%; height: 90%; padding: 0 1; border: round $primary; background: $surface;
    }
    MessagePicker OptionList, MessagePicker OptionList:focus {
        height: 3fr; max-height: 100%; border: none; padding: 0; background: $surface; background-tint: transparent;
        text-wrap: nowrap; text-overflow: ellipsis;
    }
    MessagePicker VerticalScroll { height: 2fr; border-top: solid $panel-lighten-2; color: $text-muted; }
    MessagePicker #keys { color: $text-accent; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss", "Back", id="back", tooltip="Go back"),
        Binding("c", "copy", "Copy", id="copy_message", tooltip="Copy the message or the code block"),
        Binding("e", "edit", "Edit", id="edit_message", tooltip="Edit your message and send it again"),
    ]

    def __init__(self, messages: Sequence[ChatMessage], may_edit: bool) -> None:
        super().__init__()
        self._pieces = [piece for message in messages for piece in _pieces(message)]
        self._may_edit = may_edit
        rows = (
            Content.assemble((piece.label.ljust(12), "bold"), printable(one_line(piece.text, 120)))
            for piece in self._pieces
        )
        self._list = OptionList(*rows)
        self._preview, self._keys = Static(markup=False), Static(id="keys", markup=False)

    def compose(self) -> ComposeResult:
        frame = Vertical(self._list, VerticalScroll(self._preview, can_focus=False), self._keys)
        frame.border_title = "Copy or edit"
        yield frame

    def on_mount(self) -> None:
        last_whole = max(row for row, piece in enumerate(self._pieces) if not piece.label.startswith(" "))
        self._list.highlighted = last_whole
        self.call_after_refresh(self._list.scroll_to_highlight, top=True)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "edit" or (self._may_edit and self._chosen.editable is not None)

    def on_option_list_option_highlighted(self) -> None:
        self._preview.update(printable(self._chosen.text[:_PREVIEW_LENGTH]))
        edit = "{edit_message}: edit and resend   " * self.check_action("edit", ())
        self._keys.update(with_keys(self, f"Enter: copy   {edit}{{back}}: back"))

    async def on_option_list_option_selected(self) -> None:
        await self.action_copy()

    async def action_copy(self) -> None:
        from redkiln.app.rates.export import copy_to_clipboard

        piece = self._chosen
        self.app.copy_to_clipboard(piece.text)
        try:
            await asyncio.to_thread(copy_to_clipboard, piece.text)
            self.notify(f"Copied the {piece.noun}.")
        except RedkilnError:  # a terminal does not say whether it took the text
            self.notify(f"Sent the {piece.noun} to the terminal's clipboard. If it does not paste, export the chat.")
        self.dismiss()

    def action_edit(self) -> None:
        self.dismiss(self._chosen.editable)

    @property
    def _chosen(self) -> _Piece:
        return self._pieces[self._list.highlighted or 0]
