"""Which runtimes could run a model here, and why the Triton engine is not among them if it is not."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from redkiln.engine.backends.choice import choose_engines, without_triton
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.gguf.header import Header
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.hardware.masks import vulkan_index, worker_environment
from redkiln.engine.hardware.placement import Placement
from redkiln.engine.hardware.prerequisites import rocm_folder
from redkiln.engine.hardware.variables import with_variables
from redkiln.engine.models.refusals import Unsupported
from redkiln.engine.runtimes.hip_order import with_hip_mask
from redkiln.engine.runtimes.installed import APP, Runtime, installed_runtimes
from redkiln.engine.settings import Settings
from redkiln.engine.worker.client import Worker, worker_command

_APP_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "LLAMA_CPP_LIB_PATH")


@dataclass(frozen=True)
class Routes:
    contenders: list[Runtime]
    """Worth racing, in the order to try them."""
    last_resort: Runtime | None
    """llama.cpp on the CPU, for when no contender loads."""
    reason: str


def drives(runtime: Runtime, gpu: Gpu | None) -> bool:
    builds = ("vulkan", "hip", "rocm") if gpu and gpu.is_radeon else ("vulkan", "cuda")
    return gpu is not None and runtime.build in builds and runtime.gfx in (None, gpu.gfx)


def start_worker(
    runtime: Runtime, gpu: Gpu | None, wanted_gpu: str | None, env: Mapping[str, str] | None = None
) -> Worker:
    variables = worker_environment(with_variables(os.environ, env or {}), gpu, wanted_gpu)
    variables = variables if runtime.id == APP else _activated(runtime, variables)
    start = partial(Worker, worker_command(runtime.python))
    return start(with_hip_mask(variables, runtime, gpu, start))


def _activated(runtime: Runtime, inherited: Mapping[str, str]) -> dict[str, str]:
    """With the runtime's own programs first, and without what would mix the app's packages into it."""
    variables = {name: value for name, value in inherited.items() if name not in _APP_VARIABLES}
    variables["PATH"] = os.pathsep.join([str(Path(runtime.python).parent), variables.get("PATH", os.defpath)])
    if runtime.build == "hip" and sys.platform == "linux":
        # The wheel leaves ROCm's libraries to the loader, and AMD's packages do not tell the loader where they are.
        rocm = rocm_folder(variables) / "lib"
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [variables.get("LD_LIBRARY_PATH"), str(rocm)]))
    return variables


def allowed_runtimes(settings: Settings) -> list[Runtime]:
    installed = installed_runtimes()
    named = [runtime for runtime in installed if settings.runtime in (None, runtime.id, runtime.build)]
    if not named:
        names = ", ".join(dict.fromkeys(runtime.id for runtime in installed))
        raise RedkilnError(
            f"No runtime {settings.runtime!r} is installed.", f"Use one of: {names}; or run `redkiln setup`."
        )
    return named


def triton_runtime(settings: Settings, gpu: Gpu | None) -> Runtime:
    """With no GPU, any build of torch will do."""
    runtimes = [runtime for runtime in allowed_runtimes(settings) if runtime.engine == "triton"]
    usable = [runtime for runtime in runtimes if drives(runtime, gpu)] or ([] if gpu else runtimes)
    if not usable:
        kind = "" if not gpu else "a ROCm build of " if gpu.is_radeon else "a CUDA build of "
        fix = "Run `redkiln setup`." if gpu and gpu.is_radeon else "Install redkiln's `triton` extra."
        raise Unsupported(f"needs {kind}torch with Triton, which is not installed", fix)
    return usable[0]


def find_routes(header: Header, settings: Settings, placement: Placement) -> Routes:
    gpu, runtimes = placement.gpu, allowed_runtimes(settings)
    llamacpp = [runtime for runtime in runtimes if runtime.engine == "llamacpp"]
    choice = choose_engines(header, settings, placement, {runtime.engine for runtime in runtimes})
    if choice.engines == ("triton",):
        return Routes([triton_runtime(settings, gpu)], None, choice.reason)
    if not llamacpp:
        raise RedkilnError(f"The runtime {settings.runtime!r} does not run llama.cpp.", "Leave out engine or runtime.")
    if vulkan_index(settings.gpu) is not None:
        on_vulkan = [runtime for runtime in llamacpp if runtime.build == "vulkan"]
        return Routes(on_vulkan[:1] or llamacpp[-1:], None, choice.reason)
    contenders = [runtime for runtime in llamacpp if drives(runtime, gpu)]
    if "triton" in choice.engines:
        try:
            contenders.insert(0, triton_runtime(settings, gpu))
        except Unsupported as refusal:
            choice = without_triton(refusal)
    return Routes(contenders, None if llamacpp[-1] in contenders else llamacpp[-1], choice.reason)


def lacks_gpu_runtime(gpu: Gpu | None) -> bool:
    """Whether there is a Radeon that nothing installed can use."""
    return gpu is not None and gpu.is_radeon and not any(drives(runtime, gpu) for runtime in installed_runtimes())
