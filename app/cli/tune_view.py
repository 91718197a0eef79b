"""How `tune` talks: its plan, a line for each trial, and its questions."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import click
from msgspec.structs import asdict
from rich.cells import cell_len, set_cell_size

from redkiln.app.chat.recent import recent_turns
from redkiln.app.cli.output import obtained, print_aside, print_json, showing_progress, stopping_on_interrupt
from redkiln.app.common.display import printable
from redkiln.app.config.knobs import load_catalogue, named_knobs
from redkiln.app.profiles.store import describe_change
from redkiln.app.profiles.trial import Goal, Outcome, Planned, TimedText, Trial
from redkiln.app.tuner import wording
from redkiln.app.tuner.schedule import RECENT_CHATS, Request
from redkiln.app.tuner.server_command import server_command
from redkiln.app.tuner.tune import Tuning
from redkiln.engine.api.events import Event
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.settings import Overrides
from redkiln.presets.knob import Knob

_WIDTHS = (28, 7, 12, 12, 8, 12, 0)


@dataclass(frozen=True)
class TuneOptions:
    goal: Goal
    timed_on: TimedText
    budget: float
    thorough: bool
    depth: int | None
    knob_ids: tuple[str, ...]
    knob_files: tuple[Path, ...]
    record: Path | None
    accepted: tuple[str, ...]
    guided: bool
    start_over: bool
    yes: bool
    action: str | None
    as_json: bool


def run_tune(spec: str, overrides: Overrides, options: TuneOptions) -> None:
    request = Request([]) if options.action in ("undo", "export") else _request(options)
    tuning = Tuning(obtained(spec), overrides)
    if options.action == "undo":
        undone = tuning.undo()
        _report(options, {"undone": undone.settings}, f"Undid the tune of {undone.created}.")
    elif options.action == "export":
        command = server_command(tuning.profile_in_use(), tuning.model.path)
        _report(options, {"command": command}, command)
    elif options.action == "list":
        _list(showing_progress(tuning.offers(request)), request, options)
    else:
        with stopping_on_interrupt() as stop:
            is_recheck = options.action == "recheck"
            events = tuning.recheck(request, stop) if is_recheck else tuning.run(request, stop, options.start_over)
            outcome = _follow(events, request.knobs, options)
        _conclude(tuning, outcome, options)


def _request(options: TuneOptions) -> Request:
    if options.guided and not sys.stdin.isatty():
        raise RedkilnError("--guided asks questions, and there is no terminal to ask on.")
    knobs = load_catalogue(options.knob_files)
    if options.record:
        from redkiln.app.rates.borrowing import knobs_of_record

        knobs = knobs_of_record(options.record, knobs)
    named_knobs(knobs, options.accepted)

    def consult(knob: Knob, trials: list[Trial]) -> bool:
        if options.guided:
            click.echo(printable(f"\n{wording.describe_knob(knob, trials)}"), err=True)
        return not options.guided or click.confirm("Try it?", default=True, err=True)

    def accept(trial: Trial) -> bool:
        if trial.knob not in options.knob_ids or options.yes or not sys.stdin.isatty():
            return False
        return click.confirm(printable(f"\n{trial.title} is faster, but: {trial.reason}\nKeep it anyway?"), err=True)

    return Request(
        named_knobs(knobs, options.knob_ids) if options.knob_ids else knobs,
        named=bool(options.knob_ids or options.record),
        goal=options.goal,
        budget_s=None if options.thorough else options.budget,
        depth=options.depth,
        timed_on=options.timed_on,
        recent_chats=partial(recent_turns, RECENT_CHATS),
        accepted=options.accepted,
        consult=consult,
        accept=accept,
    )


def _report(options: TuneOptions, fields: dict[str, object], text: str) -> None:
    if options.as_json:
        print_json(fields)
    else:
        click.echo(printable(text))


def _list(events: Iterable[Event], request: Request, options: TuneOptions) -> None:
    trials = [event for event in events if isinstance(event, Trial)]
    knobs = named_knobs(request.knobs, [trial.knob for trial in trials])
    texts = [wording.describe_knob(knob, [trial for trial in trials if trial.knob == knob.id]) for knob in knobs]
    _report(options, {"knobs": knobs}, "\n\n".join(texts))


def _follow(events: Iterable[Event], knobs: list[Knob], options: TuneOptions) -> Outcome:
    def row(cells: Iterable[str]) -> None:
        line = " ".join(
            set_cell_size(cell, max(width, cell_len(cell))) for cell, width in zip(cells, _WIDTHS, strict=True)
        )
        click.echo(printable(line), err=options.as_json)

    def show(trial: Trial) -> None:
        if trial.verdict not in ("waiting", "running"):
            row(wording.trial_cells(trial))
            click.secho(printable(f"    {wording.trial_remark(trial, knobs)}"), dim=True, err=options.as_json)

    for event in showing_progress(events):
        if isinstance(event, Planned):
            print_aside(wording.describe_plan(event))
            row(wording.COLUMNS)
            for trial in event.trials:
                show(trial)
        elif isinstance(event, Trial):
            show(event)
    assert isinstance(event, Outcome)
    return event


def _conclude(tuning: Tuning, outcome: Outcome, options: TuneOptions) -> None:
    def say(text: str) -> None:
        click.echo(printable(text), err=options.as_json)

    say(f"\n{wording.describe_outcome(outcome)}")
    trials, change = outcome.trials, outcome.result.change if outcome.result else {}
    is_offered = tuning.has_offer
    if replaced := tuning.config_to_replace(change):
        say(f"For this model, it replaces your config file's {describe_change(replaced)}.")
    is_adopted = is_offered and (
        options.yes or (sys.stdin.isatty() and click.confirm("Adopt?", default=True, err=True))
    )
    if is_adopted:
        trials = tuning.adopt()
        say("Adopted. `redkiln tune MODEL --undo` takes it back.")
    elif is_offered:
        say("Not adopted." + " The same command with --yes adopts it at once." * bool(change and not outcome.left_over))
    if options.as_json:
        result = asdict(outcome) | {"trials": [asdict(trial) for trial in trials]}
        print_json(result | {"adopted": change if is_adopted else {}})
