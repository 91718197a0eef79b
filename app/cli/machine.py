"""`doctor` and `setup`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from redkiln.app.cli.options import json_option, settings_option
from redkiln.engine.common.errors import RedkilnError

if TYPE_CHECKING:
    from redkiln.app.setup.install import Installer, RuntimeOutcome
    from redkiln.app.setup.plan import PlannedRuntime, SetupPlan
    from redkiln.presets.runtimes import System


@click.command()
@click.option(
    "--report",
    type=click.Path(path_type=Path),
    metavar="FOLDER",
    help="Also write a report that holds nothing private.",
)
@settings_option
@json_option
def doctor(report: Path | None, assignments: tuple[str, ...], as_json: bool) -> None:
    """Show the GPUs and runtimes here, and what is wrong."""
    from redkiln.app.cli.output import print_aside, print_json
    from redkiln.app.common.display import printable
    from redkiln.app.config.file import machine_settings, parse_assignments
    from redkiln.app.setup.doctor import diagnose, write_report

    settings = machine_settings(parse_assignments(assignments))
    diagnosis = diagnose(settings)
    if report:
        write_report(report, settings)
        print_aside(f"Wrote {report}. Replay it with REDKILN_SYSFS={report}.")
    if as_json:
        print_json(diagnosis)
        return
    for index, card in enumerate(diagnosis.gpus):
        click.echo(f"GPU {index}: {card.name}{' (selected)' if card.selected else ''}\n  {card.describe()}")
    click.echo("\n  ".join(["Runtimes:", *diagnosis.runtimes]))
    for finding in diagnosis.findings:
        click.echo(f"\n{click.style(printable(finding.message), fg='yellow')}\n  Fix: {finding.fix}")
    if not diagnosis.findings:
        click.echo("\nNothing is wrong.")


@click.command()
@click.option("--dry-run", is_flag=True, help="Show the plan and stop.")
@click.option(
    "--update", is_flag=True, help="Renew those that are installed. An old one stays until the new one works."
)
@click.option("--only", multiple=True, metavar="RUNTIME", help="vulkan, rocm or hip. May be repeated.")
@click.option("--from-source", is_flag=True, help="Build llama.cpp here instead of downloading it.")
@click.option("--anyway", is_flag=True, help="Install a runtime even if this PC seems to lack what it needs.")
@click.option("--card", metavar="NAME", help="With --dry-run: plan for this card.")
@click.option("--system", type=click.Choice(["linux", "windows"]), help="With --dry-run: plan for this system.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@settings_option
@json_option
def setup(
    dry_run: bool,
    only: tuple[str, ...],
    from_source: bool,
    card: str | None,
    system: "System | None",
    yes: bool,
    assignments: tuple[str, ...],
    as_json: bool,
    update: bool = False,
    anyway: bool = False,
) -> None:
    """Install the GPU runtimes for this card."""
    import msgspec

    from redkiln.app.cli.output import print_json
    from redkiln.app.config.file import layered_overrides, parse_assignments
    from redkiln.app.setup.install import Installer
    from redkiln.app.setup.plan import THIS_SYSTEM, card_named, plan_setup, without_unworkable
    from redkiln.engine.hardware.placement import place
    from redkiln.engine.settings import parse_settings

    if (card or system) and not dry_run:
        raise RedkilnError("--card and --system plan for another PC.", "Add --dry-run.")
    if (card or system) and update:
        raise RedkilnError("--update is for the runtimes on this PC.", "Leave out --card and --system.")
    overrides = layered_overrides([], parse_assignments(assignments))
    gpu = card_named(card) if card else place(parse_settings(overrides)).gpu
    plan, outcomes = plan_setup(gpu, system or THIS_SYSTEM, only, update), []
    if not (card or anyway or plan.system != THIS_SYSTEM):
        plan = without_unworkable(plan, from_source)
    click.echo(_describe(plan, from_source), err=as_json)
    if plan.pending and not dry_run:
        if not (yes or sys.stdin.isatty()):
            raise RedkilnError("Nothing was installed, because there is no terminal to ask on.", "Add --yes.")
        if yes or click.confirm("Update?" if update else "Install?", default=True, err=True):
            outcomes = _install(Installer(gpu, overrides, from_source), plan.pending)
            for index, (runtime, outcome) in enumerate(zip(plan.pending, outcomes, strict=True)):
                question = f"Build {runtime.title} on this PC now? That takes many minutes."
                if outcome.can_build and not yes and click.confirm(question, err=True):
                    [outcomes[index]] = _install(Installer(gpu, overrides, from_source=True), [runtime])
    if as_json:
        print_json(msgspec.structs.asdict(plan) | {"outcomes": outcomes})
    # Leaving one out is a failure only if it was asked for, or if no other remains.
    is_unmet = plan.fixes and not dry_run and (only or update or not plan.runtimes)
    if is_unmet or any(outcome.device is None for outcome in outcomes):
        raise click.exceptions.Exit(1)


def _install(installer: "Installer", runtimes: list["PlannedRuntime"]) -> list["RuntimeOutcome"]:
    from redkiln.app.cli.output import showing_progress
    from redkiln.app.common.display import printable
    from redkiln.app.setup.install import RuntimeOutcome

    outcomes = []
    for outcome in showing_progress(installer.install(runtimes)):
        assert isinstance(outcome, RuntimeOutcome)
        click.echo(printable(outcome.describe()), err=True)
        outcomes.append(outcome)
    return outcomes


def _describe(plan: "SetupPlan", from_source: bool) -> str:
    lines = [f"For {plan.card}{f' ({plan.gfx})' if plan.gfx else ''} on {plan.system.title()}:"]
    for number, runtime in enumerate(plan.runtimes, start=1):
        lines.append(f"{number}. {runtime.title}: {runtime.summary()}")
        if runtime.installed:
            continue
        for step in runtime.steps:
            built = (
                f"built with {' '.join(step.cmake)}" if (from_source or runtime.from_source) and step.cmake else None
            )
            lines.append(f"     {' '.join(step.packages)}, {built or 'from ' + (step.index or 'the package index')}")
        lines += [f"     in Python {runtime.python}"] if runtime.python else []
        lines += [f"     needs {runtime.needs}"] if runtime.needs else []
    return "\n".join([*lines, *plan.describe_left_out()])
