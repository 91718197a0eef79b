"""The worker process."""

import threading
from functools import cache

from redkiln.engine.worker.messages import Job
from redkiln.engine.worker.serving import Handler, Send, serve


@cache
def _jobs() -> Handler:
    # Imported once the pipes are set aside: native libraries print as they load, and may fail to.
    from redkiln.engine.worker.jobs import Jobs

    return Jobs()


def _handle(job: Job, send: Send, cancel: threading.Event) -> None:
    _jobs()(job, send, cancel)


if __name__ == "__main__":
    serve(_handle)
