"""The library's lists, as the command line prints them."""

import shlex
from pathlib import Path
from typing import Any

import click
import msgspec

from redkiln.app.cli.output import print_aside, print_json, print_table, showing_progress
from redkiln.app.common.display import printable
from redkiln.app.library.fit import wording
from redkiln.app.library.fit.assess import Machine
from redkiln.app.library.fit.browsing import Quant, browse, local_quant, synthetic_quant
from redkiln.app.library.fit.catalogue import catalogue
from redkiln.app.library.fit.quant_families import as_model, quants_named
from redkiln.app.library.hub.obtain import find_file, is_synthetic
from redkiln.app.library.local.headers import local_header
from redkiln.app.library.local.inventory import Entry, take_stock
from redkiln.app.library.local.known import Unavailable
from redkiln.app.library.local.naming import is_repo_id
from redkiln.app.library.local.partials import list_partials
from redkiln.app.library.local.suitability import llamacpp_obstacle, other_kind
from redkiln.engine.common.errors import RedkilnError, from_os_error
from redkiln.engine.common.units import MISSING, size
from redkiln.engine.settings import Overrides


def problem_of(entry: Entry) -> str | None:
    """Why one cannot chat with it, on any machine."""
    if not entry.is_available:
        return Unavailable(entry.model).cause
    try:
        header = local_header(Path(entry.model.path))
    except (RedkilnError, OSError) as error:
        return (from_os_error(error) if isinstance(error, OSError) else error).cause
    if kind := other_kind(header):
        return f"{entry.title} is not a chat model, but {kind}."
    return f"{entry.title} cannot be used. {obstacle}" if (obstacle := llamacpp_obstacle(header)) else None


def entry_json(entry: Entry) -> dict[str, Any]:
    model = entry.model
    facts = {"name": model.name, "path": model.path, "bytes": model.bytes, "revision": entry.revision}
    return facts | {"origin": model.origin, "available": entry.is_available, "problem": problem_of(entry)}


def print_stock(as_json: bool) -> None:
    stock = take_stock()
    if as_json:
        print_json([entry_json(entry) for entry in stock.entries])
    elif stock.entries:
        rows = [
            (
                one.model.name,
                size(one.model.bytes) if one.is_available else "unavailable",
                one.model.origin,
                one.model.path,
            )
            for one in stock.entries
        ]
        print_table([("NAME", "SIZE", "KEPT BY", "PATH"), *rows])
        for problem in filter(None, map(problem_of, stock.entries)):
            print_aside(problem)
    else:
        print_aside("The library is empty. `redkiln search` lists models to start with.")
    for error in stock.problems:
        print_aside(str(error))
    for partial in list_partials():
        print_aside(
            f"Unfinished, at {size(partial.done)}: {partial.name}. `pull` goes on with it; `remove` deletes it."
        )


def print_catalogue(as_json: bool) -> None:
    if as_json:
        print_json(catalogue())
        return
    rows = [(listed.spec, size(listed.bytes), listed.meant_for, listed.about) for listed in catalogue()]
    print_table([("MODEL", "SIZE", "MEANT FOR", ""), *rows])
    print_aside("`redkiln fit MODEL` says how one would run here.")


def print_search(query: str, limit: int, as_json: bool) -> None:
    from redkiln.app.library.hub import search as hub  # slow to import

    hits = hub.search(query, limit)
    if as_json:
        print_json(
            [
                {"repo": hit.id, "downloads": hit.downloads, "gated": bool(hit.gated), "task": hit.pipeline_tag}
                for hit in hits
            ]
        )
    elif hits:
        rows = [(hit.id, MISSING if hit.downloads is None else f"{hit.downloads:,}", hit.remarks) for hit in hits]
        print_table([("REPO", "DOWNLOADS", ""), *rows])
    else:
        print_aside(f"The Hub has no GGUF repo that matches {query!r}.")


def print_fits(spec: str, overrides: Overrides, as_json: bool) -> None:
    machine = Machine(overrides)
    quants = _quants(spec, machine)
    if as_json:
        keys = ("spec", "quant", "bytes", "files", "here")
        print_json([{key: getattr(one, key) for key in keys} | msgspec.to_builtins(one.fit) for one in quants])
        return
    for line in filter(None, [wording.describe_machine(machine), wording.runtime_warning(machine)]):
        print_aside(line)
    rows = [
        (one.quant, size(one.bytes), *wording.fit_cells(one.fit), "here" if one.here else "")
        for one in quants
        if one.fit
    ]
    print_table([("QUANT", "SIZE", *map(str.upper, wording.FIT_HEADINGS), ""), *rows])
    for one in quants:
        if one.fit and (len(quants) == 1 or one.is_default or one.fit.verdict in ("no_engine", "damaged", "unknown")):
            click.echo(printable(f"\n{one.quant}: " + "\n".join(wording.describe_fit(one.fit))))
    print_aside(wording.ESTIMATE_NOTE)
    if len(here := [one.here for one in sorted(quants, key=lambda one: one.bytes) if one.here]) > 1:
        command = shlex.join(["redkiln", "grade", *here[:-1], "--against", here[-1]])
        print_aside(f"To measure their accuracy and speed: {command}")


def _quants(spec: str, machine: Machine) -> list[Quant]:
    if is_synthetic(spec):
        return [synthetic_quant(spec, machine)]
    is_file = spec.lower().endswith(".gguf") or Path(spec).exists()
    # A repo or a name with no quant is a question about all of them, even if one is here.
    if is_file or not is_repo_id(spec):
        if len(entries := [] if is_file else quants_named(spec)) > 1:
            return [local_quant(entry.spec, as_model(entry), machine, False) for entry in entries[::-1]]
        if model := as_model(entries[0]) if entries else find_file(spec):
            return [local_quant(spec, model, machine, True)]
    return list({one.spec: one for one in showing_progress(browse(spec, machine)) if isinstance(one, Quant)}.values())
