"""The application: which screen is shown, and what outlives a screen."""

from collections.abc import Callable
from pathlib import Path

from redkiln.app.chat.store import ChatStore
from redkiln.app.config.file import machine_settings
from redkiln.app.library.local.store import list_models
from redkiln.app.library.local.suitability import kind_of_file
from redkiln.app.session.session import Session
from redkiln.app.tui.downloading import downloads_of, watch_downloads
from redkiln.app.tui.first_run import first_screen
from redkiln.app.tui.screens.chat import ChatScreen
from redkiln.app.tui.shell import Shell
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
        system: str | None = None,
        start_worker: WorkerStarter = routes.start_worker,
        chat_id: int | None = None,
    ) -> None:
        super().__init__(overrides or {})
        self._model = model
        self._system = system
        self._chat_id = chat_id
        self._start_worker = start_worker

    def on_mount(self) -> None:
        watch_downloads(self)
        if self._has_unused_radeon():
            from redkiln.app.tui.screens.setup import SetupScreen  # kept out of the first paint's imports

            self.push_screen(SetupScreen(self._overrides), lambda _: self._open_first_model())
        else:
            self._open_first_model()

    def choose_model(self, callback: Callable[[str | None], None]) -> None:
        """Show the Models screen. `callback` gets the chosen MODEL, or None if the user went back."""
        from redkiln.app.tui.screens.models import ModelsScreen

        self.push_screen(ModelsScreen(self._overrides), callback)

    async def open_chat(self, chat_id: int) -> None:
        """Also before a model is chosen: the chat names its own, and can be read without it."""
        if self.chat:
            await super().open_chat(chat_id)
        elif await self._return_to(self.screen_stack[1]):
            try:
                await self.switch_screen(self._saved_chat_screen(chat_id))
            except RedkilnError as error:
                self.complain(error)

    def action_doctor(self) -> None:
        from redkiln.app.tui.screens.doctor import DoctorScreen

        self.push_screen(DoctorScreen(self._overrides))

    def _has_unused_radeon(self) -> bool:
        try:
            return routes.lacks_gpu_runtime(place(machine_settings(self._overrides)).gpu)
        except RedkilnError:  # the load reports it
            return False

    def _open_first_model(self) -> None:
        if self._chat_id is not None:
            self.push_screen(self._saved_chat_screen(self._chat_id))
        elif self._model:
            self._open_chat(self._model)
        else:
            self._offer_models(take_the_only_one=True)

    def _offer_models(self, take_the_only_one: bool = False) -> None:
        if self.runner:
            self.runner.close()
        models, problems = list_models()
        for problem in problems:
            self.notify(str(problem), severity="warning", markup=False)
        if take_the_only_one and len(models := [one for one in models if not kind_of_file(Path(one.path))]) == 1:
            self._open_chat(models[0].name)
        else:
            self.push_screen(first_screen(self._overrides), self._open_chat)

    def _saved_chat_screen(self, chat_id: int) -> ChatScreen:
        chat = ChatStore().load(chat_id)
        runner = Session(chat.model, self._overrides, self._start_worker)
        self.runner = runner.for_model(chat.model, chat.model_path)
        return ChatScreen(self.runner, self._system, chat_id)

    def _open_chat(self, model: str | None) -> None:
        assert model
        self.runner = Session(model, self._overrides, self._start_worker)
        self.push_screen(ChatScreen(self.runner, self._system), lambda _: self._offer_models())

    def on_unmount(self) -> None:
        downloads_of(self).close()
        if self.runner:
            self.runner.close()
