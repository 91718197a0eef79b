import json
from pathlib import Path

import pytest

from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.hardware import amdgpu
from redkiln.engine.hardware.detection import detect_gpus, select_gpu
from redkiln.engine.hardware.gpu import GpuReading
from redkiln.engine.hardware.masks import worker_environment
from redkiln.engine.hardware.placement import preset_name
from redkiln.engine.hardware.sensors import Sensors
from support import sysfs
from support.sysfs import GIB, write_files

CAPTURES = Path(__file__).parents[3] / "shared" / "sysfs"
needs_captures = pytest.mark.skipif(not CAPTURES.is_dir(), reason="captures of real cards lie outside the repository")


def chosen(wanted=None):
    return select_gpu(detect_gpus(), wanted)


@needs_captures
@pytest.mark.parametrize(
    ("capture", "name", "gfx", "preset", "budget_gib"),
    [
        ("rx7900xtx", "Radeon RX 7900 XTX (or RX 7900 XT, RX 7900 GRE)", "gfx1100", "rx7900xtx", None),
        ("rx9070xt", "Radeon RX 9070 XT (or RX 9070, RX 9070 GRE)", "gfx1201", "rx9000", None),
        ("rx6900xt", "Radeon RX 6900 XT", "gfx1030", "rdna2", 16),
        ("phoenix", "Radeon 780M", "gfx1103", "rdna3", 29),
    ],
)
def test_captures_of_real_cards(monkeypatch, capture, name, gfx, preset, budget_gib):
    monkeypatch.setenv("REDKILN_SYSFS", str(CAPTURES / capture))
    [gpu] = detect_gpus()
    assert (gpu.name, gpu.gfx, preset_name(gpu), gpu.memory_budget_bytes and round(gpu.memory_budget_bytes / GIB)) == (
        name,
        gfx,
        preset,
        budget_gib,
    )

    def raw(pattern, per_unit):
        file = next((CAPTURES / capture).glob(f"card*/device/{pattern}"), None)
        return file and int(file.read_text().strip("\0\n")) / per_unit

    reading = Sensors(gpu).read().card
    assert reading.power_watts == raw("hwmon/*/power1_average", 1e6) > 0
    assert reading.temperature_celsius == raw("hwmon/*/temp1_input", 1e3) > 10
    assert (reading.core_mhz, reading.memory_mhz) == (raw("hwmon/*/freq1_input", 1e6), raw("hwmon/*/freq2_input", 1e6))
    assert (reading.load_percent, reading.vram_used) == (raw("gpu_busy_percent", 1), raw("mem_info_vram_used", 1))


@needs_captures
def test_the_dump_of_a_9060_xt_beside_an_igpu(machine):
    dump = json.loads((CAPTURES / "rx9060xt/amdgpu_top-dump.json").read_text())
    cards = dump if isinstance(dump, list) else dump["devices"]
    machine(*((c["DeviceID"], c["RevisionID"], 0, 0, c["VRAM Size"], c["GTT Size"]) for c in reversed(cards)))
    assert [(gpu.gfx, gpu.integrated) for gpu in detect_gpus()] == [("gfx1036", True), ("gfx1200", False)]
    assert (chosen().name, preset_name(chosen())) == ("Radeon RX 9060 XT", "rx9000-9060xt")


@pytest.mark.parametrize(
    ("card", "name", "preset", "budget_gib", "shared"),
    [
        (sysfs.XTX, "Radeon RX 7900 XTX", "rx7900xtx", 24, False),
        (sysfs.XT, "Radeon RX 7900 XT", "rdna3", 20, False),
        (sysfs.RX_9070, "Radeon RX 9070", "rx9000", 16, False),
        (sysfs.HALO_SMALL_CARVE_OUT, "Radeon 8060S", "radeon8060s", 62, True),
        (sysfs.HALO_LARGE_CARVE_OUT, "Radeon 8060S", "radeon8060s", 96, False),
        ((0x75A0, 0, 90500, 256, 288 * GIB, GIB), "Radeon (device 75A0)", "gfx950", 288, False),
        ((0x1234, 0, 130000, 8, 8 * GIB, GIB), "Radeon (device 1234)", "generic", 8, False),
    ],
)
def test_one_card(machine, monkeypatch, card, name, preset, budget_gib, shared):
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "10.3.0")
    machine(card)
    [gpu] = detect_gpus()
    assert (gpu.name, preset_name(gpu), gpu.memory_budget_bytes, gpu.uses_system_ram) == (
        name,
        preset,
        budget_gib * GIB,
        shared,
    )


