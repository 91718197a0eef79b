import dataclasses
import subprocess
import sys
import time

import pytest
from msgspec.structs import replace

from redkiln.app.measure.disturbance import DisturbanceMonitor, Moment
from redkiln.engine.api.events import DevicePlan, Loaded, MemoryPlan
from redkiln.engine.common.units import GIB
from redkiln.engine.convert.shapes import MIX, SHAPES
from redkiln.engine.convert.synthetic import synthetic_header
from redkiln.engine.hardware.gpu import Gpu, GpuReading
from redkiln.engine.hardware.sensors import Reading, Sensors
from redkiln.engine.settings import Settings

HEADER = synthetic_header(SHAPES["qwen3-8b"], MIX)
XTX = Gpu(name="XTX", source="sysfs", handle="none", vram_bytes=24 * GIB, gb_per_s=960)
LOADED = Loaded("llamacpp", "", "", Settings(gpu_layers=37), memory_plan=MemoryPlan(5 * GIB, GIB, 0, 0, 0, 0))
CALM = Reading(XTX, GpuReading(vram_used=7 * GIB, gtt_used=0), 32 * GIB, 20 * GIB)


def card(**fields):
    return dataclasses.replace(CALM, card=GpuReading(**fields))


@pytest.mark.parametrize(
    ("end", "reading", "decode_tps", "words"),
    [
        (Moment(1, 1, 0.1), CALM, 140, None),
        (Moment(601, 1, 0), CALM, 140, "slept"),
        (Moment(1, 1, 999), CALM, 140, "CPU cores busy"),
        (Moment(1, 1, 0), dataclasses.replace(CALM, ram_available=GIB // 4), 140, "of RAM"),
        (Moment(1, 1, 0), card(vram_used=24 * GIB), 140, "memory was full"),
        (Moment(1, 1, 0), card(vram_used=4 * GIB, gtt_used=2 * GIB), 140, "spilled"),
        (Moment(1, 1, 0), CALM, 300, "work was skipped"),
    ],
)
def test_a_run_is_disturbed_for_each_cause(end, reading, decode_tps, words):
    void = DisturbanceMonitor(HEADER, [XTX]).judge(Moment(0, 0, 0), end, [reading], LOADED, decode_tps)
    assert words in void.cause if words else void is None
    assert bool(void and void.is_outside_load) == (words == "CPU cores busy")


def test_each_card_of_a_split_is_judged_by_its_own_part():
    slow, fast = (replace(XTX, pci=pci, gb_per_s=rated) for pci, rated in (("a", 480), ("b", 960)))
    parts = DevicePlan("XTX", "a", 12, 2 * GIB, 0), DevicePlan("XTX", "b", 25, 4 * GIB, 0)
    loaded = replace(LOADED, memory_plan=replace(LOADED.memory_plan, devices=parts))

    def judged(*vram_gib):
        cards = (GpuReading(vram_used=gib * GIB, gtt_used=3 * GIB) for gib in vram_gib)
        readings = [Reading(gpu, one, 32 * GIB, 20 * GIB) for gpu, one in zip((slow, fast), cards, strict=True)]
        return DisturbanceMonitor(HEADER, [slow, fast]).judge(Moment(0, 0, 0), Moment(1, 1, 0), readings, loaded, 140)

    assert judged(2, 4) is None and "1.0 GiB of the model had spilled" in judged(2, 3).cause


def test_a_card_that_stays_busy_while_we_rest_is_somebody_elses(monkeypatch):
    loads = iter([100, 60, 3])
    monkeypatch.setattr(Sensors, "read", lambda *_: card(load_percent=next(loads, 80)))
    monkeypatch.setattr("redkiln.app.measure.disturbance._SETTLING_S", 0.5)
    assert DisturbanceMonitor(HEADER, [XTX]).card_in_use(LOADED) is None
    assert "80% busy" in DisturbanceMonitor(HEADER, [XTX]).card_in_use(LOADED)


def test_another_programs_cpu_time_is_counted():
    monitor, burn = DisturbanceMonitor(HEADER, []), "import time\nwhile time.process_time() < 0.4: pass"
    before = monitor.now(None)
    subprocess.run([sys.executable, "-c", burn], check=True)
    time.sleep(0.02)
    assert monitor.now(None).others_cpu_s - before.others_cpu_s > 0.3
