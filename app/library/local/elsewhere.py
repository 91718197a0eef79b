"""GGUF files that other programs and the user's own folders hold. They are only ever read."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from redkiln.app.config.file import preferences
from redkiln.app.library.local.known import Known
from redkiln.app.library.local.naming import SPLIT_SUFFIX, helper_kind, quant_of
from redkiln.app.library.local.store import DOWNLOAD_RECORD, RECORD, bytes_of, is_in_library, library_root
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.user_files import read_text

LM_STUDIO, OLLAMA, HUB_CACHE, FOLDER = "LM Studio", "Ollama", "Hub cache", "Folder"
OLLAMA_PREFIX = "ollama:"
_OLLAMA_SERVICE_HOMES = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models", "/var/lib/ollama")
_OLLAMA_TREES = ("manifests-v2", "manifests")  # the newer wins
_OLLAMA_WEIGHTS, _OLLAMA_PROJECTOR = "application/vnd.ollama.image.model", "application/vnd.ollama.image.projector"
_LATER_PART = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$", re.IGNORECASE)
_DEEPEST = 6


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: str


class _Manifest(msgspec.Struct):
    """One of layers, or a list with one for each of Ollama's runners. A list's entry may only name its blob."""

    layers: list[_Layer] | None = None
    manifests: list["_Manifest"] = []
    runner: str = ""
    digest: str = ""


class _LmStudioSettings(msgspec.Struct, rename="camel"):
    downloads_folder: str = ""


def places() -> dict[Path, str]:
    """Where to look, and whose each folder is. A folder need not exist."""
    found: dict[Path, str] = {}
    if os.environ.get("REDKILN_OTHER_APPS", "").lower() not in ("0", "off", "no", "false"):
        found |= dict.fromkeys(_lm_studio_folders(), LM_STUDIO) | dict.fromkeys(_ollama_folders(), OLLAMA)
        found[_hub_cache()] = HUB_CACHE
    for folder in (*map(Path, preferences().model_folders), library_root()):
        found.setdefault(folder, FOLDER)
    return found


def scan() -> list[Known]:
    """A file that several folders link to is listed once."""
    found: dict[str, Known] = {}
    for root, origin in places().items():
        is_ollama = origin == OLLAMA or any(map(os.path.isdir, (root / tree for tree in _OLLAMA_TREES)))
        for model in (*(_ollama_models(root) if is_ollama else ()), *_loose_models(root, origin)):
            found.setdefault(model.name if model.origin == OLLAMA else os.path.realpath(model.path), model)
    return list(found.values())


def _lm_studio_folders() -> Iterator[Path]:
    homes = [_expanded("~/.lmstudio"), _expanded("~/.cache/lm-studio")]
    with suppress(OSError, RedkilnError):
        if pointer := read_text(_expanded("~/.lmstudio-home-pointer")).strip():
            homes.insert(0, Path(pointer))
    for home in homes:
        with suppress(OSError, RedkilnError, msgspec.DecodeError):
            settings = msgspec.json.decode(read_text(home / "settings.json"), type=_LmStudioSettings)
            if Path(settings.downloads_folder).is_absolute():
                yield Path(settings.downloads_folder)
        yield home / "models"


def _ollama_folders() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [_expanded(chosen)]
    return [_expanded("~/.ollama/models"), *map(Path, _OLLAMA_SERVICE_HOMES if sys.platform == "linux" else ())]


def _hub_cache() -> Path:
    """As the Hub's client finds it, which is too slow to import for this."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return _expanded(os.path.expandvars(folder))


def _expanded(folder: str | Path) -> Path:
    return Path(os.path.expanduser(folder)).absolute()  # noqa: PTH111  (Path's own raises for an unknown user)


def ollama_projector(weights: Path) -> Path | None:
    """The one that a manifest lists with these weights."""
    root = weights.parent.parent
    models = (_ollama_files(root, _ollama_manifest(manifest)) for manifest in _ollama_manifests(root))
    ours = (files for files in models if files.get(_OLLAMA_WEIGHTS) == weights)
    return next((files[_OLLAMA_PROJECTOR] for files in ours if _OLLAMA_PROJECTOR in files), None)


