"""Bring a Hub repo into the library: its GGUF if it has one, else its checkpoint, converted."""

import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from redkiln.app.common.display import duration
from redkiln.app.library.hub import search as hub
from redkiln.app.library.hub.choosing import Chooser
from redkiln.app.library.hub.remote import Passing, Repo, Unreachable
from redkiln.app.library.hub.transfer import is_intact
from redkiln.app.library.hub.variants import Variant, task_kind
from redkiln.app.library.local import partials
from redkiln.app.library.local.converting import convert, room_to_convert
from redkiln.app.library.local.partials import DownloadRecord
from redkiln.app.library.local.store import (
    DOWNLOAD_RECORD,
    LocalModel,
    ModelRecord,
    delete_files,
    find_model,
    model_folder,
    own_files,
    register,
    require_library,
)
from redkiln.app.library.local.suitability import not_for_chat, require_chat_checkpoint
from redkiln.engine.api.events import Event, Progress
from redkiln.engine.common.errors import RedkilnError, Stopped
from redkiln.engine.common.storage import replacing
from redkiln.engine.common.units import MIB
from redkiln.engine.convert.convertible import QUANTS, check_convertible, choose_quant, read_json
from redkiln.engine.gguf.header import read_header, require_gguf

_CHECKPOINT_FILE = re.compile(
    r"model[\w.-]*\.safetensors|model\.safetensors\.index\.json"
    r"|(generation_|tokenizer_)?config\.json|tokenizer\.json|chat_template\.jinja"
)
_LONGEST_PAUSE_S = 30
_Writer = Callable[[Path], Generator[Event, None, ModelRecord]]


def pull(spec: str, stop: threading.Event | None = None, patience_s: float = 0) -> Iterator[Event]:
    """`spec` is `OWNER/NAME` or `OWNER/NAME:QUANT`. Ends with the `LocalModel`.

    A failure that may pass is tried again, until `patience_s` were spent waiting with no new byte.
    """
    furthest, waited_s = -1, 0.0
    while True:
        try:
            for event in _attempt(spec, stop):
                if isinstance(event, Progress) and event.unit == "bytes" and event.done > furthest:
                    furthest, waited_s = event.done, 0
                yield event
            return
        except Passing as failure:
            pause_s = failure.wait_s + 1 if failure.wait_s is not None else min(max(waited_s, 1), _LONGEST_PAUSE_S)
            waited_s += pause_s + failure.spent_s
            # Someone who is offline from the start should hear so at once.
            if waited_s > patience_s or (furthest < 0 and isinstance(failure, Unreachable)):
                raise
            yield from _count_down(failure.cause, pause_s, stop or threading.Event())


def has_checkpoint(repo: Repo) -> bool:
    return any(file.path.endswith(".safetensors") and _CHECKPOINT_FILE.fullmatch(file.path) for file in repo.files)


def nothing_to_pull(repo: Repo) -> RedkilnError:
    return RedkilnError(f"{repo.id} holds neither a GGUF model nor a safetensors checkpoint.", _unsafe_note(repo))


def _count_down(cause: str, pause_s: float, stop: threading.Event) -> Iterator[Progress]:
    deadline = time.monotonic() + pause_s
    while (left_s := deadline - time.monotonic()) > 0:
        yield Progress(f"{cause} Trying again in {duration(max(left_s, 1))}")
        if stop.wait(min(left_s, 1)):
            raise Stopped


def _attempt(spec: str, stop: threading.Event | None) -> Iterator[Event]:
    repo_id, _, quant = spec.partition(":")
    require_library()
    yield Progress(f"Looking up {repo_id}")
    repo = hub.list_repo(repo_id)
    quant, write, helpers = yield from _choose(repo, quant.upper(), stop)
    folder, name = model_folder(repo.id, quant), f"{repo.id}:{quant}"
    lock = yield from partials.claim(folder, stop)
    try:
        # Or else the one before us got it.
        if (model := find_model(name)) is None or model.revision != repo.revision or _lacks(model, helpers):
            model = register(folder, (yield from write(folder)))
        delete_files(folder, [DOWNLOAD_RECORD])
    finally:
        partials.release(folder, lock)
    yield model


def _lacks(model: LocalModel, helpers: list[Variant]) -> bool:
    return not all(Path(model.path).with_name(helper.files[0].name).exists() for helper in helpers)


