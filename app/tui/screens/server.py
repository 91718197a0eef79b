"""The server: its address, what to paste into clients, and its requests as they run."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalGroup
from textual.screen import Screen
from textual.widgets import Static

from redkiln.app.common.display import printable
from redkiln.app.config.file import preferences
from redkiln.app.server.activity import COLUMNS, Served
from redkiln.app.server.clients import client_settings
from redkiln.app.session.session import Session
from redkiln.app.tui.keys.advice import with_app_keys
from redkiln.app.tui.keys.bindings import with_keys
from redkiln.app.tui.widgets.footer import FittedFooter
from redkiln.app.tui.widgets.table import Column, Row, TextTable
from redkiln.engine.common.errors import RedkilnError

if TYPE_CHECKING:
    from redkiln.app.server.running import Server

_REDRAW_S = 0.5
_FIRST_NUMBER = COLUMNS.index("Prompt")


class Serving:
    """The app's server, which outlives its screen."""

    def __init__(self, session: Callable[[], Session]) -> None:
        self.session = session
        self.server: Server | None = None

    def turn_on(self) -> None:
        from redkiln.app.server.running import Server  # slow to import

        self.server = self.server or Server(self.session, preferences().serve_port).start()

    def turn_off(self) -> None:
        server, self.server = self.server, None
        if server:
            server.close()


class ServerScreen(Screen[None]):
    DEFAULT_CSS = """
    ServerScreen #state { padding: 0 1; }
    ServerScreen VerticalGroup {
        border: round $panel-lighten-2; border-title-color: $primary; padding: 0 1; margin: 0 1;
    }
    ServerScreen #requests, ServerScreen TextTable { height: 1fr; }
    ServerScreen #requests { padding: 0; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("s", "switch", "On/off", id="server_switch", tooltip="Turn the server off or on"),
        Binding("n", "next_client", "Next client", id="server_next", tooltip="Show the settings for another client"),
        Binding("c", "copy", "Copy", id="server_copy", tooltip="Copy this client's settings"),
        Binding("escape", "dismiss", "Back", id="back", tooltip="Go back"),
    ]

    def __init__(self, serving: Serving) -> None:
        super().__init__()
        self._serving, self._client, self._problem = serving, 0, ""
        self._state, self._settings = Static(id="state", markup=False), Static(markup=False)
        self._client_box = VerticalGroup(self._settings)
        columns = [
            Column(title, at >= _FIRST_NUMBER, title == "State", title in ("Time", "Route"))
            for at, title in enumerate(COLUMNS)
        ]
        self._table = TextTable(columns, name_column=COLUMNS.index("Client"))
        self._requests = VerticalGroup(self._table, id="requests")

    def compose(self) -> ComposeResult:
        yield from (self._state, self._client_box, self._requests, FittedFooter())

    def on_mount(self) -> None:
        self._turn_on()
        self.call_after_refresh(self._redraw)
        self.set_interval(_REDRAW_S, self._redraw)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action not in ("next_client", "copy") or bool(self._serving.server)

    async def action_switch(self) -> None:
        if self._serving.server:
            await asyncio.to_thread(self._serving.turn_off)
        else:
            self._turn_on()
        self.refresh_bindings()
        self._redraw()

    def action_next_client(self) -> None:
        self._client += 1
        self._redraw()

    def action_copy(self) -> None:
        name, settings = self._shown_client()
        self.app.copy_to_clipboard(settings)
        self.notify(f"Sent the settings for {name} to the clipboard.")

    def _turn_on(self) -> None:
        self._problem = ""
        try:
            self._serving.turn_on()
        except RedkilnError as error:
            self._problem = with_app_keys(self, f"{error.cause} {error.fix}\n")

    def _shown_client(self) -> tuple[str, str]:
        server, loaded = self._serving.server, self._serving.session().loaded
        assert server
        clients = list(client_settings(server.url, loaded.settings.context if loaded else None).items())
        return clients[self._client % len(clients)]

    def _redraw(self) -> None:
        server, session = self._serving.server, self._serving.session()
        self._client_box.display = self._requests.display = bool(server)
        if not server:
            self._state.update(
                self._problem + with_keys(self, "The server is off. Press {server_switch} to turn it on.")
            )
            return
        name = session.model.short_name if session.model else session.spec
        doing = "Paused for a measurement" if server.is_paused else f"Serving {name}"
        remark = "Only this PC can reach it. It stays on when you leave this screen."
        self._state.update(printable(f"{doing} at {server.url}\n{remark}"))
        client, settings = self._shown_client()
        self._client_box.border_title = f"Settings for {client}"
        self._settings.update(settings)
        requests = server.requests
        self._requests.border_title = "Requests, the latest first" if requests else "No requests yet"
        self._table.show([_row(one) for one in reversed(requests)])


def _row(served: Served) -> Row:
    is_failure = served.state.startswith(("error", "too long"))
    return Row(str(id(served)), served.cells(), tone="error" if is_failure else "")
