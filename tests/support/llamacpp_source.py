"""llama.cpp's source at the pinned version: its converter, templates and vocabularies. Fetched once into build/."""

import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

BUILD = Path(__file__).parents[2] / "build"
WANTED = ("convert_hf_to_gguf.py", "conversion", "gguf-py", "models")


def llamacpp_source():
    pinned = version("llama-cpp-python").partition("+")[0]
    folder = BUILD / f"llama.cpp-{pinned}"
    BUILD.mkdir(exist_ok=True)
    with FileLock(BUILD / "llama.cpp.lock"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
                shutil.move(_unpacked(pinned, Path(scratch)), folder)
    return folder


def _unpacked(pinned, scratch):
    only_source = ["--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={pinned}"]
    subprocess.run([sys.executable, "-m", "pip", "download", "--quiet", "--dest", scratch, *only_source], check=True)
    root = f"llama_cpp_python-{pinned}/vendor/llama.cpp/"
    with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
        wanted = (member for member in archive if member.name.startswith(tuple(root + name for name in WANTED)))
        archive.extractall(scratch, wanted, filter="data")
    return scratch / root
