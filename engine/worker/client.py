"""The app's side of the pipe: starts a worker, and turns its messages into an iterator of events."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Self

import psutil

from redkiln.engine.errors import EngineFailure, RedkilnError, Stopped
from redkiln.engine.events import Event
from redkiln.engine.hardware.cpu import openmp_defaults
from redkiln.engine.memory.watchdog import watch_ram
from redkiln.engine.paths import worker_log
from redkiln.engine.worker import messages
from redkiln.engine.worker.messages import Cancel, Chat, Done, Failed, Job, Measure, Request, Response, Started
from redkiln.engine.worker.serving import APP_VARIABLE, LIFELINE_VARIABLE

_STOP_POLL_S = 0.05
_EXIT_PATIENCE_S = 10
_LOG_LIMIT_BYTES = 4 * 2**20
_ILLEGAL_INSTRUCTION = (-signal.SIGILL, 0xC000001D)  # the second is Windows's exit code


def worker_command(python: str = sys.executable) -> list[str]:
    # -P keeps the script's own folder off the import path.
    return [python, "-P", str(Path(__file__).with_name("start.py"))]


class Worker:
    """One child process. Use it from one thread at a time; `close` may come from any."""

    def __init__(self, command: Sequence[str] = (), environment: Mapping[str, str] | None = None) -> None:
        variables = dict(os.environ if environment is None else environment)
        variables |= openmp_defaults(variables)
        variables[APP_VARIABLE] = str(os.getpid())
        variables["PYTHONIOENCODING"] = "utf-8"  # of the log, which on Windows would be in the local code page
        lifeline, own_end = os.pipe()
        self._lifeline = os.fdopen(own_end, "wb")
        if sys.platform == "linux":
            variables[LIFELINE_VARIABLE] = str(lifeline)
        with _open_log() as log, os.fdopen(lifeline, "rb"):
            self._process = subprocess.Popen(
                command or worker_command(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=variables,
                pass_fds=(lifeline,) if sys.platform == "linux" else (),
                # Ctrl+C is for the app, which decides what becomes of the worker.
                start_new_session=sys.platform != "win32",
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        self.pid = self._process.pid
        self._launched: psutil.Process | None = None
        self.patience_s: float | None = None
        """A job that is silent for this long has hung, and the worker is ended."""
        self._inbox: SimpleQueue[Response | None] = SimpleQueue()
        self._ended = threading.Event()
        self._out_of_ram: str | None = None
        for watcher in (self._listen, self._watch_ram):
            threading.Thread(target=watcher, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def run(self, job: Job, stop: threading.Event | None = None) -> Generator[Event, None, None]:
        """Yield the job's events. Setting `stop` ends a reply early; any other job ends with the worker."""
        self._send(job)
        worker_is_idle, silent_polls = False, 0
        try:
            while True:
                if stop and stop.is_set():
                    if not isinstance(job, Chat | Measure):
                        raise Stopped
                    self._send(Cancel())
                    stop = None
                try:
                    message = self._inbox.get(timeout=_STOP_POLL_S)
                except Empty:
                    silent_polls += 1  # counted, not clocked, so that a PC which slept has not hung
                    if self.patience_s and silent_polls * _STOP_POLL_S > self.patience_s:
                        raise EngineFailure(f"The engine hung for {self.patience_s:.0f} s.") from None
                    continue
                silent_polls = 0
                if message is None:
                    raise self._died()
                if isinstance(message, Failed):
                    worker_is_idle = not message.fatal
                    kind = EngineFailure if message.fatal or message.engine_failed else RedkilnError
                    raise kind(message.cause, message.fix)
                if isinstance(message, Done):
                    worker_is_idle = True
                    return
                if isinstance(message, Started):
                    self.pid = message.pid
                    with suppress(psutil.Error):
                        self._launched = psutil.Process(self.pid) if sys.platform == "win32" else None
                else:
                    yield message
        finally:
            if not worker_is_idle:  # what it still sends would be taken for the next job's events
                self.close()

    def close(self) -> None:
        # A worker holds nothing that needs saving, and a hung GPU call would ignore anything gentler.
        self._process.kill()
        self._process.wait()
        if launched := self._launched:  # it ends with its launcher, but holds its files and VRAM a moment longer
            with suppress(psutil.Error):
                launched.wait(_EXIT_PATIENCE_S)
            self._launched = None
        self._lifeline.close()
        with suppress(OSError):
            self._requests.close()

    @property
    def _requests(self) -> IO[bytes]:
        assert self._process.stdin
        return self._process.stdin

    def _send(self, request: Request) -> None:
        line = messages.encode(request)
        with suppress(OSError, ValueError):  # a dead worker is reported when its output ends
            self._requests.write(line)
            self._requests.flush()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as responses:
            for line in responses:
                try:
                    self._inbox.put(messages.response_decoder.decode(line))
                except ValueError as error:
                    # Any other is a line cut by a kill, or a greeting from Python's start-up files.
                    if line.startswith(b'{"type":') and line.endswith(b"\n"):
                        self._inbox.put(Failed(f"The engine's message cannot be read: {error}.", "", fatal=True))
        self._ended.set()
        self._inbox.put(None)

    def _watch_ram(self) -> None:
        if shortage := watch_ram(self._ended.wait):
            self._out_of_ram = shortage
            self._process.kill()

    def _died(self) -> RedkilnError:
        code = self._process.wait()
        if self._out_of_ram:
            return EngineFailure(self._out_of_ram, "Close other programs, or use a smaller model or context.")
        if code in _ILLEGAL_INSTRUCTION:
            return EngineFailure(
                "The engine's process ended on an illegal instruction: llama.cpp may be built for another CPU.",
                "Install llama-cpp-python again on this PC, without pip's or uv's cache.",
            )
        how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        return EngineFailure(
            f"The engine's process ended ({how}).", f"Try again to reload it. Its log is {worker_log()}."
        )


def _open_log() -> IO[bytes]:
    path = worker_log()
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):  # not there yet, or held open by another worker on Windows
        if path.stat().st_size > _LOG_LIMIT_BYTES:
            path.replace(path.with_suffix(".old.log"))
    return path.open("ab")
