"""The tuner's real decision code, on simulated timings with 3% noise and a slow drift."""

import math

import pytest

from redkiln.app.tuner.harness import TimedRun
from redkiln.app.tuner.journal import Journal, forget_trials, open_journal
from redkiln.app.tuner.wording import describe_outcome
from redkiln.engine.common.errors import RedkilnError, Stopped
from redkiln.presets.knob import Knob
from support.simulated_harness import SimulatedHarness, live_knob, simulate, start_up_knob, verdicts

pytestmark = pytest.mark.slow

QUEUE, MMVQ = "env.GGML_VK_ALLOW_GRAPHICS_QUEUE", "env.GGML_VK_FORCE_MMVQ"


def gaining(decode, prefill=0.0):
    return lambda change: (1 + decode, 1 + prefill) if change else (1, 1)


def adoption_rate(knob, factors, runs):
    rate = sum(simulate(SimulatedHarness(factors, seed), knob).result is not None for seed in range(runs)) / runs
    print(f"adopted in {rate:.1%} of {runs}")
    return rate


@pytest.mark.parametrize("knob", [start_up_knob(), live_knob()], ids=["start-up", "live"])
def test_a_knob_that_does_nothing_is_almost_never_adopted(knob):
    assert adoption_rate(knob, gaining(0), runs=600) <= 0.01


@pytest.mark.parametrize(("knob", "gain"), [(start_up_knob(), 0.06), (live_knob(), 0.06), (live_knob(), 0.03)])
def test_a_real_gain_is_mostly_adopted(knob, gain):
    assert adoption_rate(knob, gaining(gain), runs=200) >= 0.8


@pytest.mark.parametrize(("duds_ahead", "at_least"), [(0, 95), (2, 80)])
def test_with_slow_loads_a_winner_is_adopted_within_half_an_hour(duds_ahead, at_least):
    knobs = *(start_up_knob(2 + number, promise=0.3) for number in range(duds_ahead)), start_up_knob(0)
    minutes = []
    for seed in range(100):
        harness = SimulatedHarness(lambda change: (1.15 if QUEUE in change else 1, 1), seed, load_s=60)
        outcome = simulate(harness, *knobs, budget_s=1800)
        minutes.append(outcome.elapsed_s / 60 if verdicts(outcome)["start-up-0"] == "won" else math.inf)
    print(f"median {sorted(minutes)[50]:.0f} minutes; within 30: {sum(taken <= 30 for taken in minutes)} of 100")
    assert sum(taken <= 30 for taken in minutes) >= at_least


def test_a_win_may_not_cost_the_other_rate_unless_that_is_the_goal():
    assert verdicts(simulate(SimulatedHarness(gaining(0.2, -0.08)), live_knob())) == {"live": "trade-off"}
    assert verdicts(simulate(SimulatedHarness(gaining(0.2, -0.08)), live_knob(), goal="decode")) == {"live": "won"}
    assert verdicts(simulate(SimulatedHarness(gaining(0.2, -0.08)), live_knob(), goal="prefill"))["live"] != "won"


def test_two_winners_that_lose_together_are_not_both_adopted():
    harness = SimulatedHarness(lambda change: ([1, 1.2, 0.9][len(change)], 1))
    outcome = simulate(harness, start_up_knob(0), start_up_knob(1))
    assert sorted(verdicts(outcome).values()) == ["slower", "won"] and len(outcome.result.change) == 1


def test_harm_that_only_adds_up_is_caught_against_the_start():
    harness = SimulatedHarness(lambda change: (1.2 ** len(change), 1), harm=lambda change: 0.007 * len(change))
    outcome = simulate(harness, start_up_knob(0), start_up_knob(1))
    assert outcome.result.change == {QUEUE: "1"}
    assert outcome.trials[1].verdict == "degraded" and "Together" in outcome.trials[1].reason


def test_harm_that_adds_up_from_tune_to_tune_is_caught():
    def second_tune(each):
        first = simulate(SimulatedHarness(gaining(0.3)), start_up_knob(0))
        harness = SimulatedHarness(gaining(0.3), harm=lambda change: each * len(change), adopted=list(first.trials))
        return simulate(harness, start_up_knob(1))

    assert second_tune(0.004).result.grade.kl_mean == 0.008
    assert second_tune(0.009).result is None and verdicts(second_tune(0.009)) == {"start-up-1": "degraded"}


def test_accepting_a_knob_later_reopens_its_trial():
    journal, harness = Journal(), SimulatedHarness(gaining(0.3), harm=lambda change: 0.05 * len(change))
    assert simulate(harness, live_knob(), journal=journal).result is None
    assert simulate(harness, live_knob(), journal=journal, accepted=["live"]).trials[0].harm_was_accepted


