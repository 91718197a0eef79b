"""The checks of one runtime. Each has a fresh worker, so that a crash or a hang costs only that check."""

import statistics
import threading
import time
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from redkiln.engine.api.events import Event, Finished, Loaded, Progress
from redkiln.engine.api.kernel_reports import SelfCheck
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.gguf.header import read_header
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.memory.traffic import token_traffic
from redkiln.engine.runtimes.installed import APP, Runtime
from redkiln.engine.runtimes.routes import start_worker
from redkiln.engine.settings import Overrides, Sampling, parse_settings
from redkiln.engine.worker.client import Worker
from redkiln.engine.worker.messages import Bandwidth, Job, Load, Measure, MeasureBandwidth, RunKernels, Verify

Answer = TypeVar("Answer", bound=Event)
PATIENCE_S = 180.0
"""A worker that is silent for longer has hung. One kernel or shader can take a minute to compile."""
_CONTEXT = 2048
_PREFILL = Measure(512, Sampling(max_tokens=1))
_DECODE = Measure(16, Sampling(max_tokens=128, seed=0))
_TIMED_RUNS = 3
_TIMING_LIMIT_S = 10.0


@dataclass(frozen=True)
class Rates:
    prefill_tps: float
    decode_tps: float
    decode_gb_per_s: float


@dataclass(frozen=True)
class RuntimeChecks:
    runtime: Runtime
    gpu: Gpu | None
    on_gpu: bool
    """With no `gpu`, it is a Vulkan device that detection does not list."""
    overrides: Overrides

    @property
    def title(self) -> str:
        return self.runtime.title + " (redkiln's own)" * (self.runtime.id == APP and self.on_gpu)

    def verify(self) -> Generator[Progress, None, str]:
        with self._start() as worker:
            loaded = yield from _answer(worker, Verify(self._settings), Loaded)
        versions = ", ".join(f"{name} {version}" for name, version in loaded.versions.items())
        result = f"On {loaded.device} it gets the CPU's results" if self.on_gpu else "Prefill and decode agree"
        return f"{result}, with {versions}."

    def bandwidth(self) -> Generator[Progress, None, float]:
        with self._start() as worker:
            return (yield from _answer(worker, MeasureBandwidth(self._settings), Bandwidth)).gb_per_s

    def self_check(self, model: Path) -> Generator[Progress, None, str]:
        with self._start() as worker:
            result = yield from _answer(worker, RunKernels("check", self._settings, str(model), ""), SelfCheck)
        for failed in result.failed:
            raise RedkilnError(f"The kernel {failed.kernel} {failed.describe_failure()}.")
        worst = max(check.error or 0.0 for check in result.kernels)
        passed = (
            f"{len(result.kernels)} kernels of the preset {result.preset} match their references within {worst:.1e}"
        )
        if result.graph_matches is False:
            raise RedkilnError(f"{passed}, but a graph's replay differs from a plain step, so graphs will be off.")
        if result.chunk_graph_matches is False:
            raise RedkilnError(f"{passed}, but a prompt's graph replays wrongly, so prompts will be read without one.")
        return f"{passed}{', and a graph replays rightly' if result.graph_matches else ''}."

    def time(self, model: Path) -> Generator[Progress, None, Rates]:
        with self._start() as worker:
            loaded = yield from _answer(worker, Load(str(model), self._settings), Loaded)
            header = read_header(model)
            is_whole = (loaded.settings.gpu_layers or 0) > header.hyperparameter("block_count")
            if self.on_gpu and (not is_whole or loaded.settings.offloads_experts):
                raise RedkilnError(" ".join(["The model did not load wholly on the GPU.", *loaded.notes]))
            prefill_tps = yield from _median_rate(worker, _PREFILL)
            decode_tps = yield from _median_rate(worker, _DECODE)
        state_bytes = loaded.memory_plan.recurrent_state if loaded.memory_plan else 0
        # The state is read and written. So short a context adds next to nothing.
        return Rates(prefill_tps, decode_tps, decode_tps * (token_traffic(header).weight_bytes + 2 * state_bytes) / 1e9)

    @property
    def _settings(self) -> Overrides:
        fixed = {"engine": self.runtime.engine, "context": _CONTEXT, "speculation": "off"}
        return self.overrides | fixed | ({} if self.on_gpu else {"gpu": "none"})

    def _start(self) -> Worker:
        settings = parse_settings(self._settings)
        worker = start_worker(self.runtime, self.gpu, settings.gpu, settings.env)
        worker.patience_s = PATIENCE_S
        return worker


def _answer(
    worker: Worker, job: Job, kind: type[Answer], stop: threading.Event | None = None
) -> Generator[Progress, None, Answer]:
    for event in worker.run(job, stop):
        if isinstance(event, Progress):
            yield event
    assert isinstance(event, kind)
    return event


def _median_rate(worker: Worker, job: Measure) -> Generator[Progress, None, float]:
    """The first run warms up. A slow runtime gets shorter replies and fewer runs."""
    rates: list[float] = []
    is_prefill, ends_at = job is _PREFILL, time.monotonic() + _TIMING_LIMIT_S
    while len(rates) <= _TIMED_RUNS and (len(rates) < 2 or time.monotonic() < ends_at):
        yield Progress("prefill" if is_prefill else "decode", len(rates), _TIMED_RUNS + 1)
        timer = threading.Timer(_TIMING_LIMIT_S, (enough := threading.Event()).set)
        timer.start()
        try:
            finished = yield from _answer(worker, job, Finished, enough)
        finally:
            timer.cancel()
        rates.append((finished.prefill_tps if is_prefill else finished.decode_tps) or 0.0)
    if not all(rates[1:]):
        raise RedkilnError(f"It was too slow to time: {_TIMING_LIMIT_S:.0f} s gave no rate.")
    return statistics.median(rates[1:])
