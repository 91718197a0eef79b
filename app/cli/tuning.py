"""`grade` and `tune`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from redkiln.app.cli.options import MINUTES, json_option, settings_option
from redkiln.engine.common.errors import RedkilnError

if TYPE_CHECKING:
    from redkiln.app.stats.verdict import Grade


@click.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option("--against", "better", metavar="BETTER", help="Compare each MODEL with this larger quant of it.")
@settings_option
@json_option
def grade(models: tuple[str, ...], better: str | None, assignments: tuple[str, ...], as_json: bool) -> None:
    """Say how much accuracy a quant or a setting costs.

    With --against, compares files of one model. Otherwise, grades the settings given with --set.
    """
    import msgspec

    from redkiln.app.cli.output import print_json, showing_progress
    from redkiln.app.cli.quant_view import print_quant_grades
    from redkiln.app.common.display import printable
    from redkiln.app.config.file import parse_assignments
    from redkiln.app.stats.verdict import Grade
    from redkiln.app.tuner.grade import grade_switch

    if better is not None:
        print_quant_grades(models, better, parse_assignments(assignments), as_json)
        return
    if not assignments:
        fix = "Name a setting, such as --set kv_type=q8_0, or a larger quant with --against."
        raise RedkilnError("There is nothing to grade.", fix)
    if len(models) > 1:
        raise click.UsageError("Several models need --against. A setting is graded on one.")
    *_, result = showing_progress(grade_switch(models[0], parse_assignments(assignments)))
    assert isinstance(result, Grade)
    if as_json:
        print_json(msgspec.structs.asdict(result))
    else:
        click.echo(
            printable("\n".join([f"{' '.join(assignments)}: {result.verdict}", result.reason, *_figures(result)]))
        )


@click.command()
@click.argument("model")
@click.option(
    "--goal", type=click.Choice(["balanced", "decode", "prefill", "long"]), default="balanced", help="What to favour."
)
@click.option(
    "--on",
    "timed_on",
    type=click.Choice(["mixed", "prose", "code", "chats"]),
    default="mixed",
    help="What to time: prose and code editing, one of them, or your recent chats, which stay on this PC.",
)
@click.option("--budget", type=MINUTES, default=15, show_default=True, help="How long to go on opening knobs.")
@click.option("--thorough", is_flag=True, help="Take every knob, however long that needs.")
@click.option("--depth", type=click.IntRange(min=0), metavar="TOKENS", help="The context that you work at.")
@click.option("--knob", "knob_ids", multiple=True, metavar="ID", help="Only this knob. May be repeated.")
@click.option(
    "--knobs-file",
    "knob_files",
    multiple=True,
    type=click.Path(path_type=Path),
    metavar="F",
    help="Add the knobs in this file.",
)
@click.option(
    "--from", "record", type=click.Path(path_type=Path), metavar="F", help="Only the knobs that a rates record adopted."
)
@click.option("--accept", "accepted", multiple=True, metavar="ID", help="Keep this knob even if it grades as degraded.")
@click.option("--guided", is_flag=True, help="Explain each knob, and ask before trying it.")
@click.option("--start-over", is_flag=True, help="Do not resume an unfinished tune.")
@click.option("--yes", "-y", is_flag=True, help="Adopt what wins without asking.")
@click.option("--list", "action", flag_value="list", help="List the knobs, and stop.")
@click.option("--recheck", "action", flag_value="recheck", help="Try only the profile's own knobs again.")
@click.option("--undo", "action", flag_value="undo", help="Go back to the profile before the latest.")
@click.option("--export", "action", flag_value="export", help="Print the profile as a llama-server command.")
@settings_option
@json_option
def tune(model: str, assignments: tuple[str, ...], **options: Any) -> None:
    """Try the knobs for this GPU, and keep those that are faster and as accurate."""
    from redkiln.app.cli.tune_view import TuneOptions, run_tune
    from redkiln.app.config.file import parse_assignments

    run_tune(model, parse_assignments(assignments), TuneOptions(**options))


def _figures(result: "Grade") -> list[str]:
    lines = []
    if result.kl_mean is not None:
        phases = ", ".join(f"{phase} {kl:.4f}" for phase, kl in result.kl_by_phase.items())
        lines += [
            f"  The difference (KL) by phase: {phases}",
            f"  A restart or other rounding alone makes a difference of {result.floor:.4f}",
        ]
    if answers := result.answers:
        lines.append(
            f"  Of {answers.cases} questions, always right: {answers.passed_off} before, {answers.passed_on} after"
        )
        changed = {"Lost": answers.lost, "Gained": answers.gained, "Sometimes right, either way": answers.wavering}
        lines += [f"  {title}: {', '.join(names)}" for title, names in changed.items() if names]
    if result.reference_kl is not None:
        lines.append(f"  Without the change, it differs from llama.cpp on the CPU by {result.reference_kl:.4f}")
    return lines + [f"  {note}" for note in result.notes]
