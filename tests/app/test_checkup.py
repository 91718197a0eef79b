import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from redkiln.app.setup.checkup import checks, run
from redkiln.app.setup.checkup.models import ON_CPU, largest_within
from redkiln.app.setup.checkup.report import to_markdown
from redkiln.app.setup.checkup.results import shareable
from redkiln.engine.api.events import Finished, Loaded
from redkiln.engine.api.kernel_reports import KernelCheck, SelfCheck
from redkiln.engine.common.errors import EngineFailure, RedkilnError
from redkiln.engine.common.paths import worker_log
from redkiln.engine.convert.shapes import MIX, SHAPES
from redkiln.engine.convert.synthetic import synthetic_header
from redkiln.engine.gguf.header import read_header
from redkiln.engine.memory.traffic import token_traffic
from redkiln.engine.runtimes.installed import Runtime
from redkiln.engine.settings import Settings
from redkiln.engine.worker.messages import Bandwidth, Load, Measure, MeasureBandwidth, RunKernels
from support import sysfs
from support.commands import COMMAND, assert_clear_error, redkiln, wait_until
from support.sysfs import GIB

pytestmark = pytest.mark.slow


def test_with_no_gpu_the_cpu_runtime_is_checked_and_one_file_is_left(machine, home, tmp_path, monkeypatch):
    machine()
    (folder := tmp_path / "here").mkdir()
    monkeypatch.chdir(folder)
    sysfs.write_files(home, {"cache/checkup/left-by-a-kill.gguf": ""})
    done = redkiln("checkup", "--json")
    result, [report] = json.loads(done.stdout), folder.iterdir()
    assert done.returncode == 0 and all(check["ok"] and check["name"] and check["detail"] for check in result["checks"])
    assert [timing["model"] for timing in result["timings"]] == list(ON_CPU)
    for timing in result["timings"]:
        assert timing["share_of_bandwidth"] == timing["decode_gb_per_s"] / result["bandwidth_gb_per_s"]["cpu"]
    assert "| llama.cpp CPU: verify | ok |" in report.read_text() and result["report"] == report.name
    assert not list(home.rglob("*.gguf*"))
    assert_clear_error(redkiln("checkup", "-o", report), "--force")


@pytest.mark.skipif(sys.platform == "win32", reason="a terminal's hang-up is a signal only elsewhere")
def test_a_closed_terminal_leaves_a_report_that_names_the_check_and_no_model(machine, home, tmp_path):
    machine()
    report = tmp_path / "report.md"
    with subprocess.Popen([*COMMAND, "checkup", "-o", report], stdout=subprocess.DEVNULL) as checkup:
        wait_until(lambda: list(home.rglob("*.gguf")), timeout=60)
        checkup.send_signal(signal.SIGHUP)
    assert "ended early, during the check" in report.read_text() and not list(home.rglob("*.gguf*"))


@pytest.fixture
def radeon(machine, monkeypatch):
    """Call it with what goes wrong, by runtime and job, to get the checkup of a PC with all three runtimes."""
    machine(sysfs.XTX)
    engines = {"vulkan": "llamacpp", "rocm": "triton", "hip": "llamacpp"}
    runtimes = [Runtime(name, name, engine, "", name, "") for name, engine in engines.items()]
    monkeypatch.setattr(run, "allowed_runtimes", lambda _: runtimes)
    monkeypatch.setattr(run, "ON_GPU", ON_CPU)

    def check(faults):
        class Scripted:
            def __init__(self, runtime, *_):
                self.id = runtime.id

            def __enter__(self):
                return self

            def __exit__(self, *_):
                pass

            def run(self, job, _stop):
                if fault := faults.get((self.id, type(job))):
                    yield fault()
                elif isinstance(job, MeasureBandwidth):
                    yield Bandwidth({"vulkan": 1.0, "rocm": 2.0, "hip": 1.5}[self.id])
                elif isinstance(job, RunKernels):
                    yield SelfCheck("", "rx7900xtx", 0.1, (KernelCheck("gemm", 0.01, True),), True)
                elif isinstance(job, Measure):
                    yield Finished("max_tokens", 0, 0, 0, 5000.0, 100.0, None)
                else:
                    assert not isinstance(job, Load) or read_header(Path(job.path))
                    yield Loaded("llamacpp", "the card", "", Settings(gpu_layers=3))

        monkeypatch.setattr(checks, "start_worker", Scripted)
        checkup = run.CheckupRun({})
        list(checkup.run())
        return checkup.result

    return check


