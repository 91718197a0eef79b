"""The runtimes that are here, found without importing any of them."""

import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import msgspec

from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.paths import runtimes_dir
from redkiln.engine.common.storage import read_record, read_text, require_not_newer, write_record
from redkiln.engine.settings import EngineName
from redkiln.presets.runtimes import recipes

APP = "app"
_FORMAT_VERSION = 1
_REINSTALL = "Run `redkiln setup --update`, which installs it anew."


class Runtime(msgspec.Struct, frozen=True):
    """A Python that can run one engine."""

    id: str
    title: str
    engine: EngineName
    python: str
    build: str
    """What it was built for: `cpu`, `vulkan`, `hip`, `rocm` or `cuda`."""
    version: str
    """Changes whenever the runtime does."""
    gfx: str | None = None
    """Set where it serves only that target."""


class RuntimeRecord(msgspec.Struct, frozen=True, kw_only=True):
    """Names the environment that passed verification. Writing it is what switches to a new one."""

    format_version: int = _FORMAT_VERSION
    folder: str
    packages: tuple[str, ...]
    gfx: str | None = None
    base: tuple[str, ...] | None = None
    """The Python and the worker's packages that it was made with, if that is known."""
    from_source: bool = False


def python_in(environment: Path) -> Path:
    return environment / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


def _record_path(runtime_id: str) -> Path:
    return runtimes_dir() / runtime_id / "runtime.json"


def _read_record(runtime_id: str) -> RuntimeRecord | RedkilnError | None:
    path = _record_path(runtime_id)
    try:
        record = read_record(path, RuntimeRecord, _FORMAT_VERSION, _REINSTALL) if path.exists() else None
    except RedkilnError as damage:
        return damage
    if record and _has_lost_its_python(path.parent / record.folder):
        return RedkilnError(f"The Python that the runtime {runtime_id} was made with is gone.", _REINSTALL)
    return record if record and python_in(path.parent / record.folder).exists() else None


def _has_lost_its_python(environment: Path) -> bool:
    """As after an upgrade of the system: `python3` may still be there, but is a version that sees other packages."""
    try:
        made = dict(re.findall(r"^(\w+) = (.*)$", read_text(environment / "pyvenv.cfg"), re.MULTILINE))
    except (OSError, RedkilnError):
        return False
    python = python_in(environment)
    if not (python.exists() and Path(made.get("home", "")).is_dir()):
        return True
    name = python.resolve().name
    return bool(re.fullmatch(r"python3\.\d+", name)) and not (environment / "lib" / name).is_dir()


def has_runtime_record(runtime_id: str) -> bool:
    """Even a damaged one."""
    return _record_path(runtime_id).exists()


def refuse_newer_record(runtime_id: str) -> None:
    """A later redkiln's runtime is not ours to replace."""
    require_not_newer(_record_path(runtime_id), _FORMAT_VERSION)


def read_runtime_record(runtime_id: str) -> RuntimeRecord | None:
    """A damaged one counts as not installed, so that it cannot stop `doctor` and `setup`, which put it right."""
    return record if isinstance(record := _read_record(runtime_id), RuntimeRecord) else None


def damaged_runtime_records() -> list[RedkilnError]:
    return [record for recipe in recipes().runtimes if isinstance(record := _read_record(recipe.id), RedkilnError)]


def write_runtime_record(runtime_id: str, record: RuntimeRecord) -> None:
    write_record(_record_path(runtime_id), record)


def installed_runtimes() -> list[Runtime]:
    """Those that `setup` made, then what the app's own environment can do."""
    found = []
    for recipe in recipes().runtimes:
        if record := read_runtime_record(recipe.id):
            python = str(python_in(runtimes_dir() / recipe.id / record.folder))
            found.append(Runtime(recipe.id, recipe.title, recipe.engine, python, recipe.id, record.folder, record.gfx))
    return found + [runtime for runtime in (_own_triton(), _own_llamacpp()) if runtime]


def can_read_images(runtime: Runtime) -> bool:
    return _has_library(runtime, "mtmd") and _folder_in(runtime, "PIL") is not None


def has_rpc(runtime: Runtime) -> bool:
    return _has_library(runtime, "ggml-rpc")


def _has_library(runtime: Runtime, name: str) -> bool:
    package = _folder_in(runtime, "llama_cpp")
    moved = os.environ.get("LLAMA_CPP_LIB_PATH") if runtime.id == APP and name != "mtmd" else None
    return bool(package and any(Path(moved or package / "lib").glob(f"*{name}.*")))


def _folder_in(runtime: Runtime, package: str) -> Path | None:
    if runtime.python == sys.executable:
        return _package_folder(package)
    environment, patterns = Path(runtime.python).parents[1], ("lib/python*/site-packages", "Lib/site-packages")
    return next((folder for pattern in patterns for folder in environment.glob(f"{pattern}/{package}")), None)


def _package_folder(name: str) -> Path | None:
    spec = find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def _own_triton() -> Runtime | None:
    torch, triton = _package_folder("torch"), _package_folder("triton")
    if not (torch and triton):
        return None
    versions = dict(re.findall(r"^(\w+)\b.*= ['\"](.+)['\"]", (torch / "version.py").read_text(), re.MULTILINE))
    build = "rocm" if "hip" in versions else "cuda" if "cuda" in versions else "cpu"
    version = f"{versions.get('__version__')} {(triton / '__init__.py').stat().st_mtime}"
    return Runtime(APP, "torch and Triton", "triton", sys.executable, build, version)


def _own_llamacpp() -> Runtime | None:
    if (package := _package_folder("llama_cpp")) is None:
        return None
    libraries = sorted(Path(os.environ.get("LLAMA_CPP_LIB_PATH") or package / "lib").glob("*ggml*"))
    build = next((api for api in ("vulkan", "hip", "cuda") if any(api in path.name for path in libraries)), "cpu")
    version = str(max((path.stat().st_mtime for path in libraries), default=0))
    return Runtime(
        APP, f"llama.cpp {'Vulkan' if build == 'vulkan' else build.upper()}", "llamacpp", sys.executable, build, version
    )
