"""`grade`."""

from typing import TYPE_CHECKING

import click

from redkiln.app.cli.options import json_option, settings_option
from redkiln.engine.errors import RedkilnError

if TYPE_CHECKING:
    from redkiln.app.tuner.verdict import Grade


@click.command()
@click.argument("model")
@settings_option
@json_option
def grade(model: str, assignments: tuple[str, ...], as_json: bool) -> None:
    """Say whether the settings given with --set harm MODEL's accuracy."""
    import msgspec

    from redkiln.app.cli.output import print_json, showing_progress
    from redkiln.app.config import parse_assignments
    from redkiln.app.display import printable
    from redkiln.app.tuner.grade import grade_switch
    from redkiln.app.tuner.verdict import Grade

    if not assignments:
        raise RedkilnError("There is nothing to grade.", "Name a switch, such as --set kv_type=q8_0.")
    *_, result = showing_progress(grade_switch(model, parse_assignments(assignments)))
    assert isinstance(result, Grade)
    if as_json:
        print_json(msgspec.structs.asdict(result))
    else:
        click.echo(
            printable("\n".join([f"{' '.join(assignments)}: {result.verdict}", result.reason, *_figures(result)]))
        )


def _figures(result: "Grade") -> list[str]:
    lines = []
    if result.kl_mean is not None:
        phases = ", ".join(f"{phase} {kl:.4f}" for phase, kl in result.kl_by_phase.items())
        lines += [
            f"  KL: {phases}",
            f"  Floor {result.floor:.4f}; the same top token at {result.top1:.1%} of positions",
        ]
    if answers := result.answers:
        lines.append(f"  Of {answers.cases} questions, always right: {answers.passed_off} off, {answers.passed_on} on")
        changed = {"Lost": answers.lost, "Gained": answers.gained, "Wavering off and on": answers.wavering}
        lines += [f"  {title}: {', '.join(names)}" for title, names in changed.items() if names]
    if result.reference_kl is not None:
        lines.append(f"  Off, against llama.cpp on the CPU: KL {result.reference_kl:.4f}")
    return lines + [f"  {note}" for note in result.notes]
