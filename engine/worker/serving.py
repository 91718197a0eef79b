"""The worker's side of the pipe."""

import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import BinaryIO, NoReturn

from redkiln.engine.api.errors import PromptTooLong
from redkiln.engine.api.events import Event
from redkiln.engine.common.errors import DoesNotFit, EngineFailure, RedkilnError, Stopped, from_os_error
from redkiln.engine.common.paths import worker_log
from redkiln.engine.worker.messages import Cancel, Done, Failed, Job, Started, encode, job_decoder

Send = Callable[[Event], None]
Handler = Callable[[Job, Send, threading.Event], None]

LIFELINE_VARIABLE = "REDKILN_LIFELINE_FD"
APP_VARIABLE = "REDKILN_APP_PID"
"""On Windows a worker's parent is a virtual environment's launcher, so the app names itself."""


class _Queue:
    """Jobs in the order of their coming. One that is cancelled while it waits is answered at once."""

    def __init__(self, responses: BinaryIO) -> None:
        self._responses, self._changed = responses, threading.Condition()
        self._waiting: dict[int, Job] = {}
        self._running = 0, threading.Event()

    def send(self, job_id: int, event: Event) -> None:
        self._responses.write(encode(job_id, event))  # one write, which a buffered file keeps whole
        self._responses.flush()

    def put(self, job_id: int, job: Job | Cancel) -> None:
        with self._changed:
            if not isinstance(job, Cancel):
                self._waiting[job_id] = job
                self._changed.notify()
            elif self._waiting.pop(job_id, None):
                self.send(job_id, Done(was_waiting=True))
            elif job_id == self._running[0]:
                self._running[1].set()

    def take(self) -> tuple[int, Job, threading.Event]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting)
            self._running = job_id, cancel = next(iter(self._waiting)), threading.Event()
            return job_id, self._waiting.pop(job_id), cancel


def serve(handle: Handler) -> NoReturn:
    """Run jobs one at a time, until the parent goes away."""
    _die_with_parent()
    requests, responses = _take_standard_streams()
    queue = _Queue(responses)
    queue.send(0, Started(os.getpid()))
    threading.Thread(target=_listen, args=(requests, queue), daemon=True).start()
    while True:
        job_id, job, cancel = queue.take()
        try:
            with suppress(Stopped):
                handle(job, partial(queue.send, job_id), cancel)
            queue.send(job_id, Done())
        except Exception as error:
            queue.send(job_id, failure := explain(error))
            if failure.fatal:
                os._exit(1)


def explain(error: Exception) -> Failed:
    if isinstance(error, OSError) and error.errno:
        error = from_os_error(error)
    if isinstance(error, PromptTooLong):
        return Failed(error.cause, error.fix, too_long=(error.prompt_tokens, error.context))
    if isinstance(error, RedkilnError):
        engine_failed, does_not_fit = isinstance(error, EngineFailure), isinstance(error, DoesNotFit)
        return Failed(error.cause, error.fix, engine_failed=engine_failed, does_not_fit=does_not_fit)
    traceback.print_exception(error)
    first_line = next(iter(str(error).splitlines()), "")
    # After an unknown error, such as a GPU fault, nothing in this process can be trusted.
    return Failed(f"The engine failed: {type(error).__name__}: {first_line}", f"See {worker_log()}.", fatal=True)


def _take_standard_streams() -> tuple[BinaryIO, BinaryIO]:
    """Move the pipes aside, so that whatever native code prints lands in the log with stderr."""
    requests, responses = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return requests, responses


def _listen(requests: BinaryIO, queue: _Queue) -> None:
    try:
        for line in requests:
            queue.put(*job_decoder.decode(line))
    except Exception:
        traceback.print_exc()
    # The pipe closes when the parent ends, however it ends.
    os._exit(0)


def _die_with_parent() -> None:
    """Have Linux kill us when the parent's end of the lifeline closes, even inside a call that holds the GIL.

    PR_SET_PDEATHSIG would fire when the thread that started us ends, which in the TUI is at once.
    """
    if sys.platform == "linux" and (lifeline := os.environ.pop(LIFELINE_VARIABLE, None)):
        import fcntl
        import signal

        with suppress(OSError):  # some sandboxes lack these; the closed request pipe still ends us
            fcntl.fcntl(int(lifeline), fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(int(lifeline), fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(int(lifeline), fcntl.F_SETFL, os.O_ASYNC)
