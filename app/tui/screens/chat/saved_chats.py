"""The saved chats, searched as you type."""

import asyncio
import re
from collections.abc import Callable
from datetime import date, datetime
from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.screen import Screen
from textual.widgets import OptionList, Static

from redkiln.app.chat.records import ChatSummary
from redkiln.app.chat.search import search_terms
from redkiln.app.chat.store import ChatStore, WordsRemain
from redkiln.app.common.display import printable
from redkiln.app.tui.screens.chat.dialogs import LineDialog, ask_where_to_export
from redkiln.app.tui.screens.question import Question
from redkiln.app.tui.widgets.filter_input import FilterInput
from redkiln.app.tui.widgets.footer import FittedFooter
from redkiln.engine.common.errors import RedkilnError

_PAGE = 60
"""More rows are made as the list is scrolled: making a thousand would delay each search."""
_DATE_WIDTH = 12


class ChatListScreen(Screen[ChatSummary | None]):
    AUTO_FOCUS = "Input"
    DEFAULT_CSS = """
    ChatListScreen Input, ChatListScreen Input:focus {
        border: round $primary; background: $background; padding: 0 1; border-subtitle-color: $text-muted;
    }
    ChatListScreen OptionList {
        height: 1fr; max-height: 100%; border: none; background: $background;
        text-wrap: nowrap; text-overflow: ellipsis;
    }
    ChatListScreen OptionList > .option-list--option-highlighted { background: $primary 35%; color: $foreground; }
    ChatListScreen #note { padding: 1 2; color: $text-muted; display: none; }
    ChatListScreen #note.problem { color: $text-error; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss", "Back", id="back", tooltip="Go back"),
        Binding("enter", "open", "Open", id="open_chat", tooltip="Open the chat, where the words were found"),
        Binding("f2", "rename", "Rename", id="rename_chat", tooltip="Give the chat a title"),
        Binding("f3", "export", "Export", id="export_listed_chat", tooltip="Save the chat as Markdown or JSON"),
        Binding("f4", "delete", "Delete", id="delete_chat", tooltip="Delete the chat for good"),
        Binding("up", "move(-1)", "Up", show=False, id="previous_chat", tooltip="Go to the chat above"),
        Binding("down", "move(1)", "Down", show=False, id="next_chat", tooltip="Go to the chat below"),
        Binding("pageup", "page(-1)", "Scroll up", priority=True, show=False, id="page_up", tooltip="Scroll up"),
        Binding("pagedown", "page(1)", "Scroll down", priority=True, show=False, id="page_down", tooltip="Scroll down"),
    ]

    def __init__(self, store: ChatStore, note_change: Callable[[int, str | None], None]) -> None:
        """`note_change` hears of a chat's new title, or of None once it is deleted."""
        super().__init__()
        self._store, self._note_change = store, note_change
        self.found: list[ChatSummary] = []
        self.searched: str | None = None
        self._input = FilterInput(placeholder="Search all chats", select_on_focus=False)
        self._input.border_title = "Chats"
        self._list, self._note = OptionList(), Static(id="note", markup=False)
        self._list.can_focus = False

    def compose(self) -> ComposeResult:
        yield from (self._input, self._note, self._list, FittedFooter())

    def on_mount(self) -> None:
        self._search()
        self.watch(self._list, "scroll_y", self._list_more, init=False)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "open" and self.searched != self._input.value:
            return True
        return action not in ("open", "rename", "export", "delete") or bool(self.found)

    def on_input_changed(self) -> None:
        self._search()

    async def on_option_list_option_selected(self) -> None:
        await self.action_open()

    async def action_open(self) -> None:
        if self.searched != self._input.value:  # a quick Enter must not take what an earlier search found
            await self._find()
        if self.found and self.is_active:
            self.dismiss(self._chosen)

    def action_move(self, rows: int) -> None:
        if self.found:
            self._highlight((self._list.highlighted or 0) + rows)

    def action_page(self, direction: int) -> None:
        self.action_move(direction * max(self._list.size.height // 2, 1))

    def action_rename(self) -> None:
        chat = self._chosen

        def rename(title: str) -> None:
            self._store.rename(chat.id, title)
            self._note_change(chat.id, " ".join(title.split()))
            self._search(self._list.highlighted or 0)

        self.app.push_screen(LineDialog("Rename this chat.", "rename", rename, chat.title))

    def action_export(self) -> None:
        try:
            self.app.push_screen(ask_where_to_export(self._store.load(self._chosen.id)))
        except RedkilnError as error:
            self._tell(str(error), is_problem=True)

    @work
    async def action_delete(self) -> None:
        chat = self._chosen
        if await self.app.push_screen_wait(Question(f"{chat.title}\n{_size(chat)}", "Delete this chat for good?")):
            try:
                await asyncio.to_thread(self._store.delete, chat.id)
            except WordsRemain as error:
                self.notify(printable(str(error)), severity="warning", markup=False, timeout=15)
            except RedkilnError as error:
                self._tell(str(error), is_problem=True)
                return
            self._note_change(chat.id, None)
            self._search(self._list.highlighted or 0)

    @property
    def _chosen(self) -> ChatSummary:
        return self.found[self._list.highlighted or 0]

    @work(exclusive=True, group="search")
    async def _search(self, row: int = 0) -> None:
        await self._find(row)

    async def _find(self, row: int = 0) -> None:
        words, count = self._input.value, ""
        try:
            self.found = await asyncio.to_thread(self._store.search, words)
            count = f"{len(self.found):,} {'found' if words.strip() else 'saved'}"
            self._tell("" if self.found else "No chat holds those words." if words.strip() else "No chat is saved yet.")
        except RedkilnError as error:
            self.found = []
            self._tell(str(error), is_problem=True)
        self.searched = words
        self._input.border_subtitle = count
        self._list.clear_options()
        if self.found:
            self._highlight(row)
        self.refresh_bindings()

    def _tell(self, text: str, is_problem: bool = False) -> None:
        self._note.update(printable(text))
        self._note.set_class(is_problem, "problem").display = bool(text)

    def _highlight(self, row: int) -> None:
        self._list_up_to(row + _PAGE // 2)
        self._list.highlighted = min(max(row, 0), len(self.found) - 1)

    def _list_more(self) -> None:
        self._list_up_to((int(self._list.scroll_y) + self._list.size.height) // 2 + 1)

    def _list_up_to(self, row: int) -> None:
        if (listed := self._list.option_count) <= row:
            terms = search_terms(self.searched or "")
            self._list.add_options(_row(chat, terms) for chat in self.found[listed : max(row + 1, listed + _PAGE)])


def _size(chat: ChatSummary) -> str:
    return f"{chat.messages:,} message{'s' * (chat.messages != 1)} · {chat.model.rpartition('/')[2]}"


def _row(chat: ChatSummary, terms: list[str]) -> Content:
    when = datetime.fromtimestamp(chat.updated)
    day = f"Today {when:%H:%M}" if when.date() == date.today() else f"{when:%Y-%m-%d}"
    found = chat.excerpt if chat.excerpt != chat.title else ""
    title, detail = (Content(" ".join(printable(text).split())) for text in (chat.title, found or _size(chat)))
    title, detail = title.stylize("bold"), detail.stylize("not bold $foreground-muted")
    if terms:
        words = re.compile("|".join(map(re.escape, terms)), re.IGNORECASE)
        title, detail = (text.highlight_regex(words, style="$text-accent") for text in (title, detail))
    return Content.assemble(
        (day.ljust(_DATE_WIDTH), "not bold $foreground-muted"), " ", title, "\n ", " " * _DATE_WIDTH, detail
    )
