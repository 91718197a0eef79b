"""Two ways to hold a long chat: by keys in the app, and through a `Session`. A turn returns how it ended."""

import asyncio
import threading
from contextlib import asynccontextmanager

from redkiln.app.chat.conversation import Conversation
from redkiln.app.session.session import Session
from support.pilot import until


class _Chat:
    @property
    def worker_pid(self):
        return self.session.worker_pid

    @property
    def loaded(self):
        return self.session.loaded


class _SessionChat(_Chat):
    def __init__(self, session):
        self._conversation = Conversation(session)
        list(session.load())

    @property
    def session(self):
        return self._conversation.session

    async def switch(self, model):
        self.session.close()
        self._conversation.session = self.session.for_model(model)
        list(self.session.load())

    async def turn(self, text, stop_after_s):
        timer = threading.Timer(stop_after_s, (stop := threading.Event()).set)
        timer.start()
        try:
            *_, finished = self._conversation.send(text, stop)
        finally:
            timer.cancel()
            timer.join()
        return finished.stop_reason


class _AppChat(_Chat):
    def __init__(self, pilot):
        self._pilot, self._app = pilot, pilot.app

    @property
    def session(self):
        return self._app.session

    async def ready(self, model):
        def has_loaded():
            return self.loaded and self.session.model.path == model and not self._app.chat.check_action("stop", ())

        await until(self._pilot, has_loaded)

    async def switch(self, model):
        await self._pilot.press("ctrl+o", "slash")
        self._app.focused.value = model
        await self._pilot.press("enter")
        await until(self._pilot, lambda: self._app.screen is self._app.chat)
        await self.ready(model)

    async def turn(self, text, stop_after_s):
        screen = self._app.chat
        before, prompt = list(screen.conversation.chat.messages), screen.query_one("Prompt")
        prompt.show(text)
        self._app.simulate_key("enter")
        while prompt.text and not screen.replying:
            await asyncio.sleep(0.001)
        if stop_after_s is not None:
            await asyncio.sleep(stop_after_s / 2)  # the rest of a turn is spent on drawing
            self._app.simulate_key("escape")
        await self._pilot.pause()
        await until(self._pilot, lambda: not screen.replying)
        assert not screen.conversation.save_failure and not screen.query("Transcript > .error")
        messages = screen.conversation.chat.messages
        return "stopped in the prompt" if messages == before else messages[-1].finished.stop_reason


@asynccontextmanager
async def through_a_session(model, overrides, start):
    chat = _SessionChat(Session(model, overrides, start))
    yield chat
    chat.session.close()


@asynccontextmanager
async def in_the_app(model, overrides, start):
    from redkiln.app.tui.app import RedkilnApp
    from redkiln.app.tui.common.collector import collect_rarely

    collect_rarely()
    async with RedkilnApp(model, overrides, start_worker=start).run_test(size=(80, 24), notifications=True) as pilot:
        await until(pilot, lambda: pilot.app.chat)
        await (chat := _AppChat(pilot)).ready(model)
        yield chat
