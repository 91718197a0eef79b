"""Loads llama.cpp's binding and keeps its log, which is the only place where it explains a failure."""

import ctypes
import os
import re
import sys
from collections import deque
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.hardware.cpu import openmp_defaults

os.environ.update(openmp_defaults(os.environ))  # OpenMP reads them as it loads
# On a failed assertion each of ggml's threads forks a debugger, and they can wait for one another for ever.
os.environ.setdefault("GGML_NO_BACKTRACE", "1")

# The binding adds these SDKs' folders to the DLL path, and fails to import if one was uninstalled since.
for _sdk in ("HIP_PATH", "CUDA_PATH") if sys.platform == "win32" else ():
    if not all(Path(os.environ.get(_sdk, ""), folder).is_dir() for folder in ("bin", "lib")):
        os.environ.pop(_sdk, None)

if TYPE_CHECKING:
    import llama_cpp  # noqa: F401  (shows the import contracts what the next line loads)

# Untyped: the binding's annotations disagree with ctypes about NULL, arrays and callbacks.
llama: Any = import_module("llama_cpp.llama_cpp")

SEQUENCE = 0
"""A context of ours holds one sequence at a time."""
_LEVEL_DEBUG, _LEVEL_ERROR = 1, 4


class NativeLog:
    """Keeps llama.cpp's latest lines. A worker also echoes them to its stderr, which is the log file."""

    def __init__(self) -> None:
        self.echo = False
        self._lines: deque[tuple[int, str]] = deque(maxlen=4096)
        self.callback = llama.llama_log_callback(self._receive)
        llama.llama_log_set(self.callback, None)

    def _receive(self, level: int, data: bytes, _user_data: object) -> None:
        text = data.decode(errors="replace")
        if level != _LEVEL_DEBUG:
            self._lines.append((level, text))
            if self.echo:
                sys.stderr.write(text)

    def clear(self) -> None:
        self._lines.clear()

    def text(self) -> str:
        return "".join(text for _, text in self._lines)

    def failure(self, what: str, fix: str = "") -> RedkilnError:
        """The first error since `clear` is the cause; later ones only pass it on."""
        first = next((text for level, text in self._lines if level == _LEVEL_ERROR), "it gave no reason")
        return RedkilnError(f"llama.cpp could not {what}: {first.strip().split(': ', 1)[-1]}", fix)


log = NativeLog()
llama.llama_backend_init()


def binding_version() -> str:
    return str(import_module("llama_cpp").__version__)


def ggml_function(name: str, result: Any, *arguments: Any) -> Any:
    """A ggml function that the binding leaves out."""
    # Linux finds it through llama's own library. There a wheel's libggml.so is a second copy, with its own devices.
    others = (llama.load_shared_library(part, llama._base_path) for part in ("ggml", "ggml-base"))
    libraries = chain([llama._lib], others)
    library = next(library for library in libraries if hasattr(library, name))
    return ctypes.CFUNCTYPE(result, *arguments)((name, library))


def load_model(path: Path, parameters: Any) -> Any:
    log.clear()
    if model := llama.llama_model_load_from_file(os.fsencode(path), parameters):
        return model
    if counts := re.search(r"wrong number of tensors; expected (\d+), got (\d+)", log.text()):
        unused = int(counts[1]) - int(counts[2])
        raise RedkilnError(
            f"llama.cpp has no use for {unused} of the tensors in {path.name}, as happens with Ollama's own files.",
            "Get the same model from the Hub, where its files are made for llama.cpp.",
        )
    raise log.failure(f"load {path.name}")
