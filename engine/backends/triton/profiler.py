"""Tracing decode steps: on a GPU through torch's profiler, and on the CPU with a stopwatch around each operation."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial

import torch

from redkiln.engine.api.profiler import ExpertTraffic, Profiler, Trace
from redkiln.engine.backends.triton.graphs import Stepper
from redkiln.engine.backends.triton.kernel_bench import bytes_read_by, read_ceiling
from redkiln.engine.backends.triton.runner import TritonRunner
from redkiln.kernels.core.launch import Arguments, Op, Runner, redirected_launches
from redkiln.kernels.matmul.dequantise import embed

StepperOn = Callable[..., Stepper]
"""Takes a `Runner`, and perhaps the length of a draft."""

_COPY_WORDS = ("memcpy", "memset", "copybuffer", "fillbuffer")  # ROCm runs some copies as kernels of its own


class TritonProfiler(Profiler):
    def __init__(self, runner: TritonRunner, run: Runner) -> None:
        self._runner, self._run, self._transformer = runner, run, runner.transformer

    def trace(self, decode: Callable[[], None], depth: int) -> Trace:
        def to_the_end() -> None:
            decode()
            self._transformer.synchronize()

        stepper_on = partial(Stepper, self._transformer, self._runner.preset)
        if self._transformer.device.type == "cuda":
            return _trace_on_gpu(to_the_end, stepper_on, depth)
        return self._trace_on_cpu(decode, stepper_on, depth)

    def take_expert_counts(self) -> list[int] | None:
        counts = [int(block.uses.count_nonzero()) for block in self._transformer.moes]
        for block in self._transformer.moes:
            block.uses.zero_()
        return counts or None

    def take_expert_traffic(self) -> ExpertTraffic | None:
        return self._transformer.expert_cache.take_traffic() if self._transformer.expert_cache else None

    def read_ceiling_gb_per_s(self) -> float | None:
        try:
            return read_ceiling(self._transformer.device) / 1e9
        except torch.OutOfMemoryError:
            return None

    def _trace_on_cpu(self, decode: Callable[[], None], stepper_on: StepperOn, depth: int) -> Trace:
        kernels: defaultdict[str, float] = defaultdict(float)
        calls: Counter[str] = Counter()
        sizes: Counter[str] = Counter()

        def timed(op: Op[Arguments], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
            begun = time.perf_counter()
            self._run(op, *args, **kwargs)
            kernels[op.name] += time.perf_counter() - begun
            calls[op.name] += 1
            sizes[op.name] += bytes_read_by(op, args, depth)

        runner, usual = self._runner, self._runner.stepper
        runner.stepper = stepper_on(timed, usual.draft_tokens)
        runner.stepper.decoder.logits.copy_(usual.decoder.logits)
        started = time.perf_counter()
        try:
            decode()
        finally:
            runner.stepper = usual
        idle_s, steps = time.perf_counter() - started - sum(kernels.values()), calls[embed.name]
        each_step = {name: size // steps for name, size in sizes.items()}
        return Trace(sum(kernels.values()), 0.0, idle_s, {}, kernels, calls, each_step)


def _trace_on_gpu(decode: Callable[[], None], stepper_on: StepperOn, depth: int) -> Trace:
    """A copy counts as transfer for as long as the device copies. The CPU's time inside that call is waiting."""
    if torch.profiler.ProfilerActivity.CUDA not in torch.profiler.supported_activities():  # as in ROCm's for Windows
        return Trace()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        decode()
    kernels: defaultdict[str, float] = defaultdict(float)
    waits: defaultdict[str, float] = defaultdict(float)
    calls: Counter[str] = Counter()
    transfer_s, spans = 0.0, []
    for event in profiler.events():
        # ROCm names a kernel by its descriptor, NAME.kd.
        name, seconds = event.name.lstrip("_").removesuffix(".kd"), event.time_range.elapsed_us() / 1e6
        is_copy = any(word in name.lower() for word in _COPY_WORDS)
        if event.device_type.name != "CUDA":
            if is_copy or "Synchronize" in name:
                waits[name] += seconds
            continue
        spans.append((event.time_range.start, event.time_range.end))
        if is_copy:
            transfer_s += seconds
        else:
            kernels[name] += seconds
            calls[name] += 1
    if not kernels:  # not every driver lets a process trace its kernels
        return Trace(waits=waits)
    idle_us, busy_until = 0.0, min(spans)[0]
    for start, end in sorted(spans):
        idle_us, busy_until = idle_us + max(start - busy_until, 0), max(busy_until, end)
    return Trace(
        sum(kernels.values()), transfer_s, idle_us / 1e6, waits, kernels, calls, _bytes_by_kernel(stepper_on, depth)
    )


def _bytes_by_kernel(stepper_on: StepperOn, depth: int) -> Counter[str]:
    """An operation's first launch is the one that reads its weights."""
    sizes: Counter[str] = Counter()

    def count(op: Op[Arguments], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        names: list[str] = []
        with redirected_launches(lambda kernel, *_: names.append(kernel.fn.__name__.lstrip("_"))):
            op.kernel(*args, **kwargs)
        sizes[names[0]] += bytes_read_by(op, args, depth)

    stepper_on(count).eager_step()
    return sizes
