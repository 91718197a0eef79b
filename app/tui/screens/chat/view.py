"""The chat's layout, and the view of its jobs: loads and replies. `ChatScreen` adds what the keys do."""

import asyncio
import threading
from collections.abc import Callable, Iterable

from textual import work
from textual.app import ComposeResult

from redkiln.app.chat.conversation import DroppedTurns
from redkiln.app.chat.drafts import Draft
from redkiln.app.chat.recorded import Exchange, RecordedConversation
from redkiln.app.chat.records import ChatMessage, ChatOptions
from redkiln.app.chat.store import ChatStore
from redkiln.app.common.display import describe_engine, describe_reply, describe_spill
from redkiln.app.measure.telemetry import READING_INTERVAL_S, Telemetry
from redkiln.app.session.remembered import ModelGone
from redkiln.app.session.session import Session
from redkiln.app.tui.common.background import in_batches
from redkiln.app.tui.common.collector import collect_if_due
from redkiln.app.tui.keys.bindings import with_keys
from redkiln.app.tui.screens.chat.draft import DraftView
from redkiln.app.tui.screens.chat.prompt_border import context_gauge, frame_title
from redkiln.app.tui.screens.chat.tune_offer import TUNE_OFFER, take_tune_offer
from redkiln.app.tui.screens.question import Question
from redkiln.app.tui.widgets.activity import Activity
from redkiln.app.tui.widgets.download_line import DownloadLine
from redkiln.app.tui.widgets.footer import FittedFooter
from redkiln.app.tui.widgets.reply import Reply
from redkiln.app.tui.widgets.status import StatusBar
from redkiln.app.tui.widgets.transcript import INTERRUPTED, Transcript, entry_for
from redkiln.engine.api.events import Event, Finished, Fragment, Loaded, Progress
from redkiln.engine.common.errors import RedkilnError, Stopped
from redkiln.engine.text.window import Fitted

_HINTS = {
    "new": "{new_line} new line · {attach} attach · {chat_options} system prompt · Up earlier prompts",
    "begun": "{regenerate} regenerate · {messages} copy or edit · {attach} attach · {chat_options} options",
    "editing": "Enter sends it in place of the old message · {cancel_draft} cancels",
}
_COPIED = "Another window has changed this chat, so what follows here is saved as a chat of its own."
_NO_SWITCH = "This model reasoned all the same: its chat template cannot turn that off. {fold} folds it away."


