"""How much the UI and the sensors cost. Run with .venv's Python, on an idle Linux machine; pytest leaves it out."""

import asyncio
import os
import pty
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from redkiln.app.chat.conversation import Conversation
from redkiln.app.library.hub.obtain import obtain
from redkiln.app.session.session import Session
from redkiln.app.tui.app import RedkilnApp
from redkiln.app.tui.common.collector import collect_rarely
from redkiln.engine.api.events import Fragment
from redkiln.engine.hardware.detection import detect_gpus, select_gpu
from redkiln.engine.hardware.sensors import Sensors
from support.commands import COMMAND
from support.scripted_worker import script, start_scripted_worker

MODEL = "synthetic:tiny-llama"
SECONDS = 10
PARAGRAPH = (
    "The **kiln** cools overnight, and by `morning` the glaze has set. " * 4
    + "\n\n- one\n- two\n\n```py\nx = 1\n```\n\n"
)
REPLY = script(pieces=[f"{word} " for word in PARAGRAPH.split(" ")], repeat=999, rate=300)


def seconds_until(text, *arguments):
    terminal, child_end = pty.openpty()
    started, seen = time.perf_counter(), b""
    with subprocess.Popen([*COMMAND, *arguments], stdin=child_end, stdout=child_end, stderr=child_end) as process:
        while text not in seen:
            seen += os.read(terminal, 65536)
        elapsed = time.perf_counter() - started
        process.kill()
    os.close(terminal), os.close(child_end)
    return elapsed


def bare_client_tokens():
    with Session(MODEL, {}, start_scripted_worker) as session:
        started = None
        for event in Conversation(session).send(REPLY):
            if isinstance(event, Fragment):
                started = started or time.perf_counter()
                if time.perf_counter() - started > SECONDS:
                    break
        return event.generated_tokens


async def tui_tokens_and_key_delays():
    app = RedkilnApp(MODEL, start_worker=start_scripted_worker)
    async with app.run_test(size=(120, 40)) as pilot:
        prompt = app.screen.query_one("Prompt")
        prompt.insert(REPLY)
        await pilot.press("enter")
        while not (app.screen.query("Reply") and (reply := app.screen.query_one("Reply")).generated_tokens):
            await asyncio.sleep(0.001)
        started, before, delays = time.perf_counter(), reply.generated_tokens, []
        while (pressed := time.perf_counter()) - started < SECONDS:
            app.simulate_key("x")
            while len(prompt.text) == len(delays):
                await asyncio.sleep(0.001)
            delays.append(time.perf_counter() - pressed)
            await asyncio.sleep(0.1)
        return (reply.generated_tokens - before) * SECONDS / (time.perf_counter() - started), delays


def sensor_share_of_a_core():
    gpu = select_gpu(detect_gpus(), None)
    sensors, started = Sensors(gpu), time.process_time()
    for _ in range(200):
        sensors.read(os.getpid())
    return gpu.name if gpu else "no GPU", (time.process_time() - started) / 200


def main():
    collect_rarely()
    list(obtain(MODEL))
    for name, text, arguments in (
        ("--help", b"Commands:", ["--help"]),
        ("first paint", b"tok/s", ["chat", MODEL]),
    ):
        print(f"{name}: {statistics.median(seconds_until(text, *arguments) for _ in range(5)):.2f} s")
    bare, (drawn, delays) = bare_client_tokens(), asyncio.run(tui_tokens_and_key_delays())
    print(f"tokens in {SECONDS} s: bare client {bare}, drawn by the TUI {drawn:.0f} ({drawn / bare:.1%})")
    print(f"a key takes {statistics.median(delays) * 1e3:.0f} ms, at worst {max(delays) * 1e3:.0f} ms")
    print("sensors of {}, once a second: {:.3%} of a core".format(*sensor_share_of_a_core()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["REDKILN_HOME"] = str(Path(home))
        sys.exit(main())
