"""`serve`."""

import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from redkiln.app.cli.options import settings_option
from redkiln.engine.common.errors import RedkilnError

if TYPE_CHECKING:
    from redkiln.app.server.activity import Served


@click.command()
@click.argument("model", required=False)
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", help="8080, unless serve_port is set.")
@click.option("--host", default="127.0.0.1", metavar="H", help="The address to listen on. Any other needs a key.")
@click.option("--api-key", envvar="REDKILN_API_KEY", metavar="KEY", help="Clients must send it. Or REDKILN_API_KEY.")
@click.option("--allow-origin", "origins", multiple=True, metavar="URL", help="A web page that may use the server.")
@settings_option
def serve(
    model: str | None,
    port: int | None,
    host: str,
    api_key: str | None,
    origins: tuple[str, ...],
    assignments: tuple[str, ...],
) -> None:
    """Serve a model to editors and agents, through OpenAI's and Anthropic's APIs."""
    from redkiln.app.cli.output import print_aside, showing_progress
    from redkiln.app.common.display import describe_engine, printable
    from redkiln.app.config.file import parse_assignments, preferences
    from redkiln.app.server.running import Server
    from redkiln.app.session.session import Session

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a service manager's way to say Ctrl+C
    port = preferences().serve_port if port is None else port
    with (
        suppress(KeyboardInterrupt),
        Session(model or _usual_model(), parse_assignments(assignments), sharing="lends") as session,
        Server(lambda: session, port, host, api_key, origins, _print_request) as server,
    ):
        list(showing_progress(session.load()))
        loaded = session.loaded
        assert session.model and loaded
        print_aside("\n".join((describe_engine(loaded), *loaded.notes)))
        server.start()
        click.echo(printable(f"Serving {session.model.name} at {server.url}"))
        print_aside(
            f"OpenAI's clients take {server.url}/v1, and Anthropic's {server.url}. "
            f"The context is {loaded.settings.context:,} tokens. Ctrl+C stops the server."
        )
        while True:
            time.sleep(1)


def _usual_model() -> str:
    """The preference, or else the library's only model, or else that of the latest chat."""
    from redkiln.app.chat.last_model import usual_model
    from redkiln.app.chat.store import ChatStore
    from redkiln.app.config.file import preferences
    from redkiln.app.library.local.store import list_models
    from redkiln.app.library.local.suitability import kind_of_file

    if preferences().default_model:
        return usual_model()
    names = [one.name for one in list_models()[0] if not kind_of_file(Path(one.path))]
    if len(names) > 1:
        names = [chat.model for chat in ChatStore().search(limit=1) if chat.model in names]
    if not names:
        raise RedkilnError("Name the model to serve.", "`redkiln models` lists yours, and `redkiln search` others.")
    return names[0]


def _print_request(served: "Served") -> None:
    from redkiln.app.cli.output import print_aside
    from redkiln.app.common.display import describe_reply

    outcome = describe_reply(served.finished) if served.finished else served.state
    with suppress(OSError):  # a closed terminal must not stop the server
        print_aside(" · ".join(filter(None, (*served.cells()[:3], served.model, outcome))))
