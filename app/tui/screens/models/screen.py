"""Choosing a model: from this PC, the catalogue or the Hub, with the downloads beside them."""

import re
from collections.abc import Callable
from functools import partial
from typing import ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import Input, Tab, Tabs

from redkiln.app.common.display import printable
from redkiln.app.library.fit.assess import Machine
from redkiln.app.library.fit.browsing import Quant
from redkiln.app.library.fit.catalogue import catalogue
from redkiln.app.library.fit.recommending import shortlist
from redkiln.app.library.hub.downloads import Download
from redkiln.app.library.hub.obtain import find_local, is_synthetic, names_something_local, require_local
from redkiln.app.session.session import Session
from redkiln.app.tui.common.background import on_thread
from redkiln.app.tui.common.downloads import REFRESH_S, downloads_of
from redkiln.app.tui.keys.advice import with_app_keys
from redkiln.app.tui.keys.bindings import key_for
from redkiln.app.tui.screens.models import rows as model_rows
from redkiln.app.tui.screens.models.hub_search import HubSearch, SearchBox
from redkiln.app.tui.screens.models.local import LocalModels
from redkiln.app.tui.screens.models.machine_line import MachineLine
from redkiln.app.tui.screens.models.quants import QuantsScreen
from redkiln.app.tui.screens.question import Question
from redkiln.app.tui.widgets.download_line import DownloadLine
from redkiln.app.tui.widgets.footer import FittedFooter
from redkiln.app.tui.widgets.table import TableWithDetails
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.units import size
from redkiln.engine.runtimes.routes import start_worker
from redkiln.engine.settings import Overrides

_TABS = {"local": "On this PC", "catalogue": "Catalogue", "hub": "Hub search", "downloads": "Downloads"}


