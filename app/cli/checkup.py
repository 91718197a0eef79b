"""`checkup`."""

import signal
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import click

from redkiln.app.cli.options import force_option, json_option, settings_option


@click.command()
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Where to save the report. By default it is a new file in this folder.",
)
@force_option
@settings_option
@json_option
def checkup(output: Path | None, force: bool, assignments: tuple[str, ...], as_json: bool) -> None:
    """Test and time every runtime, and write a report to share."""
    import msgspec

    from redkiln.app.cli.output import print_aside, print_json, print_table, showing_progress
    from redkiln.app.common.destination import Destination
    from redkiln.app.common.display import printable
    from redkiln.app.config.file import parse_assignments
    from redkiln.app.setup.checkup.report import summary, timing_rows, to_markdown
    from redkiln.app.setup.checkup.results import Check
    from redkiln.app.setup.checkup.run import CheckupRun
    from redkiln.engine.common.errors import RedkilnError

    run = CheckupRun(parse_assignments(assignments))
    report = Destination(output or Path(time.strftime("redkiln-checkup-%Y-%m-%d-%H%M%S.md")), force)
    is_stream = report.path.exists() and (not report.path.is_file() or report.path.is_relative_to("/dev"))
    # A closed terminal must not leave gigabytes of models behind.
    for name in ("SIGTERM", "SIGHUP"):
        if (number := getattr(signal, name, None)) and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _frame: sys.exit(128 + number))
    print_aside("Checking this PC. On a GPU this takes about five minutes, and downloads nothing.")
    try:
        with closing(run.run()) as events:
            for event in showing_progress(events):
                if isinstance(event, Check):
                    mark = click.style("ok    ", fg="green") if event.ok else click.style("FAILED", fg="red")
                    click.echo(f"{mark} {printable(f'{event.name}. {event.detail}')}", err=as_json)
                elif not is_stream:
                    with suppress(RedkilnError):  # the last save reports it
                        report.write(to_markdown(run.result))
    except KeyboardInterrupt:
        pass
    if as_json:
        print_json(msgspec.structs.asdict(run.result) | {"report": str(report.path)})
    elif run.result.timings:
        click.echo()
        print_table(timing_rows(run.result))
    report.write(to_markdown(run.result))
    print_aside(f"\n{summary(run.result)}\nThe report is {report.path}. It holds no personal data.")
    if run.result.failed or run.result.unfinished:
        raise click.exceptions.Exit(1)
