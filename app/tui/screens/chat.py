"""The chat: a view of a conversation's events."""

import asyncio
import threading
from collections.abc import Iterable
from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import Footer

from redkiln.app.chat.conversation import Conversation
from redkiln.app.chat.runner import ModelRunner
from redkiln.app.display import describe_engine, describe_reply, describe_spill
from redkiln.app.monitor.telemetry import READING_INTERVAL_S, Telemetry
from redkiln.app.tui.background import in_batches
from redkiln.app.tui.screens.monitor import MonitorScreen
from redkiln.app.tui.widgets.activity import Activity
from redkiln.app.tui.widgets.prompt import Prompt
from redkiln.app.tui.widgets.reply import Reply
from redkiln.app.tui.widgets.status import StatusBar
from redkiln.app.tui.widgets.transcript import Transcript
from redkiln.engine.errors import RedkilnError, Stopped
from redkiln.engine.events import Event, Finished, Fragment, Loaded, Progress


class ChatScreen(Screen[None]):
    AUTO_FOCUS = "Prompt"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "stop", "Stop", priority=True, id="stop"),
        Binding("ctrl+n", "new_chat", "New", id="new_chat"),
        Binding("ctrl+o", "dismiss", "Models", id="models"),
        Binding("f2", "monitor", "Monitor", id="monitor"),
        Binding("f3", "app.doctor", "Doctor", id="doctor"),
        Binding("f4", "tune", "Tune", id="tune"),
        Binding("f5", "rates", "Rates", id="rates"),
        Binding("pageup", "page(-1)", "Scroll up", priority=True, show=False, id="page_up"),
        Binding("pagedown", "page(1)", "Scroll down", priority=True, show=False, id="page_down"),
    ]

    def __init__(self, runner: ModelRunner, system: str | None) -> None:
        super().__init__()
        self._system = system
        self.conversation = Conversation(runner, system)
        self.replying = False
        self._engine = asyncio.Lock()  # one job at a time: a message sent during the load waits for it
        self._stop = threading.Event()
        self._transcript, self._activity, self._prompt = Transcript(), Activity(), Prompt()
        self.telemetry = Telemetry(runner)
        self._status = StatusBar(self.telemetry)

    def compose(self) -> ComposeResult:
        yield from (
            self._transcript,
            self._activity,
            self._prompt,
            self._status,
            Footer(show_command_palette=False, compact=True),
        )

    def on_mount(self) -> None:
        self.call_after_refresh(self._load)
        self._watch_sensors()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        is_busy = self._engine.locked()
        may_measure = not is_busy and self.conversation.runner.model is not None
        allowed = {"stop": is_busy, "new_chat": not self.replying, "dismiss": not is_busy}
        return (allowed | {"tune": may_measure, "rates": may_measure}).get(action, True)

    def action_stop(self) -> None:
        self._stop.set()
        self._activity.show(Progress("Stopping"))

    async def action_new_chat(self) -> None:
        self.conversation = Conversation(self.conversation.runner, self._system)
        await self._transcript.remove_children()

    def action_monitor(self) -> None:
        self.app.push_screen(MonitorScreen(self.telemetry))

    def action_tune(self) -> None:
        from redkiln.app.tui.screens.tune import TuneScreen  # kept out of the first paint's imports
        from redkiln.app.tuner.tune import Tuning

        runner = self.conversation.runner
        assert runner.model
        try:
            tuning = Tuning(runner.model, runner.command_line, runner.start)
        except (RedkilnError, OSError) as error:
            self.notify(str(error), severity="error", markup=False)
        else:
            self.app.push_screen(TuneScreen(runner, tuning), self._take_the_model_back)

    def action_rates(self) -> None:
        from redkiln.app.tui.screens.rates import RatesScreen

        self.app.push_screen(RatesScreen(self.conversation.runner), self._take_the_model_back)

    def _take_the_model_back(self, _: None) -> None:
        self._stop = threading.Event()
        self._load()

    def action_page(self, direction: int) -> None:
        self._transcript.turn_page(direction)

    def on_prompt_submitted(self, message: Prompt.Submitted) -> None:
        if self.replying:
            self._prompt.restore(message.text)
            self.notify("Wait for the reply, or press Esc to stop it.")
            return
        if not self._engine.locked():
            self._stop = threading.Event()
        self.replying = True
        self._exchange(message.text)

    @work
    async def _watch_sensors(self) -> None:
        was_spilled = False
        while True:
            self.telemetry.record(await asyncio.to_thread(self.telemetry.read_sensors))
            if (spilled := self.telemetry.spilled_bytes) and not was_spilled:
                await self._transcript.add_notice(describe_spill(spilled), "warning")
            was_spilled = bool(spilled)
            await asyncio.sleep(READING_INTERVAL_S)

    @work
    async def _load(self) -> None:
        await self._follow(self.conversation.runner.load(self._stop), None)

    @work
    async def _exchange(self, text: str) -> None:
        turns_before = len(self.conversation.turns)
        asked = await self._transcript.add_user_message(text)
        reply = Reply()
        await self._follow(self.conversation.send(text, self._stop), reply)
        if len(self.conversation.turns) == turns_before:  # no reply began: hand the message back
            await asked.remove()
            self._prompt.restore(text)
        self.replying = False
        self.refresh_bindings()

    async def _follow(self, events: Iterable[Event], reply: Reply | None) -> None:
        async with self._engine:
            self.refresh_bindings()
            try:
                async for batch in in_batches(events):
                    await self._show(batch, reply)
            except Stopped:
                await self._transcript.add_notice("Stopped. The next message loads the model.")
            except RedkilnError as error:
                await self._transcript.add_notice(str(error), "error")
            self._activity.show(None)
            self.telemetry.note_idle()
            self._status.redraw()
        self.refresh_bindings()

    async def _show(self, batch: list[Event], reply: Reply | None) -> None:
        for event in batch:
            self.telemetry.note(event)
            if isinstance(event, Loaded):
                await self._transcript.add_notice(describe_engine(event))
                for note in event.notes:
                    await self._transcript.add_notice(note, "warning")
        last = batch[-1]
        if not self._stop.is_set():
            self._activity.show(last if isinstance(last, Progress) else None)
        if reply and (fragments := [event for event in batch if isinstance(event, Fragment)]):
            if not reply.is_attached:
                await self._transcript.mount(reply)
            await reply.extend(fragments)
        if reply and isinstance(last, Finished):
            if reply.is_attached:
                await reply.finish(describe_reply(last))
            else:
                await self._transcript.add_notice("Stopped while reading the prompt.")
