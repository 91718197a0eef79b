"""A server for a test. Run as a script, this is a worker whose reply is the JSON script in the last message."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager

import msgspec

from redkiln.engine.api.errors import PromptTooLong
from redkiln.engine.api.events import CallDelta, Finished, Fragment, Loaded, Progress
from redkiln.engine.settings import Settings
from redkiln.engine.worker.client import Worker
from redkiln.engine.worker.lock import GpuLock
from redkiln.engine.worker.messages import Load
from redkiln.engine.worker.serving import serve


def start_api_worker(*_):
    return Worker([sys.executable, "-P", __file__])


def say(*steps, **options):
    """A step is a text, {"think": TEXT}, {"call": [INDEX, NAME, ARGUMENTS]} or {"wait": SECONDS}."""
    return json.dumps({"steps": steps, **options})


@contextmanager
def serving(model, start=start_api_worker, overrides=None, **options):
    from redkiln.app.server.running import Server
    from redkiln.app.session.session import Session

    with (
        Session(str(model), overrides or {}, start, "lends") as session,
        Server(lambda: session, 0, **options) as server,
    ):
        list(session.load())
        server.session = session
        yield server.start()


@contextmanager
def serve_command(model, *assignments):
    """`redkiln serve` on a free port. Yields the process, with its `url`."""
    from support.commands import COMMAND

    command = [*COMMAND, "serve", str(model), "--port", "0", *(f"--set={one}" for one in assignments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.url = process.stdout.readline().split()[-1]
            yield process
        finally:
            process.terminate()


def _handle(job, send, cancel):
    if isinstance(job, Load):
        _lock.take(job.path)
        send(Loaded("llamacpp", "Scripted card", "scripted", Settings(context=4096)))
        return
    text = job.messages[-1].text
    script = json.loads(text) if text.startswith('{"steps"') else {"steps": [msgspec.json.encode(job).decode()]}
    if script.get("too_long"):
        raise PromptTooLong(5000, 4096)
    send(Progress("Reading the prompt", 0, 30, "tokens"))
    count = 0
    for step in script["steps"]:
        step = {"answer": step} if isinstance(step, str) else step
        if cancel.wait(step.get("wait", 0)):
            break
        time.sleep(step.get("deaf", 0))
        count += 1
        calls = [CallDelta(call[0], f"call_{call[0]}", *call[1:])] if (call := step.get("call")) else []
        send(Fragment(step.get("answer", ""), step.get("think", ""), count, 50.0, tuple(calls)))
    send(
        Finished("cancelled" if cancel.is_set() else script.get("end", "end_of_turn"), 100, 70, count, 900.0, 50.0, 0.1)
    )


if __name__ == "__main__":
    _lock = GpuLock()
    serve(_handle)
