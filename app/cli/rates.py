"""`bench`, `rates` and `profile`."""

import sys
from pathlib import Path

import click

from redkiln.app.cli.options import MINUTES, force_option, json_option, settings_option

_FILE = click.Path(path_type=Path)
_out_option = click.option("--out", "-o", type=_FILE, metavar="F", help="Also save to this file.")


@click.command()
@click.argument("model")
@click.option("--tiers", metavar="1K,4K", help="Prompt lengths. By default, those of 1K to 262K that fit the budget.")
@click.option("--budget", type=MINUTES, default=15, show_default=True, help="How long the default tiers may take.")
@click.option("--extend", type=_FILE, metavar="F", help="Add the tiers that this record lacks.")
@_out_option
@force_option
@settings_option
@json_option
def bench(
    model: str,
    tiers: str | None,
    budget: float,
    extend: Path | None,
    out: Path | None,
    force: bool,
    assignments: tuple[str, ...],
    as_json: bool,
) -> None:
    """Measure a rates row: prefill and decode, by the prompt's length."""
    from redkiln.app.cli.output import obtained
    from redkiln.app.cli.sweep_view import conclude_sweep, follow_sweep
    from redkiln.app.config.file import parse_assignments
    from redkiln.app.rates.borrowing import read_checked, same_setup
    from redkiln.app.rates.export import destination, exported
    from redkiln.app.rates.sweep import Sweep, SweepRequest
    from redkiln.app.rates.tiers import parse_tiers

    extends = (extend, read_checked(extend)) if extend else None
    is_extended = out and extend and out.exists() and out.samefile(extend)  # the sweep saves that one itself
    target = destination(None if is_extended else out, force)
    overrides = (same_setup(extends[1]) if extends else {}) | parse_assignments(assignments)
    request = SweepRequest(None if tiers is None else parse_tiers(tiers), budget, extends)
    swept = follow_sweep(Sweep(obtained(model), overrides, request))
    try:
        conclude_sweep(swept, target)
    finally:  # a save that fails must not cost the measurement
        click.echo(exported([swept.record], "json" if as_json else "markdown"), nl=False)


@click.group()
def rates() -> None:
    """Share, compare and repeat rates records."""


