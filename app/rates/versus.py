"""Both engines on one model in one run: the benchmark behind the figures in the docs."""

import statistics
import time
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from redkiln.app.library.hub.obtain import obtain
from redkiln.app.session.session import Session
from redkiln.engine.api.events import Event, Finished, Loaded, Progress
from redkiln.engine.common.errors import EngineFailure, RedkilnError
from redkiln.engine.gguf.header import read_header
from redkiln.engine.hardware.detection import detect_gpus, select_gpu
from redkiln.engine.hardware.sensors import Sensors
from redkiln.engine.settings import Overrides
from redkiln.engine.worker.messages import Adjust, Measure

_SHORT_PROMPT = 16
TURN, TURN_TOKENS = "turn", 32
_AS_ALONE = {"llamacpp": {"env.GOMP_SPINCOUNT": "300000"}}
"""OpenMP's own default: our short spin would slow the peer where it computes on the CPU."""


@dataclass(frozen=True)
class Arm:
    title: str
    bare: bool = False
    variant: Overrides = field(default_factory=dict)
    """Another way to prefill. Such an arm does not decode."""


ARMS = {
    "llamacpp": (Arm("llama.cpp"), Arm("llama.cpp, no sampling", bare=True)),
    "triton": (
        Arm("Triton"),
        Arm("Triton, no sampling", bare=True),
        *(
            Arm(f"Triton, {whose} GEMM and attention", variant={"prefill_gemm": way, "prefill_attention": way})
            for whose, way in (("our", "triton"), ("the vendor's", "vendor"))
        ),
    ),
}


@dataclass(frozen=True)
class Plan:
    prefills: tuple[int, ...]
    depth: int
    steps: int
    runs: int
    variants: bool = True
    turn_after: int = 0
    """Tokens in the cache before the turn. With 0, no turn is timed."""

    def columns(self) -> dict[str, tuple[int, int]]:
        """Each column's prompt length and reply length."""
        columns = {f"prefill {tokens}": (tokens, 1) for tokens in self.prefills} | {
            "decode": (_SHORT_PROMPT, self.steps)
        }
        return columns | ({f"decode at {self.depth}": (self.depth, self.steps)} if self.depth else {})


class Rate(msgspec.Struct, frozen=True):
    median: float
    lowest: float
    highest: float


class ExpertUse(msgspec.Struct, frozen=True):
    """Distinct experts in a layer, over one decode run."""

    used: float
    if_uniform: float
    of: int
    hit_rate: float | None = None
    hit_rate_if_uniform: float | None = None
    missed_bytes_per_token: float | None = None


class ArmResult(Event, frozen=True):
    title: str
    loaded: Loaded
    load_s: float
    vram_bytes: int | None
    rates: dict[str, Rate]
    experts: ExpertUse | None = None
    turn_ms: Rate | None = None
    """The time to the first token."""


def run_versus(spec: str, overrides: Overrides, plan: Plan) -> Iterator[Event]:
    """Yield progress, and an `ArmResult` as each arm ends. Each engine has a fresh worker."""
    yield from obtain(spec)  # so that no load time includes a download
    context = max(prompt + reply for prompt, reply in plan.columns().values())
    context = max(context, plan.turn_after + TURN_TOKENS + 1 if plan.turn_after else 0)
    for engine, arms in ARMS.items():
        settings = {"context": context, "profile": False, "speculation": "off"} | _AS_ALONE.get(engine, {})
        settings |= overrides | {"engine": engine}
        with Session(spec, settings) as session:
            yield from _run_engine(session, [arm for arm in arms if plan.variants or not arm.variant], plan)
            ran = session.loaded and session.loaded.settings
        if ran and ran.gpu_layers and ran.expert_offload == "layers":  # its other way wins at decode
            with Session(spec, settings | {"expert_offload": "cache"}) as session:
                yield from _run_engine(session, [Arm(f"{arm.title}, expert cache", arm.bare) for arm in arms], plan)


