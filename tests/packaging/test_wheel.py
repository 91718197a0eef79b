"""The wheel, built from a checkout that an earlier build has littered, and run from environments of its own."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from uv import find_uv_bin

from redkiln.engine.runtimes.installed import RuntimeRecord, python_in, write_runtime_record
from redkiln.presets.runtimes import recipes

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PACKAGES = ("app", "engine", "kernels", "presets")
DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
OPEN_THE_APP = """
import asyncio, importlib, pkgutil
import redkiln.app
from redkiln.app.tui.app import RedkilnApp

for module in pkgutil.walk_packages(redkiln.app.__path__, "redkiln.app."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)

async def paint():
    async with RedkilnApp(None, {"gpu": "none"}, None).run_test() as pilot:
        while "SmolLM2" not in pilot.app.export_screenshot():  # the catalogue's offer for an empty library
            await pilot.pause(0.05)

asyncio.run(asyncio.wait_for(paint(), 120))
print(redkiln.app.__file__)
"""


def run(*command, cwd):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables["HF_HUB_OFFLINE"] = "1"
    done = subprocess.run(command, cwd=cwd, env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def files_in(folder, *tops):
    paths = (path for top in tops for path in (folder / top).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix() for path in paths if "__pycache__" not in path.parts}


def build_wheel(checkout):
    stale = checkout / "build/lib/redkiln/app/deleted_since.py"
    stale.parent.mkdir(parents=True)
    stale.touch()
    run(
        find_uv_bin(), "build", "--wheel", "--no-build-isolation", "--offline", "--python", sys.executable, cwd=checkout
    )
    [wheel] = (checkout / "dist").glob("*.whl")
    return wheel


def needed_by(requirements):
    """The distributions that an installer would bring, as they are installed here."""
    found, waiting = {}, list(map(Requirement, requirements))
    while waiting:
        wanted = waiting.pop()
        distribution = metadata.distribution(wanted.name)
        assert wanted.specifier.contains(distribution.version, prereleases=True), wanted
        if (key := (distribution.name, *wanted.extras)) not in found:
            found[key] = distribution
            for need in map(Requirement, distribution.requires or ()):
                is_needed = not need.marker or any(need.marker.evaluate({"extra": one}) for one in ("", *wanted.extras))
                waiting += [need] if is_needed else []
    return found.values()


def environment_with(folder, requirements):
    """With these and nothing else, so that an import which nobody declared fails. Linked: no index is needed."""
    venv.create(folder, symlinks=os.name != "nt")
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for distribution in needed_by(requirements):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            source = Path(distribution.locate_file(top))
            if not (site / top).exists():
                copy = os.symlink if os.name != "nt" else shutil.copytree if source.is_dir() else shutil.copy
                copy(source, site / top)
    return site


def test_the_wheel_holds_the_source_and_nothing_else_and_runs_anywhere(tmp_path, home, tiny_model):
    checkout, elsewhere = tmp_path / "checkout", tmp_path / "my programs é"
    for folder in (*PACKAGES, "packaging"):
        shutil.copytree(ROOT / folder, checkout / folder, ignore=shutil.ignore_patterns("__pycache__", ".*", "*~"))
    for name in ("pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    wheel = Path(shutil.move(build_wheel(checkout), tmp_path))
    with zipfile.ZipFile(wheel) as archive:
        held = {name: archive.read(name) for name in archive.namelist() if ".dist-info/" not in name}
    source = {f"redkiln/{name}": (checkout / name).read_bytes() for name in files_in(checkout, *PACKAGES)}
    assert sorted(held) == sorted(source) and held == source
    shutil.rmtree(checkout)

    site = environment_with(elsewhere, DEPENDENCIES)
    before, python = set(site.iterdir()), python_in(elsewhere)
    run(find_uv_bin(), "pip", "install", "--no-deps", "--no-cache", "--python", python, wheel, cwd=tmp_path)
    assert sorted(path.name.partition("-")[0] for path in set(site.iterdir()) - before) == ["redkiln", "redkiln"]
    assert Path(run(python, "-X", "utf8", "-c", OPEN_THE_APP, cwd=tmp_path).strip()).is_relative_to(site)

    # As `setup` makes one: with a worker's packages, and without redkiln.
    environment_with(home / "runtimes/vulkan/env-1", [*recipes().worker_packages, "llama-cpp-python"])
    write_runtime_record("vulkan", RuntimeRecord(folder="env-1", packages=()))
    ask = python.with_name("redkiln"), "ask", tiny_model, "Hello", "--max-tokens", "2", "--json", "--set", "gpu=none"
    reply = json.loads(run(*ask, "--set", "runtime=vulkan", cwd=tmp_path))
    assert reply["settings"]["runtime"] == "vulkan" and reply["prompt_tokens"] > 0


@pytest.mark.parametrize("package", recipes().worker_packages)
def test_a_worker_gets_the_same_versions_as_the_app(package):
    llamacpp_needs = {Requirement(need).name for need in metadata.requires("llama-cpp-python")}
    assert package in DEPENDENCIES or package in llamacpp_needs - {Requirement(one).name for one in DEPENDENCIES}


def test_every_runtime_has_the_llamacpp_that_the_app_has():
    packages = {package for recipe in recipes().runtimes for step in recipe.steps for package in step.packages}
    [pinned] = (package for package in packages if package.startswith("llama-cpp-python"))
    assert pinned in DEPENDENCIES
