"""A process that compiles launches into Triton's cache on disk. It needs no GPU, and takes none of its memory.

Threads would not do: half of a compile is Python.
"""

import io
import os
import pickle
import subprocess
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

import torch
import triton.language as tl

from redkiln.engine.common.start import module_command
from redkiln.kernels.core.launch import launch
from redkiln.kernels.core.offline import compiling_for
from redkiln.kernels.core.primitives import plain_address

_ALIGNMENT = 16
_LARGEST_BUFFER = 2**31 - 1
_DONE, _FAILED = b"+", b"-"


class Launch(NamedTuple):
    kernel: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def pickled(self) -> bytes:
        """Only what Triton specialises a kernel on, so launches that share a binary are equal here."""
        pairs = zip(self.kernel.params, self.arguments, strict=True)
        arguments = tuple(_typical(parameter, self.kernel, value) for parameter, value in pairs)
        pickler = _Pickler(pickled := io.BytesIO())
        pickler.fast = True  # or equal launches would differ in which of their parts are one object
        pickler.dump((self.kernel.fn.__module__, self.kernel.fn.__name__, arguments, self.options))
        return pickled.getvalue()


def _typical(parameter: Any, kernel: Any, value: Any) -> Any:
    if kernel.fn.__annotations__[parameter.name] is not tl.tensor or type(value) is not int or value >= 2**31:
        return value
    return 2 if parameter.do_not_specialize else 1 if value == 1 else 2 if value % _ALIGNMENT else _ALIGNMENT


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> tuple[torch.dtype, bool, bool] | None:
        if not isinstance(value, torch.Tensor):
            return None
        is_large = hasattr(value, "ptr_range") or value.untyped_storage().nbytes() > _LARGEST_BUFFER
        return value.dtype, value.data_ptr() % _ALIGNMENT > 0, is_large


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, described: tuple[torch.dtype, bool, bool]) -> torch.Tensor:
        kind, is_unaligned, is_large = described
        tensor = torch.empty(2, dtype=kind, device="meta")[int(is_unaligned) :]
        return plain_address(tensor) if is_large else tensor


class CompilerProcess:
    def __init__(self, target: str) -> None:
        command, pipe = [*module_command(__name__), target], subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe)

    def answer(self) -> bool:
        """Its first says that it has started. False if it failed, or has ended."""
        assert self._process.stdout
        return self._process.stdout.read(1) == _DONE

    def compile(self, pickled: bytes) -> bool:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.write(pickled)
            self._process.stdin.flush()
        return self.answer()

    def stop(self) -> None:
        self._process.kill()

    def close(self) -> None:
        with suppress(OSError), self._process:
            self.stop()


def _serve(target: str) -> None:
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # a compiler may print
    answers.write(_DONE)
    with compiling_for(target), suppress(EOFError):
        while True:
            module, name, arguments, options = _Unpickler(sys.stdin.buffer).load()
            try:
                launch(getattr(import_module(module), name), (1,), *arguments, **options)
            except Exception:  # it fails again in the self-check, which names it
                answers.write(_FAILED)
            else:
                answers.write(_DONE)


if __name__ == "__main__":
    _serve(sys.argv[2])
