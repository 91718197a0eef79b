"""Choosing among runtimes, each played by a scripted worker."""

import threading

import pytest

from redkiln.engine.api.events import Finished, Loaded
from redkiln.engine.common.errors import RedkilnError, Stopped
from redkiln.engine.runtimes import race, routes
from redkiln.engine.runtimes.installed import Runtime
from redkiln.engine.settings import Settings
from redkiln.engine.worker.messages import Load
from support import sysfs

VULKAN = Runtime("vulkan", "llama.cpp Vulkan", "llamacpp", "", "vulkan", "1")
ROCM = Runtime("rocm", "Triton", "triton", "", "rocm", "1", "gfx1100")
HIP = Runtime("hip", "llama.cpp HIP", "llamacpp", "", "hip", "1", "gfx1100")
CUDA_TORCH = Runtime("app", "Triton", "triton", "", "cuda", "1")
CPU = Runtime("app", "llama.cpp CPU", "llamacpp", "", "cpu", "1")


@pytest.fixture
def launch(machine, tiny_model, monkeypatch):
    """`rates` gives each installed runtime's (prefill, decode), or the error that it loads with."""

    def run(rates, card=sysfs.XTX, stop_while_timing=False, **overrides):
        machine(card)
        for module in (race, routes):
            monkeypatch.setattr(module, "installed_runtimes", lambda: [*rates, CPU])
        started, running, escape = [], [], threading.Event()

        class Scripted:
            patience_s = None

            def __init__(self, runtime, *_):
                assert not running, "two workers would hold the GPU at once"
                self.runtime = runtime
                started.append(runtime.id), running.append(self)

            def close(self):
                running.clear()

            def run(self, job, stop=None, enough=None):
                if isinstance(outcome := rates.get(self.runtime), str):
                    raise RedkilnError(outcome)
                if stop_while_timing and not isinstance(job, Load):
                    escape.set()
                loaded = Loaded(self.runtime.engine, "card", "", Settings(context=4096))
                yield loaded if isinstance(job, Load) else Finished("max_tokens", 1, 0, 1, *outcome, 0.1)

        *_, loaded = race.Launch(str(tiny_model), overrides, Scripted).run(escape)
        return loaded.settings.runtime, loaded.reason, started

    return run


def test_the_fastest_wins_and_the_result_is_kept_until_a_runtime_changes(launch):
    rates = {VULKAN: (2000, 120), ROCM: (3000, 100), HIP: (3500, 90)}
    winner, reason, started = launch(rates)
    assert (winner, started) == ("vulkan", ["rocm", "vulkan", "hip", "vulkan"])
    assert "race" in reason and "llama.cpp Vulkan 120 and 2,000" in reason
    assert launch(rates, temperature="0") == (winner, reason, ["vulkan"])
    newer = Runtime("rocm", "Triton", "triton", "", "rocm", "2", "gfx1100")
    assert launch({VULKAN: (2000, 120), newer: (3000, 150)})[0] == "rocm"


def test_a_failure_or_the_time_limit_costs_only_that_contender_another_try(launch, monkeypatch):
    rates = {VULKAN: (2000, 70), ROCM: "No room.", HIP: (2000, 60)}
    assert launch(rates)[2] == ["rocm", "vulkan", "hip", "vulkan"]
    assert launch(rates)[2] == ["rocm", "vulkan"]

    rates = {VULKAN: (2000, 70), ROCM: (2000, 60), HIP: (2000, 90)}
    with monkeypatch.context() as slow_loads:
        slow_loads.setattr(race, "_RACE_LIMIT_S", -1)
        winner, reason, _ = launch(rates, context="512")
    assert winner == "vulkan" and "HIP will be timed at the next load" in reason
    assert launch(rates, context="512")[::2] == ("hip", ["hip"])


def test_a_stop_ends_the_race_and_its_cut_lap_is_not_kept(launch):
    with pytest.raises(Stopped):
        launch({VULKAN: (9, 9), ROCM: (1, 1)}, stop_while_timing=True)
    assert launch({VULKAN: (9, 9), ROCM: (99, 99)})[0] == "rocm"


def test_when_nothing_loads_the_gpu_runtimes_cause_is_the_one_shown(launch):
    with pytest.raises(RedkilnError, match="No Vulkan driver"):
        launch({VULKAN: "No Vulkan driver.", ROCM: "No room.", CPU: "This build cannot use the card."})


def test_a_failed_self_check_leads_to_llamacpp_and_is_named(launch):
    winner, reason, started = launch({VULKAN: (1, 1), ROCM: "The Triton engine failed its self-check."})
    assert (winner, started) == ("vulkan", ["rocm", "vulkan"]) and "failed its self-check" in reason


def test_when_every_gpu_runtime_fails_the_cpu_runs_and_says_why(launch):
    winner, reason, _ = launch({VULKAN: "No Vulkan driver."})
    assert winner == "app" and "No Vulkan driver" in reason


def test_an_engine_that_was_asked_for_is_never_swapped(launch):
    with pytest.raises(RedkilnError, match="broken"):
        launch({VULKAN: (1, 1), ROCM: "broken"}, engine="triton")
    with pytest.raises(RedkilnError, match="broken"):
        launch({VULKAN: "broken"}, runtime="vulkan")
    assert launch({VULKAN: (1, 1), ROCM: (9, 9), HIP: (5, 5)}, engine="llamacpp")[::2] == ("hip", ["vulkan", "hip"])


@pytest.mark.parametrize(
    ("card", "torch", "words"),
    [(sysfs.RX_6800, ROCM, "RDNA2"), (sysfs.XTX, CUDA_TORCH, "ROCm build"), (sysfs.RX_9070, ROCM, "ROCm build")],
)
def test_triton_is_not_started_where_it_cannot_run(launch, card, torch, words):
    winner, reason, started = launch({VULKAN: (1, 1), torch: (9, 9)}, card)
    assert (winner, started) == ("vulkan", ["vulkan"]) and words in reason
