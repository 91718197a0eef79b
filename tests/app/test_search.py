"""The tuner's real decision code, on simulated timings with 3% noise and a slow drift."""

import dataclasses
import math

import pytest

from redkiln.app.profiles.trial import Trial
from redkiln.app.stats.student import critical_t
from redkiln.app.tuner.harness import TimedRun
from redkiln.app.tuner.journal import Journal, forget_trials, open_journal
from redkiln.app.tuner.schedule import Request
from redkiln.app.tuner.search import Search
from redkiln.app.tuner.wording import describe_outcome
from redkiln.engine.common.errors import RedkilnError, Stopped
from redkiln.presets.knob import Knob
from support.simulated_harness import (
    Bursts,
    SimulatedHarness,
    adoption_rate,
    gaining,
    live_knob,
    simulate,
    start_up_knob,
    verdicts,
)

pytestmark = pytest.mark.slow

QUEUE, MMVQ = "env.GGML_VK_ALLOW_GRAPHICS_QUEUE", "env.GGML_VK_FORCE_MMVQ"


@pytest.mark.parametrize("knob", [start_up_knob(), live_knob()], ids=["start-up", "live"])
def test_a_knob_that_does_nothing_is_almost_never_adopted(knob):
    assert adoption_rate(knob, gaining(0), 600) <= 0.01


@pytest.mark.parametrize(("knob", "gain"), [(start_up_knob(), 0.06), (live_knob(), 0.06), (live_knob(), 0.03)])
def test_a_real_gain_is_mostly_adopted(knob, gain):
    assert adoption_rate(knob, gaining(gain), 200) >= 0.8


@pytest.mark.parametrize("knob", [start_up_knob(), live_knob()], ids=["start-up", "live"])
def test_bursts_of_outside_load_neither_fake_a_gain_nor_hide_one(knob):
    assert adoption_rate(knob, gaining(0), 200, Bursts) < 0.01
    assert adoption_rate(knob, gaining(0.1), 50, Bursts) >= 0.8


def test_a_short_budget_settles_its_best_lead_before_it_opens_another_knob():
    knobs = live_knob(promise=0.9), *(start_up_knob(number) for number in range(4))
    for seed in range(20):
        harness = SimulatedHarness(lambda change: (1.28 if "flash_attention" in change else 1, 1), seed, load_s=20)
        outcome = simulate(harness, *knobs, budget_s=30)
        assert outcome.result.change == {"flash_attention": True}
        assert [trial.verdict for trial in outcome.trials] == ["won", *["deferred"] * 4]


def test_a_tune_with_knobs_left_has_spent_most_of_its_budget():
    knobs = [start_up_knob(number) for number in range(6)]
    outcomes = [simulate(SimulatedHarness(gaining(0), seed), *knobs, budget_s=180) for seed in range(20)]
    assert all(outcome.left_over and 0.7 * 180 < outcome.elapsed_s < 1.5 * 180 for outcome in outcomes)


def test_heavy_load_does_not_keep_a_doubtful_knob_running_far_past_the_budget():
    harnesses = [SimulatedHarness(gaining(0), seed, noise=0.15, bursts=Bursts(seed, 20, 1, 1)) for seed in range(20)]
    outcomes = [simulate(harness, live_knob(), budget_s=60) for harness in harnesses]
    timed_out = [one for one in outcomes if "the time ran out" in one.trials[0].reason]
    assert timed_out and all(one.left_over and one.elapsed_s < 80 for one in timed_out)


def test_a_lead_that_is_left_over_is_named_and_taken_first_by_the_next_tune():
    def stop_at_the_lead(events):
        for event in events:
            harness.is_stopped |= isinstance(event, Trial) and event.stage == "confirm"
        return event

    class Stoppable(SimulatedHarness):
        is_stopped = False

        def time_run(self, work):
            if self.is_stopped:
                raise Stopped
            return super().time_run(work)

    harness, journal = Stoppable(gaining(0.3)), Journal()
    said = describe_outcome(stop_at_the_lead(Search(harness, Request([live_knob()]), journal).run()))
    assert "faster, but is not checked yet" in said and "Nothing" not in said
    outcome = simulate(
        SimulatedHarness(gaining(0.3)), start_up_knob(promise=1), live_knob(), journal=journal, budget_s=1
    )
    assert verdicts(outcome) == {"live": "won", "start-up-0": "deferred"}


def test_steady_load_cannot_make_fewer_threads_win():
    class Crowded(SimulatedHarness):
        def situation(self):
            self.change = {"threads": 8} | self.change
            return super().situation()

        def time_run(self, work):
            return dataclasses.replace((yield from super().time_run(work)), is_busy=True)

    def verdict(threads):
        harness = Crowded(lambda change: (1.3 if change.get("threads") == threads else 1, 1))
        return simulate(harness, Knob(id="threads", settings={"threads": threads})).trials[0].verdict

    assert (verdict(4), verdict(16)) == ("void", "won")


def test_a_knob_that_makes_some_runs_stall_does_not_win_by_the_repeats():
    class Stalling(SimulatedHarness):
        def time_run(self, work):
            run = yield from super().time_run(work)
            stalls = self.change and self._rng.random() < 0.4
            return TimedRun({name: rate / 3 for name, rate in run.rates.items()}) if stalls else run

    assert sum(bool(simulate(Stalling(gaining(0.05), seed), live_knob()).result) for seed in range(30)) <= 3


@pytest.mark.parametrize(
    ("timed_on", "texts"), [("mixed", {"prose", "code"}), ("code", {"code"}), ("chats", {"chats"})]
)
def test_both_arms_are_timed_on_the_same_texts_of_the_kind_that_is_asked_for(timed_on, texts):
    class Noting(SimulatedHarness):
        def time_run(self, work):
            timed[bool(self.change)].add((work.text, work.variant))
            return super().time_run(work)

    timed = {False: set(), True: set()}
    assert simulate(Noting(gaining(0.3)), live_knob(), timed_on=timed_on).result
    warm_up = {("prose", 0)} if timed_on != "mixed" else set()
    assert timed[False] == timed[True] and {text for text, _ in timed[True] - warm_up} == texts


@pytest.mark.parametrize(
    ("risk", "freedom", "tabled"), [(0.005, 1, 63.657), (0.005, 3, 5.841), (0.001, 8, 4.501), (0.001, 60, 3.232)]
)
def test_students_t_is_the_tables(risk, freedom, tabled):
    assert critical_t(risk, freedom) == pytest.approx(tabled, abs=0.001)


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
