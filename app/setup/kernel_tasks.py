"""Checking and timing the kernels on this GPU, in a worker of the Triton runtime."""

from collections.abc import Iterator
from typing import Literal

from redkiln.app.config.file import layered_overrides
from redkiln.app.library.hub.obtain import SYNTHETIC, obtain
from redkiln.app.library.local.store import LocalModel, spellings
from redkiln.app.session.pausing import measuring, servers_pause
from redkiln.app.setup.kernel_compiles import compile_kernels as compile_kernels
from redkiln.app.setup.kernel_compiles import plan_compiles as plan_compiles
from redkiln.engine.api.events import Event, Progress
from redkiln.engine.convert.shapes import parse_shape
from redkiln.engine.hardware.placement import place
from redkiln.engine.runtimes.routes import start_worker, triton_runtime
from redkiln.engine.settings import Overrides, parse_settings
from redkiln.engine.worker.messages import RunKernels


def run_kernels(task: Literal["check", "bench"], spec: str, command_line: Overrides) -> Iterator[Event]:
    """Only the model's shapes and formats are used, so a synthetic one is never written."""
    path, shape, name = None, "", spec
    if spec.lower().startswith(SYNTHETIC):
        shape = ":".join(parse_shape(spec[len(SYNTHETIC) :]))
    else:
        for event in obtain(spec):
            if isinstance(event, LocalModel):
                path, name = event.path, event.name
            yield event
    overrides = layered_overrides(spellings(name), command_line)
    settings = parse_settings(overrides, {"engine": "triton"})
    gpu = place(settings).gpu
    yield Progress("Starting torch and Triton")
    with measuring():
        yield from servers_pause()
        with start_worker(triton_runtime(settings, gpu), gpu, settings.gpu) as worker:
            yield from worker.run(RunKernels(task, overrides, path, shape))
