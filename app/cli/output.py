"""The command line's view of a job: results on stdout, everything else on stderr."""

import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager

import click
import msgspec

from redkiln.app.common.display import aligned, printable
from redkiln.app.library.hub.obtain import obtain
from redkiln.app.library.local.store import LocalModel
from redkiln.engine.api.events import Event, Progress


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value).decode()))


def print_aside(text: str) -> None:
    click.secho(printable(text), err=True, dim=True)


def print_status(text: str) -> None:
    """What is routine. An editor's filter would put it into the text, so only a terminal gets it."""
    if sys.stderr.isatty():
        print_aside(text)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    click.echo("\n".join(aligned(rows)))


@contextmanager
def stopping_on_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl+C asks the job to stop and keep what it has; a second ends the program."""
    stop = threading.Event()

    def interrupt(*_: object) -> None:
        stop.set()
        signal.signal(signal.SIGINT, before)

    before = signal.signal(signal.SIGINT, interrupt)
    try:
        yield stop
    finally:
        signal.signal(signal.SIGINT, before)


def obtained(spec: str) -> LocalModel:
    *_, model = showing_progress(obtain(spec))
    assert isinstance(model, LocalModel)
    return model


def showing_progress(events: Iterable[Event]) -> Iterator[Event]:
    """Draw progress on a terminal's stderr, and pass the other events on."""
    if not sys.stderr.isatty():
        yield from (event for event in events if not isinstance(event, Progress))
        return
    from redkiln.app.cli.progress_line import ProgressLine  # slow to import

    with closing(ProgressLine()) as line:
        for event in events:
            if isinstance(event, Progress):
                line.show(event)
            else:
                line.close()
                yield event
