"""Bring a Hub repo into the library: its GGUF if it has one, else its checkpoint, converted."""

import re
import shutil
import tempfile
import threading
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from redkiln.app.library import hub
from redkiln.app.library.converting import convert, room_to_convert
from redkiln.app.library.hub import RemoteFile, Repo
from redkiln.app.library.naming import QUANT_SUFFIX, SPLIT_SUFFIX
from redkiln.app.library.store import ModelRecord, model_folder, register
from redkiln.engine.errors import RedkilnError
from redkiln.engine.events import Event, Progress
from redkiln.engine.files.convertible import QUANTS, check_convertible, choose_quant, read_json
from redkiln.engine.files.header import require_gguf

_PREFERRED_QUANTS = ("Q4_K_M", "Q4_K_S", "Q5_K_M", "Q4_0", "Q6_K", "Q8_0")
_CHECKPOINT_FILE = re.compile(
    r"model[\w.-]*\.safetensors|model\.safetensors\.index\.json"
    r"|(generation_|tokenizer_)?config\.json|tokenizer\.json|chat_template\.jinja"
)


def pull(spec: str, stop: threading.Event | None = None) -> Iterator[Event]:
    """`spec` is `OWNER/NAME` or `OWNER/NAME:QUANT`. Ends with the `LocalModel`."""
    repo_id, _, quant = spec.partition(":")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo_id):
        raise RedkilnError(f"{repo_id!r} is not a Hub repo name.", "Write it as OWNER/NAME or OWNER/NAME:QUANT.")
    yield Progress(f"Looking up {repo_id}")
    repo = hub.list_repo(repo_id)
    quant, ggufs = quant.upper(), _ggufs_by_quant(repo)
    has_checkpoint = any(
        file.path.endswith(".safetensors") and _CHECKPOINT_FILE.fullmatch(file.path) for file in repo.files
    )
    quant = quant or _default_quant(ggufs) or ""
    if quant in ggufs:
        folder = model_folder(repo.id, quant)
        yield from hub.download(repo, ggufs[quant], folder)
        names = tuple(file.name for file in ggufs[quant])
        require_gguf(folder / names[0])
    elif has_checkpoint and (not ggufs or quant in ("", *QUANTS)):
        config = yield from _checked_config(repo)
        quant = choose_quant(config, quant)
        folder, names = model_folder(repo.id, quant), (f"{repo.id.partition('/')[2]}-{quant}.gguf",)
        yield from _convert(repo, config, quant, folder / names[0], stop)
    elif choices := [*ggufs, *(QUANTS if has_checkpoint else ())]:
        cause = f"{repo.id} has no {quant}." if quant else f"{repo.id} has several GGUF files."
        raise RedkilnError(cause, f"Write {repo.id}:QUANT with one of: {', '.join(dict.fromkeys(choices))}.")
    else:
        raise RedkilnError(f"{repo.id} holds neither a GGUF file nor a safetensors checkpoint.")
    yield register(folder, ModelRecord(name=f"{repo.id}:{quant}", files=names, revision=repo.revision))


def _ggufs_by_quant(repo: Repo) -> dict[str, list[RemoteFile]]:
    """Each model's files, a split one's in order. The key is its quant, or its name where that is not enough."""
    models: dict[str, list[RemoteFile]] = {}
    for file in sorted(repo.files, key=lambda file: file.path):
        if SPLIT_SUFFIX.search(file.name) and not re.search("mmproj|imatrix", file.name, re.IGNORECASE):
            models.setdefault(SPLIT_SUFFIX.sub("", file.path).upper(), []).append(file)
    quants = {stem: match[1] if (match := QUANT_SUFFIX.search(stem)) else None for stem in models}
    unique = {stem: quant for stem, quant in quants.items() if list(quants.values()).count(quant) == 1}
    return {unique.get(stem) or re.sub(r"^\.|[^\w.-]", "_", stem): files for stem, files in models.items()}


def _default_quant(ggufs: dict[str, list[RemoteFile]]) -> str | None:
    return next(iter(ggufs)) if len(ggufs) == 1 else next((q for q in _PREFERRED_QUANTS if q in ggufs), None)


def _checked_config(repo: Repo) -> Generator[Progress, None, dict[str, Any]]:
    """Fetched by itself: a model that cannot be converted should not cost a download."""
    with tempfile.TemporaryDirectory() as scratch:
        yield from hub.download(repo, [file for file in repo.files if file.path == "config.json"], Path(scratch))
        config = read_json(Path(scratch) / "config.json")
    check_convertible(config, [file.path for file in repo.files])
    return config


def _convert(
    repo: Repo, config: dict[str, Any], quant: str, target: Path, stop: threading.Event | None
) -> Iterator[Event]:
    checkpoint = target.parent / "checkpoint"
    files = [file for file in repo.files if _CHECKPOINT_FILE.fullmatch(file.path)]
    room = room_to_convert(config, quant, sum(file.size for file in files))
    yield from hub.download(repo, files, checkpoint, spare_bytes=room)
    yield from convert(checkpoint, config, target, repo.id.partition("/")[2], quant, stop)
    shutil.rmtree(checkpoint)