def test_the_largest_discrete_card_wins_unless_the_user_says_otherwise(machine):
    machine(sysfs.IGPU, sysfs.RX_9070, sysfs.XTX)
    assert chosen().name == "Radeon RX 7900 XTX"
    assert {chosen(wanted).name for wanted in ("1", "0000:04:00.0", "04:00.0", "9070", "gfx1201")} == {"Radeon RX 9070"}
    assert chosen("0").integrated and chosen("none") is None
    for wanted, words in (("radeon", "several cards"), ("9", "no card")):
        with pytest.raises(RedkilnError, match=words):
            chosen(wanted)


def test_a_card_that_a_container_was_not_given_is_neither_listed_nor_counted(machine, tmp_path, monkeypatch):
    machine(sysfs.XTX, sysfs.RX_9070)
    write_files(tmp_path / "dri", {"renderD129": ""})
    monkeypatch.setattr(amdgpu, "is_replay", lambda: False)
    monkeypatch.setattr(amdgpu, "_DEVICE_FILES", tmp_path / "dri")
    assert [(gpu.name, gpu.rocm_index) for gpu in amdgpu.detect()] == [("Radeon RX 9070", 0)]


def test_no_gpu_and_another_vendors(machine, tmp_path):
    machine()
    write_files(tmp_path / "sys/class/drm/card0/device", {"uevent": "PCI_ID=8086:46A6"})
    assert detect_gpus() == [] and Sensors(None).read().card == GpuReading()


def test_unreadable_files_are_missing_values_not_zeros(machine, tmp_path):
    [device] = machine(sysfs.XTX)
    for file in (
        device / "gpu_busy_percent",
        device / "mem_info_vram_total",
        tmp_path / "sys/class/kfd/kfd/topology/nodes/1/properties",
    ):
        file.unlink(), file.mkdir()  # reading fails, even for root
    (device / "hwmon/hwmon7/temp1_input").write_bytes(b"\xff\0garbage")
    gpu, reading = chosen(), Sensors(chosen()).read().card
    assert (gpu.name, gpu.gfx, gpu.vram_bytes) == ("Radeon RX 7900 XTX", "gfx1100", 24 * GIB)
    assert (reading.load_percent, reading.temperature_celsius, reading.memory_mhz, reading.power_watts) == (
        None,
        None,
        None,
        250,
    )


def test_a_sleeping_card_is_not_touched(machine, monkeypatch):
    [device] = machine(sysfs.XTX)
    write_files(device, {"power/runtime_status": "suspended"})
    sensors, opened, read_bytes = Sensors(chosen()), [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: opened.append(path.name) or read_bytes(path))
    assert sensors.read().card == GpuReading(asleep=True)
    assert opened == ["runtime_status"]


def test_a_process_counts_each_client_once_and_only_this_card(tmp_path):
    client = "drm-pdev:\t0000:03:00.0\ndrm-client-id:\t5\ndrm-memory-vram:\t2048 KiB\ndrm-memory-gtt:\t4 KiB"
    newer = "drm-pdev:\t0000:03:00.0\ndrm-client-id:\t6\ndrm-resident-vram:\t3 MiB\ndrm-resident-gtt:\t100"
    write_files(
        tmp_path / "fdinfo", {"0": "pos:\t0", "4": client, "5": client, "6": newer, "7": client.replace("03:", "04:")}
    )
    assert amdgpu.process_memory(tmp_path, "0000:03:00.0") == {"vram": 5 * 2**20, "gtt": 4196}


@pytest.mark.parametrize(
    ("card", "override", "kept"),
    [(sysfs.XTX, "10.3.0", False), (sysfs.XTX, "11.0.0", True), (sysfs.IGPU, "10.3.0", True)],
)
def test_the_worker_gets_one_mask_whatever_it_inherits(machine, card, override, kept):
    machine(sysfs.RX_9070, card)
    inherited = dict.fromkeys(
        ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES"), "0"
    )
    variables = worker_environment({**inherited, "HSA_OVERRIDE_GFX_VERSION": override, "HOME": "/h"}, chosen("1"), "1")
    assert {name: value for name, value in variables.items() if "VISIBLE" in name} == {"ROCR_VISIBLE_DEVICES": "1"}
    assert ("HSA_OVERRIDE_GFX_VERSION" in variables, variables["HOME"]) == (kept, "/h")
