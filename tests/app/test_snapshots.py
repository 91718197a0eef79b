"""Every screen's text, at both sizes, against the files in snapshots/.

After a change that is meant, run these with REDKILN_UPDATE_SNAPSHOTS=1 and read the diff.
"""

import difflib
import os
import time
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from redkiln.app.chat.personas import Personas
from redkiln.app.chat.records import ChatOptions
from redkiln.app.chat.store import ChatStore
from redkiln.app.library.local.store import ModelRecord, model_folder, register
from redkiln.app.server.activity import Served
from redkiln.app.tui.app import RedkilnApp
from redkiln.app.tui.screens.server import Serving
from redkiln.app.tui.shell.screen_keys import screen_keys
from redkiln.app.tuner.journal import Journal
from redkiln.app.tuner.quant_grade import QuantGrader, described
from redkiln.app.tuner.schedule import Request
from redkiln.app.tuner.search import Search
from redkiln.app.tuner.tune import Tuning
from redkiln.engine.common.paths import worker_log
from redkiln.presets.knob import Knob
from support.hub_models import hollow, stock_catalogue, write_sparse
from support.pilot import screen_text, send, until
from support.records import XTX_RECORD, saved
from support.simulated_harness import SimulatedHarness
from support.staged import FINISHED, CannedWorker, save_chats, stage

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).with_name("snapshots")
UPDATING = bool(os.environ.get("REDKILN_UPDATE_SNAPSHOTS"))
MODEL = "owner/Example-8B:Q4_K_M"
VOCABULARY = 151_936
KNOBS = [
    Knob(id="graphics-queue", env={"GGML_VK_ALLOW_GRAPHICS_QUEUE": "1"}),
    Knob(id="no-fusion", env={"GGML_VK_DISABLE_FUSION": "1"}),
    Knob(id="kv-type", settings={"kv_type": "q4_0"}),
]


@pytest.fixture(params=[(80, 24), (160, 50)], ids=["80x24", "160x50"])
def size(request, monkeypatch, machine, home):
    stage(monkeypatch, machine, home)
    return request.param


@pytest.fixture
def app(size):
    folder = model_folder(*MODEL.split(":"))
    write_sparse(folder / "model.gguf", *hollow("qwen3-8b", vocabulary=VOCABULARY))
    register(folder, ModelRecord(name=MODEL, files=("model.gguf",)))
    return RedkilnApp(MODEL, start_worker=CannedWorker)


def lines_of(app):
    return [line.rstrip() for line in screen_text(app).split("\n")]


async def looks_like(pilot, name, *keys):
    """Presses `keys`, and waits for the screen to be as saved. A snapshot is named after the screen's class."""
    await pilot.press(*keys)
    app, deadline = pilot.app, time.monotonic() + 30
    path = FOLDER / f"{name}.{app.size.width}x{app.size.height}.txt"
    if UPDATING:
        await pilot.pause(1.5)
        path.write_text("\n".join(lines_of(app)) + "\n", "utf-8", newline="\n")
    wanted = path.read_text("utf-8").split("\n")[:-1]
    while (shown := lines_of(app)) != wanted:
        assert time.monotonic() < deadline, "\n".join(difflib.unified_diff(wanted, shown, path.name, lineterm=""))
        await pilot.pause(0.03)
    assert type(app.screen).__name__ == name.partition("-")[0]
    for keys in (keys for keys in screen_keys(RedkilnApp) if keys.screen is type(app.screen)):
        assert all(isinstance(field, keys.text_fields) for field in app.screen.query("Input, TextArea"))


def test_every_screen_has_a_snapshot():
    screens = {keys.screen.__name__ for keys in screen_keys(RedkilnApp)[1:]} | {"Palette"}
    for size in ("80x24", "160x50"):
        assert {path.name.split(".")[0].partition("-")[0] for path in FOLDER.glob(f"*.{size}.txt")} == screens


async def test_the_chat_and_its_dialogs(app, size, home, monkeypatch):
    server = SimpleNamespace(url="http://127.0.0.1:8080", is_paused=False, close=lambda: None)
    noon = datetime(2024, 3, 1, 12).timestamp()
    server.requests = [Served("claude-cli", "messages", started=noon), Served("Zed", "chat", started=noon)]
    server.requests[0].note(FINISHED)
    monkeypatch.setattr(Serving, "turn_on", lambda serving: setattr(serving, "server", server))
    save_chats(MODEL, "What is a kiln?", "Plan three days in Lisbon")
    with ChatStore() as store:
        Personas(store.database).save("Reviewer", ChatOptions("Review code. Be brief.", {"temperature": 0.2}))
    (letter := home / "letter.txt").write_bytes("Café crème".encode("cp1252"))
    async with app.run_test(size=size) as pilot:
        await looks_like(pilot, "ChatScreen-new")
        await looks_like(pilot, "ChatListScreen", "ctrl+f")
        await looks_like(pilot, "Question", "f4")
        await pilot.press("n", "escape")
        await send(pilot, "How do I reverse a string in Python?")
        await looks_like(pilot, "ChatScreen-reply")
        await looks_like(pilot, "MessagePicker", "ctrl+g")
        await looks_like(pilot, "ChatOptionsDialog", "escape", "ctrl+s")
        await looks_like(pilot, "LineDialog", "escape", "ctrl+l")
        await looks_like(pilot, "ChatScreen-commands", "escape", "slash")
        await looks_like(pilot, "PersonaDialog", "backspace", "alt+p")
        await pilot.press("escape")
        await send(pilot, f"/attach {letter}", wait=False)
        await looks_like(pilot, "CodePageDialog")
        await looks_like(pilot, "MonitorScreen", "escape", "f2")
        await looks_like(pilot, "ServerScreen", "escape", "ctrl+b")


