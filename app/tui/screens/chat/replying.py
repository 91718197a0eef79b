"""An exchange from its message to its reply, and the versions of both."""

import asyncio
import threading
from collections.abc import Sequence

from textual import work

from redkiln.app.chat.attachments import Attachment
from redkiln.app.chat.drafts import Draft
from redkiln.app.chat.recorded import Exchange
from redkiln.app.chat.records import ChatMessage
from redkiln.app.tui.common.collector import collect_if_due
from redkiln.app.tui.keys.bindings import with_keys
from redkiln.app.tui.screens.chat.tune_offer import TUNE_OFFER, take_tune_offer
from redkiln.app.tui.screens.chat.view import ChatView
from redkiln.app.tui.widgets.reply import ReplyText
from redkiln.app.tui.widgets.transcript import SUMMARY_HEADING, Entry, caption

_COPIED = "Another window has changed this chat, so what follows here is saved as a chat of its own."
_NO_SWITCH = "This model reasoned all the same: its chat template cannot turn that off. {fold} folds it away."
_KEPT = "The reply so far is kept. {continue} continues it, and {regenerate} starts it again."


class ReplyingView(ChatView):
    def action_regenerate(self) -> None:
        self._begin(self.conversation.ask_again())

    def action_continue(self) -> None:
        self._begin(self.conversation.ask_to_continue())

    def action_summarise(self) -> None:
        self._begin(self.conversation.ask_for_summary())

    def action_edit_last(self) -> None:
        self._edit(self.conversation.latest_question)

    def action_edit_reply(self) -> None:
        self._edit(self.conversation.chat.messages[-1])

    async def action_version(self, step: int) -> None:
        if message := self.conversation.chat.next_branch(step):
            await self._show_version(message)

    async def _show_version(self, message: ChatMessage) -> None:
        before = self.conversation.chat.messages
        self.conversation.show(message)
        pairs = enumerate(zip(before, self.conversation.chat.messages, strict=False))
        await self._show_chat(next((at for at, (old, new) in pairs if old is not new), None))
        await self._save()

    @work
    async def _keep_edit(self, reply: ChatMessage, text: str) -> None:
        self.editing = None
        self._take_up_draft()
        if text != reply.text:
            edited = self.conversation.edit_reply(reply, text)
            await self._show_chat(self.conversation.chat.messages.index(edited))
        await self._save()

    def _ask(self, text: str, mentioned: Sequence[Attachment] = (), warnings: Sequence[str] = ()) -> None:
        draft = Draft(text, tuple(self.attachments))
        exchange = self.conversation.ask(text, [*self.attachments, *mentioned], self.editing)
        self.attachments, self.mentioned = [], []
        if self.editing:
            self.editing = None
            self._take_up_draft()
        self._begin(exchange, draft, warnings)

    def _begin(self, exchange: Exchange, draft: Draft | None = None, warnings: Sequence[str] = ()) -> None:
        """`draft` comes back if the message gets no reply."""
        self.replying = self._transcript.awaits_reply = True
        self._exchange(exchange, draft, warnings, self._new_stop())

    @work
    async def _exchange(
        self, exchange: Exchange, draft: Draft | None, warnings: Sequence[str], stop: threading.Event
    ) -> None:
        conversation, before = self.conversation, (self._used_tokens, self._dropped)
        await asyncio.to_thread(conversation.save)
        asked = await self._show_opening(exchange)
        for warning in warnings:
            await self._transcript.add_notice(warning, "warning")
        await self._tell_of_saving()
        failure = await self._follow(conversation.session, lambda stop: conversation.answer(exchange, stop), stop)
        if reply := exchange.reply:
            await self._show_ending(reply, may_offer=not (failure or stop.is_set()))
        else:
            self._used_tokens, self._dropped = before
            if exchange.instead_of:
                await self._show_messages(conversation.chat.messages)
            elif asked:
                await self._transcript.withdraw(asked)
            if draft is not None:
                await self._take_back(draft, exchange.instead_of)
            if not failure:
                await self._transcript.add_notice("Stopped while reading the prompt.")
        if failure:
            await self._report(failure)
            if reply and reply.is_cut:
                await self._transcript.add_notice(with_keys(self, _KEPT))
        await self._tell_of_saving()
        self._reply = None
        self.replying = self._transcript.awaits_reply = False
        self._draft_changed()
        self.call_after_refresh(collect_if_due)

    async def _show_opening(self, exchange: Exchange) -> Entry | None:
        """Returns the new message's entry, if there is one."""
        if earlier := exchange.instead_of:
            await self._show_messages([one for one in exchange.context if one is not exchange.asked])
        await self._transcript.go_to_end()
        self._reply_heading = SUMMARY_HEADING * exchange.summarises
        if exchange.asked:
            await self._transcript.add(entry := self._entries([exchange.asked])[0])
            return entry
        if exchange.summarises:
            self._prompt_tokens = 0
        elif exchange.continues and earlier:
            self._reply = await self._transcript.add_reply(ReplyText(earlier.text, earlier.reasoning))
        return None

    async def _show_ending(self, reply: ChatMessage, may_offer: bool) -> None:
        conversation = self.conversation
        assert self._reply
        await self._reply.finish(caption(reply, reply.model, conversation.chat.versions().get(reply, ())))
        if reply.role == "summary":
            self._note_use()
        if conversation.was_copied:
            conversation.was_copied = False
            await self._transcript.add_notice(_COPIED, "warning")
        if reply.reasoning and conversation.options.reasoning is False:
            await self._transcript.add_notice(with_keys(self, _NO_SWITCH), "warning")
        if may_offer and not self.session.tuned and take_tune_offer():
            await self._transcript.add_notice(with_keys(self, TUNE_OFFER))

    async def _take_back(self, draft: Draft, edited: ChatMessage | None) -> None:
        if edited:
            self._edit(edited)
            self._prompt.start_over()
            self.attachments = []
        self._hand_back(draft)
        await self.save_draft()
        await asyncio.to_thread(self.conversation.forget_taken_back)
