"""Run ruff, mypy, the import contracts and pytest. `bootstrap.py --test` starts this inside .venv."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ("app", "engine", "kernels", "presets")


def mirror_source() -> Path:
    """mypy and import-linter cannot follow pyproject's folder mapping, so give them a real `redkiln/`."""
    mirror = ROOT / "build" / "source"
    shutil.rmtree(mirror, ignore_errors=True)
    for package in PACKAGES:
        shutil.copytree(ROOT / package, mirror / "redkiln" / package, ignore=shutil.ignore_patterns("__pycache__"))
    return mirror


def main(pytest_arguments: list[str]) -> int:
    mirror = str(mirror_source())
    checks = {
        "ruff check": (["-m", "ruff", "check"], {}),
        "ruff format": (["-m", "ruff", "format", "--check"], {}),
        "mypy": (["-m", "mypy", "--strict", "-p", "redkiln"], {"MYPYPATH": mirror}),
        "mypy on packaging": (["-m", "mypy", "--strict", "packaging"], {}),
        "import contracts": (
            ["-c", "from importlinter.cli import lint_imports_command as run; run()"],
            {"PYTHONPATH": mirror},
        ),
        "pytest": (["-m", "pytest", *(pytest_arguments or ["-q", "--numprocesses", "2", "--dist", "worksteal"])], {}),
    }
    failed = []
    for name, (arguments, variables) in checks.items():
        print(f"== {name}", flush=True)
        if subprocess.call([sys.executable, "-P", *arguments], cwd=ROOT, env={**os.environ, **variables}):
            failed.append(name)
    if failed:
        print(f"Failed: {', '.join(failed)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
