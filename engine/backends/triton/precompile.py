"""A first load's kernels, compiled on all cores before any of them runs."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
import triton

from redkiln.engine.api.events import Progress, Report
from redkiln.engine.backends.triton.compiler_process import CompilerProcess, Launch
from redkiln.engine.common.units import GIB
from redkiln.engine.hardware.cpu import usable_cores
from redkiln.engine.memory.offload import LOADING_PIECE
from redkiln.kernels.core.launch import Grid, redirected_launches

STAGE = "Compiling kernels (only the first time)"
_MOST_COMPILERS = 16
_RAM_A_COMPILER = GIB
_REPORT_EVERY_S = 0.1


def precompile(launch_all: Callable[[], None], files: Iterable[Path], report: Report) -> None:
    """Compile what `launch_all` launches, and run none of it. Meanwhile the system caches the `files`."""
    launches: dict[bytes, Launch] = {}

    def note(kernel: Any, grid: Grid, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        launches.setdefault((launch := Launch(kernel, arguments, options)).pickled(), launch)

    report(Progress(STAGE))
    is_done = threading.Event()
    threading.Thread(target=_read_ahead, args=(files, is_done), daemon=True).start()
    try:
        with redirected_launches(note):
            launch_all()
        with closing(_Compilation(launches).run()) as counts:
            for done in counts:
                report(Progress(STAGE, done, len(launches)))
    finally:
        is_done.set()


class _Compilation:
    """This process begins alone, since starting others would be wasted on kernels that are cached."""

    def __init__(self, launches: dict[bytes, Launch]) -> None:
        self._waiting, self._total = deque(launches.items()), len(launches)
        self._done: list[Launch] = []
        self._has_compiled = False
        self._device = torch.cuda.current_device() if torch.cuda.is_initialized() else -1

    def run(self) -> Generator[int, None, None]:
        """Yields how many are done."""
        is_alone = True
        with (
            triton.knobs.compilation.scope(),
            ExitStack() as closing_last,
            ThreadPoolExecutor(2 * _MOST_COMPILERS) as threads,
            ExitStack() as ending_first,  # or a thread would wait for a process that is no longer needed
        ):
            triton.knobs.compilation.listener = self._note_compile
            ending_first.callback(self._waiting.clear)
            for _pickled, launch in self._taken(self._waiting.popleft):
                threads.submit(self._load, launch, self._compiled(launch) is not None)
                if self._has_compiled and is_alone:
                    is_alone = False
                    for _ in range(min(_helpers(), len(self._waiting))):
                        process = closing_last.enter_context(closing(CompilerProcess(_target_name())))
                        ending_first.callback(process.stop)
                        threads.submit(self._feed, process, threads)
                yield len(self._done)
            while len(self._done) < self._total:
                time.sleep(_REPORT_EVERY_S)
                yield len(self._done)
        yield self._total

    def _note_compile(self, *, cache_hit: bool, **_details: Any) -> None:
        self._has_compiled |= not cache_hit

    @staticmethod
    def _taken(take: Callable[[], tuple[bytes, Launch]]) -> Iterator[tuple[bytes, Launch]]:
        with suppress(IndexError):
            while True:
                yield take()

    def _feed(self, process: CompilerProcess, threads: ThreadPoolExecutor) -> None:
        """From the end, where decode's kernels are, which take the longest."""
        for pickled, launch in self._taken(self._waiting.pop) if process.answer() else ():
            if not process.compile(pickled):
                self._done.append(launch)
                return
            threads.submit(self._load, launch, True)

    def _compiled(self, launch: Launch) -> Any:
        """None if it failed. It then fails again in the self-check, which names it."""
        with suppress(Exception), torch.cuda.device(self._device):
            return launch.kernel.warmup(*launch.arguments, grid=(1,), **launch.options)

    def _load(self, launch: Launch, is_compiled: bool) -> None:
        """Loading a kernel may run a C compiler for its launcher."""
        with suppress(Exception), torch.cuda.device(self._device):
            _ = is_compiled and self._compiled(launch).run
        self._done.append(launch)


def _helpers() -> int:
    return min(usable_cores(), _MOST_COMPILERS, psutil.virtual_memory().available // _RAM_A_COMPILER) - 1


def _target_name() -> str:
    target = triton.runtime.driver.active.get_current_target()
    return f"sm_{target.arch}" if target.backend == "cuda" else str(target.arch)


def _read_ahead(files: Iterable[Path], is_done: threading.Event) -> None:
    room, piece = psutil.virtual_memory().available // 2, bytearray(LOADING_PIECE)
    for path in files:
        with suppress(OSError), path.open("rb", buffering=0) as file:  # loading it will say what is wrong
            while room > 0 and not is_done.is_set() and (size := file.readinto(piece)):
                room -= size
