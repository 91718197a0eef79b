"""`pull`, `import`, `models`, `remove`, `search` and `fit`."""

import sys
from typing import TYPE_CHECKING

import click

from redkiln.app.cli.options import json_option, settings_option
from redkiln.engine.common.errors import RedkilnError

if TYPE_CHECKING:
    from redkiln.app.library.local.store import LocalModel

_PULL_PATIENCE_S = 30


@click.command()
@click.argument("repo", metavar="REPO[:QUANT]")
@json_option
def pull(repo: str, as_json: bool) -> None:
    """Add a Hub repo to the library.

    Takes its GGUF, or converts its checkpoint as `import` does. synthetic:SHAPE writes a model instead.
    Run it again to go on with a download that was interrupted.
    """
    from redkiln.app.cli.output import showing_progress
    from redkiln.app.library.hub.obtain import obtain
    from redkiln.app.library.local.store import LocalModel

    *_, model = showing_progress(obtain(repo, patience_s=_PULL_PATIENCE_S))
    assert isinstance(model, LocalModel)
    _print_model(model, as_json, repo)


@click.command("import")
@click.argument("path")
@click.option("--quant", default="", metavar="Q", help="What to convert an unquantised checkpoint to. Default: Q8_0.")
@click.option("--name", default="", metavar="N", help="Its name in the library. Default: the folder's or the file's.")
@json_option
def import_(path: str, quant: str, name: str, as_json: bool) -> None:
    """Add a checkpoint folder or a GGUF file to the library.

    Converts Llama, Mistral, Qwen2, Qwen3 and Granite MoE safetensors. PATH is left as it is.
    All but Granite may also be 4-bit AWQ.
    """
    from redkiln.app.cli.output import showing_progress
    from redkiln.app.library.local.importing import import_model
    from redkiln.app.library.local.store import LocalModel

    *_, model = showing_progress(import_model(path, quant, name))
    assert isinstance(model, LocalModel)
    _print_model(model, as_json, path)


def _print_model(model: "LocalModel", as_json: bool, given: str) -> None:
    from pathlib import Path

    from redkiln.app.cli.library_view import entry_json, problem_of
    from redkiln.app.cli.output import print_aside, print_json, print_table
    from redkiln.app.library.local.inventory import take_stock
    from redkiln.engine.common.units import size

    entry = take_stock().find(model.name, Path(model.path))
    if entry is None or entry.model.path != model.path or (not entry.is_ours and Path(given).is_file()):
        fix = "Give its path as MODEL, or copy it into the library with `redkiln import`."
        raise RedkilnError(f"{given} is a file, not a Hub repo.", fix)
    if not entry.is_ours:
        print_aside(f"It is here already ({entry.model.origin}), and is used in place.")
    if problem := problem_of(entry):
        print_aside(problem)
    if as_json:
        print_json(entry_json(entry))
    else:
        print_table([(model.name, size(model.bytes), model.path)])


@click.command()
@json_option
def models(as_json: bool) -> None:
    """List the models on this PC.

    With those in LM Studio, Ollama, the Hub's cache and the folders in model_folders, which are used in place.
    """
    from redkiln.app.cli.library_view import print_stock

    print_stock(as_json)


@click.command()
@click.argument("model")
@click.option("--yes", is_flag=True, help="Do not ask first.")
@json_option
def remove(model: str, yes: bool, as_json: bool) -> None:
    """Delete a model or an unfinished download.

    Only files that redkiln downloaded or made are deleted.
    """
    from redkiln.app.cli.output import print_aside, print_json
    from redkiln.app.library.local.removing import plan_removal
    from redkiln.engine.common.errors import Stopped
    from redkiln.engine.common.units import size

    removal = plan_removal(model)
    if not yes:
        if not sys.stdin.isatty():
            raise RedkilnError(removal.effect, "Add --yes to go ahead.")
        print_aside(removal.effect)
        if not click.confirm("Go ahead?", err=True):
            raise Stopped
    removal.run()
    if as_json:
        print_json({"name": removal.name, "freed_bytes": removal.freed_bytes})
    else:
        print_aside(f"Removed {removal.name}, which freed {size(removal.freed_bytes)}.")


@click.command()
@click.argument("words", nargs=-1)
@click.option("--limit", type=click.IntRange(1, 1000), default=30, metavar="N", help="List at most N. Default: 30.")
@json_option
def search(words: tuple[str, ...], limit: int, as_json: bool) -> None:
    """Search the Hub for GGUF models.

    With no words, lists the catalogue, which needs no network.
    """
    from redkiln.app.cli.library_view import print_catalogue, print_search

    if query := " ".join(words).strip():
        print_search(query, limit, as_json)
    else:
        print_catalogue(as_json)


@click.command()
@click.argument("model")
@settings_option
@json_option
def fit(model: str, assignments: tuple[str, ...], as_json: bool) -> None:
    """Say how a model would run here, before any download.

    For each quant of a Hub repo, or of a name on this PC: its size, fit, context, engine and estimated speed.
    """
    from redkiln.app.cli.library_view import print_fits
    from redkiln.app.config.file import parse_assignments

    print_fits(model, parse_assignments(assignments), as_json)
