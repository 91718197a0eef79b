"""A machine that exists only as numbers: the tuner's real search runs on it, on its clock."""

import math
import random
from dataclasses import dataclass, field
from pathlib import Path

from redkiln.app.stats.verdict import Grade
from redkiln.app.tuner.harness import TimedRun, needs_reload
from redkiln.app.tuner.journal import Journal
from redkiln.app.tuner.offers import Situation
from redkiln.app.tuner.schedule import Request
from redkiln.app.tuner.search import Search
from redkiln.engine.api.events import Loaded, Progress
from redkiln.engine.gguf.header import Header
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.runtimes.installed import Runtime
from redkiln.engine.settings import parse_settings
from redkiln.presets.knob import Knob

VULKAN = Runtime("vulkan", "llama.cpp Vulkan", "llamacpp", "", "vulkan", "1")
HIP = Runtime("hip", "llama.cpp HIP", "llamacpp", "", "hip", "1", "gfx1100")
XTX = Gpu(name="Radeon RX 7900 XTX", source="sysfs", handle="", gfx="gfx1100")
HEADER = Header(Path(), {"general.architecture": "llama", "llama.block_count": 32}, {})
START = {"engine": "llamacpp", "runtime": "vulkan", "context": 8192, "prefill_chunk": 512, "gpu_layers": 33}
VARIABLES = ["ALLOW_GRAPHICS_QUEUE", "FORCE_MMVQ", "DISABLE_COOPMAT", "DISABLE_FUSION", "DISABLE_ASYNC", "DISABLE_F16"]


def start_up_knob(number=0, **fields):
    return Knob(id=f"start-up-{number}", env={f"GGML_VK_{VARIABLES[number]}": "1"}, **fields)


def live_knob(**fields):
    return Knob(**{"id": "live", "settings": {"flash_attention": True}} | fields)


class Bursts:
    """Outside load that comes and goes. Each burst leaves us 30% to 85% of our speed, and `seen` of them are sensed."""

    def __init__(self, seed, busy_s=3.0, calm_s=7.0, seen=0.5):
        self._rng, self._means, self._seen = random.Random(f"bursts {seed}"), (calm_s, busy_s), seen
        self._is_busy, self._until, self._speed, self._is_seen = True, 0.0, 1.0, False

    def stretch(self, now, work_s):
        """How long that much work takes from `now`, and for how much of that a sensor sees load."""
        started, seen_s = now, 0.0
        while work_s > 1e-9:
            while self._until <= now:
                self._is_busy = not self._is_busy
                self._until += self._rng.expovariate(1 / self._means[self._is_busy])
                self._speed = self._rng.uniform(0.3, 0.85) if self._is_busy else 1.0
                self._is_seen = self._is_busy and self._rng.random() < self._seen
            span = min(work_s / self._speed, self._until - now)
            now, work_s, seen_s = now + span, work_s - span * self._speed, seen_s + span * self._is_seen
        return now - started, seen_s


@dataclass
class SimulatedHarness:
    factors: object
    """From the keys that are changed to (decode, prefill) as multiples of the start's rates."""
    seed: int = 0
    load_s: float = 5.0
    noise: float = 0.03
    start_noise: float = 0.015
    """What differs from one worker to the next, on top of that."""
    harm: object = lambda change: 0.0
    bursts: Bursts | None = None
    rates: tuple = (100, 2000)
    now: float = 0.0
    change: dict = field(default_factory=dict)
    loads: int = 0
    adopted: list = field(default_factory=list)

    def __post_init__(self):
        self._rng, self._is_loaded = random.Random(self.seed), True
        self._phase = self._rng.uniform(0, math.tau)
        self._start_noise = 0.0
        self.now += self.load_s

    def clock(self):
        return self.now

    def switch(self, change):
        reloads = not self._is_loaded or needs_reload(change, self.change)
        self.now += self.load_s if reloads else 0.1 * (change != self.change)
        if reloads:
            self.loads, self._start_noise = self.loads + 1, self._rng.gauss(0, self.start_noise)
        self.change, self._is_loaded = change, True
        yield Progress("Switching")
        return reloads

    def situation(self):
        settings = parse_settings(START, self.change)
        longest = 65536 if settings.kv_type == "q8_0" else 32768
        loaded = Loaded("llamacpp", "Simulated card", "", settings, longest_context=longest)
        return Situation(loaded, HIP if settings.runtime == "hip" else VULKAN, [VULKAN, HIP], XTX, HEADER)

    def time_run(self, work):
        # As a card warms and cools: 4% either way, over ten minutes.
        drift = 0.04 * math.sin(self._phase + self.now * math.tau / 600)
        decode, prefill = (
            rate * factor * math.exp(drift + self._start_noise + self._rng.gauss(0, self.noise))
            for rate, factor in zip(self.rates, self.factors(self.change), strict=True)
        )
        started, (prefill_s, early) = self.now, self.spend(work.prompt_tokens / prefill)
        decode_s, late = self.spend(work.steps / decode)
        yield Progress("Timing")
        rates = {"decode": work.steps / decode_s, "prefill": work.prompt_tokens / prefill_s}
        return TimedRun(rates, is_busy=early + late > 0.25 * (self.now - started))

    def spend(self, work_s):
        taken_s, seen_s = self.bursts.stretch(self.now, work_s) if self.bursts else (work_s, 0)
        self.now += taken_s
        return taken_s, seen_s

    def card_in_use(self):
        return None

    def reference_kl(self):
        self.now, self.graded, self._is_loaded = self.now + 3 * (self.load_s + 15), True, False
        yield Progress("Grading")
        return self.harm({})

    def grade(self, change, over):
        is_first = not getattr(self, "graded", False)
        self.now, self.graded, self._is_loaded = self.now + (4 if is_first else 1) * (self.load_s + 15), True, False
        tuned = {key: value for trial in self.adopted for key, value in trial.change.items()}
        kl = self.harm(tuned | (over or {}) | change) - (0 if over is None else self.harm(tuned | over))
        yield Progress("Grading")
        verdict = "degraded" if kl > 0.01 else "equivalent"
        return Grade(verdict=verdict, reason=f"KL {kl:.3f}.", kl_mean=kl, top1=0.9, limit=0.01)


def simulate(harness, *knobs, journal=None, **request):
    *_, outcome = Search(harness, Request(list(knobs), **request), journal or Journal()).run()
    return outcome


def gaining(decode, prefill=0.0):
    return lambda change: (1 + decode, 1 + prefill) if change else (1, 1)


def adoption_rate(knob, factors, tunes, bursts=None):
    """`bursts` makes the outside load for a seed."""
    harnesses = (SimulatedHarness(factors, seed, bursts=bursts and bursts(seed)) for seed in range(tunes))
    return sum(simulate(harness, knob).result is not None for harness in harnesses) / tunes


def verdicts(outcome):
    return {trial.knob: trial.verdict for trial in outcome.trials}
