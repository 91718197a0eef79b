"""What a runtime needs of the PC, found without loading any of it. The names are those of presets/runtimes.toml."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from redkiln.engine.hardware.sysfs import is_replay

_ROCM_7_LIBRARIES = ("libamdhip64.so.7", "libhipblas.so.3", "librocblas.so.5")
_LOADER_CACHE = Path("/etc/ld.so.cache")
_SYSTEM_LIBRARIES = ("/usr/lib", "/usr/lib64", "/usr/lib/x86_64-linux-gnu")
_OF_THE_DRIVER = ("vulkan-loader", "render-node", "kfd", "adrenalin", "hip-driver")
"""A replayed card has no driver here, and is taken to have one."""
_PATIENCE_S = 20


def rocm_folder(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("ROCM_PATH") or "/opt/rocm")


def missing_prerequisites() -> tuple[str, ...]:
    present = _on_windows() if sys.platform == "win32" else _on_linux()
    present["glslc"] = _has_program("glslc", Path(os.environ.get("VULKAN_SDK", "")) / "bin")
    return tuple(name for name, is_here in present.items() if not (is_here or (is_replay() and name in _OF_THE_DRIVER)))


def _on_linux() -> dict[str, bool]:
    rocm, compiler = rocm_folder(os.environ), os.environ.get("CC") or shutil.which("gcc") or "clang"
    return {
        "vulkan-loader": _has_library("libvulkan.so.1"),
        "render-node": any(map(_may_open, Path("/dev/dri").glob("renderD*"))),
        "kfd": _may_open(Path("/dev/kfd")),
        "rocm-libraries": all(_has_library(name, rocm / "lib") for name in _ROCM_7_LIBRARIES),
        # As Triton chooses it. Some systems have gcc without the C library's headers.
        "c-compiler": _output_of([compiler, "-E", "-x", "c", "-"], b"#include <stdlib.h>\n") is not None,
        "c++-compiler": any(map(shutil.which, (os.environ.get("CXX", "c++"), "g++", "clang++"))),
        "hip-sdk": _has_program("hipconfig", rocm / "bin"),
    }


def _on_windows() -> dict[str, bool]:
    sdk = Path(os.environ.get("HIP_PATH", "")) / "bin"
    return {
        "adrenalin": _has_dll("vulkan-1.dll"),
        "hip-driver": _has_dll("amdhip64_7.dll", sdk),
        "visual-c++": _has_dll("msvcp140.dll"),
        "build-tools": _has_build_tools(),
        "hip-sdk": _has_program("hipconfig", sdk),
    }


def _may_open(device: Path) -> bool:
    return os.access(device, os.R_OK | os.W_OK)


def _has_program(name: str, folder: Path) -> bool:
    return bool(shutil.which(name) or (folder.is_absolute() and shutil.which(name, path=folder)))


def _is_in(name: str, variable: str, *folders: str | Path) -> bool:
    listed = filter(None, os.environ.get(variable, "").split(os.pathsep))
    return any(os.access(Path(folder) / name, os.R_OK) for folder in (*listed, *folders))


def _has_library(name: str, *folders: Path) -> bool:
    with suppress(OSError):
        if f"/{name}\0".encode() in _LOADER_CACHE.read_bytes():
            return True
    return _is_in(name, "LD_LIBRARY_PATH", *folders, *_SYSTEM_LIBRARIES)


def _has_dll(name: str, *folders: Path) -> bool:
    return _is_in(
        name, "PATH", Path(os.environ.get("SYSTEMROOT", "C:/Windows")) / "System32", sys.base_prefix, *folders
    )


def _has_build_tools() -> bool:
    """Triton builds its launchers with ROCm's clang-cl, which takes its headers from MSVC and the Windows SDK."""
    if shutil.which("cl") or shutil.which(os.environ.get("CC", "cl")):
        return True
    finder = Path(os.environ.get("PROGRAMFILES(X86)", "")) / "Microsoft Visual Studio/Installer/vswhere.exe"
    query = [str(finder), "-prerelease", "-products", "*", "-property", "instanceId", "-requires"]
    components = ("VC.Tools.x86.x64", "Windows11SDK*")
    has_msvc, has_sdk = (_output_of([*query, f"Microsoft.VisualStudio.Component.{name}"]) for name in components)
    kits = Path(os.environ.get("PROGRAMFILES(X86)", "")) / "Windows Kits/10/Include"
    return bool(has_msvc and (has_sdk or any(kits.glob("*/ucrt/stdlib.h"))))


def _output_of(command: list[str], given: bytes = b"") -> bytes | None:
    try:
        return subprocess.run(command, input=given, capture_output=True, check=True, timeout=_PATIENCE_S).stdout
    except (OSError, subprocess.SubprocessError):
        return None
