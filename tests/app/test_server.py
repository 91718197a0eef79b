"""Who may ask, whose turn it is, and what interruptions cost. All requests go to a server that the test starts."""

import asyncio
import json
import re
import shutil
import socket
import stat
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx2
import psutil
import pytest

from redkiln.app.chat.conversation import Conversation
from redkiln.app.library.local.store import ModelRecord, model_folder, register
from redkiln.app.server import answering, queue, routes
from redkiln.app.server.errors import ApiError
from redkiln.app.server.running import Server
from redkiln.app.session.session import Session
from redkiln.app.tui.app import RedkilnApp
from redkiln.engine.api.events import Fragment
from redkiln.engine.common.errors import EngineFailure, RedkilnError
from support.commands import assert_clear_error, wait_until
from support.in_process import redkiln
from support.pilot import screen_text, send, until
from support.serving import say, serve_command, serving, start_api_worker

pytestmark = pytest.mark.slow

HTTP = httpx2.Client(trust_env=False, limits=httpx2.Limits(max_keepalive_connections=0))
ENDLESS = say("first", {"wait": 60})


@pytest.fixture
def server(tiny_model):
    with serving(tiny_model) as running:
        yield running


def body(text="Hi", **fields):
    return {"messages": [{"role": "user", "content": text}], **fields}


def chat(server, text="Hi", headers=None, **fields):
    return HTTP.post(f"{server.url}/v1/chat/completions", json=body(text, **fields), headers=headers, timeout=30)


def stream(server, text, route="chat/completions"):
    return HTTP.stream("POST", f"{server.url}/v1/{route}", json=body(text, stream=True), timeout=30)


def states(server):
    return [one.state for one in server.requests]


def in_library(tiny_model, name):
    (folder := model_folder(f"_imported/{name}", "Q8_0")).mkdir(parents=True)
    shutil.copy(tiny_model, folder / "model.gguf")
    return register(folder, ModelRecord(name=f"{name}:Q8_0", files=("model.gguf",)))


def test_web_pages_and_foreign_hosts_are_refused(server):
    for headers in ({"Origin": "https://page.example"}, {"Origin": "null"}, {"Host": "127.0.0.1.page.example"}):
        assert chat(server, headers=headers).status_code == 403
    assert not server.requests
    assert chat(server, headers={"Origin": "vscode-webview://a1", "Host": f"localhost:{server.port}"}).is_success


