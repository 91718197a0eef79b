"""The app's side of the pipe: starts a worker, and turns its messages into an iterator of events."""

import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Self

import psutil

from redkiln.engine.api.errors import PromptTooLong
from redkiln.engine.api.events import Event
from redkiln.engine.api.messages import Completion, Request
from redkiln.engine.common.errors import DoesNotFit, EngineFailure, RedkilnError, Stopped
from redkiln.engine.common.paths import worker_log
from redkiln.engine.common.start import module_command
from redkiln.engine.hardware.cpu import openmp_defaults
from redkiln.engine.hardware.peers import LOST_PEER_EXIT_CODE, PeerLost
from redkiln.engine.memory.watchdog import watch_ram
from redkiln.engine.worker import messages
from redkiln.engine.worker.messages import Cancel, Done, Failed, Job, Measure, ModelJob, Response, Started
from redkiln.engine.worker.serving import APP_VARIABLE, LIFELINE_VARIABLE

_STOP_POLL_S = 0.05
_STOP_PATIENCE_S = 10
_EXIT_PATIENCE_S = 10
_LOG_LIMIT_BYTES = 4 * 2**20
_ILLEGAL_INSTRUCTION = (-signal.SIGILL, 0xC000001D)  # the second is Windows's exit code


def worker_command(python: str = sys.executable) -> list[str]:
    return module_command("redkiln.engine.worker", python)


