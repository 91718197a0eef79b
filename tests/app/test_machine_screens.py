import pytest
from msgspec.structs import replace

from redkiln.app.measure.telemetry import spilled_bytes
from redkiln.app.setup.install import Installer, RuntimeOutcome
from redkiln.app.tui.app import RedkilnApp
from redkiln.app.tui.keys.advice import with_app_keys
from redkiln.app.tui.widgets.transcript import Transcript
from redkiln.engine.api.events import DevicePlan, MemoryPlan
from redkiln.engine.common.errors import too_long
from redkiln.engine.hardware.detection import detect_gpus
from redkiln.engine.hardware.gpu import GpuReading
from redkiln.engine.hardware.sensors import Reading
from support import sysfs
from support.pilot import screen_text, send, until
from support.scripted_worker import script, start_scripted_worker
from support.sysfs import GIB, write_files

pytestmark = pytest.mark.slow

SIZE = (80, 24)


@pytest.fixture
def app(tiny_model):
    return RedkilnApp(str(tiny_model), start_worker=start_scripted_worker)


async def skip_setup(pilot):
    await until(pilot, "Install llama.cpp Vulkan")
    await pilot.press("escape")
    await until(pilot, "Scripted card")


async def test_the_monitor_is_live_while_a_reply_streams_and_warns_of_a_spill(machine, app):
    [device] = machine(sysfs.XTX)
    write_files(device, {"mem_info_vram_used": 6 * GIB})
    async with app.run_test(size=SIZE) as pilot:
        await skip_setup(pilot)
        await send(pilot, script(pieces=["word "], repeat=99999, rate=25), wait=False)
        await pilot.press("f2")
        await until(pilot, "tokens per joule")
        text = screen_text(app)
        assert all(
            part in text for part in ("RX 7900 XTX · gfx1100", "6.0/24 GiB", "42%", "250 W", "61 °C", "2,400 MHz")
        )
        assert "Memory   n/a" in text and "1,234 tok/s" in text and "spilled" not in text
        write_files(device, {"mem_info_vram_used": 3 * GIB, "mem_info_gtt_used": 2 * GIB})
        await until(pilot, "2.0 GiB of the model has spilled")
        write_files(device, {"power/runtime_status": "suspended"})
        await until(pilot, "asleep")
        assert "250 W" not in screen_text(app)
        await pilot.press("escape")
        await until(pilot, "word word")
        assert app.screen.replying


@pytest.mark.parametrize(
    ("card", "reading"),
    [
        (sysfs.XTX, GpuReading(worker_vram=5 * GIB, worker_gtt=3 * GIB)),
        (sysfs.XTX, GpuReading(worker_vram=0, worker_gtt=0)),
        (sysfs.HALO_SMALL_CARVE_OUT, GpuReading(worker_vram=0, worker_gtt=5 * GIB)),
    ],
    ids=["host buffers", "uncounted VRAM", "APU"],
)
def test_what_is_no_spill(machine, card, reading):
    machine(card)
    assert spilled_bytes(Reading(detect_gpus()[0], reading, 1, 1), MemoryPlan(4 * GIB, GIB, 0, 0, 0, 0)) == 0


async def test_the_doctor_screen_shows_fixes_and_writes_a_report(machine, app, home):
    write_files(machine(sysfs.XTX)[0], {"mem_info_vram_used": 9 * GIB})
    async with app.run_test(size=(80, 40)) as pilot:
        await skip_setup(pilot)
        await pilot.press("f3")
        await until(pilot, "Fix: Close them")
        await pilot.press("r")
        await until(pilot, lambda: any(home.glob("reports/*/doctor.json")))


async def test_the_first_run_offers_setup_with_sizes_and_installs_vulkan_first(machine, app, monkeypatch):
    machine(sysfs.RX_9070)
    monkeypatch.setattr(
        Installer, "install", lambda _, runtimes: (RuntimeOutcome(one.id, one.title, "a GPU") for one in runtimes)
    )
    async with app.run_test(size=SIZE) as pilot:
        await until(pilot, "GPU runtimes for Radeon RX 9070")
        assert "MiB to download" in screen_text(app)
        await pilot.press("enter")
        await until(pilot, "Install torch and Triton")
        assert "llama.cpp Vulkan works on a GPU" in screen_text(app) and "HIP works" not in screen_text(app)


async def test_a_wheel_that_is_not_published_can_be_built_from_the_screen(machine, app, monkeypatch):
    def install(_, runtimes):
        for one in runtimes:
            yield RuntimeOutcome(one.id, one.title, "a GPU" if one.from_source else None, can_build=not one.from_source)

    machine(sysfs.RX_9070)
    monkeypatch.setattr(Installer, "install", install)
    async with app.run_test(size=SIZE) as pilot:
        for text in ("Install llama.cpp Vulkan", "Build llama.cpp Vulkan on this PC"):
            await until(pilot, text)
            await pilot.press("enter")
        await until(pilot, "llama.cpp Vulkan works on a GPU")


async def test_the_monitor_shows_each_card_of_a_split(machine, tiny_model):
    first, second = machine(sysfs.XTX, sysfs.RX_9070)
    write_files(first, {"mem_info_vram_used": 20 * GIB})
    write_files(second, {"mem_info_vram_used": 12 * GIB, "gpu_busy_percent": 77})
    app = RedkilnApp(str(tiny_model), start_worker=start_scripted_worker)
    async with app.run_test(size=SIZE) as pilot:
        await skip_setup(pilot)
        session = app.screen.session
        parts = (
            DevicePlan("Radeon RX 7900 XTX", "0000:03:00.0", 30, 19 * GIB, 23 * GIB),
            DevicePlan("Radeon RX 9070", "0000:04:00.0", 19, 11 * GIB, 15 * GIB),
        )
        plan = MemoryPlan(27 * GIB, GIB, 0, GIB, GIB, 0, devices=parts)
        session.loaded = replace(session.loaded, memory_plan=plan, settings=replace(session.loaded.settings, gpu="0,1"))
        await pilot.press("f2")
        await until(pilot, "RX 9070 · 0000:04:00.0 · 19 layers · plan 11.0 GiB")
        await until(pilot, "VRAM 20.0/24 GiB + 12.0/16 GiB")
        text = screen_text(app)
        assert "30 layers" in text and "77%" in text and text.count("250 W") == 2 and "spilled" not in text
        write_files(second, {"mem_info_vram_used": 7 * GIB, "mem_info_gtt_used": 3 * GIB})
        await until(pilot, "3.0 GiB of the model has spilled")


async def test_advice_names_a_key_in_the_app(app):
    async with app.run_test(size=(120, 24)) as pilot:
        await until(pilot, "Scripted card")
        assert with_app_keys(app.screen, "Run `redkiln setup`, or use --set gpu=0,1. See `redkiln doctor`.") == (
            "Set up the runtimes from the doctor (F3), or use the setting gpu=0,1 (F6). See the doctor (F3)."
        )
        advice = (
            "Get it with `redkiln pull a/b`. Run `redkiln setup --update`. `redkiln tune MODEL --recheck` tries it."
        )
        assert with_app_keys(app.screen, advice) == (
            "Get it on the Models screen (Ctrl+O). Run `redkiln setup --update` in a terminal. "
            "Recheck, on the Tune screen (F4), tries it."
        )
        await app.screen.query_one(Transcript).add_notice(too_long(9, 8).fix, "error")
        await until(pilot, "raise the limit with the setting context (F6).")
        await pilot.press("f2")
        app.notify("See `redkiln doctor`.")
        await until(pilot, lambda: any("See the doctor (F3 in the chat)." in notice for notice in app.notices))