@rates.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the records that `bench` has saved."""
    from redkiln.app.cli.output import print_aside, print_json, print_table
    from redkiln.app.rates.caption import engine_title, model_title
    from redkiln.app.rates.record import saved_records

    records, problems = saved_records()
    for problem in problems:
        print_aside(str(problem))
    rows = [(model_title(one), engine_title(one), ",".join(one.measured_tiers), str(path)) for path, one in records]
    if as_json:
        print_json([dict(zip(("model", "engine", "tiers", "path"), row, strict=True)) for row in rows])
    elif rows:
        print_table([("MODEL", "ENGINE", "TIERS", "PATH"), *rows])
    else:
        print_aside("There is no record yet. Make one with `redkiln bench MODEL`.")


@rates.command()
@click.argument("records", metavar="F...", nargs=-1, required=True, type=_FILE)
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["markdown", "md", "csv", "json", "svg"], case_sensitive=False),
    help="By default, that of --out's name, or Markdown.",
)
@click.option("--copy", is_flag=True, help="Also copy to the clipboard.")
@_out_option
@force_option
@json_option
def export(
    records: tuple[Path, ...], format_name: str | None, copy: bool, out: Path | None, force: bool, as_json: bool
) -> None:
    """Print records as a table to paste, as data, or as a card."""
    from redkiln.app.cli.output import print_aside
    from redkiln.app.rates.export import copy_to_clipboard, destination, exported, format_of
    from redkiln.app.rates.record import read_rates

    target = destination(out, force, *records)
    format_name = "json" if as_json else format_name or (format_of(out, "markdown") if out else "markdown")
    text = exported([read_rates(path) for path in records], "markdown" if format_name == "md" else format_name)
    if target:
        target.write(text)
        print_aside(f"Saved as {target.path}")
    if not (out and format_name == "svg"):
        sys.stdout.buffer.write(text.encode())
    if copy:
        copy_to_clipboard(text)
        print_aside("Copied to the clipboard.")


@rates.command("compare")
@click.argument("first", metavar="A", type=_FILE)
@click.argument("second", metavar="B", type=_FILE)
@json_option
def compare_(first: Path, second: Path, as_json: bool) -> None:
    """Show how each rate changed from A to B, and all else that differs."""
    from redkiln.app.cli.output import print_json
    from redkiln.app.rates.compare import compare, describe_comparison
    from redkiln.app.rates.record import read_rates

    comparison = compare(read_rates(first), read_rates(second))
    if as_json:
        print_json(comparison)
    else:
        click.echo(describe_comparison(comparison, ("A", "B")))


@rates.command()
@click.argument("path", metavar="F", type=_FILE)
@click.option("--model", help="The model to use, in place of the one that the record names.")
@click.option("--yes", "-y", is_flag=True, help="Download the record's model without asking.")
@_out_option
@force_option
@settings_option
@json_option
def reproduce(
    path: Path, model: str | None, yes: bool, out: Path | None, force: bool, assignments: tuple[str, ...], as_json: bool
) -> None:
    """Run a record's runs here, and show both."""
    from msgspec.structs import asdict

    from redkiln.app.cli.output import obtained, print_aside, print_json
    from redkiln.app.cli.sweep_view import conclude_sweep, follow_sweep
    from redkiln.app.config.file import parse_assignments
    from redkiln.app.rates.borrowing import read_checked
    from redkiln.app.rates.compare import compare, describe_comparison, describe_differences, differences
    from redkiln.app.rates.export import destination
    from redkiln.app.rates.reproduce import model_for, plan_reproduction
    from redkiln.app.rates.sweep import Sweep

    def may_download(source: str) -> bool:
        return yes or (sys.stdin.isatty() and click.confirm(f"Get {source}?", default=True, err=True))

    target = destination(out, force, path)
    theirs, titles = read_checked(path), ("RECORD", "HERE")
    local = obtained(model or model_for(theirs, may_download))
    plan = plan_reproduction(theirs, local, parse_assignments(assignments))
    for note in plan.notes:
        print_aside(note)
    swept = follow_sweep(
        Sweep(local, plan.overrides, plan.request),
        lambda planned: print_aside(describe_differences(differences(theirs, planned.setup), titles)),
    )
    try:
        conclude_sweep(swept, target)
    finally:
        if as_json:
            print_json(asdict(compare(theirs, swept.record)) | {"record": swept.record})
        else:
            click.echo(describe_comparison(compare(theirs, swept.record), titles))


@click.command()
@click.argument("model")
@click.option("--depth", type=click.IntRange(min=2), default=64, show_default=True, help="Tokens in the context.")
@settings_option
@json_option
def profile(model: str, depth: int, assignments: tuple[str, ...], as_json: bool) -> None:
    """Show where a decoded token's time goes."""
    from msgspec.structs import asdict

    from redkiln.app.cli.output import print_aside, print_json, print_table, showing_progress
    from redkiln.app.common.display import describe_engine
    from redkiln.app.config.file import parse_assignments
    from redkiln.app.rates.token_profile import conclusion, kernel_rows, run_profile, time_rows
    from redkiln.engine.api.decode_profile import DecodeProfile
    from redkiln.engine.api.events import Loaded

    *_, loaded, result = showing_progress(run_profile(model, parse_assignments(assignments), depth))
    assert isinstance(loaded, Loaded) and isinstance(result, DecodeProfile)
    if as_json:
        print_json({"engine": loaded.engine, "device": loaded.device} | asdict(result))
        return
    print_aside(describe_engine(loaded))
    print_table(time_rows(result))
    click.echo()
    if result.kernels:
        print_table([("KERNEL", "CALLS", "ms", "SHARE", "MB", "GB/s", "OF BANDWIDTH"), *kernel_rows(result)])
    else:
        click.echo("Kernels: not recorded")
    click.echo(f"\n{conclusion(result)}")
