"""A repo's quants and the models that are here, each with how it would run."""

import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from redkiln.app.library.fit.assess import Fit, Machine
from redkiln.app.library.fit.quant_families import as_model, quants_named
from redkiln.app.library.hub.obtain import SYNTHETIC, find_file
from redkiln.app.library.local.headers import local_header
from redkiln.app.library.local.inventory import Entry, take_stock
from redkiln.app.library.local.known import Unavailable
from redkiln.app.library.local.store import LocalModel
from redkiln.engine.api.events import Event, Progress
from redkiln.engine.common.errors import RedkilnError, from_os_error
from redkiln.engine.convert.shapes import SHAPES, parse_shape
from redkiln.engine.gguf.header import Header, SkippedArray
from redkiln.engine.gguf.metadata import CHATML


class Quant(Event, frozen=True):
    """Reported twice: as it is listed, and with its fit."""

    spec: str
    quant: str
    bytes: int
    files: tuple[str, ...]
    is_default: bool = False
    here: str | None = None
    """The MODEL that it is on this machine, if it is."""
    fit: Fit | None = None


class Assessed(Event, frozen=True):
    spec: str
    fit: Fit


def browse(spec: str, machine: Machine, stop: threading.Event | None = None) -> Iterator[Event]:
    """`spec` is `OWNER/NAME`; a `:QUANT` makes that one the default, which is read first."""
    # The Hub's client is slow to import, and the list of local models does without.
    from redkiln.app.library.hub import pulling, remote, remote_header, variants
    from redkiln.app.library.hub import search as hub

    repo_id, _, wanted = spec.partition(":")
    yield Progress(f"Looking up {repo_id}")
    repo = hub.list_repo(repo_id)
    found = sorted(variants.list_variants(repo), key=lambda variant: (bool(variant.other_kind), variant.bytes))
    if all(variant.other_kind for variant in found) and pulling.has_checkpoint(repo):
        note = "This is a checkpoint, which is converted to Q8_0 here. Its fit is known after that."
        weights = [file for file in repo.files if file.path.endswith(".safetensors") and "/" not in file.path]
        size, names = sum(file.size for file in weights), tuple(file.name for file in weights)
        whole = _not_chat(variants.task_kind(repo)) or Fit("unknown", (note,))
        yield Quant(spec, "checkpoint", size, names, True, None, whole)
        yield from _converted(repo.id, spec, machine)
    elif not found:
        raise pulling.nothing_to_pull(repo)
    named = wanted.upper() if wanted.upper() in (one.quant for one in found) else ""
    default, stock, quants = named or variants.default_quant(found), take_stock(), {}
    for variant in found:
        name, files = f"{repo.id}:{variant.quant}", tuple(file.path for file in variant.files)
        entry = stock.find(name)
        # One that shares its quant with another file may have been pulled by that quant.
        if not entry and (plain := stock.find(f"{repo.id}:{variant.stated_quant}")):
            entry = plain if Path(plain.model.path).name == (variant.joined_name or variant.files[0].name) else None
        here, fit = entry.spec if entry and entry.is_available else None, _not_chat(variant.other_kind)
        quants[variant] = Quant(name, variant.quant, variant.bytes, files, variant.quant == default, here, fit)
        yield quants[variant]
    for name in repo.unsafe_names:
        yield Quant(name, name, 0, (name,), fit=Fit("not_chat", ("Its name is unsafe, so it is never downloaded.",)))
    for variant, quant in sorted(quants.items(), key=lambda pair: not pair[1].is_default):
        if stop and stop.is_set():
            return
        if not quant.fit:
            read = partial(remote_header.remote_header, repo, variant)
            # What the Hub refuses for one file, it refuses for all.
            quants[variant] = replace(quant, fit=_fit_of(read, quant.spec, machine, passed_on=(remote.Refused,)))
            yield quants[variant]
    # A header may have shown the default to be no model, or its rival for one quant.
    models = [variant for variant, quant in quants.items() if quant.fit and quant.fit.verdict != "not_chat"]
    default = named or variants.default_quant(models)
    for quant in quants.values():
        if quant.is_default != (quant.quant == default):
            yield replace(quant, is_default=not quant.is_default)


def _converted(repo_id: str, spec: str, machine: Machine) -> Iterator[Quant]:
    """A checkpoint's quants on this PC. The one that `spec` names takes the checkpoint's place."""
    for entry in reversed(quants_named(repo_id)):
        name, is_named = entry.model.name, entry.model.name.lower() == spec.lower()
        quant = local_quant(entry.spec, as_model(entry), machine, is_named)
        yield replace(quant, spec=spec if is_named else name, quant=name.rpartition(":")[2])


def local_quant(spec: str, model: LocalModel, machine: Machine, is_default: bool) -> Quant:
    fit = fit_of_file(Path(model.path), model.name, machine)
    return Quant(spec, model.short_name, model.bytes, (model.path,), is_default, spec, fit)


def synthetic_quant(spec: str, machine: Machine) -> Quant:
    """One that is not written yet is judged by the header that it would have."""
    if model := find_file(spec):
        return local_quant(spec, model, machine, True)
    from redkiln.engine.convert.synthetic import synthetic_header  # it imports numpy

    shape, format_name = parse_shape(spec[len(SYNTHETIC) :])
    name, header = f"{SYNTHETIC}{shape}:{format_name}", synthetic_header(SHAPES[shape], format_name)
    tokenizer = {"ggml.model": "llama", "ggml.tokens": SkippedArray(SHAPES[shape].vocabulary), "chat_template": CHATML}
    header.metadata.update({f"tokenizer.{key}": value for key, value in tokenizer.items()})
    weight_bytes = sum(tensor.size or 0 for tensor in header.tensors.values())
    return Quant(spec, name, weight_bytes, (), True, None, machine.fit(header, name))


def _not_chat(kind: str) -> Fit | None:
    return Fit("not_chat", (f"This is not a chat model, but {kind}.",)) if kind else None


def assess(entries: Iterable[Entry], machine: Machine, stop: threading.Event | None = None) -> Iterator[Assessed]:
    for entry in entries:
        if stop and stop.is_set():
            return
        if entry.is_available:
            fit = fit_of_file(Path(entry.model.path), entry.model.name, machine)
        else:
            fit = Fit("unavailable", (Unavailable(entry.model).fix,))
        yield Assessed(entry.spec, fit)


def fit_of_file(path: Path, name: str, machine: Machine) -> Fit:
    return _fit_of(partial(local_header, path), name, machine)


def _fit_of(
    read: Callable[[], Header], name: str, machine: Machine, passed_on: tuple[type[Exception], ...] = ()
) -> Fit:
    try:
        return machine.fit(read(), name)
    except passed_on:
        raise
    except OSError as error:
        return Fit("damaged", (from_os_error(error).cause,))
    except RedkilnError as error:
        return Fit("damaged", (error.cause,))
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        # Anyone can publish a header, and one odd file must not hide the others.
        return Fit("unknown", (f"Its header gives no memory plan ({type(error).__name__}: {error}).",))
