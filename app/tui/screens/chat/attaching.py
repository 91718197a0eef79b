"""A message's files: those that are attached, and those that it names with @. They are read on a thread."""

import asyncio
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from textual import work

from redkiln.app.chat.attachments import Attachment
from redkiln.app.chat.counting import count_files, estimate
from redkiln.app.chat.reading.collecting import Collection
from redkiln.app.chat.reading.targets import Target, mention_so_far, mentions, targets_in_line
from redkiln.app.chat.reading.text import NeedsEncoding
from redkiln.app.chat.records import ChatOptions
from redkiln.app.session.session import Session
from redkiln.app.tui.common.background import on_thread
from redkiln.app.tui.keys.bindings import with_keys
from redkiln.app.tui.screens.chat.replying import ReplyingView
from redkiln.engine.api.errors import NoVision
from redkiln.engine.common.errors import RedkilnError, Stopped

_TYPING_PAUSE_S = 0.3
_TOO_LONG = (
    "The files take {tokens}, and the context holds {context}. Attach less ({{cancel_draft}} takes them off), "
    "or raise the setting context ({{settings}})."
)


class AttachingView(ReplyingView):
    def __init__(self, session: Session, options: ChatOptions) -> None:
        super().__init__(session, options)
        self._reader = asyncio.Lock()  # a message waits for the files that were attached before it
        self._refusals = 0
        self._code_pages: dict[Target, str] = {}
        self._previewed: list[Target] = []
        self._counted: tuple[list[Attachment], object] = [], None

    def on_text_area_changed(self) -> None:
        if self._previewed or self.mentioned or "@" in self._prompt.text:
            self._preview_mentions()

    def action_attach(self, line: str = "") -> None:
        from redkiln.app.tui.screens.chat.dialogs import ask_for_attachment

        if line:
            self._attach_files(targets_in_line(line))
        else:
            self.app.push_screen(ask_for_attachment(self._attach_files))

    def action_detach(self, name: str = "") -> None:
        kept = [file for file in self.attachments if name and name.rstrip("/") not in _names(file)]
        if name and len(kept) == len(self.attachments):
            raise RedkilnError(f"No attached file or folder is called {name}.")
        self.attachments = kept
        self._draft_changed()

    def _redraw(self) -> None:
        session, files = self.conversation.session, self.files
        if (files, session.loaded) != self._counted:
            self._counted, self._file_tokens = (files, session.loaded), estimate(files) if files else None
            self._count(session, files)
        super()._redraw()

    def _send(self, text: str, insists: bool) -> None:
        """If it `insists`, a name after @ that cannot be read is only text."""
        self._previewed = []
        if self._reading or "@" in text:
            self._outgoing = text
            self._send_once_read(text, insists, self._refusals)
        else:
            self._ask(text)

    def _attach_files(self, targets: Sequence[Target]) -> None:
        self._read_attachments(targets)

    @work
    async def _read_attachments(self, targets: Sequence[Target]) -> None:
        with self._shown_as_reading() as stop:
            async with self._reader:
                collection = Collection(self.attachments, stop)
                for target in targets:
                    try:
                        await self._read(collection, target)
                    except Stopped:
                        self._refusals += 1
                        return
                    except RedkilnError as error:
                        self._refusals += 1
                        await self._report(error)
                self.attachments += collection.attachments
                await self._warn(collection)
        if any(file.image for file in collection.attachments):
            try:
                await on_thread(self.conversation.session.require_vision)
            except NoVision as refusal:
                await self._report(refusal)
            except RedkilnError:  # the load reports it
                pass

    @work
    async def _send_once_read(self, text: str, insists: bool, refusals: int) -> None:
        try:
            with self._shown_as_reading() as stop:
                async with self._reader:
                    if self._refusals != refusals:  # the message must not go without that file
                        raise Stopped
                    collection = Collection(self.attachments, stop)
                    for target in await on_thread(partial(self._mentions, text)):
                        with suppress(*[RedkilnError] * insists):
                            if isinstance(target, RedkilnError):
                                raise target
                            await self._read(collection, target)
        except (Stopped, RedkilnError) as failure:
            self._outgoing = None
            self._prompt.restore(text)
            if isinstance(failure, RedkilnError):
                await self._question(text, failure, "to send the message without that file")
        else:
            self._outgoing = None
            self._ask(text, collection.attachments, collection.warnings)

    @work(exclusive=True, group="mentions")
    async def _preview_mentions(self) -> None:
        """For their tokens to show. What cannot be read is reported when the message is sent."""
        await asyncio.sleep(_TYPING_PAUSE_S)
        text, stop = self._prompt.text, threading.Event()
        if self._prompt.suggestions.chosen and (unfinished := mention_so_far(text)):
            text = text[: unfinished[0]]
        targets = [one for one in await on_thread(partial(self._mentions, text)) if isinstance(one, Target)]
        if targets and targets == self._previewed:
            return
        collection = Collection(self.attachments, stop)
        try:
            for target in targets:
                with suppress(RedkilnError):
                    await on_thread(partial(collection.add, self._decoded(target)))
        finally:
            stop.set()
        self._previewed, self.mentioned = targets, collection.attachments
        self._redraw()

    @work(exclusive=True, group="count")
    async def _count(self, session: Session, files: list[Attachment]) -> None:
        if not (files and (loaded := session.loaded)):
            return
        self._file_tokens = tokens = await on_thread(partial(count_files, session, files))
        self._redraw()
        if (context := loaded.settings.context) and tokens.tokens >= context and self.attachments:
            text = with_keys(self, _TOO_LONG.format(tokens=tokens, context=f"{context:,}"))
            await self._transcript.add_notice(text, "warning")

    def _mentions(self, text: str) -> list[Target | RedkilnError]:
        """A message that is edited has its copies of what it named before."""
        if self.editing and self.editing.role != "user":
            return []
        before = mentions(self.editing.text) if self.editing else {}
        return [target for name, target in mentions(text).items() if name not in before]

    async def _read(self, collection: Collection, target: Target) -> None:
        from redkiln.app.tui.screens.chat.lists import CodePageDialog

        try:
            await on_thread(partial(collection.add, self._decoded(target)))
        except NeedsEncoding as need:
            if not (choices := await on_thread(need.choices)):
                raise
            if not (encoding := await self.app.push_screen_wait(CodePageDialog(target.path.name, choices))):
                raise RedkilnError(f"{target.path.name} was not attached, as no code page was chosen.") from need
            self._code_pages[target] = encoding
            await on_thread(partial(collection.add, self._decoded(target)))

    def _decoded(self, target: Target) -> Target:
        return target._replace(encoding=self._code_pages.get(target, target.encoding))

    async def _warn(self, collection: Collection) -> None:
        for warning in collection.warnings:
            await self._transcript.add_notice(warning, "warning")

    @contextmanager
    def _shown_as_reading(self) -> Iterator[threading.Event]:
        self._reading.add(stop := threading.Event())
        self._draft_changed()
        try:
            yield stop
        finally:
            stop.set()
            self._reading.discard(stop)
            if self.is_attached:
                self._draft_changed()


def _names(file: Attachment) -> tuple[str, str]:
    return file.name, file.source.rstrip("/")
