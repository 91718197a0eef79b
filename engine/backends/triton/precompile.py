"""The first load's kernels, compiled on every core at once."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import triton

from redkiln.engine.api.events import Progress, Report
from redkiln.engine.hardware.cpu import usable_cores
from redkiln.engine.memory.offload import LOADING_PIECE
from redkiln.kernels.core.launch import Grid, redirected_launches

STAGE = "Compiling kernels (only the first time)"
_MOST_COMPILERS = 16


class _Compilers(ThreadPoolExecutor):
    """It keeps what Triton submits, to count it."""

    def __init__(self) -> None:
        super().__init__(min(usable_cores(), _MOST_COMPILERS))
        self.submitted: list[Future[Any]] = []
        self._retrying = threading.Lock()

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        self.submitted.append(super().submit(self._twice, partial(function, *args, **kwargs)))
        return self.submitted[-1]

    def _twice(self, compile_one: Callable[[], Any]) -> Any:
        """Triton remembers a failure, and Python 3.11's parser can fail just because another thread is parsing."""
        with suppress(Exception):
            return compile_one()
        with self._retrying:
            return compile_one()


def precompile(launch_all: Callable[[], None], files: Iterable[Path], report: Report) -> None:
    """Compile what `launch_all` launches, and run none of it. Meanwhile the system caches the `files`."""

    def submit(kernel: Any, grid: Grid, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        kernel.warmup(*arguments, grid=grid, **options)

    report(Progress(STAGE))
    is_done, compilers = threading.Event(), _Compilers()
    threading.Thread(target=_read_ahead, args=(files, is_done), daemon=True).start()
    try:
        # A kernel that fails here fails again in the self-check, which names it.
        with triton.AsyncCompileMode(compilers, ignore_errors=True), redirected_launches(submit):
            launch_all()
            for done, _ in enumerate(as_completed(compilers.submitted), 1):
                report(Progress(STAGE, done, len(compilers.submitted)))
    finally:
        is_done.set()
        compilers.shutdown(cancel_futures=True)


def _read_ahead(files: Iterable[Path], is_done: threading.Event) -> None:
    room, piece = psutil.virtual_memory().available // 2, bytearray(LOADING_PIECE)
    for path in files:
        with suppress(OSError), path.open("rb", buffering=0) as file:  # loading it will say what is wrong
            while room > 0 and not is_done.is_set() and (size := file.readinto(piece)):
                room -= size
