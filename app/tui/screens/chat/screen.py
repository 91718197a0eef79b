"""The chat: what each key does."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, ClassVar

from textual import work
from textual.binding import Binding, BindingType

from redkiln.app.chat.recorded import RecordedConversation
from redkiln.app.chat.records import ChatOptions, ChatSummary
from redkiln.app.library.hub.obtain import find_local
from redkiln.app.session.remembered import find_again
from redkiln.app.session.session import Session
from redkiln.app.tui.common.errors import notify_error
from redkiln.app.tui.keys.bindings import with_keys
from redkiln.app.tui.screens.chat.choices import ChoicesView
from redkiln.app.tui.screens.chat.commands import COMMANDS, parse_command
from redkiln.app.tui.screens.monitor import MonitorScreen
from redkiln.app.tui.screens.question import Question
from redkiln.app.tui.widgets.prompt import Prompt
from redkiln.engine.api.events import Progress
from redkiln.engine.common.errors import RedkilnError

if TYPE_CHECKING:
    from redkiln.app.tui.screens.server import Serving

_CATCH_UP_INTERVAL_S = 1.0
_UNANSWERED = "This message got no reply. {regenerate} asks for one; otherwise the model will not see it."


class ChatScreen(ChoicesView):
    """Dialogs and other screens are imported when they open, to keep them out of the first paint."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "stop", "Stop", priority=True, id="stop", tooltip="Stop a reply, a load or a download"),
        Binding("escape", "cancel_draft", "Cancel", priority=True, id="cancel_draft",
                tooltip="Give up an edit, or take the attached files off"),
        Binding("ctrl+n", "new_chat", "New", id="new_chat", tooltip="Start a new chat"),
        Binding("ctrl+f", "chats", "Chats", id="chats", tooltip="Search, open, rename, export or delete saved chats"),
        Binding("ctrl+o", "models", "Models", id="models", tooltip="Get a model, or switch this chat to another"),
        Binding("f4", "tune", "Tune", id="tune", tooltip="Find faster settings for this model on this card"),
        Binding("f5", "rates", "Rates", id="rates", tooltip="Measure, compare and share rates rows"),
        Binding("f2", "monitor", "Monitor", id="monitor", tooltip="Watch speed, memory and the card's sensors"),
        Binding("f3", "doctor", "Doctor", id="doctor", tooltip="Check the card, its driver and the runtimes"),
        Binding("ctrl+b", "serve", "Serve", id="serve", tooltip="Let editors and agents use this model"),
        Binding("ctrl+r", "regenerate", "Regenerate", show=False, id="regenerate",
                tooltip="Answer the last message again, and keep the earlier version"),
        Binding("alt+left", "version(-1)", "Earlier version", priority=True, show=False, id="previous_version",
                tooltip="Show the version before this one. With no draft, Left does too"),
        Binding("alt+right", "version(1)", "Later version", priority=True, show=False, id="next_version",
                tooltip="Show the version after this one. With no draft, Right does too"),
        Binding("ctrl+down", "continue", "Continue", show=False, id="continue",
                tooltip="Go on with a reply that was stopped, cut off or edited"),
        Binding("alt+s", "summarise", "Summarise", priority=True, show=False, id="summarise",
                tooltip="Sum the chat up, to make room in the context"),
        Binding("ctrl+g", "messages", "Copy or edit", show=False, id="messages",
                tooltip="Copy a message or a code block, or edit a message or a reply"),
        Binding("ctrl+up", "edit_last", "Edit last", show=False, id="edit_last",
                tooltip="Edit your last message and send it again"),
        Binding("ctrl+l", "attach", "Attach", show=False, id="attach",
                tooltip="Attach documents, images or a folder to the message"),
        Binding("alt+p", "personas", "Personas", priority=True, show=False, id="personas",
                tooltip="Use or save a system prompt with its sampling"),
        Binding("ctrl+s", "options", "Chat options", show=False, id="chat_options",
                tooltip="Set this chat's system prompt and sampling"),
        Binding("ctrl+t", "fold", "Fold reasoning", show=False, id="fold", tooltip="Fold or unfold the reasoning"),
        Binding("f8", "reasoning", "Reasoning on/off", show=False, id="reasoning",
                tooltip="Turn the model's thinking off or on in this chat"),
        Binding("f9", "unload", "Unload", show=False, id="unload",
                tooltip="Free the GPU; the next message loads the model again"),
        Binding("f12", "export", "Export", show=False, id="export_chat", tooltip="Save this chat as Markdown or JSON"),
        Binding("pageup", "page(-1)", "Scroll up", priority=True, show=False, id="page_up", tooltip="Scroll up"),
        Binding("pagedown", "page(1)", "Scroll down", priority=True, show=False, id="page_down", tooltip="Scroll down"),
    ]  # fmt: skip

    def __init__(self, session: Session, options: ChatOptions, conversation_id: int | None = None) -> None:
        super().__init__(session, options)
        self._first_id = conversation_id
        self._serving: Serving | None = None

    def on_mount(self) -> None:
        self._keep_up()
        if self._first_id is None:
            self.call_after_refresh(self._load)
        else:
            self.call_after_refresh(self._open, self._first_id, None, loads=True)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        messages, is_answering = self.conversation.chat.messages, self.replying or self._outgoing is not None
        is_busy, may_change = bool(self._stops or self._reading) or is_answering, not (is_answering or self.editing)
        last = messages[-1] if messages and may_change else None
        is_suggesting = self._prompt.suggestions.chosen is not None  # Esc then closes that list
        allowed = {
            "stop": is_busy and not is_suggesting,
            "cancel_draft": not (is_busy or is_suggesting) and bool(self.editing or self.attachments),
            "unload": not is_busy and self.session.loaded is not None,
            "version": may_change and bool(self.conversation.chat.hidden),
            "continue": bool(last and last.is_cut),
            "edit_reply": bool(last and last.role != "user"),
            "detach": bool(self.attachments),
            **dict.fromkeys(("new_chat", "chats", "models"), not is_answering),
            **dict.fromkeys(("regenerate", "edit_last", "summarise"), last is not None),
            **dict.fromkeys(("messages", "export"), bool(messages)),
            **dict.fromkeys(("tune", "rates"), not is_busy and self.session.model is not None),
        }
        return allowed.get(action, True)

    def open_conversation(self, conversation_id: int, message_id: int | None = None) -> None:
        """Its model is loaded only for the next message, so that looking through chats costs no load."""
        if self._is_free():
            self._leave(lambda: self._open(conversation_id, message_id))

    async def may_leave(self, question: str) -> bool:
        """Asks first if that would lose part of the chat. For a worker to await."""
        if self.conversation.save_failure:
            await self._save()
        if not ((failure := self.conversation.save_failure) and self.conversation.chat.messages):
            return True
        advice = with_keys(self, "This chat is not saved whole; {export_chat} in the chat exports it.")
        return bool(await self.app.push_screen_wait(Question(f"{failure.cause}\n{advice}", question)))

    async def may_quit(self) -> bool:
        """Asks first if that would lose part of the chat, or the draft. For a worker to await."""
        if self.conversation.save_failure and self.conversation.chat.messages:
            return await self.may_leave("Quit anyway?")
        failure = await self.save_draft()
        return not failure or bool(await self.app.push_screen_wait(Question(failure.cause, "Quit anyway?")))

    async def on_prompt_submitted(self, message: Prompt.Submitted) -> None:
        text = message.text
        insists, self._questioned = text == self._questioned, None
        try:
            command = None if self.editing else parse_command(text)
        except RedkilnError as doubt:
            command = None
            if not insists:
                self._prompt.restore(text)
                await self._question(text, doubt, "to send it as a message")
                return
        if command:
            await self._obey(text, *command)
        elif not self._is_free():
            self._prompt.restore(text)
        elif self.editing and self.editing.role != "user":
            self._keep_edit(self.editing, text)
        else:
            self._send(text, insists)

    async def on_prompt_stepped(self, message: Prompt.Stepped) -> None:
        await self.run_action(f"version({message.step})")

    def action_stop(self) -> None:
        if self._reading:
            for stop in self._reading:
                stop.set()
        elif self._stops:
            self._stop_jobs()
            self._activity.show(Progress("Stopping"))

    def action_cancel_draft(self) -> None:
        self.attachments = []
        if self.editing:
            self._prompt.start_over()
            self._take_up_draft()
        self.editing = None
        self._draft_changed()

    def action_new_chat(self) -> None:
        self._leave(self._start_anew)

    def action_chats(self) -> None:
        from redkiln.app.tui.screens.chat.saved_chats import ChatListScreen

        self.app.push_screen(ChatListScreen(self.store, self._note_change), self._open_found)

    def action_models(self, spec: str = "") -> None:
        """A name that is typed downloads nothing."""
        if not spec:
            self.choose_model()
        elif find_local(spec):
            self.switch_model(spec)
        else:
            raise RedkilnError(f"{spec} is not on this PC.", with_keys(self, "{models} opens the models, to get it."))

    def action_messages(self) -> None:
        from redkiln.app.tui.screens.chat.messages import MessagePicker

        may_change = self.check_action("regenerate", ())
        self.app.push_screen(
            MessagePicker(self.conversation.chat, self._show_version if may_change else None), self._edit
        )

    def action_export(self) -> None:
        from redkiln.app.tui.screens.chat.dialogs import ask_where_to_export

        self.app.push_screen(ask_where_to_export(self.conversation.chat))

    def action_fold(self) -> None:
        self._transcript.toggle_folds()

    async def action_unload(self) -> None:
        async with self._engine:
            await asyncio.to_thread(self.session.close)
        await self._transcript.add_notice("Unloaded. The next message loads the model.")
        self._draft_changed()

    def action_monitor(self) -> None:
        self.app.push_screen(MonitorScreen(self.telemetry))

    def action_serve(self) -> None:
        from redkiln.app.tui.screens.server import ServerScreen, Serving

        self._serving = self._serving or Serving(lambda: self.session)
        self.app.push_screen(ServerScreen(self._serving))

    def on_unmount(self) -> None:
        if self._serving:
            self._serving.turn_off()

    def action_doctor(self) -> None:
        from redkiln.app.tui.screens.doctor import DoctorScreen

        self.app.push_screen(DoctorScreen(self.session.command_line))

    def action_tune(self) -> None:
        from redkiln.app.tui.screens.tune import TuneScreen
        from redkiln.app.tuner.tune import Tuning

        session = self.session
        assert session.model
        try:
            tuning = Tuning(session.model, session.command_line, session.start)
        except (RedkilnError, OSError) as error:
            notify_error(self, error)
        else:
            self.app.push_screen(TuneScreen(session, tuning), self._take_the_model_back)

    def action_rates(self) -> None:
        from redkiln.app.tui.screens.rates import RatesScreen

        self.app.push_screen(RatesScreen(self.session), self._take_the_model_back)

    def action_page(self, direction: int) -> None:
        self._transcript.turn_page(direction)

    def _take_the_model_back(self, _: None) -> None:
        if self.conversation.session is self.session:
            self._load()

    async def _obey(self, text: str, name: str, words: str) -> None:
        action = COMMANDS[name].action
        try:
            if not await self.app.run_action(f"{action}({words!r})" if words else action, self):
                is_busy = self.check_action("stop", ())
                reason = with_keys(self, " Wait for the model, or press {stop} to stop it.") * is_busy
                self.notify(f"/{name} does nothing now.{reason}", markup=False)
        except (RedkilnError, OSError) as error:
            self._prompt.restore(text)
            await self._report(error)

    @work
    async def _leave(self, go: Callable[[], object]) -> None:
        if not await self.may_leave("Leave it anyway?"):
            return
        if self.editing:
            self.action_cancel_draft()
        self._told_of_saving = None
        go()

    @work
    async def _start_anew(self) -> None:
        if self._is_free():
            await self._present(RecordedConversation.new(self.session, self.store, self._first_options))

    def _open_found(self, found: ChatSummary | None) -> None:
        if found:
            self.open_conversation(found.id, found.message_id)

    def _note_change(self, chat_id: int, new_name: str | None) -> None:
        """None stands for a chat that was deleted."""
        if new_name is None:
            with suppress(RedkilnError):
                self._prompt.forget_sent(self.store.recent_prompts())
        if chat_id == self.conversation.chat.id:
            if new_name is None:
                if self.editing:
                    self.action_cancel_draft()
                self._start_anew()
            else:
                self.conversation.chat.name = new_name

    @work
    async def _keep_up(self) -> None:
        """Show what another window adds to this chat, so that the next message here follows it."""
        while True:
            await asyncio.sleep(_CATCH_UP_INTERVAL_S)
            shown, revision = self.conversation, self.conversation.chat.revision
            with suppress(RedkilnError):  # the next save reports it
                if (chat_id := shown.chat.id) and await asyncio.to_thread(self.store.is_behind, shown.chat):
                    chat = await asyncio.to_thread(self.store.load, chat_id)
                    is_idle = self.is_active and not (
                        self.replying or self._reading or self.editing or shown.save_failure
                    )
                    if is_idle and shown is self.conversation and shown.chat.revision == revision:
                        await self._present(RecordedConversation(shown.session, self.store, chat))
                        await self._transcript.add_notice("Another window went on with this chat.")

    @work
    async def _open(self, chat_id: int, message_id: int | None, loads: bool = False) -> None:
        try:
            chat = await asyncio.to_thread(self.store.load, chat_id)
        except RedkilnError as error:
            notify_error(self, error)
            return
        if not self._is_free():
            return
        session = self.session.for_model(chat.model, chat.model_path)
        await self._present(RecordedConversation(session, self.store, chat), message_id)
        if chat.messages and chat.messages[-1].role == "user":
            await self._transcript.add_notice(with_keys(self, _UNANSWERED))
        try:
            if chat.model_path and not session.worker_pid:
                await asyncio.to_thread(find_again, chat.model, chat.model_path)
        except (RedkilnError, OSError) as error:
            await self._report(error)
        else:
            if loads:
                self._load()
            elif session is not self.session:
                await self._transcript.add_notice(f"This chat is with {chat.model}. The next message loads it.")
