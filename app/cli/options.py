"""What all commands share: options, and how a failure ends."""

import errno
import io
import os
import re
import sys
from typing import Any

import click

from redkiln.engine.common.errors import RedkilnError, Stopped, from_os_error

settings_option = click.option(
    "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Override a setting. May be repeated."
)
force_option = click.option("--force", is_flag=True, help="Replace that file if it exists.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else, on stdout.")


class _Minutes(click.ParamType[float]):
    name = "minutes"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        """To seconds."""
        given = re.fullmatch(r"(\d+(?:\.\d+)?) ?(s|m|min|h)?", str(value).strip().lower())
        if not given or not float(given[1]):
            self.fail(f"{value!r} is no duration. Give minutes, or a number with s, m or h.", param, ctx)
        return float(given[1]) * {"s": 1, "h": 3600}.get(given[2], 60)


MINUTES = _Minutes()


class CommandGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
            if getattr(sys, name) is None:  # closed by whoever started us
                setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: PTH123, SIM115
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):  # Windows would write a pipe in its legacy code page
                stream.reconfigure(encoding="utf-8", errors="replace")
        try:
            return super().invoke(ctx)
        except OSError as error:
            if error.errno == errno.EPIPE:
                raise
            failure = from_os_error(error)
        except Stopped:
            failure = RedkilnError("Stopped.")
        except RedkilnError as error:
            failure = error
        from redkiln.app.common.display import printable

        click.echo(printable(f"redkiln: {failure}"), err=True)
        raise click.exceptions.Exit(1)
