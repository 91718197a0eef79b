import shutil
from pathlib import Path

import pytest

from redkiln.app.library.hub.obtain import obtain
from redkiln.app.library.local.partials import list_partials
from redkiln.app.tui.app import RedkilnApp
from redkiln.engine.common.errors import RedkilnError
from support import sysfs
from support.hub_models import hollow
from support.pilot import screen_text, send, until
from support.scripted_worker import start_scripted_worker

pytestmark = pytest.mark.slow

SIZE = (80, 24)
MIB = 2**20


def scripted(model=None):
    return RedkilnApp(model and str(model), start_worker=start_scripted_worker)


@pytest.fixture
def large(tiny_model):
    """Loadable, and long enough to be caught halfway."""
    return tiny_model.read_bytes() + bytes(2 * MIB)


async def test_a_first_run_goes_from_the_card_to_a_chat_and_offers_to_tune_once(hub, machine, large):
    machine(sysfs.RX_9070)
    hub.repos["ggml-org/gpt-oss-20b-GGUF"] = {"m-MXFP4.gguf": large}
    app = scripted()
    async with app.run_test(size=(80, 40)) as pilot:
        await until(pilot, "Found this card (gfx1201, 16.0 GiB)")
        await pilot.press("escape")
        await until(pilot, "Download gpt-oss 20B")
        assert "It fits this card" in screen_text(app) and "estimated" in screen_text(app)
        hub.silent_after = MIB
        await pilot.press("enter")
        await until(pilot, ": 1 MiB of")
        await pilot.press("escape")
        await until(pilot, "paused at 1 MiB")
        hub.silent_after = None
        await pilot.press("enter")
        await until(pilot, "Scripted card")
        assert hub.downloads[-1] == ("m-MXFP4.gguf", MIB)
        await send(pilot, "one")
        await send(pilot, "two")
        assert "Turn 3: two" in screen_text(app) and screen_text(app).count("F4 tunes this model") == 1


async def test_a_download_from_a_search_goes_on_during_a_chat_and_is_then_chosen(hub, tiny_model, large):
    hub.repos["owner/new-GGUF"] = {"new-Q8_0.gguf": large, "mmproj-F16.gguf": b"GGUF"}
    app = scripted(tiny_model)
    async with app.run_test(size=SIZE, notifications=True) as pilot:
        await until(pilot, "Scripted card")
        await pilot.press("ctrl+o")
        await until(pilot, "No model is on this PC yet")
        await pilot.press("slash", *"new", "enter")
        await until(pilot, "owner/new-GGUF")
        await pilot.press("enter")
        await until(pilot, "on the CPU, 2K")
        assert all(words in screen_text(app) for words in ("llama.cpp", "Est. decode", "not a chat model"))
        hub.silent_after = MIB
        await pilot.press("enter")
        await until(pilot, "It goes on while you chat")
        await pilot.press("escape")
        await until(pilot, "↓ 1 MiB of")
        await send(pilot, "meanwhile")
        assert "Turn 1: meanwhile" in screen_text(app)
        hub.wake.set()
        await until(pilot, "is downloaded")
        app.clear_notifications()
        await pilot.press("ctrl+o")
        await until(pilot, "on the CPU, 2K")
        await pilot.press("enter")
        await until(pilot, lambda: app.session.model and app.session.model.name == "owner/new-GGUF:Q8_0")


async def test_a_drive_comes_back_while_the_list_is_open_and_removing_asks_first(
    hub, home, tmp_path, tiny_model, large
):
    drive = tmp_path / "drive"
    drive.mkdir(), home.mkdir()
    (home / "config.toml").write_text(f"models_dir = '{drive}'")
    shutil.copy(tiny_model, drive / "[bold]mine.gguf")
    hub.repos["owner/m"] = {"m-Q8_0.gguf": large, "m-Q4_0.gguf": large}
    *_, model = obtain("owner/m:Q8_0")
    hub.cut_after = MIB
    with pytest.raises(RedkilnError, match="broke off"):
        list(obtain("owner/m:Q4_0"))
    drive.rename(tmp_path / "away")
    app = scripted()
    async with app.run_test(size=SIZE, notifications=True) as pilot:
        await until(pilot, "Connect it, and the model is back")
        await pilot.press("escape", "enter")
        await until(pilot, lambda: any("is unavailable" in notice for notice in app.notices[1:]))
        app.clear_notifications()
        (tmp_path / "away").rename(drive)
        await until(pilot, lambda: screen_text(app).count("on the CPU, 2K") == 2)
        assert "[bold]mine" in screen_text(app) and "unavailable" not in screen_text(app)
        await pilot.press("down", "delete")
        await until(pilot, "did not download")
        app.clear_notifications()
        await pilot.press("up", "delete")
        await until(pilot, "Go ahead?")
        assert Path(model.path).exists()
        await pilot.press("y")
        await until(pilot, lambda: "m:Q8_0" not in screen_text(app))
        await pilot.press("left")
        await until(pilot, "paused at 1 MiB")
        await pilot.press("delete")
        await until(pilot, "Delete them?")
        await pilot.press("y")
        await until(pilot, "Nothing is being downloaded")
    assert not list_partials() and [path.name for path in drive.iterdir()] == ["[bold]mine.gguf"]


async def test_a_gated_repo_a_rate_limit_and_being_offline_are_explained(hub):
    hub.repos["owner/m"], hub.facts["owner/m"] = {"m-Q4_K_M.gguf": hollow("qwen3-8b")[0]}, {"gated": "manual"}
    hub.limit_rate("/api/models/owner", reset_s=55)
    app = scripted()
    async with app.run_test(size=SIZE) as pilot:
        await until(pilot, "often wrong")
        assert hub.requests == []
        await pilot.press("down", "enter")
        await until(pilot, "Meant for")
        await pilot.press("slash", *"owner/m", "enter")
        await until(pilot, "Try again in 55 s")
        await pilot.press("r")
        await until(pilot, "is gated")
        assert "4.7 GiB" in screen_text(app)
        hub.shutdown(), hub.server_close()
        await pilot.press("escape", "ctrl+u", "m", "enter")
        await until(pilot, "may be offline")
