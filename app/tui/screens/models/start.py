"""The first run: what card was found, a model that fits it, and its download."""

from functools import partial
from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.content import Content
from textual.screen import Screen
from textual.widgets import OptionList, ProgressBar, Static
from textual.widgets.option_list import Option

from redkiln.app.common.display import describe_progress, printable
from redkiln.app.library.fit import wording
from redkiln.app.library.fit.assess import Machine
from redkiln.app.library.fit.recommending import Recommendation, recommend
from redkiln.app.library.hub.downloads import Download, describe_download
from redkiln.app.library.local.inventory import Stock, take_stock
from redkiln.app.tui.common.background import in_batches, on_thread
from redkiln.app.tui.common.downloads import REFRESH_S, downloads_of
from redkiln.app.tui.keys.advice import with_app_keys
from redkiln.app.tui.screens.models.screen import ModelsScreen
from redkiln.app.tui.widgets.footer import FittedFooter
from redkiln.engine.api.events import Progress
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.units import size
from redkiln.engine.settings import Overrides


class StartScreen(Screen[str | None]):
    """Dismissed with the MODEL to chat with."""

    DEFAULT_CSS = """
    StartScreen { align: center middle; }
    StartScreen > VerticalScroll { width: 78; max-width: 100%; height: auto; max-height: 100%; padding: 0 1; }
    StartScreen #title { color: $primary; text-style: bold; }
    StartScreen #machine, StartScreen #advice { margin-bottom: 1; }
    StartScreen OptionList, StartScreen OptionList:focus {
        height: auto; border: round $primary; background: $background; background-tint: transparent;
    }
    StartScreen Bar { width: 1fr; }
    StartScreen #state { color: $text-accent; }
    StartScreen #state.problem { color: $text-error; }
    """
    AUTO_FOCUS = "OptionList"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(
            "escape", "pause", "Pause", id="pause_first_download", tooltip="Pause the download, and keep what it has"
        )
    ]
    shows_downloads = True

    def __init__(self, overrides: Overrides) -> None:
        super().__init__()
        self._overrides = overrides
        self._recommendation: Recommendation | None = None
        self._download: Download | None = None
        self._stock = Stock([], [])
        self._origins: dict[str, int] = {}
        self._lacks_runtime, self._is_advising, self._was_active = False, True, False
        self._card, self._advice, self._state = (
            Static(id=name, markup=False) for name in ("machine", "advice", "state")
        )
        self._choices, self._bar = OptionList(), ProgressBar(show_eta=False)

    def compose(self) -> ComposeResult:
        self._bar.display = False
        with VerticalScroll(can_focus=False):
            yield Static("Welcome to redkiln", id="title")
            yield from (self._card, self._advice, self._choices, self._bar, self._state)
        yield FittedFooter()

    def on_mount(self) -> None:
        self._offer()
        self._advise()
        self.set_interval(REFRESH_S, self._follow_download)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "pause" or bool(self._download and self._download.is_active)

    def action_pause(self) -> None:
        if self._download:
            downloads_of(self.app).pause(self._download)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        if event.option_id == "get" and self._recommendation:
            listed = self._recommendation.listed
            self._download = downloads_of(self.app).start(listed.spec, listed.bytes)
            self._follow_download()
        elif event.option_id == "setup":
            from redkiln.app.tui.screens.setup import SetupScreen  # kept out of the first paint's imports

            self.app.push_screen(SetupScreen(self._overrides), self._advise_again)
        elif event.option_id in ("local", "catalogue"):
            self.app.push_screen(ModelsScreen(self._overrides, event.option_id), self._take)

    def _take(self, spec: str | None) -> None:
        if spec:
            self.dismiss(spec)

    def _advise_again(self, _: None) -> None:
        self._advise()

    @work(exclusive=True)
    async def _advise(self) -> None:
        try:
            machine = await on_thread(partial(Machine, self._overrides))
            self._card.update(f"{wording.describe_machine(machine)}\n{wording.runtime_warning(machine)}".strip())
            self._lacks_runtime, self._stock = machine.lacks_runtime, await on_thread(take_stock)
            self._origins = await on_thread(self._stock.count_by_origin)  # it reads headers
            self._offer()
            async for batch in in_batches(recommend(machine)):
                if isinstance(last := batch[-1], Progress):
                    self._advice.update(describe_progress(last))
                elif isinstance(last, Recommendation):
                    self._recommendation = last
                    self._advice.update(printable(wording.describe_recommendation(last, machine)))
        except RedkilnError as error:
            self._advice.update(printable(with_app_keys(self, str(error))))
        self._is_advising = False
        self._offer()

    def _offer(self) -> None:
        """The first row is there from the start, so that the cursor is on it when the advice comes."""
        offers = {"get": "Looking for a model that suits this PC…" if self._is_advising else ""}
        if self._recommendation:
            listed = self._recommendation.listed
            name = listed.title if listed.memory_gb else "the starter model"
            offers["get"] = f"Download {name} ({size(listed.bytes)}) and chat"
            if (entry := self._stock.find(listed.spec)) and entry.is_available:
                offers["get"] = f"Chat with {name}, which is on this PC already"
        if self._origins:
            counts = ", ".join(f"{origin}: {count}" for origin, count in self._origins.items())
            offers["local"] = f"Use a model that is on this PC ({counts})"
        offers["catalogue"] = "Browse the catalogue and the Hub, or name a file"
        offers["setup"] = "Install a GPU runtime" if self._lacks_runtime else ""
        names, before = [name for name, text in offers.items() if text], self._choices.highlighted_option
        self._choices.set_options(Option(Content(offers[name]), name) for name in names)
        self._choices.highlighted = names.index(before.id) if before and before.id in names else 0

    def _follow_download(self) -> None:
        """Whichever is under way, also one that a restart resumed or that was started under Models."""
        downloads = downloads_of(self.app)
        active = next((one for one in downloads.all if one.is_active), None)
        current = self._download and downloads.get(self._download.spec)
        self._download = download = current if current and (current.is_active or current.model) else active or current
        self._bar.display = bool(download and download.total)
        if download is None:
            self._state.update("")
            return
        if download.model and self.is_active:
            self.dismiss(download.spec)
            return
        self._bar.update(total=download.total or None, progress=download.done)
        hint = "The chat opens when it is here." if download.is_active else "Choose it again to go on."
        text = str(download.problem or f"{download.title}: {describe_download(download)}\n{hint}")
        self._state.set_class(bool(download.problem), "problem").update(printable(text))
        if self._was_active != download.is_active:
            self._was_active = download.is_active
            self.refresh_bindings()