def test_each_engine_is_timed_as_a_share_of_the_best_bandwidth(radeon):
    result = radeon({})
    assert not result.failed and len(result.timings) == 6 and result.bandwidth_gb_per_s == {"gpu": 2.0}
    read = token_traffic(synthetic_header(SHAPES["tiny-qwen3"], MIX)).weight_bytes
    assert result.timings[0].share_of_bandwidth == pytest.approx(100 * read / 2e9)
    assert sum("rocm: self-check" in check.name for check in result.checks) == 2


def test_it_goes_on_past_any_failure_and_tells_nothing_private(radeon, home):
    worker_log().parent.mkdir(parents=True)
    worker_log().write_text("loaded my-diary-model.gguf\n")

    def crash():
        with worker_log().open("a") as log:
            log.write(f'File "/mnt/acme-corp/venv/launch.py" ``` page fault in {home}/runtimes/hip/libhip.so\n')
        raise EngineFailure("The engine's process ended | Aborted.", f"Its log is {worker_log()}.")

    result = radeon(
        {
            ("vulkan", Load): lambda: Loaded("llamacpp", "CPU", "", Settings(gpu_layers=0)),
            ("rocm", RunKernels): lambda: SelfCheck("", "", 0.1, (KernelCheck("gemm", 0.5, False),), None),
            ("rocm", MeasureBandwidth): lambda: 1 / 0,
            ("hip", Measure): crash,
        }
    )
    text = to_markdown(result)
    assert len(result.failed) == 7 and [timing.runtime for timing in result.timings] == ["rocm", "rocm"]
    for words in ("not load wholly", "gemm differs", "ZeroDivisionError", r"ended \| Aborted", "````text", "libhip.so"):
        assert words in text
    assert not [secret for secret in ("diary", "acme", str(home), home.parent.name) if secret in text]


def test_a_radeon_that_no_runtime_can_use_is_a_failure(machine, monkeypatch):
    machine(sysfs.XTX)
    other_cards = Runtime("rocm", "rocm", "triton", "", "rocm", "", "gfx1201")
    monkeypatch.setattr(run, "allowed_runtimes", lambda _: [other_cards])
    list((checkup := run.CheckupRun({})).run())
    assert [check.name for check in checkup.result.failed] == ["rocm: verify", "Runtimes"]


@pytest.mark.parametrize(
    ("name", "gib", "title"),
    [
        ("qwen3-8b", 22, "qwen3-8b"),
        ("qwen3-8b", 3, "qwen3-8b (20 of 36 layers)"),
        ("qwen35-35b-a3b", 22, "qwen35-35b-a3b (64 of 256 experts)"),
        ("qwen35-35b-a3b", 5, "qwen35-35b-a3b (32 of 256 experts)"),
    ],
)
def test_a_model_is_cut_down_to_fit(name, gib, title):
    model = largest_within(name, {"the GPU": gib * GIB, "the disk": 50 * GIB})
    assert model.title == title and model.file_bytes <= gib * GIB


def test_a_full_disk_is_named():
    with pytest.raises(RedkilnError, match="the disk has room for 100 MiB"):
        largest_within("qwen3-8b", {"the GPU": 20 * GIB, "the disk": 100 * 2**20})


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        (r"no D:\Work\Acme\lib\ggml.dll here", "no …/ggml.dll here"),
        ("You may not open /dev/dri/renderD128.", "You may not open /dev/dri/renderD128."),
        ("https://me:secret@example.org/a/b at 9 tok/s", "https://example.org/a/b at 9 tok/s"),
    ],
)
def test_paths_lose_their_folders(text, shared):
    assert shareable(text) == shared
