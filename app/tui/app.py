"""The application: which screen is shown, and what outlives a screen."""

from pathlib import Path

from redkiln.app.chat.last_model import remembered_model
from redkiln.app.chat.records import ChatOptions
from redkiln.app.chat.store import ChatStore
from redkiln.app.config.file import machine_settings
from redkiln.app.library.local.store import list_models
from redkiln.app.library.local.suitability import kind_of_file
from redkiln.app.session.session import Session
from redkiln.app.tui.common.downloads import downloads_of, watch_downloads
from redkiln.app.tui.common.errors import notify_error
from redkiln.app.tui.screens.chat.screen import ChatScreen
from redkiln.app.tui.shell.messages import ChatChosen, ModelChosen
from redkiln.app.tui.shell.shell import Shell
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.hardware.placement import place
from redkiln.engine.runtimes import routes
from redkiln.engine.runtimes.race import WorkerStarter
from redkiln.engine.settings import Overrides


class RedkilnApp(Shell):
    TITLE = "redkiln"

    def __init__(
        self,
        model: str | None = None,
        overrides: Overrides | None = None,
        options: ChatOptions | None = None,
        start_worker: WorkerStarter = routes.start_worker,
        chat_id: int | None = None,
    ) -> None:
        super().__init__(overrides or {})
        self._model = model
        self._options = options or ChatOptions()
        self._chat_id = chat_id
        self._start_worker = start_worker

    def on_mount(self) -> None:
        watch_downloads(self)
        if self._has_unused_radeon():
            from redkiln.app.tui.screens.setup import SetupScreen  # kept out of the first paint's imports

            self.push_screen(SetupScreen(self._overrides), lambda _: self._open_first_model())
        else:
            self._open_first_model()

    async def on_model_chosen(self, message: ModelChosen) -> None:
        if chat := self.chat:
            if await self._return_to(chat):
                chat.switch_model(message.spec)
        elif await self._may_replace_first_screen():
            await self.switch_screen(self._new_chat_screen(message.spec))

    async def on_chat_chosen(self, message: ChatChosen) -> None:
        """Also before a model is chosen: the chat names its own, and can be read without it."""
        if chat := self.chat:
            if await self._return_to(chat):
                chat.open_conversation(message.chat_id)
        elif await self._may_replace_first_screen():
            try:
                await self.switch_screen(self._saved_chat_screen(message.chat_id))
            except RedkilnError as error:
                notify_error(self, error)

    async def _may_replace_first_screen(self) -> bool:
        first = self.screen_stack[1]
        return self._may_leave([first]) and await self._return_to(first)

    def _has_unused_radeon(self) -> bool:
        try:
            return routes.lacks_gpu_runtime(place(machine_settings(self._overrides)).gpu)
        except RedkilnError:  # the load reports it
            return False

    def _open_first_model(self) -> None:
        if self._chat_id is not None:
            self.push_screen(self._saved_chat_screen(self._chat_id))
        elif model := self._model or self._remembered_model():
            self._open_chat(model)
        else:
            self._offer_models()

    def _remembered_model(self) -> str | None:
        try:
            return remembered_model()
        except (RedkilnError, OSError) as error:
            notify_error(self, error)
            return None

    def _offer_models(self) -> None:
        models, problems = list_models()
        for problem in problems:
            self.notify(str(problem), severity="warning", markup=False)
        if len(for_chat := [one for one in models if not kind_of_file(Path(one.path))]) == 1:
            self._open_chat(for_chat[0].name)
            return
        from redkiln.app.tui.screens.models.screen import ModelsScreen
        from redkiln.app.tui.screens.models.start import StartScreen

        first = ModelsScreen(self._overrides, may_leave=False) if models or problems else StartScreen(self._overrides)
        self.push_screen(first, self._open_chat)

    def _saved_chat_screen(self, chat_id: int) -> ChatScreen:
        chat = ChatStore().load(chat_id)
        session = self._new_session(chat.model).for_model(chat.model, chat.model_path)
        return ChatScreen(session, self._options, chat_id)

    def _new_chat_screen(self, model: str) -> ChatScreen:
        return ChatScreen(self._new_session(model), self._options)

    def _new_session(self, model: str) -> Session:
        return Session(model, self._overrides, self._start_worker, "lends")

    def _open_chat(self, model: str | None) -> None:
        assert model
        self.push_screen(self._new_chat_screen(model))

    def on_unmount(self) -> None:
        downloads_of(self).close()
