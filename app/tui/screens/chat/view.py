"""The chat's layout, and the view of its jobs: loads and replies. `ChatScreen` adds what the keys do."""

import asyncio
import threading
from collections.abc import Callable, Iterable, Sequence

from textual import work
from textual.app import ComposeResult

from redkiln.app.chat.conversation import DroppedTurns
from redkiln.app.chat.last_model import note_last_model
from redkiln.app.chat.recorded import ImagesLeftOut, RecordedConversation
from redkiln.app.chat.records import ChatMessage, ChatOptions
from redkiln.app.chat.store import ChatStore
from redkiln.app.common.display import describe_engine, describe_spill
from redkiln.app.measure.telemetry import READING_INTERVAL_S, Telemetry
from redkiln.app.session.remembered import ModelGone
from redkiln.app.session.session import Session
from redkiln.app.tui.common.background import in_batches
from redkiln.app.tui.keys.bindings import with_keys
from redkiln.app.tui.screens.chat.draft import DraftView
from redkiln.app.tui.screens.chat.prompt_border import NEARLY_FULL, context_gauge, files_gauge, frame_title
from redkiln.app.tui.screens.question import Question
from redkiln.app.tui.widgets.activity import Activity
from redkiln.app.tui.widgets.download_line import DownloadLine
from redkiln.app.tui.widgets.footer import FittedFooter
from redkiln.app.tui.widgets.reply import Reply, ReplyText
from redkiln.app.tui.widgets.status import StatusBar
from redkiln.app.tui.widgets.transcript import Entry, Transcript, entry_for
from redkiln.engine.api.errors import NoVision
from redkiln.engine.api.events import Event, Finished, Fragment, Loaded, Progress, ReloadedForImages
from redkiln.engine.common.errors import RedkilnError, Stopped
from redkiln.engine.text.window import Fitted

_HINTS = {
    "new": "{new_line} new line · {attach} attach · {chat_options} system prompt · Up earlier prompts",
    "begun": "{regenerate} regenerate · {messages} copy or edit · {attach} attach · {chat_options} options",
    "versions": "{previous_version}, {next_version} versions · {regenerate} regenerate · {messages} copy or edit",
    "cut": "{continue} continue the reply · {regenerate} regenerate · {messages} copy or edit",
    "cut and full": "The context is nearly full · {summarise} summarise · {continue} continue the reply",
    "full": "The context is nearly full. {summarise} or /summarise makes room.",
    "editing": "Enter keeps it as a new version, beside the old · {cancel_draft} cancels",
    "reading": "Reading the files… {stop} stops",
    "suggesting": "Tab completes · Up and Down choose · Esc closes the list",
}
_DROPPED = (
    "The context is full, so the model no longer sees the oldest {count} messages. They stay in this chat{system}. "
    "To give it a summary of them, press {{summarise}} or type /summarise."
)
_NO_VISION = "The draft is kept. {models} switches the model, and /detach takes the files off."
_IMAGES_LEFT_OUT = "This model cannot read images, so it is only told that earlier messages had some."


