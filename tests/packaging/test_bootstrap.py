"""The bootstrap script on a stand-in project, with no network and no compiler."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from support.wheels import write_wheel

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
# A build backend of a few lines, so that pip needs nothing from an index.
PYPROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
[project]
name = "redkiln"
version = "1"
dependencies = ["llama-cpp-python==0.3.38"]
"""
BACKEND = """
import shutil
def build_editable(folder, *_, **__):
    shutil.copy("{0}", folder)
    return "{0}"
"""
CLI = "import sys, llama_cpp; print(llama_cpp.KIND, sys.argv[1:], sys.stdin.read()); sys.exit(3)"


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "my clone é"
    (root / "packaging").mkdir(parents=True)
    (root / "wheels").mkdir()
    shutil.copy(ROOT / "packaging/bootstrap.py", root / "packaging")
    (root / "pyproject.toml").write_text(PYPROJECT)
    (root / "backend.py").write_text(BACKEND.format(write_wheel(root, "redkiln", "1", {"redkiln/app/cli.py": CLI})))
    return root


def bootstrap(root, *arguments):
    variables = os.environ | {
        "PATH": str(root / "nothing"),
        "REDKILN_LLAMA_WHEELS": str(root / "wheels"),
        "PIP_NO_INDEX": "1",
    }
    command = [sys.executable, root / "packaging/bootstrap.py", *arguments]
    return subprocess.run(command, env=variables, input="piped", capture_output=True, text=True)


def test_with_no_compiler_a_prebuilt_wheel_is_installed_once(project):
    write_wheel(project / "wheels", "llama_cpp_python", "0.3.39", {"llama_cpp.py": "KIND = 'too new'"})
    venv.create(project / ".venv")  # as uv makes them: with no pip
    (project / ".venv/my-own-torch").touch()
    failed = bootstrap(project)
    assert (project / ".venv/my-own-torch").exists()
    assert failed.returncode == 1 and "found no llama-cpp-python==0.3.38" in failed.stderr
    write_wheel(project / "wheels", "llama_cpp_python", "0.3.38", {"llama_cpp.py": "KIND = 'prebuilt'"})
    first, second = bootstrap(project, "ask", "a b"), bootstrap(project, "--help")
    assert (first.returncode, first.stdout) == (3, "prebuilt ['ask', 'a b'] piped\n"), first.stderr
    assert (second.stdout, second.stderr) == ("prebuilt ['--help'] piped\n", "")


@pytest.mark.skipif(sys.platform == "win32", reason="finds the compiler on PATH")
@pytest.mark.parametrize("compiler", [True, False])
def test_the_compiler_decides_between_building_and_the_projects_wheels(monkeypatch, tmp_path, compiler):
    monkeypatch.syspath_prepend(ROOT / "packaging")
    import bootstrap as script

    if compiler:
        (tmp_path / "c++").touch(mode=0o755)
    installs = []
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.delenv("REDKILN_LLAMA_WHEELS", raising=False)
    monkeypatch.setenv("PIP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("PIP_NO_CACHE_DIR", raising=False)
    monkeypatch.setattr(script, "PYTHON", Path(sys.executable))
    monkeypatch.setattr(script, "venv_runs", lambda _: False)
    monkeypatch.setattr(script, "pip_install", lambda arguments, _, more=None: installs.append((arguments, more)))
    for flags in ("", "-DGGML_VULKAN=ON"):
        monkeypatch.setenv("CMAKE_ARGS", flags)
        script.install_llama()
    (plain, variables), (for_vulkan, more_variables) = installs
    assert ("--only-binary" in plain) == (script.PREBUILT_INDEX in plain) == (not compiler)
    if compiler:
        assert variables["CMAKE_ARGS"].split() == ["-DLLAVA_BUILD=ON", "-DGGML_RPC=ON"]
        assert more_variables["CMAKE_ARGS"].endswith("-DGGML_VULKAN=ON")
        caches = {Path(one[one.index("--cache-dir") + 1]) for one in (plain, for_vulkan)}
        assert len(caches) == 2 and {cache.parent for cache in caches} == {tmp_path / "cache"}


@pytest.mark.parametrize(
    ("version", "file", "is_kept"),
    [
        ("0.3.38", "lib/libmtmd.so", True),
        ("0.3.38", "mtmd_cpp.py", False),
        ("0.3.38", "lib/libggml-cuda.so", True),
        ("0.3.37", "lib/libmtmd.so", False),
    ],
)
def test_a_build_that_reads_no_images_is_replaced_unless_it_is_for_a_gpu(monkeypatch, tmp_path, version, file, is_kept):
    monkeypatch.syspath_prepend(ROOT / "packaging")
    import bootstrap as script

    wheel = write_wheel(tmp_path, "llama_cpp_python", version, {f"llama_cpp/{file}": ""})
    shutil.unpack_archive(tmp_path / wheel, tmp_path / "site", "zip")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.setattr(script, "PYTHON", Path(sys.executable))
    assert script.keeps_llama("llama-cpp-python", "0.3.38") == is_kept
