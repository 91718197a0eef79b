import numpy as np
import pytest

from redkiln.app.library.local.store import LocalModel
from redkiln.app.measure.battery import battery
from redkiln.app.stats.distribution import Distance
from redkiln.app.stats.verdict import compare_answers, judge
from redkiln.app.tuner.grade import Effort, Grader
from redkiln.engine.text.filler import filler_sentences
from support.commands import assert_clear_error, returned
from support.faulty_worker import SWITCH, faulty_starter
from support.in_process import redkiln
from support.models import write_tiny

pytestmark = pytest.mark.slow


def graded(grader, switch):
    return returned(grader.grade(switch))


SHORT = {"prefill_chunk": 128}
"""The long prompt has only to be longer than a chunk."""


@pytest.mark.exhaustive
def test_smollm2_tells_a_lossy_switch_from_rounding(smollm2):
    with Grader(
        LocalModel("smollm2", str(smollm2), 0), Effort(steps=24, long_prompt=512, seeds=0), command_line=SHORT
    ) as grader:
        assert graded(grader, {"kv_type": "q4_0"}).verdict == "degraded"
        assert graded(grader, {"kv_type": "q8_0"}).verdict == "equivalent"


TINY_EFFORT = Effort(steps=24, long_prompt=1024, cases_each=1, seeds=1, patience_s=5)


def test_a_setting_against_itself_is_identical(tiny, short_texts):
    with Grader(tiny, TINY_EFFORT, faulty_starter(lambda: fault), {"threads": 1}) as grader:
        fault = "none"
        itself = graded(grader, {"kv_type": "f16"})
        assert (itself.verdict, itself.kl_mean, itself.top1) == ("identical", 0, 1)
        assert "same off and on" in itself.notes[0] and "answers tell little" in itself.notes[-1]
        fault = "crash"
        crashed = graded(grader, SWITCH)
        assert crashed.verdict == "degraded" and "process ended" in crashed.reason


def test_a_baseline_that_is_wrong_too_makes_the_grade_inconclusive(tiny, short_texts):
    with Grader(tiny, TINY_EFFORT, faulty_starter(lambda: "always"), {"threads": 1}) as grader:
        grade = graded(grader, {"kv_type": "f16"})
    assert grade.verdict == "inconclusive" and "llama.cpp on the CPU" in grade.reason


def spread_about(mean):
    divergences = np.random.default_rng(0).exponential(1, 400)
    return Distance(list(divergences * mean / divergences.mean()), ("decode",) * 400, 0.9, False)


@pytest.mark.parametrize(
    ("floor", "change", "verdict"),
    [
        (0.001, 0.009, "equivalent"),
        (0.001, 0.011, "degraded"),
        (0.012, 0.023, "equivalent"),
        (0.012, 0.025, "degraded"),
        (0.021, 0.029, "equivalent"),
        (0.021, 0.035, "degraded"),
        (0.2, 0.2, "inconclusive"),
    ],
)
def test_the_limit_follows_the_floor_within_bounds(floor, change, verdict):
    assert judge(spread_about(change), spread_about(floor), None, None).verdict == verdict


def test_only_a_reliable_loss_counts_against_a_switch():
    off = {"flaky": [True, False], "slips": [True, True], "never": [False, False]}
    on = {"flaky": [False, True], "slips": [True, False], "never": [False, False]}
    answers = compare_answers(off, on)
    assert (
        answers.wavering == ("flaky",)
        and judge(spread_about(0.002), spread_about(0.002), answers, 0).verdict == "equivalent"
    )
    lost = judge(spread_about(0.002), spread_about(0.002), compare_answers(off, on | {"slips": [False, False]}), 0)
    assert lost.verdict == "degraded" and "slips" in lost.reason


def test_no_checker_is_satisfied_by_silence_or_another_cases_answer():
    cases = {case.name: case for case in battery(4, 30)}
    assert len(cases) == 15 and not any(case.accepts("I do not know.") for case in cases.values())
    first, second = map(int, cases["arithmetic 3"].question.partition("?")[0].split()[2::2])
    assert cases["arithmetic 3"].accepts(f"It is {first + second}.") and not cases["arithmetic 3"].accepts(
        f"{first + second}0"
    )
    home, away = (sentence.split()[-1] for sentence in cases["extraction 1"].question.split(".")[:2])
    assert cases["extraction 1"].accepts(f"In {home}.") and not cases["extraction 1"].accepts(f"In {away}, or {home}.")


def test_filler_is_seeded_and_no_run_of_words_repeats():
    sentences = filler_sentences(20_000, seed=0)
    words = " ".join(sentences).split()
    runs = [tuple(words[at : at + 8]) for at in range(len(words) - 7)]
    assert len(set(runs)) == len(runs) > 262_144 and sentences[:5] == filler_sentences(5, seed=0)


def test_what_cannot_be_graded_is_refused(tiny_model):
    assert_clear_error(redkiln("grade", tiny_model), "nothing to grade")
    assert_clear_error(redkiln("grade", tiny_model, "--set", "temperature=1"), "has no grade")


@pytest.mark.exhaustive
def test_an_extreme_tail_skip_is_degraded(tmp_path):
    path = write_tiny(tmp_path, "qwen3moe", "Q4_K", layers=1, experts=24, experts_used=4)
    tiered = {"engine": "triton", "expert_cache": "1MiB", "threads": 1}
    effort = Effort(steps=12, long_prompt=768, seeds=0)
    with Grader(LocalModel("mixture", str(path), 0), effort, command_line=tiered) as grader:
        grade = graded(grader, {"tail_skip": 1})
    assert grade.verdict == "degraded" and grade.kl_by_phase["prefill"] == 0 < grade.kl_by_phase["decode"]
