"""Both engines on one model in one run: the benchmark behind the figures in the docs."""

import statistics
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import msgspec

from redkiln.app.chat.runner import ModelRunner
from redkiln.app.library.obtain import obtain
from redkiln.engine.events import Event, Finished, Loaded, Progress
from redkiln.engine.hardware.detection import detect_gpus, select_gpu
from redkiln.engine.hardware.sensors import Sensors
from redkiln.engine.settings import Overrides
from redkiln.engine.worker.messages import Measure

_SHORT_PROMPT = 16


@dataclass(frozen=True)
class Arm:
    title: str
    overrides: Overrides
    bare: bool = False
    decodes: bool = True


ARMS = (
    Arm("llama.cpp", {"engine": "llamacpp"}),
    Arm("llama.cpp, no sampling", {"engine": "llamacpp"}, bare=True),
    Arm("Triton", {"engine": "triton"}),
    *(
        Arm(
            f"Triton, {whose} GEMM and attention",
            {"engine": "triton", "prefill_gemm": way, "prefill_attention": way},
            decodes=False,
        )
        for whose, way in (("our", "triton"), ("the vendor's", "vendor"))
    ),
)


@dataclass(frozen=True)
class Plan:
    prefills: tuple[int, ...]
    depth: int
    steps: int
    runs: int

    def columns(self) -> dict[str, tuple[int, int]]:
        """Each column's prompt length and reply length."""
        columns = {f"prefill {tokens}": (tokens, 1) for tokens in self.prefills}
        return columns | {"decode": (_SHORT_PROMPT, self.steps), f"decode at {self.depth}": (self.depth, self.steps)}


class Rate(msgspec.Struct, frozen=True):
    median: float
    lowest: float
    highest: float


class ArmResult(Event, frozen=True):
    title: str
    loaded: Loaded
    load_s: float
    vram_bytes: int | None
    rates: dict[str, Rate]


def run_versus(spec: str, overrides: Overrides, plan: Plan) -> Iterator[Event]:
    """Yield progress, and an `ArmResult` as each arm ends. Arms run one at a time, each in a fresh worker."""
    yield from obtain(spec)  # so that no arm's load time includes a download
    context = max(prompt + reply for prompt, reply in plan.columns().values())
    for arm in ARMS:
        with ModelRunner(spec, {"context": context, "profile": False} | overrides | arm.overrides) as runner:
            yield from _run_arm(runner, arm, plan)


def _run_arm(runner: ModelRunner, arm: Arm, plan: Plan) -> Iterator[Event]:
    sensors = Sensors(select_gpu(detect_gpus(), runner.settings().gpu))
    idle = sensors.read().gpu_memory_used
    started = time.perf_counter()
    yield from runner.load()
    load_s = time.perf_counter() - started
    rates = {}
    for column, (prompt, reply) in plan.columns().items():
        if reply == 1 or arm.decodes:
            rates[column] = yield from _measure(runner, arm, column, prompt, reply, plan.runs)
    used = sensors.read().gpu_memory_used
    assert runner.loaded
    yield ArmResult(arm.title, runner.loaded, load_s, None if used is None or idle is None else used - idle, rates)


def _measure(
    runner: ModelRunner, arm: Arm, column: str, prompt: int, reply: int, runs: int
) -> Generator[Event, None, Rate]:
    assert runner.loaded
    sampling = msgspec.structs.replace(runner.loaded.settings.sampling(), max_tokens=reply, stop=(), seed=0)
    figures = []
    for run in range(runs + 1):
        yield Progress(f"{arm.title}: {column}", run, runs + 1)
        *_, finished = runner.run(Measure(prompt, sampling, arm.bare))
        assert isinstance(finished, Finished)
        figures.append((finished.prefill_tps if reply == 1 else finished.decode_tps) or 0.0)
    timed = figures[1:]  # the first run warms up
    return Rate(statistics.median(timed), min(timed), max(timed))


def speedups(results: list[ArmResult]) -> dict[str, float]:
    """Triton's default over llama.cpp's best, column by column."""
    ours = next(result for result in results if result.loaded.engine == "triton")
    peers = [result for result in results if result.loaded.engine == "llamacpp"]
    return {
        column: rate.median / max(peer.rates[column].median for peer in peers) for column, rate in ours.rates.items()
    }
