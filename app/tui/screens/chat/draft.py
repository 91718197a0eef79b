"""The chat's draft: the prompt, its files and an edit under way. None of it is lost on quitting, or in a crash."""

import asyncio
import threading
from contextlib import suppress

from textual import work
from textual.screen import Screen

from redkiln.app.chat.attachments import Attachment
from redkiln.app.chat.counting import FileTokens
from redkiln.app.chat.drafts import Draft, DraftFile
from redkiln.app.chat.records import ChatMessage
from redkiln.app.common.display import printable
from redkiln.app.tui.screens.chat.commands import suggest
from redkiln.app.tui.widgets.prompt import Prompt
from redkiln.engine.common.errors import RedkilnError

_SAVE_INTERVAL_S = 0.5


class DraftView(Screen[None]):
    AUTO_FOCUS = "Prompt"

    def __init__(self) -> None:
        super().__init__()
        self.attachments: list[Attachment] = []
        self.editing: ChatMessage | None = None
        self.mentioned: list[Attachment] = []
        """What the text names with @. They are read again when it is sent."""
        self._prompt = Prompt(suggest)
        self._file_tokens: FileTokens | None = None
        self._reading: set[threading.Event] = set()
        self._outgoing: str | None = None
        """A message that waits for its files."""
        self._draft_before_edit = Draft()
        self._draft_file = DraftFile()
        self._saving_draft = asyncio.Lock()

    def on_mount(self) -> None:
        self.call_after_refresh(self._keep_drafts)

    def on_unmount(self) -> None:
        with suppress(RedkilnError):  # quitting has asked already
            self._draft_file.save(self.draft)
        self._draft_file.close()
        for stop in self._reading:
            stop.set()

    @property
    def draft(self) -> Draft:
        """All that is unsent."""
        before, edited = self._draft_before_edit, self.editing
        typed = [self._outgoing or "", *self._prompt.unsent]
        texts = [before.text, *(text for text in typed if not (edited and text == edited.text))]
        files = [file for file in self.attachments if not (edited and file in edited.attachments)]
        return Draft("\n\n".join(filter(str.strip, texts)), (*before.attachments, *files))

    @property
    def files(self) -> list[Attachment]:
        """All that the next message goes with."""
        return list(dict.fromkeys([*self.attachments, *self.mentioned]))

    async def save_draft(self) -> RedkilnError | None:
        """Returns the failure, if any."""
        async with self._saving_draft:
            try:
                if (draft := self.draft) != self._draft_file.saved:
                    await asyncio.to_thread(self._draft_file.save, draft)
            except RedkilnError as failure:
                return failure if draft else None
        return None

    def _redraw(self) -> None:
        self._prompt.may_be_empty = bool(self.attachments)

    def _draft_changed(self) -> None:
        self._redraw()
        self.refresh_bindings()

    def _edit(self, message: ChatMessage | None) -> None:
        if message:
            self._draft_before_edit = self.draft
            self.editing, self.attachments = message, list(message.attachments)
            self._prompt.start_over(message.text)
            self._draft_changed()

    def _take_up_draft(self) -> None:
        """After an edit."""
        draft, self._draft_before_edit = self._draft_before_edit, Draft()
        self._hand_back(draft)

    def _hand_back(self, draft: Draft) -> None:
        self._prompt.restore(draft.text)
        self.attachments[:0] = draft.attachments

    @work
    async def _keep_drafts(self) -> None:
        async with self._saving_draft:
            try:
                if draft := await asyncio.to_thread(self._draft_file.take_up):
                    self._hand_back(draft)
                    self._draft_changed()
            except RedkilnError as failure:
                self.notify(printable(str(failure)), severity="error", markup=False)
        while True:
            await asyncio.sleep(_SAVE_INTERVAL_S)
            await self.save_draft()
