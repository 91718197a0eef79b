"""The worker's side of `redkiln kernels`."""

from pathlib import Path

from redkiln.engine.api.events import Progress
from redkiln.engine.backends.triton.compile_gate import compile_preset
from redkiln.engine.backends.triton.device import choose_target
from redkiln.engine.backends.triton.kernel_bench import bench_kernels
from redkiln.engine.backends.triton.self_check import cache_kind, features_of, run_self_check
from redkiln.engine.backends.triton.support import check_supported
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.convert.shapes import SHAPES, parse_shape
from redkiln.engine.convert.synthetic import synthetic_header
from redkiln.engine.gguf.header import Header, read_header
from redkiln.engine.hardware.placement import adjust_preset, interpreting, place
from redkiln.engine.memory.offload import Offload
from redkiln.engine.settings import parse_settings
from redkiln.engine.worker.messages import CompileKernels, RunKernels
from redkiln.engine.worker.serving import Send
from redkiln.presets.preset import load_preset


def compile_kernels(job: CompileKernels, send: Send) -> None:
    if interpreting():
        raise RedkilnError("Triton compiles nothing while TRITON_INTERPRET is set.", "Unset it.")
    preset = adjust_preset(load_preset(job.preset), parse_settings(job.settings))
    settings = parse_settings(job.settings)
    for kernel in compile_preset(
        preset, job.target, job.shape, job.formats, settings.kv_type, settings.step_tokens - 1
    ):
        send(kernel)


def run_kernels(job: RunKernels, send: Send) -> None:
    settings = parse_settings(job.settings, {"engine": "triton"})
    header, placement = _header(job), place(settings)
    check_supported(header, settings, placement.preset)
    if placement.gpu is None and not interpreting():
        fix = "See `redkiln doctor`. With TRITON_INTERPRET=1 and a tiny model, they run on the CPU."
        raise RedkilnError("There is no GPU to run the kernels on.", fix)
    send(Progress("Opening the GPU"))
    target = choose_target(placement.gpu)
    if job.task == "bench":
        send(bench_kernels(header, placement.preset, target, send))
        return
    context = settings.context or header.hyperparameter("context_length", 0)
    offload = Offload(1, 0, swaps=True) if settings.expert_cache else None  # swapping runs a fetch's kernels too
    cache, features = cache_kind(header, context, settings.kv_type), features_of(settings, offload)
    send(run_self_check(header, placement, target, send, cache, features))


def _header(job: RunKernels) -> Header:
    if job.path:
        return read_header(Path(job.path))
    shape, format_name = parse_shape(job.shape)
    return synthetic_header(SHAPES[shape], format_name)
