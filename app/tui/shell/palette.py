"""The command palette: the commands that apply now, and a search of the models and the chats."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from textual.command import CommandPalette, DiscoveryHit, Hit, Hits, Provider, SearchIcon
from textual.content import Content
from textual.worker import WorkerError

from redkiln.app.chat.store import ChatStore
from redkiln.app.common.display import printable
from redkiln.app.library.local.inventory import Entry, take_stock
from redkiln.app.tui.common.errors import notify_error
from redkiln.app.tui.keys.bindings import commands_now, keys_of
from redkiln.app.tui.shell.messages import ChatChosen, ModelChosen, SettingChosen
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.units import size

_TITLE_WIDTH, _KEY_WIDTH = 16, 8
_MOST_CHATS = 20
_NO_COMMANDS = {"palette", "new_line", "page_up", "page_down"}
# Commands by their title, then models, commands by their purpose, and chats.
_BY_START, _BY_TITLE, _MODEL, _BY_PURPOSE, _CHAT = 1.0, 0.8, 0.6, 0.4, 0.2


class _Entry(NamedTuple):
    title: str
    key: str
    purpose: str
    run: Callable[[], object]

    @property
    def line(self) -> Content:
        title, purpose = (" ".join(printable(text).split()) for text in (self.title, self.purpose))
        key = (self.key.ljust(_KEY_WIDTH - 1) + " ", "not bold $text-accent")
        return Content.assemble(key, title.ljust(_TITLE_WIDTH), ("  " + purpose, "not bold dim"))

    def hit(self, score: float) -> Hit:
        return Hit(score, self.line, self.run, text=printable(self.title))


def _has_words(text: str, query: str) -> bool:
    return all(word in text.casefold() for word in query.casefold().split())


class Commands(Provider):
    async def discover(self) -> Hits:
        for entry in self._entries():
            yield DiscoveryHit(entry.line, entry.run, text=entry.title)

    async def search(self, query: str) -> Hits:
        for entry in self._entries():
            if _has_words(entry.title, query):
                yield entry.hit(_BY_START if entry.title.casefold().startswith(query.casefold()) else _BY_TITLE)
            elif _has_words(f"{entry.title} {entry.purpose}", query):
                yield entry.hit(_BY_PURPOSE)

    def _entries(self) -> Iterator[_Entry]:
        for node, binding in commands_now(self.screen):
            if binding.description and binding.id not in _NO_COMMANDS:
                run = partial(self.app.run_action, binding.action, node)
                yield _Entry(binding.description, keys_of(node, binding)[0], binding.tooltip, run)
        yield _Entry("Theme", "", "Choose the colours", partial(self.app.post_message, SettingChosen("theme")))


class ModelsAndChats(Provider):
    _models: list[Entry]

    async def startup(self) -> None:
        self._models = [one for one in (await asyncio.to_thread(take_stock)).entries if one.is_available]

    async def search(self, query: str) -> Hits:
        post = self.app.post_message
        for one in self._models:
            if _has_words(f"model {one.model.name} {one.title}", query):
                details = f"{size(one.model.bytes)} · {one.model.origin}"
                yield _Entry(one.title, "model", details, partial(post, ModelChosen(one.spec))).hit(_MODEL)
        try:
            chats = await asyncio.to_thread(ChatStore().search, query, _MOST_CHATS)
        except RedkilnError as error:
            explain = partial(notify_error, self.app, error)
            yield _Entry("Chats cannot be searched", "chat", error.cause, explain).hit(_CHAT)
            return
        for entry in chats:
            yield _Entry(entry.title, "chat", entry.excerpt, partial(post, ChatChosen(entry.id))).hit(_CHAT)


class Palette(CommandPalette):
    DEFAULT_CSS = """
    Palette > Vertical { margin-top: 1; width: 110; max-width: 100%; }
    Palette #--input { border: hkey $primary; }
    Palette #--input.--list-visible { border-bottom: none; }
    Palette SearchIcon { color: $primary; }
    Palette CommandList { text-wrap: nowrap; text-overflow: ellipsis; border-top: none; border-bottom: hkey $primary; }
    """

    def __init__(self) -> None:
        super().__init__([Commands, ModelsAndChats], placeholder="Search commands, models and chats")

    def on_mount(self) -> None:
        self.query_one(SearchIcon).icon = " >"

    async def on_input_submitted(self) -> None:
        """Runs before Textual's handler, so that a quick Enter does not take what an earlier search found."""
        with suppress(WorkerError):
            for worker in [one for one in self.workers if one.node is self and not one.is_cancelled]:
                await worker.wait()
