"""The command line's view of a job: results on stdout, everything else on stderr."""

import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence

import click
import msgspec

from redkiln.app.display import describe_progress, printable
from redkiln.engine.events import Event, Progress

_BAR_WIDTH = 20


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value).decode()))


def print_aside(text: str) -> None:
    click.secho(printable(text), err=True, dim=True)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo(printable("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()))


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
    return printable(bar + describe_progress(progress))[: shutil.get_terminal_size().columns - 1]
