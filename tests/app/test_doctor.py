import getpass
import socket

import msgspec
import pytest

from redkiln.app.setup.doctor import diagnose
from redkiln.engine.hardware.detection import detect_gpus
from redkiln.engine.hardware.facts import Facts
from redkiln.engine.hardware.health import examine
from redkiln.engine.hardware.sensors import Sensors
from redkiln.engine.memory.room import measure_room
from redkiln.engine.settings import Settings
from support import sysfs
from support.commands import assert_clear_error, redkiln, redkiln_json
from support.sysfs import GIB, write_files

pytestmark = pytest.mark.slow

HEALTHY = Facts(system="linux", kernel="6.19.1", ram_bytes=64 * GIB, torch_build="rocm", has_gpu_llamacpp=True)
HALO = sysfs.HALO_SMALL_CARVE_OUT


@pytest.mark.parametrize("card", [sysfs.XTX, HALO, sysfs.HALO_LARGE_CARVE_OUT])
def test_a_healthy_machine_has_no_findings(machine, card):
    write_files(machine(card)[0], {"mem_info_vis_vram_total": 2**28})  # llama.cpp does without Resizable BAR
    assert examine(detect_gpus()[0], HEALTHY, {}) == []


@pytest.mark.parametrize(
    ("card", "facts", "files", "finding", "words"),
    [
        (sysfs.XTX, {"denied_devices": ("/dev/kfd",)}, {}, "render-group", "usermod"),
        (sysfs.XTX, {"torch_build": "cpu"}, {}, "wrong-torch", "CPU build"),
        (sysfs.XTX, {"torch_build": "cuda"}, {}, "wrong-torch", "CUDA build"),
        (sysfs.XTX, {"torch_build": None}, {}, "no-torch", "redkiln setup"),
        (sysfs.XTX, {"has_gpu_llamacpp": False}, {}, "no-gpu-llamacpp", "redkiln setup"),
        (sysfs.XTX, {"gfx_override": "10.3.0"}, {}, "stale-override", "gfx1100"),
        (sysfs.XTX, {"has_c_compiler": False}, {}, "no-c-compiler", "gcc"),
        (sysfs.XTX, {"other_vram_bytes": 9 * GIB}, {}, "vram-held", "ollama 8.0 GiB"),
        (sysfs.XTX, {"has_c_compiler": False, "system": "win32"}, {}, "no-c-compiler", "Build Tools"),
        (sysfs.RX_6800, {"torch_build": None}, {}, "triton-unsupported", "RDNA2"),
        (HALO, {"ram_bytes": 124 * GIB}, {}, "small-gtt", "ttm.pages_limit=24379392"),
        (HALO, {"kernel": "6.18.3"}, {}, "old-kernel", "6.18.4"),
        (HALO, {}, {"fw_version/mes_fw_version": "0x00000083"}, "bad-firmware", "linux-firmware"),
    ],
)
def test_each_fault_gets_its_finding_and_no_other(machine, card, facts, files, finding, words):
    write_files(machine(card)[0], files)
    [found] = examine(detect_gpus()[0], msgspec.structs.replace(HEALTHY, **facts), {"ollama": 8 * GIB})
    assert found.id == finding and words in found.message + found.fix


def test_a_damaged_runtime_record_is_a_finding_not_a_failure(home):
    write_files(home, {"runtimes/vulkan/runtime.json": ""})
    assert "damaged-runtime" in [finding.id for finding in diagnose(Settings()).findings]


def test_no_gpu(machine):
    machine()
    assert [finding.id for finding in diagnose(Settings()).findings] == ["no-gpu"]


def test_wsl_is_named_as_the_reason_for_no_gpu(machine, monkeypatch):
    machine()
    monkeypatch.setattr("platform.release", lambda: "6.6.87.2-microsoft-standard-WSL2")
    monkeypatch.setattr("sys.platform", "linux")
    [finding] = diagnose(Settings()).findings
    assert finding.id == "wsl" and "on Windows itself" in finding.fix


def test_each_mask_that_the_worker_drops_is_named(machine, monkeypatch):
    machine(sysfs.XTX)
    for name in ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, "0")  # the first is what the worker would get anyway
    named = [one.message.split()[0] for one in diagnose(Settings()).findings if one.id == "dropped-mask"]
    assert [name for name in named if "CUDA" not in name] == ["HIP_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES"]


def test_a_figure_that_differs_among_the_cards_that_it_may_be_is_not_shown(machine, tmp_path):
    [device] = machine(sysfs.XTX)
    for file in (device / "revision", device / "mem_info_vram_total", *tmp_path.glob("sys/**/nodes/1/properties")):
        file.unlink()
    write_files(device, {"mem_info_vram_used": 5 * GIB})
    diagnosis, [gpu] = diagnose(Settings()), detect_gpus()
    shown = " ".join([diagnosis.gpus[0].describe(), *(one.message for one in diagnosis.findings)])
    assert "16.0 GiB" not in shown and "memory size unknown" in shown and "5.0 GiB of the GPU's memory" in shown
    assert (gpu.vram_bytes, gpu.gb_per_s, gpu.compute_units) == (None, None, None)
    room = measure_room(Sensors(gpu).read(), Settings(), on_gpu=True)
    assert room.describe(room.gpu) == "at least 10.5 GiB"


def test_a_report_replaces_no_file(tmp_path):
    (notes := tmp_path / "notes").write_text("mine")
    assert_clear_error(redkiln("doctor", "--report", notes), "not a folder")
    assert notes.read_text() == "mine"


def test_a_report_holds_nothing_private_and_replays_elsewhere(machine, tmp_path, monkeypatch):
    machine(sysfs.IGPU, sysfs.XTX)
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "GPU-telltale")
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "10.3.0")
    monkeypatch.setenv("HF_TOKEN", "telltale-token")
    live = redkiln_json("doctor", "--report", report := tmp_path / "report")
    assert [(gpu["gfx"], gpu["preset"], gpu["selected"]) for gpu in live["gpus"]] == [
        ("gfx1036", "rdna2", False),
        ("gfx1100", "rx7900xtx", True),
    ]
    assert {"stale-override", "dropped-mask", "wrong-torch"} <= {finding["id"] for finding in live["findings"]}
    text = "".join(file.read_text() for file in report.rglob("*") if file.is_file())
    assert not [
        secret
        for secret in ("telltale", "777000777", str(tmp_path), getpass.getuser(), f'"{socket.gethostname()}"')
        if secret in text
    ]
    monkeypatch.delenv("HSA_OVERRIDE_GFX_VERSION")
    monkeypatch.setenv("REDKILN_SYSFS", str(report))
    assert redkiln_json("doctor") == live
    assert_clear_error(redkiln("doctor", "--report", report), "not empty")


def test_kernels_check_and_bench_run_where_the_kernels_do(real_kernels):
    result = redkiln_json("kernels", "check", "synthetic:tiny-qwen2:Q8_0")
    assert len(result["kernels"]) >= 12 and all(check["passed"] for check in result["kernels"])
    bench = redkiln_json("kernels", "bench", "synthetic:tiny-llama:Q8_0")
    gate_up = next(one for one in bench["kernels"] if one["kernel"].startswith("gate_up"))
    assert gate_up["bytes_read"] == 2 * 512 * 256 * 34 // 32
    assert gate_up["share_of_ceiling"] == pytest.approx(gate_up["gb_per_s"] / bench["read_ceiling_gb_per_s"])


def test_kernels_check_with_no_gpu_does_not_pass_on_the_twins(machine):
    machine()
    assert_clear_error(redkiln("kernels", "check"), "no GPU")
