"""The worker's side of the pipe."""

import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import BinaryIO, NoReturn

from redkiln.engine.errors import EngineFailure, RedkilnError, from_os_error
from redkiln.engine.events import Event
from redkiln.engine.paths import worker_log
from redkiln.engine.worker.messages import Cancel, Done, Failed, Job, Started, encode, request_decoder

Send = Callable[[Event], None]
Handler = Callable[[Job, Send, threading.Event], None]

LIFELINE_VARIABLE = "REDKILN_LIFELINE_FD"
APP_VARIABLE = "REDKILN_APP_PID"
"""On Windows a worker's parent is a virtual environment's launcher, so the app names itself."""


def serve(handle: Handler) -> NoReturn:
    """Run jobs one at a time, until the parent goes away."""
    _die_with_parent()
    requests, responses = _take_standard_streams()
    jobs: SimpleQueue[tuple[Job, threading.Event]] = SimpleQueue()
    threading.Thread(target=_listen, args=(requests, jobs), daemon=True).start()

    def send(event: Event) -> None:
        responses.write(encode(event))
        responses.flush()

    send(Started(os.getpid()))
    while True:
        job, cancel = jobs.get()
        try:
            handle(job, send, cancel)
            send(Done())
        except Exception as error:
            failure = _explain(error)
            send(failure)
            if failure.fatal:
                os._exit(1)


def _explain(error: Exception) -> Failed:
    if isinstance(error, OSError) and error.errno:
        error = from_os_error(error)
    if isinstance(error, RedkilnError):
        from redkiln.engine.memory.planner import DoesNotFit  # the app imports this module for its first paint

        kinds = {"engine_failed": isinstance(error, EngineFailure), "does_not_fit": isinstance(error, DoesNotFit)}
        return Failed(error.cause, error.fix, **kinds)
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


def _listen(requests: BinaryIO, jobs: SimpleQueue[tuple[Job, threading.Event]]) -> None:
    cancel = threading.Event()
    try:
        for line in requests:
            request = request_decoder.decode(line)
            if isinstance(request, Cancel):
                cancel.set()
            else:
                cancel = threading.Event()
                jobs.put((request, cancel))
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
