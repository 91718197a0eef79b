"""Install redkiln into .venv, then run it.

    python packaging/bootstrap.py [ARGS]    run `redkiln ARGS`
    python packaging/bootstrap.py --test    run the checks and the tests; further ARGS go to pytest

Standard library only. Its own messages go to stderr, so stdout is redkiln's alone.
"""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
import venv
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
WINDOWS = sys.platform == "win32"
PROGRAMS = VENV / ("Scripts" if WINDOWS else "bin")
PYTHON = PROGRAMS / ("python.exe" if WINDOWS else "python")
PREBUILT_INDEX = "https://abetlen.github.io/llama-cpp-python/whl/cpu"
WHEELS_VARIABLE = "REDKILN_LLAMA_WHEELS"
BUILD_FLAGS = "-DLLAVA_BUILD=ON -DGGML_RPC=ON"


def say(text: str) -> None:
    print(f"redkiln: {text}", file=sys.stderr, flush=True)


def pip_install(arguments: list[str], failure: str, variables: Mapping[str, str] | None = None) -> None:
    command = [str(PYTHON), "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *arguments]
    # stdin stays unread: it may hold a prompt for `ask`.
    if subprocess.call(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, env={**os.environ, **(variables or {})}):
        sys.exit(f"redkiln: {failure}")


def venv_runs(code: str) -> bool:
    try:
        return subprocess.run([PYTHON, "-c", code], capture_output=True, stdin=subprocess.DEVNULL).returncode == 0
    except OSError:
        return False


def has_cpp_compiler() -> bool:
    if not WINDOWS:
        return any(shutil.which(name) for name in (os.environ.get("CXX", "c++"), "g++", "clang++"))
    # Visual Studio's compiler is not on PATH outside its own prompt, but CMake finds it.
    finder = Path(os.environ.get("PROGRAMFILES(X86)", "")) / "Microsoft Visual Studio/Installer/vswhere.exe"
    query = [
        "-products",
        "*",
        "-requires",
        "Microsoft.VisualStudio.Component.VC.Tools.x86.x64",
        "-property",
        "instanceId",
    ]
    return bool(
        shutil.which("cl") or (finder.exists() and subprocess.run([finder, *query], capture_output=True).stdout)
    )


def llama_requirement() -> str:
    import tomllib  # not there before 3.11, which main() has to be able to say

    dependencies: list[str] = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    return next(entry for entry in dependencies if entry.startswith("llama-cpp-python"))


def triton_requirement() -> str:
    """The one that `redkiln setup` installs."""
    import tomllib

    pins: dict[str, str] = tomllib.loads((ROOT / "presets/runtimes.toml").read_text("utf-8"))["triton"]
    return pins["windows" if WINDOWS else "linux"]


def build_llama(requirement: str, flags: str) -> None:
    say("building llama.cpp for this CPU. That takes about 8 minutes on 2 cores; pip keeps the result.")
    # pip files a built wheel under its source alone, so each set of flags gets a cache of its own.
    asked = subprocess.run([PYTHON, "-m", "pip", "cache", "dir"], capture_output=True, stdin=subprocess.DEVNULL)
    folder = Path(os.fsdecode(asked.stdout.strip())) / f"redkiln-{hashlib.sha256(flags.encode()).hexdigest()[:12]}"
    cache = [] if asked.returncode else ["--cache-dir", str(folder)]
    failure = f"llama.cpp did not build; see above. For a prebuilt one, set {WHEELS_VARIABLE}={PREBUILT_INDEX}"
    pip_install(["--no-deps", "--force-reinstall", *cache, requirement], failure, {"CMAKE_ARGS": flags})


def keeps_llama(name: str, version: str) -> bool:
    """A build without mtmd reads no images, so it is replaced, unless it is the user's own for a GPU."""
    return venv_runs(
        f"import importlib.metadata as m, re; d = m.distribution({name!r});"
        f"assert d.version.split('+')[0] == {version!r};"
        "assert any(re.search('mtmd|ggml-(cuda|hip|vulkan)', f.name) for f in d.files if f.parent.name == 'lib')"
    )


def install_llama() -> None:
    requirement = llama_requirement()
    name, _, version = requirement.partition("==")
    if keeps_llama(name, version):
        return
    wheels = os.environ.get(WHEELS_VARIABLE)
    if has_cpp_compiler() and not wheels:
        build_llama(requirement, f"{BUILD_FLAGS} {os.environ.get('CMAKE_ARGS', '')}")
        return
    source = wheels or PREBUILT_INDEX
    say(f"{'' if wheels else 'there is no C++ compiler, so '}installing a prebuilt llama.cpp from {source}")
    where = ["--index-url", source] if "://" in source else ["--no-index", "--find-links", source]
    failure = f"found no {requirement} for this PC in {source}. Install a C++ compiler, or set {WHEELS_VARIABLE}."
    pip_install(["--no-deps", "--force-reinstall", "--only-binary", name, *where, requirement], failure)


def install(extra: str | None) -> None:
    """Do nothing if this pyproject.toml was installed from this folder before."""
    stamp = VENV / f"redkiln-{extra or 'base'}.stamp"
    base = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + os.fsencode(ROOT)).hexdigest()
    wanted = f"{base} {triton_requirement()}" if extra else base
    if PYTHON.exists() and stamp.exists() and stamp.read_text() == wanted:
        return
    # An environment that still runs is kept, even one without pip: it may hold a hand-installed torch.
    if not venv_runs("import pip") and not venv_runs("import ensurepip; ensurepip.bootstrap()"):
        say(f"making {VENV}")
        try:
            venv.create(VENV, clear=not venv_runs(""), with_pip=True, symlinks=not WINDOWS)
        except (OSError, subprocess.CalledProcessError, SystemExit) as error:
            sys.exit(f"redkiln: cannot make {VENV}: {error}\nOn Debian or Ubuntu, install python3-venv.")
    install_llama()
    say("installing the test tools, torch and Triton" if extra else "installing")
    pip_install(["--editable", f"{ROOT}[{extra}]" if extra else str(ROOT)], "the install failed; see above.")
    if extra:  # on its own, because torch may ask for another version
        pip_install(["--no-deps", triton_requirement()], "Triton did not install; see above.")
    stamp.write_text(wanted)
    (VENV / "redkiln-base.stamp").write_text(base)


def hand_over(arguments: list[str]) -> int:
    command = [str(PYTHON), "-P", *arguments]
    if not WINDOWS:
        os.execv(PYTHON, command)
    # Windows has no exec: wait, and leave Ctrl+C to the child.
    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.call(command)


def main(arguments: list[str]) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"redkiln needs Python 3.11 or newer; this is {sys.version.split()[0]}.")
    if arguments[:1] == ["--test"]:
        install("test")
        return hand_over([str(ROOT / "packaging" / "check.py"), *arguments[1:]])
    install(None)
    return hand_over(["-m", "redkiln.app.cli", *arguments])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
