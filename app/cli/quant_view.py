"""How `grade --against` talks."""

from collections.abc import Sequence

import click
from msgspec.structs import asdict

from redkiln.app.cli.output import obtained, print_aside, print_json, print_table, showing_progress
from redkiln.app.common.display import printable
from redkiln.app.tuner import quant_wording as wording
from redkiln.app.tuner.quant_grade import QuantGrade, QuantGrader
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.settings import Overrides


def print_quant_grades(specs: Sequence[str], better_spec: str, overrides: Overrides, as_json: bool) -> None:
    models, better_model = [obtained(spec) for spec in specs], obtained(better_spec)
    for model in (model for model in models if model.bytes > better_model.bytes):
        print_aside(f"{model.name} is the larger file. Usually --against names the larger, as it is the better.")
    events = showing_progress(QuantGrader(better_model, overrides).run(models))
    better, *rows = (event for event in events if isinstance(event, QuantGrade))
    problems = [one.problem for one in rows if one.problem]
    if len(problems) < len(rows) and as_json:
        results = [_as_json(one, better) for one in rows]
        print_json(results if len(results) > 1 else results[0])
    elif len(problems) < len(rows):
        print_table([[title.upper() for title in wording.COLUMNS], *map(wording.quant_cells, [better, *rows])])
        print_aside("Prefill and decode are in tok/s. Context is the longest that fits.")
        texts = ["\n".join([f"{one.quant}:", *wording.describe_quant(one, better)]) for one in (better, *rows)]
        advice = wording.advice([better, *rows]) if len(rows) > 1 else ""
        click.echo(printable("\n\n".join(["", *texts, advice]).rstrip()[1:]))
    if problems:
        raise RedkilnError(problems[0])


def _as_json(one: QuantGrade, better: QuantGrade) -> dict[str, object]:
    return asdict(one) | {
        "reason": wording.describe_quant(one, better)[0],
        "loss": wording.loss_of(one),
        "answers_changed": len(one.answers_lost + one.answers_gained),
        "against": asdict(better),
    }
