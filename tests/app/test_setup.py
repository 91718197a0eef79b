import os
import site
import socket
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from redkiln.app.setup import install
from redkiln.app.setup.install import Installer, RuntimeOutcome
from redkiln.app.setup.plan import card_named, plan_setup
from redkiln.engine.errors import Stopped
from redkiln.engine.events import Loaded
from redkiln.engine.runtimes.installed import installed_runtimes
from redkiln.engine.settings import Settings
from redkiln.engine.worker.client import Worker
from redkiln.presets.runtimes import Step, recipes
from support import sysfs
from support.commands import assert_clear_error, redkiln, redkiln_json
from support.wheels import write_wheel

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
    needs = (str(next((tmp_path / "links").iterdir())),)
    monkeypatch.setattr(install, "recipes", lambda: msgspec.structs.replace(recipes(), worker_packages=needs))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")

    def run(index=(tmp_path / "index").as_uri()):  # noqa: B008
        [planned] = plan_setup(None, only=("vulkan",)).runtimes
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