def test_a_key_is_needed_beyond_loopback_and_is_then_checked(tiny_model):
    with pytest.raises(RedkilnError, match="needs a key"):
        Server(None, 0, "0.0.0.0")
    with serving(tiny_model, key="sesame", origins=["http://localhost:3000/"]) as server:
        keys = [{}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer sesame"}, {"X-Api-Key": "sesame"}]
        assert [chat(server, headers=one).status_code for one in keys] == [401, 401, 200, 200]
        asking = {"Origin": "http://localhost:3000", "Access-Control-Request-Method": "POST"}
        allowed = HTTP.options(f"{server.url}/v1/messages", headers=asking).headers["access-control-allow-origin"]
        assert allowed == "http://localhost:3000" and HTTP.get(f"{server.url}/health").is_success
        with pytest.raises(RedkilnError, match=f"uses port {server.port}"):
            Server(None, server.port)


def test_nothing_in_a_request_is_fetched_opened_or_saved(server, tiny_model, tmp_path, home, hub):
    with socket.create_server(("127.0.0.1", 0)) as mock:
        mock.setblocking(False)
        image = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{mock.getsockname()[1]}/a.png"}}
        assert "opens no URL" in chat(server, [image]).text
        with pytest.raises(BlockingIOError):
            mock.accept()
    for name in (str(shutil.copy(tiny_model, tmp_path / "other.gguf")), "owner/repo:Q8_0", "synthetic:tiny-llama"):
        assert chat(server, model=name).json()["error"]["code"] == "model_not_found"
    assert not hub.requests and chat(server, "a private matter").is_success
    assert not [path for path in home.rglob("*") if path.is_file() and b"private matter" in path.read_bytes()]


def test_a_body_that_is_too_large_or_no_json_is_refused(server, monkeypatch):
    monkeypatch.setattr(routes, "LARGEST_BODY", 20_000)
    bodies = [b" " * 20_001, iter([b" " * 15_000] * 2), b"{", b"\xff", b"[]", b'{"a":' + b"[" * 19_000]
    replies = [HTTP.post(f"{server.url}/v1/messages", content=one) for one in bodies]
    assert [one.status_code for one in replies] == [413, 413, 400, 400, 400, 400]
    assert all(one.json()["type"] == "error" for one in replies)


async def test_clients_take_turns_and_a_full_queue_refuses(monkeypatch):
    monkeypatch.setattr(queue, "MOST_WAITING", 5)
    line, order = queue.FairQueue(), ""
    tickets = [(client, line.join(client)) for client in "aaabcb"]
    with pytest.raises(ApiError, match="5 requests are waiting"):
        line.join("d")
    line.leave(*tickets.pop(4))
    while tickets:
        (running,) = [one for one in tickets if one[1].done()]
        order += running[0]
        tickets.remove(running)
        line.leave(*running)
    assert order == "ababa"


def test_a_closed_socket_cancels_and_keeps_the_worker(server, monkeypatch):
    monkeypatch.setattr("redkiln.engine.worker.client._STOP_PATIENCE_S", 0.05)
    worker = server.session.worker_pid
    with stream(server, say("first", {"deaf": 1}, {"wait": 60})), pytest.raises(httpx2.ReadTimeout):
        HTTP.post(f"{server.url}/v1/chat/completions", json=body(ENDLESS), timeout=0.3)
    assert chat(server).is_success and server.session.worker_pid == worker
    assert states(server) == ["cancelled", "cancelled", "done"]


def test_a_stream_is_kept_alive_while_it_waits_and_while_the_prompt_is_read(server, monkeypatch):
    monkeypatch.setattr(answering, "KEEP_ALIVE_S", 0.02)
    monkeypatch.setattr(answering, "HEADERS_WAIT_S", 0.05)
    with stream(server, say({"wait": 60})) as reading, stream(server, "Hi", "messages") as waiting:
        lines = reading.iter_lines(), waiting.iter_lines()
        assert ": keep-alive" in lines[0] and "event: ping" in lines[1]


def test_a_killed_worker_fails_its_reply_and_the_next_request_reloads(server):
    with stream(server, ENDLESS) as reply:
        psutil.Process(server.session.worker_pid).kill()
        assert "process ended" in json.loads(reply.read().split(b"data: ")[-1])["error"]["message"]
    assert chat(server, say("again")).json()["choices"][0]["message"]["content"] == "again"


def test_another_library_model_is_loaded_in_the_first_ones_place(server, tiny_model):
    in_library(tiny_model, "other")
    assert [one["id"] for one in HTTP.get(f"{server.url}/v1/models").json()["data"]] == ["tiny", "other:Q8_0"]
    assert chat(server, model="other").json()["model"] == "other:Q8_0" and not server.session.worker_pid
    assert chat(server).json()["model"] == "tiny" and server.session.worker_pid


def test_a_measurement_pauses_the_server_and_clients_are_told_to_retry(server, tiny_model, monkeypatch):
    monkeypatch.setattr(answering, "GRACE_S", 0.1)
    monkeypatch.setattr(answering, "RESUME_AFTER_S", 0.1)
    with Session(str(tiny_model), {}, start_api_worker) as measuring, ThreadPoolExecutor() as pool:
        replies = [pool.submit(chat, server, ENDLESS) for _ in range(2)]
        wait_until(lambda: sorted(states(server)) == ["waiting", "writing"])
        list(measuring.load())
        for reply in (*(one.result() for one in replies), chat(server)):
            assert (reply.status_code, reply.headers["retry-after"]) == (503, "5") and "paused" in reply.text
    wait_until(lambda: not server.is_paused)
    assert HTTP.get(f"{server.url}/props").json()["default_generation_settings"]["n_ctx"] == 4096
    assert chat(server).is_success


def test_a_second_chat_uses_the_first_ones_worker_until_that_closes(tiny_model, home):
    def answer(text, stop=None):
        return (one.answer for one in Conversation(second).send(text, stop) if isinstance(one, Fragment))

    first, second = (Session(str(tiny_model), {}, start_api_worker, "lends") for _ in range(2))
    with first, second:
        ports = psutil.Process().net_connections()
        list(first.load())
        assert list(answer(say("a", "b"))) == ["a", "b"] and second.worker_pid == (worker := first.worker_pid)
        assert psutil.Process().net_connections() == ports
        assert sys.platform == "win32" or stat.S_IMODE((home / "channel.json").stat().st_mode) == 0o600
        with pytest.raises(RedkilnError, match="context=4096, not 512"):
            list(Session(str(tiny_model), {"context": 512}, start_api_worker, "borrows").load())

        reply = answer(say("first", *[{"wait": 0.05}] * 999), stop := threading.Event())
        next(reply)
        stop.set()
        assert len(list(reply)) < 900 and first.worker_pid == worker

        next(reply := answer(ENDLESS))
        first.close()
        with pytest.raises(EngineFailure, match="has closed it"):
            list(reply)
        assert list(answer(say("mine"))) == ["mine"] and second.worker_pid != worker


def test_the_command_serves_the_only_model_and_ask_shares_it(tiny_model, tmp_path, home):
    assert_clear_error(redkiln("serve"), "Name the model")
    in_library(tiny_model, "only")
    (schema := tmp_path / "schema.json").write_text('{"enum": ["yes", "no"]}', "utf-16")
    with serve_command("only", "threads=1") as process:
        assert chat(process, max_tokens=2).json()["model"] == "only:Q8_0"
        done = redkiln("ask", "only", "Hi", "--schema", schema)
        assert json.loads(done.stdout) in ("yes", "no")
        notes = json.loads(redkiln("ask", "only", "Hi", "--max-tokens", 1, "--json").stdout)["notes"]
        assert f"process {process.pid}" in notes[-1]
        cut = redkiln("ask", "only", "Hi", "--schema", schema, "--max-tokens", 1)
        assert cut.returncode == 1 and "before its JSON was whole" in cut.stderr
    assert not (home / "channel.json").exists() or sys.platform == "win32"
    schema.write_text("{")
    assert_clear_error(redkiln("ask", "only", "Hi", "--schema", schema), "schema.json is not a JSON Schema")


async def test_one_key_in_the_app_serves_the_chats_worker(tiny_model, home):
    in_library(tiny_model, "other")
    (home / "config.toml").write_text("serve_port = 0")
    app = RedkilnApp(str(tiny_model), start_worker=start_api_worker)
    async with app.run_test(size=(80, 24)) as pilot:
        await until(pilot, "F4 Tune")
        worker = app.session.worker_pid
        await pilot.press("ctrl+b")
        await until(pilot, "No requests yet")
        server = SimpleNamespace(url=re.search(r"http://127.0.0.1:\d+", screen_text(app))[0])
        assert (await asyncio.to_thread(chat, server)).is_success and app.session.worker_pid == worker
        await until(pilot, lambda: re.search(r"done +100 +70% +900.0 +1 +50.0", screen_text(app)))

        await pilot.press("escape")
        assert (await asyncio.to_thread(chat, server, model="other")).is_success and not app.session.worker_pid
        await send(pilot, say("Back ", "again."))
        await until(pilot, "Back again.")
        await pilot.press("ctrl+b", "s")
        await until(pilot, "The server is off")
        with pytest.raises(httpx2.ConnectError):
            chat(server)
        assert app.session.worker_pid
