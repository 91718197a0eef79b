"""The command line's view of a job: results on stdout, everything else on stderr."""

import shutil
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import click
import msgspec

from redkiln.app.common.display import aligned, describe_progress, printable
from redkiln.app.library.hub.obtain import obtain
from redkiln.app.library.local.store import LocalModel
from redkiln.engine.api.events import Event, Progress

_BAR_WIDTH = 20


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value).decode()))


def print_aside(text: str) -> None:
    click.secho(printable(text), err=True, dim=True)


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
    """Draw progress on one line of a terminal's stderr, and pass the other events on."""
    on_terminal, drawn = sys.stderr.isatty(), ""

    def draw(line: str) -> None:
        nonlocal drawn
        if on_terminal and line != drawn:
            click.echo(f"\r{line.ljust(len(drawn))}\r", err=True, nl=False)
            drawn = line

    try:
        for event in events:
            if isinstance(event, Progress):
                draw(_progress_line(event))
            else:
                draw("")
                yield event
    finally:
        draw("")


def _progress_line(progress: Progress) -> str:
    filled = _BAR_WIDTH * progress.done // progress.total if progress.total else 0
    bar = f"[{'#' * filled:-<{_BAR_WIDTH}}] " if progress.total else ""
    text, width = printable(describe_progress(progress)), shutil.get_terminal_size().columns - 1
    return bar + text if len(bar + text) <= width else text[-width:]