def _ollama_manifests(root: Path) -> list[Path]:
    """Each is TREE/HOST/NAMESPACE/NAME/TAG, and names its files by their hashes."""
    with suppress(OSError):
        return [path for tree in _OLLAMA_TREES for path in sorted(root.glob(f"{tree}/*/*/*/*"))]
    return []


def _ollama_models(root: Path) -> Iterator[Known]:
    for manifest in _ollama_manifests(root):
        name = re.sub(r"^(registry\.ollama\.ai|ollama\.com)/(library/)?", "", "/".join(manifest.parts[-4:-1]))
        # llamacpp:HASH is only Ollama's own hold on a file that it converted.
        if name != "llamacpp" and (blob := _ollama_files(root, _ollama_manifest(manifest)).get(_OLLAMA_WEIGHTS)):
            source = f"{name.removeprefix('hf.co/')}:{manifest.name}" if name.startswith("hf.co/") else None
            with suppress(OSError):
                name, size = f"{OLLAMA_PREFIX}{name}:{manifest.name}", blob.stat().st_size
                yield Known(name=name, path=str(blob), bytes=size, origin=OLLAMA, root=str(root), source=source)


def _ollama_manifest(path: Path) -> _Manifest:
    with suppress(OSError, RedkilnError, msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(read_text(path), type=_Manifest)
    return _Manifest()


def _ollama_files(root: Path, manifest: _Manifest) -> dict[str, Path]:
    """By their media types. A cloud model has none. Of several sets, the one made for llama.cpp."""

    def blob(digest: str) -> Path:
        return root / "blobs" / re.sub(r"\W", "-", digest)

    for entry in (manifest, *sorted(manifest.manifests, key=lambda entry: entry.runner != "llamacpp")):
        layers = _ollama_manifest(blob(entry.digest)).layers if entry.digest and not entry.layers else entry.layers
        here = (layer for layer in reversed(layers or ()) if os.path.isfile(blob(layer.digest)))  # noqa: PTH113
        if _OLLAMA_WEIGHTS in (files := {layer.media_type: blob(layer.digest) for layer in here}):
            return files
    return {}


def _loose_models(root: Path, origin: str) -> Iterator[Known]:
    for path in _gguf_files(root, set(), _DEEPEST):
        with suppress(OSError):  # a link to nothing
            source = _source(path.relative_to(root), origin)
            yield Known(
                name=path.stem, path=str(path), bytes=bytes_of(path), origin=origin, root=str(root), source=source
            )


def _gguf_files(folder: Path, visited: set[str], depth: int) -> Iterator[Path]:
    if (real := os.path.realpath(folder)) in visited or depth < 0:
        return
    visited.add(real)
    try:
        # The newest first: the Hub's cache keeps a folder for each commit.
        entries = sorted(os.scandir(folder), key=lambda entry: -entry.stat(follow_symlinks=False).st_mtime)
    except OSError:
        return
    if {RECORD, DOWNLOAD_RECORD} & {entry.name for entry in entries} and is_in_library(folder):
        return
    for entry in (entry for entry in entries if not entry.name.startswith(".")):
        if os.path.isdir(entry):  # noqa: PTH112
            yield from _gguf_files(Path(entry), visited, depth - 1)
        elif SPLIT_SUFFIX.search(entry.name) and not _LATER_PART.search(entry.name):
            yield Path(entry)


def _source(inside: Path, origin: str) -> str | None:
    first, *rest = inside.parts
    if first.startswith("models--"):
        repo = first.removeprefix("models--").replace("--", "/")
    else:
        repo = f"{first}/{rest[0]}" if origin == LM_STUDIO and len(rest) > 1 else ""
    quant = quant_of(SPLIT_SUFFIX.sub("", inside.name))
    return f"{repo}:{quant}" if repo and quant and not helper_kind(inside.name) else None
