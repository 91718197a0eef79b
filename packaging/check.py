"""Run ruff, mypy, the import contracts and pytest. `bootstrap.py --test` starts this inside .venv."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ("app", "engine", "kernels", "presets")
Check = tuple[list[str], dict[str, str]]
"""Python's arguments, and variables to add."""


def mirror_source() -> Path:
    """mypy and import-linter cannot follow pyproject's folder mapping, so give them a real `redkiln/`."""
    mirror = ROOT / "build" / "source"
    shutil.rmtree(mirror, ignore_errors=True)
    for package in PACKAGES:
        shutil.copytree(ROOT / package, mirror / "redkiln" / package, ignore=shutil.ignore_patterns("__pycache__"))
    return mirror


def static_checks(mirror: str) -> dict[str, Check]:
    """The slowest first."""
    scripts = [argument for script in sorted((ROOT / "packaging").glob("*.py")) for argument in ("-m", script.stem)]
    mypy = ["-m", "mypy", "--strict", "-p", "redkiln", *scripts]
    sources = {"MYPYPATH": os.pathsep.join([mirror, "packaging"])}
    return {
        **{
            f"mypy for {platform}": ([*mypy, "--platform", platform, "--cache-dir", f".mypy_cache/{platform}"], sources)
            for platform in ("linux", "win32")
        },
        "import contracts": (
            ["-c", "from importlinter.cli import lint_imports_command as run; run()"],
            {"PYTHONPATH": mirror},
        ),
        "ruff check": (["-m", "ruff", "check"], {}),
        "ruff format": (["-m", "ruff", "format", "--check"], {}),
    }


def run(check: Check, output: int | None = subprocess.PIPE) -> subprocess.CompletedProcess[bytes]:
    arguments, variables = check
    command = [sys.executable, "-P", *arguments]
    return subprocess.run(command, cwd=ROOT, env=os.environ | variables, stdout=output, stderr=subprocess.STDOUT)


def main(pytest_arguments: list[str]) -> int:
    checks, failed = static_checks(str(mirror_source())), []
    with ThreadPoolExecutor(2) as pool:
        for name, done in zip(checks, pool.map(run, checks.values()), strict=True):
            sys.stdout.buffer.write(f"== {name}\n".encode() + done.stdout)
            sys.stdout.flush()
            failed += [name] if done.returncode else []
    print("== pytest", flush=True)
    arguments = pytest_arguments or ["-q", "--tier", "ci", "--numprocesses", "2", "--dist", "worksteal"]
    failed += ["pytest"] if run((["-m", "pytest", *arguments], {}), output=None).returncode else []
    if failed:
        print(f"Failed: {', '.join(failed)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