class ChatView(DraftView):
    def __init__(self, session: Session, options: ChatOptions) -> None:
        super().__init__()
        self.store = ChatStore()
        self._first_options = options
        self.conversation = RecordedConversation.new(session, self.store, self._first_options)
        self.replying = False
        self.telemetry = Telemetry(session)
        self._engine = asyncio.Lock()  # one job at a time: a message sent during the load waits for it
        self._stops: set[threading.Event] = set()
        self._transcript, self._activity = Transcript(), Activity()
        self._status = StatusBar(self.telemetry)
        self._reply: Reply | None = None
        self._reply_heading = ""
        self._told_of_engine = ""
        self._told_of_images: object = None
        self._questioned: str | None = None
        """A message that was handed back with a doubt. Sent again unchanged, it goes as it is."""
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
        yield from (self._transcript, self._prompt.suggestions, self._activity, self._prompt)
        yield from (self._status, DownloadLine(), FittedFooter())

    def on_mount(self) -> None:
        self._redraw()
        self.call_after_refresh(self._open_store)
        self._watch_sensors()
        self.watch(self._prompt.suggestions, "highlighted", self._draft_changed, init=False)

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

        self.app.push_screen(ModelsScreen(self.session.command_line, session=self.session), self.switch_model)

    def _is_free(self) -> bool:
        if is_waiting := self.replying or self._outgoing is not None:
            self.notify(with_keys(self, "Wait for the reply, or press {stop} to stop it."), markup=False)
        return not is_waiting

    def _stop_jobs(self) -> None:
        for stop in self._stops:
            stop.set()

    def _redraw(self) -> None:
        conversation, prompt = self.conversation, self._prompt
        context = loaded.settings.context if (loaded := conversation.session.loaded) else None
        title = frame_title(conversation, self.files, self.editing)
        gauge = files_gauge(self._file_tokens, context) + context_gauge(self._used_tokens, context, self._dropped)
        if (title.markup, gauge.markup) != (prompt.border_title, prompt.border_subtitle):
            prompt.border_title, prompt.border_subtitle = title, gauge
        super()._redraw()
        chat = conversation.chat
        is_cut = chat.messages and chat.messages[-1].is_cut and chat.messages[-1].origin != "edited"
        is_full = context and (self._used_tokens or 0) > NEARLY_FULL * context
        states = {
            "reading": self._reading,
            "suggesting": prompt.suggestions.chosen,
            "editing": self.editing,
            "new": not chat.messages,
            "cut and full": is_cut and is_full,
            "cut": is_cut,
            "full": is_full,
            "versions": chat.hidden,
        }
        state = next((state for state, holds in states.items() if holds), "begun")
        is_quiet = self.replying and state not in ("reading", "suggesting")
        self._activity.show_hint("" if is_quiet else with_keys(prompt, _HINTS[state]))

    def _remember_dropped(self) -> None:
        if chat_id := self.conversation.chat.id:
            self._dropped_by_chat[chat_id] = self.conversation.dropped

    async def _present(self, conversation: RecordedConversation, message_id: int | None = None) -> None:
        self._remember_dropped()
        conversation.dropped = self._dropped_by_chat.pop(conversation.chat.id or 0, conversation.dropped)
        self.conversation, chat = conversation, conversation.chat
        if found := next((one for one in chat.hidden if one.id == message_id), None):
            conversation.show(found)
        await self._show_chat(
            next((at for at, one in enumerate(chat.messages) if message_id and one.id == message_id), None)
        )

    async def _show_chat(self, at: int | None = None) -> None:
        self._note_use()
        await self._show_messages(self.conversation.chat.messages, at)
        self._draft_changed()

    def _note_use(self) -> None:
        self._used_tokens, self._dropped = self.conversation.chat.tokens_in_use, 0

    async def _show_messages(self, messages: Sequence[ChatMessage], at: int | None = None) -> None:
        await self._transcript.show(self._entries(messages), at)

    def _entries(self, messages: Sequence[ChatMessage]) -> list[Entry]:
        chat = self.conversation.chat
        versions = chat.versions()
        return [entry_for(message, chat.model, versions.get(message, ())) for message in messages]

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
        advice = f"\n{with_keys(self, _NO_VISION)}" if isinstance(failure, NoVision) else ""
        await self._transcript.add_notice(f"{failure}{advice}", "error")
        if isinstance(failure, ModelGone) and self.is_active:
            question = Question(failure.cause, "Choose another model for this chat?")
            self.app.push_screen(question, lambda agrees: self.choose_model() if agrees else None)

    async def _question(self, text: str, doubt: RedkilnError, purpose: str) -> None:
        self._questioned = text
        await self._transcript.add_notice(f"{doubt}\nPress Enter again {purpose}.", "error")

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
                await self._note_load(event)
            elif isinstance(event, ReloadedForImages):
                await self._transcript.add_notice(event.message, "warning")
            elif isinstance(event, ImagesLeftOut) and self._told_of_images != (
                pair := (self.conversation, self.session)
            ):
                self._told_of_images = pair
                await self._transcript.add_notice(_IMAGES_LEFT_OUT, "warning")
            elif isinstance(event, Fitted):
                await self._note_fit(event)
            elif isinstance(event, Fragment | Finished):
                self._used_tokens = self._prompt_tokens + event.generated_tokens
        if not stop.is_set():
            self._activity.show(batch[-1] if isinstance(batch[-1], Progress) else None)
        if fragments := [event for event in batch if isinstance(event, Fragment)]:
            self._reply = self._reply or await self._transcript.add_reply(ReplyText(heading=self._reply_heading))
            await self._reply.extend(fragments)

    async def _note_load(self, loaded: Loaded) -> None:
        self._dropped, chat, model = 0, self.conversation.chat, self.session.model
        assert model
        if chat.messages and chat.model_path and model.path != chat.model_path:
            await self._transcript.add_notice(f"The chat goes on with {model.name}.")
        if (engine := describe_engine(loaded)) != self._told_of_engine:
            self._told_of_engine = engine
            await self._transcript.add_notice(engine)
        for note in loaded.notes:
            await self._transcript.add_notice(note, "warning")
        await asyncio.to_thread(note_last_model, model)

    async def _note_fit(self, fitted: Fitted) -> None:
        if fitted.dropped_turns > self._dropped:
            system = ", and the system prompt is kept" * bool(self.conversation.options.system)
            text = _DROPPED.format(count=f"{fitted.dropped_turns:,}", system=system)
            await self._transcript.add_notice(with_keys(self, text), "warning")
        self._prompt_tokens = self._used_tokens = fitted.prompt_tokens
        self._dropped = fitted.dropped_turns
        self._redraw()
