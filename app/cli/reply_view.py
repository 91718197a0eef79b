"""How `ask` prints a reply."""

import sys
from collections.abc import Iterable
from typing import Any

import click
import msgspec

from redkiln.app.cli.output import print_aside, print_json, showing_progress
from redkiln.app.display import describe_engine, describe_reply, printable
from redkiln.app.library.store import LocalModel
from redkiln.engine.events import Event, Finished, Fragment, Loaded


def print_reply(events: Iterable[Event]) -> None:
    """Only the answer goes to stdout."""
    reasoning_is_open = False
    for event in showing_progress(events):
        match event:
            case Loaded():
                print_aside("\n".join((describe_engine(event), *event.notes)))
            case Fragment():
                click.secho(printable(event.reasoning), err=True, dim=True, nl=False)
                reasoning_is_open = reasoning_is_open or bool(event.reasoning)
                if event.answer and reasoning_is_open:
                    click.echo(err=True)
                    reasoning_is_open = False
                sys.stdout.write(printable(event.answer))
                sys.stdout.flush()
            case Finished():
                click.echo()
                print_aside(describe_reply(event))


def print_reply_json(events: Iterable[Event]) -> None:
    reply: dict[str, Any] = {"text": "", "reasoning": ""}
    for event in showing_progress(events):
        match event:
            case LocalModel():
                reply["model"] = event.name
            case Fragment():
                reply["text"] += event.answer
                reply["reasoning"] += event.reasoning
            case Loaded() | Finished():
                reply |= msgspec.structs.asdict(event)
    print_json(reply)
