import ctypes
import os
import site
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import psutil
import pytest

from redkiln.app.session.pausing import is_anyone
from redkiln.app.setup import install
from redkiln.app.setup.doctor import diagnose
from redkiln.app.setup.install import Installer, RuntimeOutcome
from redkiln.app.setup.plan import card_named, plan_setup
from redkiln.engine.api.events import Loaded
from redkiln.engine.backends.llamacpp import layout
from redkiln.engine.common.errors import RedkilnError, Stopped
from redkiln.engine.runtimes import routes
from redkiln.engine.runtimes.installed import Runtime, installed_runtimes, read_runtime_record, write_runtime_record
from redkiln.engine.runtimes.routes import start_worker
from redkiln.engine.settings import Settings
from redkiln.engine.worker.client import Worker
from redkiln.presets.runtimes import Step, recipes
from support import sysfs
from support.commands import assert_clear_error, redkiln, redkiln_json
from support.wheels import write_wheel

pytestmark = pytest.mark.slow

CARDS = {"RX 7900 XTX": "gfx1100", "8060S": "gfx1151", "RX 9070 XT": "gfx1201", "RX 9070": "gfx1201"}
CARDS |= {"RX 9060 XT": "gfx1200", "R9700": "gfx1201"}


@pytest.mark.parametrize("system", ["linux", "windows"])
@pytest.mark.parametrize("card", CARDS)
def test_the_plan_for_each_named_card(card, system):
    vulkan, rocm, hip = plan_setup(card_named(card), system).runtimes
    assert vulkan.steps[0].index.endswith("/whl/vulkan") and vulkan.packages == hip.packages == (
        "llama-cpp-python==0.3.38",
    )
    assert hip.steps[0].index.endswith({"linux": "/rocm72", "windows": "/hip-radeon"}[system])
    assert (rocm.packages[0], rocm.python) == (f"torch[device-{CARDS[card]}]==2.13.0+rocm10.0.0", "3.12")
    assert all({"LLAVA_BUILD=ON", "GGML_RPC=ON"} <= set(one.steps[0].cmake) for one in (vulkan, hip))
    triton = rocm.steps[1]
    assert (triton.packages[0].startswith("triton-windows"), triton.index is None) == (system == "windows",) * 2


@pytest.mark.parametrize(
    ("card", "runtimes", "why"), [("RX 6900 XT", ["vulkan", "hip"], "RDNA2"), ("780M", ["vulkan", "rocm"], "gfx1103")]
)
def test_what_a_card_cannot_use_is_left_out_with_the_reason(card, runtimes, why):
    plan = plan_setup(card_named(card), "linux")
    assert [runtime.id for runtime in plan.runtimes] == runtimes and why in "".join(plan.left_out.values())


def test_a_dry_run_prints_sizes_and_installs_nothing_and_a_script_must_say_yes(machine, home):
    machine(sysfs.IGPU, sysfs.XTX)
    done = redkiln("setup", "--dry-run")
    assert "Radeon RX 7900 XTX (gfx1100)" in done.stdout and "1. llama.cpp Vulkan: about 100 MiB" in done.stdout
    assert redkiln_json("setup", "--dry-run", "--card", "8060s", "--system", "windows")["gfx"] == "gfx1151"
    assert "--yes" in redkiln("setup").stderr and not home.exists()
    assert_clear_error(redkiln("setup", "--dry-run", "--card", "7900 XXT"), "Did you mean")


@pytest.fixture
def install_from(tmp_path, monkeypatch):
    """The real installer and uv, on an index in a folder. Its llama.cpp is the app's own, for the CPU."""
    borrowed = {"borrowed.pth": os.linesep.join(site.getsitepackages())}
    wheel = write_wheel(tmp_path / "index/llama-cpp-python", "llama_cpp_python", "0.3.38", borrowed)
    (tmp_path / "index/llama-cpp-python/index.html").write_text(f'<a href="{wheel}">{wheel}</a>')
    write_wheel(tmp_path / "links", "needs", "1", {})

    def with_newest_needs():
        return msgspec.structs.replace(recipes(), worker_packages=(str(max((tmp_path / "links").iterdir())),))

    monkeypatch.setattr(install, "recipes", with_newest_needs)
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")

    def run(index=(tmp_path / "index").as_uri(), update=False):  # noqa: B008
        [planned] = plan_setup(None, only=("vulkan",), update=update).runtimes
        planned = msgspec.structs.replace(planned, steps=(Step(planned.packages, index, cmake=("X=1",)),))
        return [event for event in Installer(None, {}).install([planned]) if isinstance(event, RuntimeOutcome)][-1]

    return run


