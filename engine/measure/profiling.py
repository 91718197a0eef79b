"""Where a token's time goes. A 4-token run is subtracted from a 36-token run, which leaves decoding alone."""

import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from redkiln.engine.api.decode_profile import Bound, DecodeProfile, KernelShare
from redkiln.engine.api.events import Progress, Report
from redkiln.engine.api.profiler import Trace
from redkiln.engine.generation.sequence import Sequence
from redkiln.engine.hardware.cpu import usable_cores
from redkiln.engine.settings import Sampling

SHORT_RUN, LONG_RUN = 4, 36
_TIMED_ROUNDS = 5
_LARGE_SHARE = 0.3
_NEAR_THE_CEILING = 0.6
_CPU_CEILING_BYTES = 2**29


def profile_decode(
    sequence: Sequence, prompt: list[int], weight_bytes: int, rated_gb_per_s: float | None, report: Report
) -> DecodeProfile:
    def start_over() -> None:
        sequence.prefill(prompt[sequence.rewind(len(prompt) - 1) :])

    def decode(steps: int) -> None:
        for _ in sequence.generate(Sampling(temperature=0, max_tokens=steps), speculates=False):
            pass

    def untraced_s(steps: int) -> float:
        start_over()
        started = time.perf_counter()
        decode(steps)
        return time.perf_counter() - started

    def traced(steps: int) -> Trace:
        start_over()
        return sequence.model.profiler.trace(lambda: decode(steps), len(prompt))

    sequence.reset()
    for done in sequence.read(prompt[:-1]):
        report(Progress("Reading the prompt", done, len(prompt), "tokens"))
    sequence.checkpoint()
    walls = []
    for done in range(_TIMED_ROUNDS + 1):
        report(Progress("Timing", done, _TIMED_ROUNDS + 1))
        walls.append(_per_token_ms(untraced_s(LONG_RUN), untraced_s(SHORT_RUN)))
    wall_ms = statistics.median(walls[1:])
    report(Progress("Tracing"))
    _, long, short = traced(SHORT_RUN), traced(LONG_RUN), traced(SHORT_RUN)  # the first starts the tracer

    def part(field: Callable[[Trace], float | None]) -> float | None:
        whole, less = field(long), field(short)
        return None if whole is None or less is None else _per_token_ms(whole, less)

    def parts(whole: Mapping[str, float], less: Mapping[str, float]) -> dict[str, float]:
        each = {name: _per_token_ms(seconds, less.get(name, 0)) for name, seconds in whole.items()}
        return dict(sorted(((name, ms) for name, ms in each.items() if ms > 0), key=lambda entry: -entry[1]))

    kernel_ms, kernels = part(lambda trace: trace.kernel_s), []
    for name, ms in parts(long.kernels, short.kernels).items():
        calls, size = (
            (long.calls[name] - short.calls.get(name, 0)) / (LONG_RUN - SHORT_RUN),
            long.bytes_each_step.get(name),
        )
        kernels.append(KernelShare(name, ms, ms / (kernel_ms or ms), calls, size, size / ms / 1e6 if size else None))
    report(Progress("Measuring the memory's bandwidth"))
    measured = (
        sequence.model.profiler.read_ceiling_gb_per_s() if sequence.settings.gpu_layers else _cpu_ceiling_gb_per_s()
    )
    plan, bandwidth = sequence.loaded.memory_plan, measured or rated_gb_per_s
    bytes_read = weight_bytes + (plan.cache * len(prompt) // sequence.context + 2 * plan.recurrent_state if plan else 0)
    transfer_ms, idle_ms = part(lambda trace: trace.transfer_s), part(lambda trace: trace.idle_s)
    waits = parts(long.waits, short.waits)
    reached = bytes_read / (kernel_ms or wall_ms) / 1e6 / bandwidth if bandwidth else None
    return DecodeProfile(
        wall_ms=wall_ms,
        kernel_ms=kernel_ms,
        transfer_ms=transfer_ms,
        idle_ms=idle_ms,
        waiting_ms=sum(waits.values()),
        waits=waits,
        kernels=tuple(kernels),
        bytes_read=bytes_read,
        bandwidth_gb_per_s=bandwidth,
        bandwidth_is_measured=measured is not None,
        bound=bound_by(kernel_ms, transfer_ms, idle_ms, reached),
    )


def bound_by(
    kernel_ms: float | None, transfer_ms: float | None, idle_ms: float | None, reached: float | None
) -> Bound | None:
    """`reached` is the share of the bandwidth that the bytes read come to."""
    total = (kernel_ms or 0) + (transfer_ms or 0) + (idle_ms or 0)
    if max(transfer_ms or 0, idle_ms or 0) > _LARGE_SHARE * total:
        return "transfer" if (transfer_ms or 0) > (idle_ms or 0) else "launches"
    if reached is not None and reached >= _NEAR_THE_CEILING:
        return "memory"
    return None if kernel_ms is None or reached is None else "kernels"


def _per_token_ms(long_s: float, short_s: float) -> float:
    return max(1000 * (long_s - short_s) / (LONG_RUN - SHORT_RUN), 0.0)


def _cpu_ceiling_gb_per_s() -> float:
    pieces = np.array_split(np.ones(_CPU_CEILING_BYTES // 4, np.int32), usable_cores())
    times = []
    with ThreadPoolExecutor(len(pieces)) as threads:
        for _ in range(5):
            started = time.perf_counter()
            list(threads.map(np.max, pieces))
            times.append(time.perf_counter() - started)
    return _CPU_CEILING_BYTES / min(times) / 1e9
