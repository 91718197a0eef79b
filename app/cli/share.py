"""`share`."""

import signal
from contextlib import suppress
from pathlib import Path

import click

from redkiln.app.cli.options import settings_option


@click.command()
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=50052,
    show_default=True,
    metavar="N",
    help="The port to listen on.",
)
@click.option(
    "--cache",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="FOLDER",
    help="Keep the weights that are sent here, so that the next load is quick.",
)
@settings_option
def share(port: int, cache: Path | None, assignments: tuple[str, ...]) -> None:
    """Lend this PC's GPU to redkiln on another PC, through an SSH tunnel.

    A model that is too large for the other PC is then split over both. This command listens only on 127.0.0.1, and
    prints the ssh command and the setting to use on the other PC.
    It needs a runtime from `redkiln setup --from-source`.
    """
    from redkiln.app.cli.output import print_aside
    from redkiln.app.common.display import printable
    from redkiln.app.config.file import layered_overrides, parse_assignments
    from redkiln.engine.hardware.placement import place
    from redkiln.engine.runtimes.routes import sharing_runtime, start_worker
    from redkiln.engine.settings import parse_settings
    from redkiln.engine.worker.messages import Share, Sharing

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a service manager's way to say Ctrl+C
    settings = parse_settings(overrides := layered_overrides([], parse_assignments(assignments)))
    runtime = sharing_runtime(settings, placement := place(settings))
    if cache:
        (cache := cache.expanduser().absolute()).mkdir(parents=True, exist_ok=True)
    with suppress(KeyboardInterrupt), start_worker(runtime, placement.gpu, settings.gpu, settings.env) as worker:
        for event in worker.run(Share(overrides, port, str(cache) if cache else None)):
            assert isinstance(event, Sharing)
            click.echo(printable(f"Sharing {' and '.join(event.devices)} at {event.address}"))
            tunnel = f"ssh -N -o ServerAliveInterval=5 -L {event.address}:{event.address} THIS_PC"
            print_aside(
                f"Only this PC can reach that address. On the other PC, open a tunnel with\n  {tunnel}\n"
                f"and load a model with --set remote={event.address}. Ctrl+C stops sharing."
            )