def test_a_runtime_counts_only_once_verified_and_a_failure_keeps_the_working_one(install_from, home, no_network):
    def environments():
        return sorted(path.name for path in (home / "runtimes/vulkan").glob("env-*"))

    assert install_from().cause == "It does not see the GPU."
    assert environments() == [] and "vulkan" not in [runtime.id for runtime in installed_runtimes()]
    with pytest.MonkeyPatch.context() as gpu:
        gpu.setattr(Worker, "run", lambda *_: iter([Loaded("llamacpp", "a GPU", "", Settings())]))
        assert install_from().device == install_from().device == "a GPU"
    working = installed_runtimes()[0]
    assert environments() == [working.version] and plan_setup(card_named("8060S")).runtimes[0].installed

    unreachable = install_from(os.environ["HF_ENDPOINT"])
    assert "out of reach" in unreachable.cause and "--only vulkan --from-source" in unreachable.fix
    assert install_from().device is None
    assert installed_runtimes()[0] == working and environments() == [working.version]


def test_a_server_pauses_while_a_runtime_is_checked_on_the_gpu(install_from, monkeypatch):
    seen = []

    def pause():
        seen.append(("waited", is_anyone("measuring")))
        yield from ()

    monkeypatch.setattr(install, "servers_pause", pause)
    monkeypatch.setattr(Installer, "_fill", lambda *_: iter(()))
    monkeypatch.setattr(Installer, "_verify", lambda *_: seen.append(("checked", is_anyone("measuring"))) or "a GPU")
    assert install_from().device == "a GPU"
    assert seen == [("waited", True), ("checked", True)] and not is_anyone("measuring")


@pytest.fixture
def working(install_from, monkeypatch):
    """An installed runtime. Those that have a file named `broken` fail on the GPU."""

    def verify(worker, *_):
        if (Path(worker._process.args[0]).parents[1] / "broken").exists():
            raise RedkilnError("Its results differ.")
        yield Loaded("llamacpp", "a GPU", "", Settings())

    monkeypatch.setattr(Worker, "run", verify)
    assert install_from().device
    return installed_runtimes()[0]


def folder_of(runtime):
    return Path(runtime.python).parents[1]


def environments_of(runtime):
    return {path.name for path in folder_of(runtime).parent.glob("env-*")}


def test_an_update_switches_only_to_what_is_newer_and_works(working, install_from, tmp_path):
    assert install_from(update=True).describe() == "llama.cpp Vulkan is up to date, and works on a GPU."
    assert installed_runtimes()[0] == working and environments_of(working) == {working.version}

    write_wheel(tmp_path / "links", "needs", "2", {"needs-2.data/data/broken": ""})
    assert "stays as it was, because the new one failed. Its results differ." in install_from(update=True).describe()
    assert installed_runtimes()[0] == working and environments_of(working) == {working.version}

    write_wheel(tmp_path / "links", "needs", "3", {})
    with start_worker(working, None, None):  # a chat that is open
        assert not install_from(update=True).kept
        newer = installed_runtimes()[0]
        assert newer != working and environments_of(working) == {working.version, newer.version}

    (folder_of(newer) / "broken").touch()
    assert install_from(update=True).device
    repaired = installed_runtimes()[0]
    assert repaired != newer and environments_of(working) == {repaired.version}


KILLED_UPDATE = """
import sys
from msgspec.structs import replace
from redkiln.app.setup.install import Installer
from redkiln.app.setup.plan import plan_setup

[planned] = plan_setup(None, update=True).runtimes
list(Installer(None, {}).install([replace(planned, steps=(replace(planned.steps[0], index=sys.argv[1]),))]))
"""


def test_a_killed_update_leaves_the_old_runtime_and_the_next_clears_up(working, install_from):
    with socket.create_server(("127.0.0.1", 0)) as silent_index:
        silent_index.settimeout(60)
        index = f"http://127.0.0.1:{silent_index.getsockname()[1]}"
        with psutil.Popen([sys.executable, "-P", "-c", KILLED_UPDATE, index]) as update, silent_index.accept()[0]:
            for process in (update, *update.children()):
                process.kill()
    assert installed_runtimes()[0] == working and len(environments_of(working)) == 2
    assert subprocess.call([working.python, "-c", "import llama_cpp"]) == 0
    assert "llama-cpp-python==0.3.38 is not published" in install_from(empty_index(working), update=True).cause
    assert environments_of(working) == {working.version}


def empty_index(runtime):
    page = folder_of(runtime).parents[2] / "empty/llama-cpp-python/index.html"
    page.parent.mkdir(parents=True)
    page.touch()
    return page.parents[1].as_uri()