def _run_engine(session: Session, arms: list[Arm], plan: Plan) -> Iterator[Event]:
    sensors = Sensors(select_gpu(detect_gpus(), session.settings().gpu))
    idle = sensors.read().gpu_memory_used
    started = time.perf_counter()
    yield from session.load()
    load_s, loaded = time.perf_counter() - started, session.loaded
    for arm in arms:
        if arm.variant:
            try:
                *_, adjusted = session.run(Adjust(session.overrides() | arm.variant))
            except EngineFailure:
                raise
            except RedkilnError:  # this model cannot go that way, so the row is left out
                continue
            assert isinstance(adjusted, Loaded)
            loaded = adjusted
        rates, experts = {}, None
        for column, (prompt, reply) in plan.columns().items():
            if reply == 1 or not arm.variant:
                runs = yield from _measure(session, arm, column, _job(session, arm, prompt, reply), plan.runs)
                rates[column] = _spread(run.prefill_tps if reply == 1 else run.decode_tps for run in runs)
                experts = _expert_use(session, runs[-1]) if column == "decode" else experts
        turn_ms = None
        if plan.turn_after:
            job = msgspec.structs.replace(_job(session, arm, TURN_TOKENS, 1), depth=plan.turn_after, is_turn=True)
            runs = yield from _measure(session, arm, TURN, job, plan.runs)
            turn_ms = _spread(1000 * (run.ttft_s or 0) for run in runs)
        used = sensors.read().gpu_memory_used
        assert loaded
        yield ArmResult(
            arm.title, loaded, load_s, None if used is None or idle is None else used - idle, rates, experts, turn_ms
        )


def _job(session: Session, arm: Arm, prompt: int, reply: int) -> Measure:
    assert session.loaded
    sampling = msgspec.structs.replace(session.loaded.settings.sampling(), max_tokens=reply, stop=(), seed=0)
    return Measure(prompt, sampling, arm.bare)


def _measure(
    session: Session, arm: Arm, column: str, job: Measure, runs: int
) -> Generator[Event, None, list[Finished]]:
    assert session.loaded
    results = []
    for run in range(runs + 1):
        yield Progress(f"{arm.title}: {column}", run, runs + 1)
        variant = run if session.loaded.settings.offloads_experts else 0
        *_, finished = session.run(msgspec.structs.replace(job, variant=variant))
        assert isinstance(finished, Finished)
        results.append(finished)
    return results[1:]  # the first run warms up


def _spread(figures: Iterable[float | None]) -> Rate:
    timed = [figure or 0.0 for figure in figures]
    return Rate(statistics.median(timed), min(timed), max(timed))


def _expert_use(session: Session, finished: Finished) -> ExpertUse | None:
    if finished.distinct_experts is None or session.model is None:
        return None
    header = read_header(Path(session.model.path))
    experts, each_step = header.hyperparameter("expert_count"), header.hyperparameter("expert_used_count")
    never_chosen = (1 - each_step / experts) ** finished.generated_tokens
    return ExpertUse(
        finished.distinct_experts,
        experts * (1 - never_chosen),
        experts,
        finished.expert_hit_rate,
        finished.expert_held_share,
        finished.missed_bytes_per_token,
    )


def speedups(results: list[ArmResult]) -> dict[str, float]:
    """Triton over llama.cpp's best, column by column. As in a chat, but a mixture's rates on the same given tokens."""
    chatting, given, *_ = (result for result in results if result.loaded.engine == "triton")
    peers = [result for result in results if result.loaded.engine == "llamacpp"]
    ratios = {
        column: rate.median / max(peer.rates[column].median for peer in peers)
        for column, rate in (given if given.experts else chatting).rates.items()
    }
    if chatting.turn_ms:
        ratios[TURN] = min(peer.turn_ms.median for peer in peers if peer.turn_ms) / chatting.turn_ms.median
    return ratios