def test_an_unfinished_tune_outlasts_another_and_an_undo_keeps_what_killed_one(tmp_path):
    path, journal = tmp_path / "tune.json", Journal(software="1", question="first")
    simulate(SimulatedHarness(gaining(0.3)), live_knob(), journal=journal)
    journal.save(path)
    other = open_journal(path, "1", "second", start_over=False)
    other.running = "hangs=1"
    other.save(path)
    assert not other.trials and open_journal(path, "1", "first", start_over=False).results == journal.results
    forget_trials(path)
    after = open_journal(path, "1", "first", start_over=False)
    assert not after.trials and after.fatal == ["hangs=1"]


def test_winners_stack_and_are_measured_together():
    def factors(change):  # the second gains only once the first is on
        return (1 + 0.5 * (QUEUE in change)) * (1 + 0.2 * ({QUEUE, MMVQ} <= change.keys())), 1

    result = simulate(SimulatedHarness(factors), start_up_knob(0), start_up_knob(1)).result
    assert result.change == {QUEUE: "1", MMVQ: "1"} and result.speeds.decode.gain == pytest.approx(0.8, abs=0.1)


def test_a_degraded_value_gives_way_to_the_next_fastest_unless_it_is_accepted():
    knob = Knob(id="kv", settings={"kv_type": ["q8_0", "q4_0"]})

    def best(**request):
        speed, harm = {None: 1, "q8_0": 1.1, "q4_0": 1.4}, {None: 0, "q8_0": 0.003, "q4_0": 0.05}
        harness = SimulatedHarness(lambda c: (speed[c.get("kv_type")], 1), harm=lambda c: harm[c.get("kv_type")])
        return simulate(harness, knob, **request).result.change

    assert best() == {"kv_type": "q8_0"}
    assert best(accept=lambda trial: True) == {"kv_type": "q4_0"}


def test_for_long_context_fitting_more_is_a_win():
    knob = Knob(id="kv", settings={"kv_type": "q8_0"})
    assert simulate(SimulatedHarness(gaining(-0.01)), knob).result is None
    outcome = simulate(SimulatedHarness(gaining(-0.01)), knob, goal="long")
    assert outcome.result and "65,536 fits" in outcome.trials[0].reason


def test_a_winning_engine_brings_its_own_knobs():
    engines = [Knob(id=name, settings={"runtime": name}, promise=1) for name in ("hip", "vulkan")]
    queues = Knob(id="queues", env={"GPU_MAX_HW_QUEUES": "1"})
    harness = SimulatedHarness(lambda change: (1.3 if "runtime" in change else 1, 1))
    assert verdicts(simulate(harness, *engines, start_up_knob(), queues)) == {"hip": "won", "queues": "no gain"}


def test_the_budget_is_kept_and_the_next_tune_goes_on_from_there():
    knobs, journal = [start_up_knob(number, promise=number / 10) for number in range(6)], Journal()
    first = simulate(SimulatedHarness(gaining(0), load_s=60), *knobs, journal=journal)
    assert first.elapsed_s <= 900 and first.trials[0].knob == "start-up-5"
    assert (first.trials[0].verdict, first.trials[-1].verdict) == ("no gain", "deferred")
    second = simulate(SimulatedHarness(gaining(0), load_s=60), *knobs, journal=journal, budget_s=None)
    assert second.trials[0] == first.trials[0] and not second.left_over


def test_cancelling_keeps_what_was_measured():
    def consult(knob, _trials):
        if knob.id == "start-up-1":
            raise Stopped
        return knob.id != "live"

    outcome = simulate(SimulatedHarness(gaining(0.3)), live_knob(), start_up_knob(0), start_up_knob(1), consult=consult)
    assert list(verdicts(outcome).values()) == ["skipped", "won", "deferred"]
    assert outcome.cancelled and outcome.result.change == {QUEUE: "1"}


def test_a_start_that_is_already_wrong_ends_the_tune():
    with pytest.raises(RedkilnError, match="far from llama"):
        simulate(SimulatedHarness(gaining(0.2), harm=lambda _: 0.5), live_knob())


def test_a_disturbed_run_is_replaced_and_many_end_the_trial():
    class Disturbed(SimulatedHarness):
        every, runs = 9, 0

        def time_run(self, work):
            run, self.runs = (yield from super().time_run(work)), self.runs + 1
            return run if self.runs % self.every else TimedRun({"decode": 1, "prefill": 1}, "Something else ran.")

    (trial,) = simulate(Disturbed(gaining(0.2)), live_knob()).trials
    assert trial.verdict == "won" and trial.speeds.disturbed_runs and trial.speeds.decode.off.lowest > 50
    Disturbed.every = 1
    outcome = simulate(Disturbed(gaining(0.2)), live_knob(), budget_s=None)
    (trial,) = outcome.trials
    assert trial.verdict == "void" and "Something else ran" in trial.reason
    assert describe_outcome(outcome).startswith("1 trial could not be timed. Something else ran. Tune again")


def test_layers_that_move_between_arms_end_the_trial():
    class Crowded(SimulatedHarness):
        def situation(self):
            self.change = self.change | ({"gpu_layers": 20} if self.change else {})
            return super().situation()

    assert "placed differently" in simulate(Crowded(gaining(0.2)), start_up_knob()).trials[0].reason