def test_the_doctor_and_the_plan_know_what_an_upgrade_left_behind(working, install_from):
    def findings():
        return {finding.id for finding in diagnose(Settings(gpu="none")).findings} - {"no-gpu"}

    record = read_runtime_record("vulkan")
    assert findings() == set()
    for older in ({"packages": ("llama-cpp-python==0.3.30",)}, {"base": ("python", "msgspec")}):
        write_runtime_record("vulkan", msgspec.structs.replace(record, from_source=True, **older))
        planned = plan_setup(card_named("8060S")).pending[0]
        assert planned.summary().startswith("out of date") and planned.from_source
        assert findings() == {"outdated-runtime"} and installed_runtimes()[0] == working

    settings = folder_of(working) / "pyvenv.cfg"
    settings.write_text(settings.read_text().replace("home = ", "home = /removed"))
    assert findings() == {"damaged-runtime"} and working not in installed_runtimes()
    assert install_from(update=True).device and findings() == set()


def test_a_newer_redkilns_runtime_is_left_untouched(install_from, home):
    (home / "runtimes/vulkan/env-theirs").mkdir(parents=True)
    (record := home / "runtimes/vulkan/runtime.json").write_text(text := '{"format_version": 2, "at": "env-theirs"}')
    assert "format version 2" in install_from().cause
    assert record.read_text() == text and [path.name for path in record.parent.glob("env-*")] == ["env-theirs"]


def test_an_update_leaves_out_what_is_not_installed():
    plan = plan_setup(card_named("8060S"), update=True)
    assert not plan.runtimes and set(plan.left_out.values()) == {"it is not installed"}


def test_triton_gets_a_python_with_headers(monkeypatch, home):
    commands = []
    monkeypatch.setattr(install.Uv, "run", lambda _, arguments, *__: commands.append(arguments))
    monkeypatch.setattr(Installer, "_verify", lambda *_: "a GPU")
    planned = msgspec.structs.replace(plan_setup(card_named("8060S"), only=("rocm",)).runtimes[0], disk_bytes=0)
    for has_headers in (True, False):
        monkeypatch.setattr(install, "has_python_headers", lambda _, answer=has_headers: answer)
        list(Installer(None, {}).install([planned]))
        assert any("--managed-python" in command for command in commands) != has_headers


@pytest.mark.skipif(sys.platform != "linux", reason="the loader's path is Linux's")
def test_a_runtimes_worker_finds_its_own_programs_and_rocm(monkeypatch):
    monkeypatch.setattr(routes, "Worker", lambda _command, variables: variables)
    for name, value in {"PYTHONHOME": "/app", "LD_LIBRARY_PATH": "/mine", "ROCM_PATH": "/rocm", "PATH": "/bin"}.items():
        monkeypatch.setenv(name, value)
    hip, rocm = (
        start_worker(Runtime(id, "", "llamacpp", "/e/bin/python", id, ""), None, None) for id in ("hip", "rocm")
    )
    assert (hip["LD_LIBRARY_PATH"], rocm["LD_LIBRARY_PATH"]) == ("/mine:/rocm/lib", "/mine")
    assert rocm["PATH"] == "/e/bin:/bin" and "PYTHONHOME" not in rocm


@pytest.mark.parametrize("dropped", ["n_seq_max", "yarn_ext_factor", "moe_cache_size", "cb_eval"])
def test_a_binding_whose_struct_differs_from_the_librarys_is_refused(monkeypatch, dropped):
    layout.check_layout()
    true = layout.llama.llama_context_default_params()

    class Shifted(ctypes.Structure):
        _fields_ = tuple(field for field in true._fields_ if field[0] != dropped)

    monkeypatch.setattr(layout.llama, "llama_context_default_params", lambda: Shifted.from_buffer_copy(true))
    with pytest.raises(RedkilnError, match="not laid out"):
        layout.check_layout()


def test_a_cancel_ends_uv_at_once_and_leaves_no_environment(home):
    with socket.create_server(("127.0.0.1", 0)) as silent_index:
        [planned] = plan_setup(None, only=("vulkan",)).runtimes
        step = Step(planned.packages, f"http://127.0.0.1:{silent_index.getsockname()[1]}")
        installer = Installer(None, {})
        with ThreadPoolExecutor() as pool:
            running = pool.submit(list, installer.install([msgspec.structs.replace(planned, steps=(step,))]))
            silent_index.settimeout(30)
            with silent_index.accept()[0]:
                installer.cancel()
                assert isinstance(running.exception(timeout=10), Stopped)
    assert not list(home.glob("runtimes/vulkan/env-*"))