async def test_the_screens_that_open_everywhere(app, size, home):
    (home / "config.toml").write_text("context = 8192\n")
    worker_log().parent.mkdir()
    worker_log().write_text("load_tensors: offloaded 37/37 layers to GPU\nllama_context: n_ctx = 8192\n")
    async with app.run_test(size=size) as pilot:
        await until(pilot, "F4 Tune")
        await looks_like(pilot, "Palette", "ctrl+p")
        await looks_like(pilot, "HelpScreen", "escape", "f1")
        await looks_like(pilot, "LogScreen", "f7")
        await looks_like(pilot, "SettingsScreen", "f6", *["down"] * 5)
        await looks_like(pilot, "SettingEditor", "enter")


async def test_the_tuner_the_rates_and_the_doctor(app, size, home, monkeypatch):
    def factors(change):
        return (1.2 if "env.GGML_VK_ALLOW_GRAPHICS_QUEUE" in change else 1) * (1.1 if "kv_type" in change else 1), 1

    harness = SimulatedHarness(factors, harm=lambda change: 0.05 if "kv_type" in change else 0.002 * bool(change))
    monkeypatch.setattr(Tuning, "run", lambda *_: Search(harness, Request(KNOBS), Journal()).run())
    monkeypatch.setattr(Tuning, "has_offer", True)
    saved(XTX_RECORD, home / "rates")
    async with app.run_test(size=size) as pilot:
        await until(pilot, "F4 Tune")
        await looks_like(pilot, "DoctorScreen", "f3")
        await looks_like(pilot, "SetupScreen", "s")
        await looks_like(pilot, "RatesScreen", "escape", "escape", "f5")
        await pilot.press("escape")
        await until(pilot, "F4 Tune")
        await looks_like(pilot, "TuneScreen-new", "f4")
        await looks_like(pilot, "TuneScreen-done", "enter")
        await pilot.press("escape")
        await until(pilot, "has not been adopted")


async def test_the_models(app, size, hub):
    hub.repos["owner/Example-30B-GGUF"] = {
        f"m-{one}.gguf": hollow("qwen3-30b-a3b", one, vocabulary=VOCABULARY)[0] for one in ("Q2_K", "Q8_0")
    }
    async with app.run_test(size=size) as pilot:
        await until(pilot, "F4 Tune")
        await looks_like(pilot, "ModelsScreen-local", "ctrl+o")
        await looks_like(pilot, "ModelsScreen-catalogue", "right")
        await looks_like(pilot, "ModelsScreen-search", "slash", "3", "0", "enter")
        await looks_like(pilot, "QuantsScreen", "enter")


async def test_the_quants_compared(app, size, monkeypatch):
    def graded(grader, models):
        ran = {"engine": "llamacpp", "gpu_layers": 37, "layers": 37, "questions": 12}
        yield replace(described(grader._better), prefill_tps=3100, decode_tps=84, longest_context=98_304, **ran)
        accuracy = {"verdict": "degraded", "kl_mean": 0.021, "top1": 0.934, "limit": 0.01}
        yield replace(described(*models), prefill_tps=2950, decode_tps=118, longest_context=122_880, **ran, **accuracy)

    folder = model_folder("owner/Example-8B", "Q8_0")
    write_sparse(folder / "model.gguf", *hollow("qwen3-8b", "Q8_0", vocabulary=VOCABULARY))
    register(folder, ModelRecord(name="owner/Example-8B:Q8_0", files=("model.gguf",)))
    monkeypatch.setattr(QuantGrader, "run", graded)
    async with app.run_test(size=size) as pilot:
        await until(pilot, "F4 Tune")
        await pilot.press("ctrl+o")
        await until(pilot, "Q8_0")
        await pilot.press("c")
        await until(pilot, "is the smallest")
        await looks_like(pilot, "CompareScreen", "down")


async def test_the_first_run(size, hub):
    stock_catalogue(hub)
    async with RedkilnApp(start_worker=CannedWorker).run_test(size=size) as pilot:
        await looks_like(pilot, "StartScreen")