class ChatView(DraftView):
    def __init__(self, session: Session, system: str | None) -> None:
        super().__init__()
        self.store = ChatStore()
        self._first_options = ChatOptions(system or "")
        self.conversation = RecordedConversation.new(session, self.store, self._first_options)
        self.replying = False
        self.telemetry = Telemetry(session)
        self._engine = asyncio.Lock()  # one job at a time: a message sent during the load waits for it
        self._stops: set[threading.Event] = set()
        self._transcript, self._activity = Transcript(), Activity()
        self._status = StatusBar(self.telemetry)
        self._reply: Reply | None = None
        self._prompt_tokens = self._dropped = 0
        self._used_tokens: int | None = 0
        """Unknown in a chat that a crash cut off, until its next reply."""
        self._told_of_saving: str | None = None
        self._dropped_by_chat: dict[int, DroppedTurns] = {}
        """Of the chats that were left. One that came back with other turns dropped would miss the KV cache."""

    @property
    def session(self) -> Session:
        """The one that may hold the GPU. A chat that is only being read may name another model."""
        return self.telemetry.session

    def compose(self) -> ComposeResult:
        yield from (self._transcript, self._activity, self._prompt, self._status, DownloadLine(), FittedFooter())

    def on_mount(self) -> None:
        self._redraw()
        self.call_after_refresh(self._open_store)
        self._watch_sensors()

    def on_screen_resume(self) -> None:
        self._redraw()

    def on_unmount(self) -> None:
        if self.replying or self.conversation.save_failure:
            self.conversation.save()
        self.store.close()
        self.session.close()

    def switch_model(self, spec: str | None) -> None:
        """The chat goes on with that model. None changes nothing."""
        if spec and self._is_free():
            self.conversation.session = self.session.for_model(spec)
            self._stop_jobs()
            self._load()

    def choose_model(self) -> None:
        from redkiln.app.tui.screens.models.screen import ModelsScreen  # kept out of the first paint's imports

        self.app.push_screen(ModelsScreen(self.session.command_line), self.switch_model)

    def _is_free(self) -> bool:
        if self.replying:
            self.notify(with_keys(self, "Wait for the reply, or press {stop} to stop it."), markup=False)
        return not self.replying

    def _stop_jobs(self) -> None:
        for stop in self._stops:
            stop.set()

    def _redraw(self) -> None:
        conversation, prompt = self.conversation, self._prompt
        loaded = conversation.session.loaded
        title = frame_title(conversation, self.attachments, bool(self.editing))
        gauge = context_gauge(self._used_tokens, loaded.settings.context if loaded else None, self._dropped)
        if (title.markup, gauge.markup) != (prompt.border_title, prompt.border_subtitle):
            prompt.border_title, prompt.border_subtitle = title, gauge
        super()._redraw()
        state = "editing" if self.editing else "begun" if conversation.chat.messages else "new"
        self._activity.show_hint("" if self.replying else with_keys(prompt, _HINTS[state]))

    def _remember_dropped(self) -> None:
        if chat_id := self.conversation.chat.id:
            self._dropped_by_chat[chat_id] = self.conversation.dropped

    async def _present(self, conversation: RecordedConversation, message_id: int | None = None) -> None:
        self._remember_dropped()
        conversation.dropped = self._dropped_by_chat.pop(conversation.chat.id or 0, conversation.dropped)
        self.conversation, messages = conversation, conversation.chat.messages
        last = messages[-1].finished if messages else None
        self._used_tokens = last.prompt_tokens + last.generated_tokens if last else None if messages else 0
        self._dropped = 0
        at = next((at for at, message in enumerate(messages) if message_id and message.id == message_id), None)
        await self._show_messages(messages, at)
        self._redraw()
        self.refresh_bindings()

    async def _show_messages(self, messages: Iterable[ChatMessage], at: int | None = None) -> None:
        await self._transcript.show([entry_for(message, self.conversation.chat.model) for message in messages], at)

    async def _save(self) -> None:
        await asyncio.to_thread(self.conversation.save)
        await self._tell_of_saving()

    async def _tell_of_saving(self) -> None:
        failure = self.conversation.save_failure
        if (cause := failure.cause if failure else None) != self._told_of_saving:
            self._told_of_saving = cause
            if failure:
                advice = with_keys(self, "This chat goes on unsaved; {export_chat} exports it.")
                await self._transcript.add_notice(f"{failure}\n{advice}", "error")
            elif self.conversation.chat.id:
                await self._transcript.add_notice("Saving works again, and all of this chat is saved.")
        self._redraw()

    async def _report(self, failure: Exception) -> None:
        if isinstance(failure, Stopped):
            reloads = "" if self.session.worker_pid else " The next message loads the model."
            await self._transcript.add_notice(f"{str(failure) or 'Stopped.'}{reloads}")
            return
        await self._transcript.add_notice(str(failure), "error")
        if isinstance(failure, ModelGone) and self.is_active:
            question = Question(failure.cause, "Choose another model for this chat?")
            self.app.push_screen(question, lambda agrees: self.choose_model() if agrees else None)

    @work
    async def _open_store(self) -> None:
        try:
            earlier = await asyncio.to_thread(self.store.recent_prompts)
            self._prompt.sent = earlier + self._prompt.sent
            await asyncio.to_thread(self.store.database.prepare)
        except RedkilnError as failure:
            await self._transcript.add_notice(str(failure), "error")

    @work
    async def _watch_sensors(self) -> None:
        was_spilled = False
        while True:
            self.telemetry.record(await asyncio.to_thread(self.telemetry.read_sensors))
            if (spilled := self.telemetry.spilled_bytes) and not was_spilled:
                await self._transcript.add_notice(describe_spill(spilled), "warning")
            was_spilled = bool(spilled)
            self._redraw()
            await asyncio.sleep(READING_INTERVAL_S)

    @work
    async def _load(self) -> None:
        session = self.conversation.session
        failure = await self._follow(session, session.load, self._new_stop())
        if failure and session is self.conversation.session and not self.replying:
            await self._report(failure)
        elif not failure and not self.replying:
            await self._save()

    def _begin(self, exchange: Exchange) -> None:
        self.replying = self._transcript.awaits_reply = True
        self._exchange(exchange, self._new_stop())

    @work
    async def _exchange(self, exchange: Exchange, stop: threading.Event) -> None:
        conversation, asked = self.conversation, entry_for(exchange.asked)
        await asyncio.to_thread(conversation.save)
        if exchange.replaces or self.editing:
            await self._show_messages(one for one in conversation.leading_to(exchange) if one is not exchange.asked)
        if exchange.is_new or exchange.replaces:
            await self._transcript.add(asked, jump=True)
        else:
            await self._transcript.go_to_end()
        was_edit, self.editing = self.editing, None
        await self._tell_of_saving()
        before = self._used_tokens, self._dropped
        failure = await self._follow(conversation.session, lambda stop: conversation.answer(exchange, stop), stop)
        if reply := exchange.reply:
            assert self._reply
            await self._reply.finish(describe_reply(reply.finished) if reply.finished else INTERRUPTED)
            if conversation.was_copied:
                conversation.was_copied = False
                await self._transcript.add_notice(_COPIED, "warning")
            if reply.reasoning and conversation.options.reasoning is False:
                await self._transcript.add_notice(with_keys(self, _NO_SWITCH), "warning")
            if not (failure or stop.is_set() or self.session.tuned) and take_tune_offer():
                await self._transcript.add_notice(with_keys(self, TUNE_OFFER))
        else:
            self._used_tokens, self._dropped = before
            if exchange.replaces:
                await self._show_messages(conversation.chat.messages)
            elif exchange.is_new:
                await self._transcript.withdraw(asked)
            if exchange.is_new:  # no reply began: hand the message back
                if exchange.replaces:
                    self._edit(was_edit)
                    self._prompt.start_over()
                    self.attachments = []
                self._hand_back(Draft(exchange.asked.text, exchange.asked.attachments))
                await self.save_draft()
                await asyncio.to_thread(conversation.forget_taken_back)
            if not failure:
                await self._transcript.add_notice("Stopped while reading the prompt.")
        if failure:
            await self._report(failure)
        await self._tell_of_saving()
        self._reply = None
        self.replying = self._transcript.awaits_reply = False
        self._redraw()
        self.refresh_bindings()
        self.call_after_refresh(collect_if_due)

    def _new_stop(self) -> threading.Event:
        self._stops.add(stop := threading.Event())
        self.refresh_bindings()
        return stop

    async def _follow(
        self, session: Session, job: Callable[[threading.Event], Iterable[Event]], stop: threading.Event
    ) -> Exception | None:
        """Show a job's events. Return what ended it early."""
        async with self._engine:
            try:
                if session is not self.session:
                    await asyncio.to_thread(self.session.close)
                    self.telemetry.session = session
                    self.telemetry.decode_tps = None
                async for batch in in_batches(job(stop)):
                    await self._show(batch, stop)
            except (Stopped, RedkilnError) as failure:
                return failure
            finally:
                self._stops.discard(stop)
                self.telemetry.note_idle()
                if self.is_attached:
                    self._activity.show(None)
                    self._status.redraw()
                    self.refresh_bindings()
        return None

    async def _show(self, batch: list[Event], stop: threading.Event) -> None:
        for event in batch:
            self.telemetry.note(event)
            if isinstance(event, Loaded):
                self._dropped, chat, model = 0, self.conversation.chat, self.session.model
                if chat.messages and chat.model_path and model and model.path != chat.model_path:
                    await self._transcript.add_notice(f"The chat goes on with {model.name}.")
                await self._transcript.add_notice(describe_engine(event))
                for note in event.notes:
                    await self._transcript.add_notice(note, "warning")
            elif isinstance(event, Fitted):
                await self._note_fit(event)
            elif isinstance(event, Fragment | Finished):
                self._used_tokens = self._prompt_tokens + event.generated_tokens
        if not stop.is_set():
            self._activity.show(batch[-1] if isinstance(batch[-1], Progress) else None)
        if fragments := [event for event in batch if isinstance(event, Fragment)]:
            self._reply = self._reply or await self._transcript.add_reply()
            await self._reply.extend(fragments)

    async def _note_fit(self, fitted: Fitted) -> None:
        if fitted.dropped_turns > self._dropped:
            kept = "They stay in this chat" + (
                ", and the system prompt is kept." if self.conversation.options.system else "."
            )
            cause = f"The context is full, so the model no longer sees the oldest {fitted.dropped_turns:,} messages."
            await self._transcript.add_notice(f"{cause} {kept}", "warning")
        self._prompt_tokens = self._used_tokens = fitted.prompt_tokens
        self._dropped = fitted.dropped_turns
        self._redraw()