class Worker:
    """One child process. Any thread may use it."""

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
        self._ids, self._silent_polls = count(1), 0
        self._inboxes: dict[int, SimpleQueue[Response | None]] = {}
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._is_closed = False
        self._ended = threading.Event()
        self._out_of_ram: str | None = None
        for watcher in (self._write, self._listen, self._watch_ram):
            threading.Thread(target=watcher, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None and not self._is_closed

    def run(
        self, job: Job, stop: threading.Event | None = None, enough: threading.Event | None = None
    ) -> Generator[Event, None, None]:
        """Yield the job's events. Jobs from several threads take turns.

        The user's `stop` ends a reply early, and any other job with `Stopped`. `enough` only asks a reply to end,
        however long that takes. Neither, nor leaving the iterator, costs the worker its model or its cache, unless it
        goes on ignoring them. A job that needs no loaded model has no cache to lose, and ends with its worker at once.
        """
        job_id = next(self._ids)
        line = messages.encode(job_id, job)
        inbox = self._inboxes[job_id] = SimpleQueue()
        if self._ended.is_set():
            inbox.put(None)
        self._outbox.put(line)
        has_begun = has_ended = is_cancelled = False
        stopping_polls = 0  # counted, not clocked, so that a PC which slept has not hung
        self._silent_polls = 0
        try:
            while True:
                is_stopped = bool(stop and stop.is_set())
                if is_stopped and not isinstance(job, Request | Completion | Measure):
                    raise Stopped
                # A job that is cancelled while it waits has no reply to end.
                has_enough = has_begun and bool(enough and enough.is_set())
                if not is_cancelled and (is_cancelled := is_stopped or has_enough):
                    self._cancel(job_id)
                try:
                    message = inbox.get(timeout=_STOP_POLL_S)
                except Empty:
                    stopping_polls += is_stopped
                    self._check_for_a_hang(job_id, stopping_polls)
                    continue
                has_ended = message is None or isinstance(message, Done | Failed)
                if message is None:
                    raise self._died()
                if isinstance(message, Failed):
                    if message.fatal:
                        self.close()
                    raise error_for(message)
                if isinstance(message, Done):
                    if message.was_waiting:
                        raise Stopped
                    return
                has_begun = True
                yield message
        finally:
            if has_ended or not self.alive:
                del self._inboxes[job_id]
            elif isinstance(job, ModelJob):
                self._cancel(job_id)
                threading.Thread(target=self._await_end, args=(job_id,), daemon=True).start()
            else:
                self.close()

    def _check_for_a_hang(self, job_id: int, stopping_polls: int) -> None:
        self._silent_polls += job_id == min(self._inboxes.copy())  # the others wait their turn
        if stopping_polls * _STOP_POLL_S > _STOP_PATIENCE_S:
            self.close()
            raise Stopped(f"The engine did not stop in {_STOP_PATIENCE_S} s, so it was ended.") from None
        if self.patience_s and self._silent_polls * _STOP_POLL_S > self.patience_s:
            self.close()
            raise EngineFailure(f"The engine hung for {self.patience_s:.0f} s.") from None

    def _await_end(self, job_id: int) -> None:
        """Of a job that nobody reads any more."""
        try:
            while not isinstance(self._inboxes[job_id].get(timeout=_STOP_PATIENCE_S), Done | Failed | None):
                pass
        except Empty:
            self.close()
        del self._inboxes[job_id]

    def close(self) -> None:
        # A worker holds nothing that needs saving, and a hung GPU call would ignore anything gentler.
        self._process.kill()
        if not self._is_closed:
            with suppress(subprocess.TimeoutExpired):  # inside a hung driver, not even a kill ends a process
                self._process.wait(_EXIT_PATIENCE_S)
        self._is_closed = True
        if launched := self._launched:  # it ends with its launcher, but holds its files and VRAM a moment longer
            with suppress(psutil.Error):
                launched.wait(_EXIT_PATIENCE_S)
            self._launched = None
        self._lifeline.close()
        self._outbox.put(None)

    def _cancel(self, job_id: int) -> None:
        self._outbox.put(messages.encode(job_id, Cancel()))

    def _write(self) -> None:
        """On a thread, since a long prompt fills the pipe of a worker that has hung."""
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as requests:  # a dead worker is reported when its output ends
            while line := self._outbox.get():
                requests.write(line)
                requests.flush()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as responses:
            for line in responses:
                try:
                    self._deliver(*messages.response_decoder.decode(line))
                except ValueError as error:
                    # Any other is a line cut by a kill, or a greeting from Python's start-up files.
                    if re.match(rb'\[\d+,{"type":.*\n', line):
                        self._tell_all(Failed(f"The engine's message cannot be read: {error}.", "", fatal=True))
        self._ended.set()
        self._tell_all(None)

    def _deliver(self, job_id: int, message: Response) -> None:
        self._silent_polls = 0
        if isinstance(message, Started):
            self.pid = message.pid
            with suppress(psutil.Error):
                self._launched = psutil.Process(self.pid) if sys.platform == "win32" else None
        elif inbox := self._inboxes.get(job_id):
            inbox.put(message)

    def _tell_all(self, message: Failed | None) -> None:
        for inbox in self._inboxes.copy().values():
            inbox.put(message)

    def _watch_ram(self) -> None:
        if shortage := watch_ram(self._ended.wait):
            self._out_of_ram = shortage
            self._process.kill()

    def _died(self) -> RedkilnError:
        code = self._process.wait()
        if self._out_of_ram:
            return EngineFailure(self._out_of_ram, "Close other programs, or use a smaller model or context.")
        if code == LOST_PEER_EXIT_CODE:
            return PeerLost()
        if code in _ILLEGAL_INSTRUCTION:
            return EngineFailure(
                "The engine's process ended on an illegal instruction: llama.cpp may be built for another CPU.",
                "Install llama-cpp-python again on this PC, without pip's or uv's cache.",
            )
        how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        return EngineFailure(
            f"The engine's process ended ({how}).", f"Try again to reload it. Its log is {worker_log()}."
        )


def error_for(failed: Failed) -> RedkilnError:
    if failed.too_long:
        return PromptTooLong(*failed.too_long, RedkilnError(failed.cause, failed.fix))
    kind = (
        EngineFailure if failed.fatal or failed.engine_failed else DoesNotFit if failed.does_not_fit else RedkilnError
    )
    return kind(failed.cause, failed.fix)


def _open_log() -> IO[bytes]:
    path = worker_log()
    with suppress(OSError):  # not there yet, or held open by another worker on Windows
        if path.stat().st_size > _LOG_LIMIT_BYTES:
            path.replace(path.with_suffix(".old.log"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("ab")
    except OSError:  # a full disk is no reason to refuse a job
        return Path(os.devnull).open("wb")