def _choose(
    repo: Repo, quant: str, stop: threading.Event | None
) -> Generator[Progress, None, tuple[str, _Writer, list[Variant]]]:
    """The quant, what writes it into a folder, and the draft head and the projector that come with it."""
    if kind := task_kind(repo):
        raise not_for_chat(repo.id, kind)
    chooser = Chooser(repo)
    if variant := (yield from chooser.choose(quant)):
        variant.require_all_parts()
        # Under the name that was asked for, so that the same words find it with no network.
        helpers = []
        for find in () if variant.joined_name else (chooser.drafter_for, chooser.projector_for):
            helpers += [helper] if (helper := (yield from find(variant))) else []
        files = variant.files + tuple(file for helper in helpers for file in helper.files)
        chosen = replace(variant, quant=quant or variant.quant, files=files)
        download = _download_pieces if chosen.joined_name else _download
        return chosen.quant, lambda folder: download(repo, chosen, folder, stop), helpers
    models = [variant.quant for variant in (yield from chooser.models())]
    if has_checkpoint(repo) and (quant in ("", *QUANTS) or not (models or chooser.named(quant))):
        config = yield from _checked_config(repo, stop)
        quant = choose_quant(config, quant)
        return quant, lambda folder: _convert(repo, config, quant, folder, stop), []
    choices = dict.fromkeys([*models, *(QUANTS if has_checkpoint(repo) else ())])
    fix = f"Write {repo.id}:QUANT with one of: {', '.join(choices)}. {_unsafe_note(repo)}".strip()
    meant = (chooser.named(quant) if quant else []) or ([] if choices else chooser.variants)
    if meant and all(one.other_kind for one in meant):
        raise not_for_chat(meant[0].files[0].name, meant[0].other_kind, fix if choices else "Choose another repo.")
    if not choices:
        raise nothing_to_pull(repo)
    cause = f"has no {quant}" if quant and not meant else "has several GGUF files"
    raise RedkilnError(f"{repo.id} {cause}.", fix)


def _unsafe_note(repo: Repo) -> str:
    return "".join(f"{name!r} is left out, as its name is unsafe." for name in repo.unsafe_names[:1])


def _download(
    repo: Repo, variant: Variant, folder: Path, stop: threading.Event | None
) -> Generator[Event, None, ModelRecord]:
    names = tuple(file.name for file in variant.files)
    ours = {*partials.read_download(folder).files, *own_files(folder)}
    # models_dir may be a folder that another program fills as well.
    borrowed = [file for file in variant.files if file.name not in ours and (folder / file.name).exists()]
    for file in borrowed:
        if not (yield from is_intact(folder / file.name, file, stop)):
            cause = f"{folder / file.name} is not the Hub's file, and redkiln did not download it."
            raise RedkilnError(cause, "Move it away, or give its path as MODEL.")
    wanted = [file for file in variant.files if file not in borrowed]
    # What a repo has since renamed or split anew.
    delete_files(folder, [*ours - set(names), *partials.parts_of_others(folder, names)])
    partials.write_download(folder, DownloadRecord(files=tuple(file.name for file in wanted), bytes=variant.bytes))
    yield from hub.download(repo, wanted, folder, stop=stop)
    require_gguf(folder / names[0])
    kept = tuple(file.name for file in borrowed)
    return ModelRecord(name=f"{repo.id}:{variant.quant}", files=names, revision=repo.revision, borrowed=kept)


def _download_pieces(
    repo: Repo, variant: Variant, folder: Path, stop: threading.Event | None
) -> Generator[Event, None, ModelRecord]:
    """The pieces stay until the whole is written, so that a kill costs no download."""
    pieces, target, done = folder / partials.CHECKPOINT, folder / variant.joined_name, 0
    _begin_making(folder, target.name, variant.bytes)
    yield from hub.download(repo, list(variant.files), pieces, variant.bytes, stop)
    with replacing(target) as aside:
        with aside.open("wb") as whole:
            for file in variant.files:
                with (pieces / file.name).open("rb") as piece:
                    while data := piece.read(8 * MIB):
                        yield Progress("Joining the pieces", done := done + whole.write(data), variant.bytes)
        read_header(aside)  # lettered pieces do not say how many there are
    shutil.rmtree(pieces)
    return ModelRecord(name=f"{repo.id}:{variant.quant}", files=(target.name,), revision=repo.revision)


def _begin_making(folder: Path, name: str, size: int) -> None:
    """For a file that is made here of what is downloaded."""
    if (folder / name).exists() and name not in (*partials.read_download(folder).files, *own_files(folder)):
        cause = f"{folder / name} is in the way, and redkiln did not make it."
        raise RedkilnError(cause, "Move it away, or give its path as MODEL.")
    partials.write_download(folder, DownloadRecord(files=(name,), bytes=size))


def _checked_config(repo: Repo, stop: threading.Event | None) -> Generator[Progress, None, dict[str, Any]]:
    """Fetched by itself: a model that cannot be converted should not cost a download."""
    with tempfile.TemporaryDirectory() as scratch:
        files = [file for file in repo.files if file.path == "config.json"]
        yield from hub.download(repo, files, Path(scratch), stop=stop)
        config = read_json(Path(scratch) / "config.json")
    require_chat_checkpoint(repo.id, config, names := [file.path for file in repo.files])
    check_convertible(config, names)
    return config


def _convert(
    repo: Repo, config: dict[str, Any], quant: str, folder: Path, stop: threading.Event | None
) -> Generator[Event, None, ModelRecord]:
    name, checkpoint = repo.id.partition("/")[2], folder / partials.CHECKPOINT
    files = [file for file in repo.files if _CHECKPOINT_FILE.fullmatch(file.path)]
    size = sum(file.size for file in files)
    _begin_making(folder, target := f"{name}-{quant}.gguf", size)
    yield from hub.download(repo, files, checkpoint, room_to_convert(config, quant, size), stop)
    yield from convert(checkpoint, config, folder / target, name, quant, stop)
    shutil.rmtree(checkpoint)
    return ModelRecord(name=f"{repo.id}:{quant}", files=(target,), revision=repo.revision)
