import os
import subprocess
import sys
import threading

import psutil
import pytest

from redkiln.engine.api.events import Finished, Progress
from redkiln.engine.api.messages import Message, Request
from redkiln.engine.common.errors import RedkilnError, Stopped
from redkiln.engine.settings import Sampling
from redkiln.engine.worker.client import Worker
from redkiln.engine.worker.messages import Load, Measure
from support.commands import wait_until
from support.models import rewrite, write_tiny

pytestmark = pytest.mark.slow

PARENT = """
import sys, time
from redkiln.engine.worker.client import Worker
from redkiln.engine.worker.messages import Load
worker = Worker()
list(worker.run(Load(sys.argv[1], {})))
print(worker.pid, flush=True)
time.sleep(60)
"""


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    "hung", [False, pytest.param(True, marks=pytest.mark.skipif(sys.platform != "linux", reason="Linux only"))]
)
def test_killing_the_app_leaves_no_worker(tiny_model, hung):
    with subprocess.Popen([sys.executable, "-P", "-c", PARENT, tiny_model], stdout=subprocess.PIPE) as app:
        worker = psutil.Process(int(app.stdout.readline()))
        if hung:
            worker.suspend()
        app.kill()
    wait_until(lambda: is_gone(worker), timeout=10)


def test_a_worker_outlives_the_thread_that_started_it(tiny_model):
    workers = []
    starter = threading.Thread(target=lambda: workers.append(Worker()))
    starter.start(), starter.join()
    with workers[0] as worker:
        assert list(worker.run(Load(str(tiny_model), {})))[-1].engine


def test_only_one_worker_holds_a_model(tiny_model):
    with Worker() as first, Worker() as second:
        list(first.run(Load(str(tiny_model), {})))
        with pytest.raises(RedkilnError, match=f"Another redkiln.*tiny.gguf: process {os.getpid()}.*{first.pid}"):
            list(second.run(Load(str(tiny_model), {})))
        first.close()
        assert list(second.run(Load(str(tiny_model), {})))[-1].engine


def test_stopping_a_load_ends_the_worker(tiny_model):
    (stop := threading.Event()).set()
    with Worker() as worker:
        with pytest.raises(Stopped):
            list(worker.run(Load(str(tiny_model), {}), stop))
        assert not worker.alive


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
@pytest.mark.parametrize(("name", "cause"), [("SIGILL", "built for another CPU"), ("SIGSEGV", "Segmentation fault")])
def test_a_crash_is_told_by_its_cause(tiny_model, name, cause):
    crash = f"import signal; signal.raise_signal(signal.{name})"
    with Worker([sys.executable, "-c", crash]) as worker, pytest.raises(RedkilnError, match=cause):
        list(worker.run(Load(str(tiny_model), {})))


def test_a_real_prefill_is_cancelled_between_chunks_and_the_worker_goes_on(smollm2):
    stop = threading.Event()
    with Worker() as worker:
        list(worker.run(Load(str(smollm2), {"prefill_chunk": 16, "engine": "llamacpp"})))
        events = []
        for event in worker.run(Measure(8000, Sampling()), stop):
            events.append(event)
            stop.set()
        assert (events[-1].stop_reason, events[-1].generated_tokens) == ("cancelled", 0)
        assert max(event.done for event in events if isinstance(event, Progress)) < 8000
        *_, finished = worker.run(Request((Message("user", "Say hi."),), Sampling(temperature=0)))
        assert isinstance(finished, Finished) and finished.stop_reason == "end_of_turn"


def test_ollamas_list_of_end_tokens_ends_a_reply(tmp_path, home):
    path = rewrite(write_tiny(tmp_path, "llama"), {"tokenizer.ggml.eos_token_ids": list(range(500))})
    home.mkdir()
    (home / "logs").touch()  # nor does a log that cannot be made stop a worker
    with Worker() as worker:
        list(worker.run(Load(str(path), {})))
        *_, finished = worker.run(Request((Message("user", "hi"),), Sampling(temperature=0, max_tokens=9)))
    assert (finished.stop_reason, finished.generated_tokens) == ("end_of_turn", 1)
