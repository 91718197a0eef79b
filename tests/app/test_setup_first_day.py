"""`redkiln setup` with the real uv and our recipes, against indexes on loopback. The check on the GPU is left out."""

import os
import shutil
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from redkiln.app.cli import main
from redkiln.app.setup import install, plan
from redkiln.app.setup.install import Installer
from redkiln.engine.hardware import prerequisites
from redkiln.engine.runtimes.installed import APP, installed_runtimes
from redkiln.presets.runtimes import recipes
from support import sysfs
from support.wheels import write_wheel

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in tools are shell scripts")
WHEELS = {f"{index}/llama-cpp-python": "0.3.38" for index in ("vulkan", "rocm72", "cpu")}
WHEELS |= {"whl-next/torch": "2.13.0+rocm10.0.0", "default/needs": "1"}
WHEELS["whl-next/triton"] = plan.plan_setup(plan.card_named("8060S"), "linux").runtimes[1].packages[1].split("==")[1]


@pytest.fixture
def pc(machine, tmp_path, monkeypatch):
    """A 7900 XTX with Mesa, and no compiler or ROCm."""
    machine(sysfs.XTX)
    root, requests = tmp_path / "index", []
    for place, version in WHEELS.items():
        write_wheel(root / place, place.partition("/")[2].replace("-", "_"), version, {})

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    def add_programs(*names):
        sysfs.write_files(tmp_path / "bin", dict.fromkeys(names, "#!/bin/sh"))
        for name in names:
            (tmp_path / "bin" / name).chmod(0o755)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=root)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"

        def moved(step):
            return replace(step, index=step.index and f"{address}/{step.index.rstrip('/').rpartition('/')[2]}")

        runtimes = [
            replace(one, python=None, disk_mib=1, steps=tuple(map(moved, one.steps))) for one in recipes().runtimes
        ]
        local = replace(recipes(), worker_packages=("needs",), runtimes=tuple(runtimes))
        for module in (plan, install):
            monkeypatch.setattr(module, "recipes", lambda: local)
        for name in list(os.environ):
            if name.startswith("UV_") or name.lower().endswith("_proxy") or name in ("CC", "CXX", "LD_LIBRARY_PATH"):
                monkeypatch.delenv(name)
        for name, folder in {"PATH": "bin", "ROCM_PATH": "rocm", "UV_CACHE_DIR": "cache", "VULKAN_SDK": "sdk"}.items():
            monkeypatch.setenv(name, str(tmp_path / folder))
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"{address}/default")
        monkeypatch.setattr(prerequisites, "_LOADER_CACHE", tmp_path / "ld.so.cache")
        monkeypatch.setattr(prerequisites, "_SYSTEM_LIBRARIES", ())
        monkeypatch.setattr(install, "has_python_headers", lambda _: True)
        monkeypatch.setattr(Installer, "_verify", lambda *_: "the card")
        yield SimpleNamespace(
            requests=requests,
            add_programs=add_programs,
            unpublish=lambda place: shutil.rmtree(root / place),
            add_rocm=lambda *names: sysfs.write_files(tmp_path / "rocm/lib", dict.fromkeys(names, "")),
        )
        server.shutdown()


def setup(*arguments, **options):
    return CliRunner().invoke(main, ["setup", *arguments], catch_exceptions=False, **options)


def installed():
    return [runtime.id for runtime in installed_runtimes() if runtime.id != APP]


def test_the_first_setup_on_a_pc_with_only_mesa_succeeds_and_a_later_one_adds_the_rest(pc):
    done = setup("--yes")
    assert (done.exit_code, installed()) == (0, ["vulkan"]), done.output
    assert "build-essential" in done.output and "ROCM_PATH" in done.output
    assert {path.split("/")[1] for path in pc.requests} == {"vulkan", "default"}
    pc.add_programs("gcc")
    pc.add_rocm("libamdhip64.so.7", "libhipblas.so.3", "librocblas.so.5")
    assert (setup("--yes").exit_code, installed()) == (0, ["vulkan", "rocm", "hip"])


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        (["--only", "rocm"], "apt install build-essential"),
        (["--only", "hip"], "Install ROCm 7"),
        (["--only", "vulkan", "--from-source"], "apt install glslc"),
    ],
)
def test_what_this_pc_lacks_ends_setup_before_any_download(pc, arguments, fix):
    pc.add_rocm("libamdhip64.so.6", "libhipblas.so.2", "librocblas.so.4")
    done = setup("--yes", *arguments)
    assert (done.exit_code, pc.requests) == (1, []) and fix in done.output


def test_a_runtime_can_be_installed_anyway(pc):
    assert (setup("--yes", "--only", "hip", "--anyway").exit_code, installed()) == (0, ["hip"])


def test_a_missing_wheel_ends_its_runtime_before_the_large_download_and_leaves_the_others(pc):
    pc.add_programs("gcc")
    pc.unpublish("cpu/llama-cpp-python")
    done = setup("--yes")
    assert (done.exit_code, installed()) == (1, ["vulkan"])
    for words in ("0.3.38 is not published", "needs a C++ compiler", "`redkiln setup --only rocm --from-source`"):
        assert words in done.output
    assert not [path for path in pc.requests if "torch" in path]


def test_with_the_tools_at_hand_a_missing_wheel_is_built_if_the_user_agrees(pc, monkeypatch):
    pc.add_programs("g++", "glslc")
    pc.unpublish("vulkan/llama-cpp-python")
    monkeypatch.setattr("redkiln.app.cli.machine.sys", SimpleNamespace(stdin=SimpleNamespace(isatty=lambda: True)))
    done = setup("--only", "vulkan", input="y\ny\n")
    assert "Build llama.cpp Vulkan on this PC now?" in done.output
    assert "/default/llama-cpp-python/" in pc.requests  # where its source is


def test_on_windows_triton_needs_the_build_tools(pc, tmp_path, monkeypatch):
    sysfs.write_files(tmp_path / "Windows/System32", dict.fromkeys(("vulkan-1.dll", "msvcp140.dll"), ""))
    monkeypatch.setenv("SYSTEMROOT", str(tmp_path / "Windows"))
    monkeypatch.setenv("PROGRAMFILES(X86)", str(tmp_path / "bin"))
    monkeypatch.setattr(prerequisites, "_on_linux", prerequisites._on_windows)
    everything = plan.plan_setup(plan.card_named("8060S"), "windows")
    assert (
        "winget install Microsoft.VisualStudio"
        in plan.without_unworkable(everything).fixes["torch and Triton for ROCm"]
    )
    sysfs.write_files(
        tmp_path / "bin", {(finder := "Microsoft Visual Studio/Installer/vswhere.exe"): "#!/bin/sh\necho 1"}
    )
    (tmp_path / "bin" / finder).chmod(0o755)
    assert plan.without_unworkable(everything) == everything


def test_each_prerequisite_of_a_recipe_is_looked_for_and_has_a_fix():
    looked_for = {"linux": prerequisites._on_linux(), "windows": prerequisites._on_windows()}
    for recipe in recipes().runtimes:
        for system, names in looked_for.items():
            required = {*recipe.prerequisites(system, False), *recipe.prerequisites(system, True)}
            assert required <= {*names, "glslc"} & recipes().prerequisites.keys()
