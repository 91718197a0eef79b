"""How `ask` prints a reply."""

import sys
from collections.abc import Iterable
from typing import Any

import click
import msgspec

from redkiln.app.cli.output import print_aside, print_json, print_status, showing_progress
from redkiln.app.common.display import describe_engine, describe_reply, printable
from redkiln.app.library.local.store import LocalModel
from redkiln.engine.api.events import Event, Finished, Fragment, Loaded, ReloadedForImages
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.text.window import Fitted

_SHARED = "The model is shared with"
"""The one note that is no warning."""
_FELL_BACK = "was passed over"
"""The one reason for an engine that is a warning."""


def print_reply(events: Iterable[Event], is_json: bool = False, has_files: bool = False) -> None:
    """Only the answer goes to stdout. Beside it, a terminal gets the reasoning and the status, and a pipe warnings."""
    reasoning_is_open = has_answer = False
    shows_reasoning = sys.stderr.isatty()
    for event in showing_progress(events):
        match event:
            case LocalModel():
                print_status(event.name)
            case Loaded():
                (print_aside if _FELL_BACK in event.reason else print_status)(describe_engine(event))
                for note in event.notes:
                    (print_status if note.startswith(_SHARED) else print_aside)(note)
            case Fitted() if has_files:
                print_status(f"The prompt takes {event.prompt_tokens:,} of the context's {event.context:,} tokens.")
            case ReloadedForImages():
                print_status(event.message)
            case Fragment():
                if shows_reasoning:
                    click.secho(printable(event.reasoning), err=True, dim=True, nl=False)
                reasoning_is_open = reasoning_is_open or bool(event.reasoning)
                if event.answer and reasoning_is_open:
                    print_status("")
                    reasoning_is_open = False
                has_answer = has_answer or bool(event.answer)
                sys.stdout.write(printable(event.answer))
                sys.stdout.flush()
            case Finished():
                click.echo()
                print_status(describe_reply(event))
                finished = event
    _require_whole(finished, is_json)
    if reasoning_is_open and not has_answer:
        fix = "Raise --max-tokens, or add --no-reasoning." if finished.stop_reason == "max_tokens" else "Ask again."
        raise RedkilnError("The reply ended in its reasoning, before any answer.", fix)


def print_reply_json(events: Iterable[Event], is_json: bool = False) -> None:
    reply: dict[str, Any] = {"text": "", "reasoning": ""}
    for event in showing_progress(events):
        match event:
            case LocalModel():
                reply["model"] = event.name
            case Fragment():
                reply["text"] += event.answer
                reply["reasoning"] += event.reasoning
            case Loaded():
                reply |= msgspec.structs.asdict(event)
            case Finished():
                finished = event
    print_json(reply | msgspec.structs.asdict(finished))
    _require_whole(finished, is_json)


def _require_whole(finished: Finished, is_json: bool) -> None:
    """A script must not take a part for the answer. A limit that the user set is no failure, unless it cuts JSON."""
    if finished.stop_reason == "context_full":
        cause = f"The reply was cut off after {finished.generated_tokens:,} tokens: the context is full."
        raise RedkilnError(cause, "Raise it with --set context=N, shorten the prompt, or set --max-tokens.")
    if is_json and finished.stop_reason != "end_of_turn":
        raise RedkilnError("The reply ended before its JSON was whole.", "Raise --max-tokens, or set no stop text.")