class ModelsScreen(Screen[str | None]):
    """Dismissed with the MODEL to use, or with None."""

    DEFAULT_CSS = """
    ModelsScreen Tabs { margin: 0 1 0 0; }
    ModelsScreen Input { margin: 0 1 1 1; }
    """
    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(
            "enter",
            "choose",
            "Choose",
            priority=True,
            id="choose_model",
            tooltip="Chat with a model, or list a repo's quants",
        ),
        Binding("left", "turn(-1)", "Previous tab", show=False, id="previous_tab", tooltip="Go to the tab on the left"),
        Binding("right", "turn(1)", "Next tab", id="next_tab", tooltip="Go to the tab on the right"),
        Binding("slash", "search", "Search", priority=True, id="search_hub", tooltip="Search the Hub, or type a path"),
        Binding(
            "c", "compare", "Compare quants", id="compare_quants", tooltip="Measure this model's quants on this PC"
        ),
        Binding("p", "pause", "Pause", id="pause_download", tooltip="Pause this download, and keep what it has"),
        Binding("delete,d", "remove", "Remove", id="remove_model", tooltip="Delete a model or an unfinished download"),
        Binding("escape", "leave", "Back", id="back", tooltip="Go back"),
    ]

    def __init__(
        self, overrides: Overrides, tab: str = "local", may_leave: bool = True, session: Session | None = None
    ) -> None:
        """Without `may_leave` there is no screen to go back to. `session` is the chat's, if there is one."""
        super().__init__()
        self._session = session
        self._overrides, self._tab, self._may_leave = overrides, tab, may_leave
        self._best: str | None = None
        self._heading, self._download_line = MachineLine("Models"), DownloadLine()
        self._tabs = Tabs(*(Tab(title, id=name) for name, title in _TABS.items()), active=tab)
        self._tabs.can_focus = False
        self._input = SearchBox(placeholder="words, OWNER/NAME or a GGUF's path", compact=True)
        self._local, self._hub = LocalModels(), HubSearch()
        self._catalogue, self._downloads = (
            TableWithDetails(model_rows.CATALOGUE_COLUMNS),
            TableWithDetails(model_rows.DOWNLOAD_COLUMNS),
        )
        self._panes = dict(zip(_TABS, (self._local, self._catalogue, self._hub, self._downloads), strict=True))

    @property
    def shows_downloads(self) -> bool:
        return self._tab == "downloads"

    def compose(self) -> ComposeResult:
        yield from (self._heading, self._tabs, self._input, *self._panes.values(), self._download_line)
        yield FittedFooter()

    def on_mount(self) -> None:
        self._open(self._tab)
        self.set_interval(REFRESH_S, self._redraw)

    def on_screen_resume(self) -> None:
        """The settings, or the free memory, may have changed."""
        self._survey()

    def on_tabs_tab_activated(self, event: Tabs.TabActivated) -> None:
        if event.tab.id == self._tabs.active != self._tab:
            self._open(self._tabs.active)

    def on_data_table_row_selected(self) -> None:
        self.action_choose()

    def on_input_submitted(self, event: Input.Submitted) -> None:
        text = event.value.strip().strip("'\"")  # a file that is dropped on a terminal comes in quotes
        text = re.sub(r"^(?:https?://)?(?:huggingface|hf)\.co/([^/]+/[^/?#]+).*", r"\1", text)
        if names_something_local(text):
            self._use(text)
        elif "/" in text and " " not in text:
            self._browse(text)
        elif text:
            self._hub.search(text)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        download, has_row = self._current_download(), self._panes[self._tab].current is not None
        allowed = {
            "choose": has_row and self.focused is not self._input,
            "search": self.focused is not self._input,
            "compare": has_row and self._tab == "local",
            "pause": bool(download and download.is_active),
            "remove": has_row and self._tab in ("local", "downloads"),
            "leave": self._may_leave,
        }
        return allowed.get(action, True)

    def action_leave(self) -> None:
        self.dismiss(None)

    def action_turn(self, step: int) -> None:
        names = list(_TABS)
        self._open(names[(names.index(self._tab) + step) % len(names)])

    def action_search(self) -> None:
        self._open("hub")
        self.set_focus(self._input)  # at once, so that quick typing is not taken for commands

    def action_choose(self) -> None:
        if self._tab == "local" and self._local.chosen:
            entry, fit = self._local.chosen
            if fit and fit.verdict == "too_large":
                self._ask("\n".join(fit.notes), "Try it anyway?", partial(self._use, entry.spec))
            elif fit and fit.verdict in ("not_chat", "no_engine", "damaged"):
                self._complain("\n".join(fit.notes))
            else:
                self._use(entry.spec)
        elif download := self._current_download():
            if download.model:
                self._use(download.spec)
            else:
                downloads_of(self.app).start(download.spec)
        elif spec := self._panes[self._tab].current:
            self._browse(spec)

    @work(exclusive=True, group="compare")
    async def action_compare(self) -> None:
        from redkiln.app.tui.screens.models.compare import CompareScreen  # it imports numpy

        try:
            entries, session = await self._local.quants_of_chosen(), self._session
        except RedkilnError as error:
            self._complain(str(error))
            return
        if session and session.is_busy:
            self._complain("The loaded model is still replying, and has to make way. Try again when it has finished.")
        elif self.is_active:
            if session:
                session.close()
            screen = CompareScreen(entries, self._overrides, session.start if session else start_worker)
            self.app.push_screen(screen, self._use_if_chosen)

    def action_pause(self) -> None:
        if download := self._current_download():
            downloads_of(self.app).pause(download)

    def action_remove(self) -> None:
        from redkiln.app.library.local.removing import plan_removal_of  # kept out of the first paint's imports

        downloads = downloads_of(self.app)
        if download := self._current_download():
            drop = partial(self._run, partial(downloads.drop, download))
            if download.model or not download.done:
                drop()
            else:
                self._ask(f"{size(download.done)} of {download.title} were downloaded.", "Delete them?", drop)
        elif self._local.chosen:
            try:
                removal = plan_removal_of(self._local.chosen[0])
            except (RedkilnError, OSError) as error:
                self._complain(str(error))
            else:
                self._ask(removal.effect, "Go ahead?", partial(self._run, removal.run))

    def _open(self, tab: str) -> None:
        self._tab = self._tabs.active = tab
        for name, pane in self._panes.items():
            pane.display = name == tab
        self._input.display, self._download_line.is_muted = tab == "hub", tab == "downloads"
        self.set_focus(self._input if tab == "hub" and not self._hub.current else self._panes[tab].table)
        self._download_line.redraw()
        self._redraw()
        self.refresh_bindings()

    @work(exclusive=True, group="survey")
    async def _survey(self) -> None:
        machine = None
        try:
            machine = await on_thread(partial(Machine, self._overrides))
            self._heading.show(machine)
            best = next((listed.spec for listed in await on_thread(partial(shortlist, machine))), None)
            if best and best != self._best:
                self._best = best
                self._redraw()
                self._catalogue.table.move_to(best)
            await on_thread(downloads_of(self.app).find_unfinished)
        except RedkilnError as error:
            self._complain(str(error))
        self._local.follow(machine)

    def _redraw(self) -> None:
        here = {name.lower() for one in self._local.entries for name in (one.model.name, one.model.source or "")}
        remarks = {self._best: "suits this card"} | {
            one.spec: "here" for one in catalogue() if one.spec.lower() in here
        }
        rows = [model_rows.catalogue_row(listed, remarks.get(listed.spec, "")) for listed in catalogue()]
        self._catalogue.show(rows)
        downloads, keys = downloads_of(self.app).all, (key_for(self, "pause_download"), key_for(self, "remove_model"))
        self._downloads.show([model_rows.download_row(download, *keys) for download in downloads])
        if self._tab == "downloads":
            self._downloads.say("" if downloads else "Nothing is being downloaded.")

    def _current_download(self) -> Download | None:
        return downloads_of(self.app).get(self._downloads.current or "") if self._tab == "downloads" else None

    def _browse(self, spec: str) -> None:
        self.app.push_screen(QuantsScreen(spec, self._overrides), self._get)

    def _use_if_chosen(self, spec: str | None) -> None:
        if spec:
            self._use(spec)

    def _get(self, quant: Quant | None) -> None:
        if quant and quant.here:
            self._use(quant.here)
        elif quant:
            download = downloads_of(self.app).start(quant.spec, quant.bytes)
            self._open("downloads")
            self._downloads.table.move_to(download.spec)

    @work(exclusive=True, group="use")
    async def _use(self, spec: str) -> None:
        try:
            await on_thread(partial(find_local if is_synthetic(spec) else require_local, spec))
        except RedkilnError as error:
            self._complain(str(error))
        else:
            if self.is_active:
                self.dismiss(spec)

    @work
    async def _run(self, job: Callable[[], None]) -> None:
        try:
            await on_thread(job)
        except RedkilnError as error:
            self._complain(str(error))
        self._survey()

    def _ask(self, text: str, question: str, then: Callable[[], object]) -> None:
        def answered(is_yes: bool | None) -> None:
            if is_yes:
                then()

        self.app.push_screen(Question(with_app_keys(self, text), question), answered)

    def _complain(self, text: str) -> None:
        self.notify(printable(text), severity="warning", markup=False, timeout=10)
