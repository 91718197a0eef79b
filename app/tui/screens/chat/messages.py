"""Picking a message or a code block of this chat, to copy it, to edit it or to see its versions."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import OptionList, Static

from redkiln.app.chat.markdown import code_blocks
from redkiln.app.chat.records import ChatMessage, SavedChat, one_line
from redkiln.app.common.display import printable
from redkiln.app.tui.keys.bindings import with_keys
from redkiln.engine.common.errors import RedkilnError

_PREVIEW_LENGTH = 2000
_ROLES = {"user": ("You", "message"), "assistant": ("Reply", "reply"), "summary": ("Summary", "summary")}


class _Piece(NamedTuple):
    label: str
    noun: str
    text: str
    message: ChatMessage | None = None
    """If it is the whole of one."""


def _pieces(message: ChatMessage, versions: Sequence[ChatMessage]) -> Iterator[_Piece]:
    label, noun = _ROLES[message.role]
    place = f" {versions.index(message) + 1}/{len(versions)}" if versions else ""
    yield _Piece(label + place, noun, message.text, message)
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
        Binding("e", "edit", "Edit", id="edit_message", tooltip="Edit a message or a reply, as a new version"),
        Binding(
            "left", "version(-1)", "Earlier", priority=True, id="picked_before", tooltip="Show its earlier version"
        ),
        Binding("right", "version(1)", "Later", priority=True, id="picked_after", tooltip="Show its later version"),
    ]

    def __init__(self, chat: SavedChat, show_version: Callable[[ChatMessage], Awaitable[None]] | None) -> None:
        """With no `show_version`, nothing may change."""
        super().__init__()
        self._chat, self._show_version, self._list = chat, show_version, OptionList()
        self._preview, self._keys = Static(markup=False), Static(id="keys", markup=False)
        self._list_messages()

    def compose(self) -> ComposeResult:
        frame = Vertical(self._list, VerticalScroll(self._preview, can_focus=False), self._keys)
        frame.border_title = "Copy or edit"
        yield frame

    def on_mount(self) -> None:
        last_whole = max(row for row, piece in enumerate(self._pieces) if not piece.label.startswith(" "))
        self._list.highlighted = last_whole
        self.call_after_refresh(self._list.scroll_to_highlight, top=True)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        message = self._chosen.message if self._show_version else None
        return {"edit": message is not None, "version": message in self._versions}.get(action, True)

    def on_option_list_option_highlighted(self) -> None:
        self._preview.update(printable(self._chosen.text[:_PREVIEW_LENGTH]))
        edit = "{edit_message}: edit   " * self.check_action("edit", ())
        versions = "{picked_before}, {picked_after}: versions   " * self.check_action("version", ())
        self._keys.update(with_keys(self, f"Enter: copy   {edit}{versions}{{back}}: back"))

    async def action_version(self, step: int) -> None:
        message = self._chosen.message
        assert self._show_version and message
        row, versions = self._list.highlighted, self._versions[message]
        await self._show_version(versions[(versions.index(message) + step) % len(versions)])
        self._list_messages()
        self._list.highlighted = row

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
        self.dismiss(self._chosen.message)

    def _list_messages(self) -> None:
        self._versions = versions = self._chat.versions()
        self._pieces = [piece for one in self._chat.messages for piece in _pieces(one, versions.get(one, ()))]
        self._list.set_options(
            Content.assemble((piece.label.ljust(12), "bold"), printable(one_line(piece.text, 120)))
            for piece in self._pieces
        )

    @property
    def _chosen(self) -> _Piece:
        return self._pieces[self._list.highlighted or 0]
