"""A model split over `redkiln share` processes that the tests start on the loopback address."""

import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from redkiln.app.chat.store import ChatStore
from redkiln.app.session.session import Session
from redkiln.app.tui.app import RedkilnApp
from redkiln.engine.api.events import Fragment
from redkiln.engine.api.messages import Message, Request
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.paths import worker_log
from redkiln.engine.hardware.peers import PeerLost, greet
from redkiln.engine.runtimes.installed import has_rpc, installed_runtimes
from redkiln.engine.settings import Sampling
from support.commands import COMMAND
from support.models import write_tiny
from support.pilot import screen_text, send, until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not has_rpc(installed_runtimes()[-1]), reason="this llama.cpp was built without RPC"),
]

QUICK = {"gpu": "none", "context": 512, "threads": 1, "speculation": "off"}


@contextmanager
def shared(tmp_path, count, port=0):
    """Yield each one's address and process."""
    command, peers = [*COMMAND, "share", "--port", str(port), "--set", "gpu=none", "--set", "threads=1"], []
    with ExitStack() as stack:
        for number in range(count):
            variables = os.environ | {"REDKILN_HOME": str(tmp_path / f"pc-{number}")}
            peers.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, env=variables)))
            stack.callback(peers[-1].terminate)
        yield [(peer.stdout.readline().decode().split()[-1], peer) for peer in peers]


def asked(session, text, max_tokens):
    list(session.load())
    return session.run(Request((Message("user", text),), Sampling(temperature=0, max_tokens=max_tokens)))


def answer(session, text="Tell me about kilns.", max_tokens=24):
    return "".join(event.answer for event in asked(session, text, max_tokens) if isinstance(event, Fragment))


def test_two_peers_give_the_reply_of_one_device_and_a_lost_one_is_named(tmp_path):
    path = str(write_tiny(tmp_path, "llama", "F32"))
    with Session(path, QUICK) as session:
        expected = answer(session)
    with shared(tmp_path, 2) as [(first, lender), (second, victim)]:
        [worker] = psutil.Process(lender.pid).children()
        assert {one.laddr.ip for one in worker.net_connections() if one.status == "LISTEN"} == {"127.0.0.1"}
        with Session(path, QUICK | {"remote": f"{first},{second}"}) as session:
            assert answer(session) == expected and len(expected) > 10
            assert session.loaded.device == "remote 1 + remote 2"
            assert all(part.layers for part in session.loaded.memory_plan.devices)
            assert all(f"[{address}] model buffer" in worker_log().read_text() for address in (first, second))
            [lost] = psutil.Process(victim.pid).children()
            victim.kill()
            psutil.wait_procs([lost], timeout=0.2)
            with pytest.raises(PeerLost, match=f"the PC at {second}, which"):
                while answer(session):
                    pass
            with pytest.raises(RedkilnError, match=f"Cannot reach {second}"):
                answer(session)
    assert lender.returncode == 0


def test_what_does_not_lend_a_gpu_is_told_apart_and_never_waited_for():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(RedkilnError, match="does not answer"):
            greet(address, patience_s=0.05)


@pytest.mark.exhaustive
async def test_smollm2_over_two_peers_and_the_app_outlives_one(smollm2, tmp_path):
    with Session(str(smollm2), QUICK) as session:
        print(expected := answer(session, max_tokens=64))
    with shared(tmp_path, 2) as [(first, _), (second, victim)]:
        settings = QUICK | {"remote": f"{first},{second}", "temperature": 0}
        with Session(str(smollm2), settings) as session:
            assert answer(session, max_tokens=64) == expected
            print(session.loaded.notes)
        app = RedkilnApp(str(smollm2), settings)
        async with app.run_test(size=(100, 40)) as pilot:
            await until(pilot, "The layers are split")
            await send(pilot, "Write a very long story about a dragon.", wait=False)
            await until(pilot, lambda: app.screen.telemetry.decode_tps)
            victim.kill()
            await until(pilot, f"The connection to the PC at {second}")
            print(screen_text(app).strip())
            with ChatStore() as store:
                _, reply = store.load(app.screen.conversation.chat.id).messages
            assert reply.text and reply.text.split()[0] in screen_text(app) and not reply.finished
            with shared(tmp_path / "again", 1, port=second.partition(":")[2]):
                await send(pilot, "What is the capital of France?", wait=False)
                await until(pilot, "Paris")
