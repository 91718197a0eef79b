"""Which runtimes could run a model here, and why the Triton engine is not among them if it is not."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from redkiln.engine.api.errors import NoVision
from redkiln.engine.backends.choice import choose_engines, without_triton
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.gguf.header import Header
from redkiln.engine.hardware.detection import detect_gpus, select_gpus
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.hardware.masks import vulkan_index, worker_environment
from redkiln.engine.hardware.placement import Placement
from redkiln.engine.hardware.prerequisites import rocm_folder
from redkiln.engine.hardware.variables import with_variables
from redkiln.engine.models.refusals import Unsupported
from redkiln.engine.runtimes.hip_order import with_hip_mask
from redkiln.engine.runtimes.installed import APP, Runtime, can_read_images, has_rpc, installed_runtimes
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
    others = select_gpus(detect_gpus(), wanted_gpu)[1:] if "," in (wanted_gpu or "") else ()
    variables = worker_environment(with_variables(os.environ, env or {}), gpu, wanted_gpu, others)
    variables = variables if runtime.id == APP else _activated(runtime, variables)
    start = partial(Worker, worker_command(runtime.python))
    return start(with_hip_mask(variables, runtime, gpu, start, others))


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
        raise RedkilnError(
            f"The runtime {settings.runtime!r} does not run llama.cpp.", "Use --set engine=auto or --set runtime=auto."
        )
    if settings.is_split:
        return Routes(_split_runtimes(llamacpp, settings, placement), None, choice.reason)
    if vulkan_index(settings.gpu) is not None:
        on_vulkan = [runtime for runtime in llamacpp if runtime.build == "vulkan"]
        return Routes(_able(on_vulkan[:1] or llamacpp[-1:], settings), None, choice.reason)
    contenders = _able([runtime for runtime in llamacpp if drives(runtime, gpu)], settings)
    if not contenders:
        _able(llamacpp[-1:], settings)
    if "triton" in choice.engines:
        try:
            contenders.insert(0, triton_runtime(settings, gpu))
        except Unsupported as refusal:
            choice = without_triton(refusal)
    return Routes(contenders, None if llamacpp[-1] in contenders else llamacpp[-1], choice.reason)


def _split_runtimes(llamacpp: list[Runtime], settings: Settings, placement: Placement) -> list[Runtime]:
    if vulkan_index(settings.gpu) is not None:
        llamacpp = [runtime for runtime in llamacpp if runtime.build == "vulkan"]
    driving = [runtime for runtime in llamacpp if all(drives(runtime, gpu) for gpu in placement.gpus)]
    if not driving:
        cards = " and the ".join(gpu.name for gpu in placement.gpus) or "device"
        raise RedkilnError(f"No installed llama.cpp can use the {cards}.", "Run `redkiln setup`.")
    # Each lap of a race would send the model over the network again.
    return _able(_with_rpc(driving), settings)[:1] if settings.remote else _able(driving, settings)


def sharing_runtime(settings: Settings, placement: Placement) -> Runtime:
    llamacpp = [runtime for runtime in allowed_runtimes(settings) if runtime.engine == "llamacpp"]
    return _with_rpc(_split_runtimes(llamacpp, replace(settings, vision=False, remote=()), placement))[0]


def _able(runtimes: list[Runtime], settings: Settings) -> list[Runtime]:
    """Those whose build has what `settings` need. Where none has, the CPU is no answer: it would be far slower."""
    able = [runtime for runtime in runtimes if not settings.vision or can_read_images(runtime)]
    if runtimes and not able:
        fix = _rebuilding("LLAVA_BUILD") if runtimes[0].id == APP else "Run `redkiln setup --update`."
        raise NoVision(f"{runtimes[0].title} was installed without the part that reads images.", fix)
    return able


def _with_rpc(runtimes: list[Runtime]) -> list[Runtime]:
    if able := [runtime for runtime in runtimes if has_rpc(runtime)]:
        return able
    first = runtimes[0]
    fix = _rebuilding("GGML_RPC") if first.id == APP else f"Run `redkiln setup --only {first.id} --from-source`."
    raise RedkilnError(f"{first.title} was built without RPC, which talks to other PCs.", fix)


def _rebuilding(option: str) -> str:
    return f"Install llama-cpp-python again with CMAKE_ARGS=-D{option}=ON, without pip's or uv's cache."


def lacks_gpu_runtime(gpu: Gpu | None) -> bool:
    """Whether there is a Radeon that nothing installed can use."""
    return gpu is not None and gpu.is_radeon and not any(drives(runtime, gpu) for runtime in installed_runtimes())
