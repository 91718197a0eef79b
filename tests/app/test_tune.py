"""Whole tunes, through real workers and the real grade. Only the rates are scripted."""

import dataclasses
import os
import shlex
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

from redkiln.app.chat.recent import recent_turns
from redkiln.app.config.knobs import load_catalogue, named_knobs
from redkiln.app.profiles.store import Profile, ProfileStore
from redkiln.app.profiles.trial import Trial
from redkiln.app.session.session import Session
from redkiln.app.tuner.costs import calibrate
from redkiln.app.tuner.evaluator import TrialEvaluator
from redkiln.app.tuner.grade import Effort
from redkiln.app.tuner.harness import WorkerHarness
from redkiln.app.tuner.schedule import Request
from redkiln.app.tuner.server_command import server_command
from redkiln.app.tuner.tune import Tuning
from redkiln.engine.common.errors import RedkilnError, Stopped
from redkiln.engine.hardware.cpu import usable_cores
from redkiln.engine.worker.client import Worker
from redkiln.presets.knob import Knob
from support.commands import assert_clear_error, returned, wait_until
from support.faulty_worker import SWITCH, faulty_starter
from support.in_process import redkiln, redkiln_json
from support.staged import save_chats

QUICK = Effort(steps=24, cases_each=1, seeds=0, patience_s=20)
TEST_KNOB = Knob(id="test", settings=SWITCH, promise=0.9)
TWO_THREADS = Knob(id="threads", settings={"threads": 2})
TEST_FOLDERS = os.pathsep.join(map(str, Path(__file__).parents[:2]))
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("undisturbed", "short_texts")]


def tuned(model, knobs, command_line=None, fault="none"):
    tuning = Tuning(model, command_line or {}, faulty_starter(lambda: fault), QUICK)
    *_, outcome = tuning.run(Request(knobs))
    return tuning, outcome


def asked(model, *arguments):
    return redkiln_json("ask", model.path, "hello", "--max-tokens", 1, *arguments)


def adopt(model, settings, **fields):
    fields = {"software": {}, "chooses_engine": True, "engine": "llamacpp", "runtime": "app"} | fields
    ProfileStore(model, None).adopt(Profile(created="2026-01-01", settings=settings, **fields))


def test_from_one_thread_it_adopts_two_and_undo_restores_one(tiny, home):
    home.mkdir()
    (home / "config.toml").write_text("threads = 1\n")
    tuning, outcome = tuned(tiny, [TWO_THREADS])
    assert outcome.result.speeds.decode.gain == pytest.approx(1) and outcome.result.grade.verdict == "equivalent"
    assert [trial.verdict for trial in tuning.adopt()] == ["adopted"]
    reply = asked(tiny)
    assert reply["settings"]["threads"] == 2 and "tuned: threads=2" in reply["reason"] and not reply["notes"]
    assert "--threads 2 " in redkiln("tune", tiny.path, "--export").stdout

    (home / "config.toml").write_text("threads = 3\n")
    assert "The config file has threads=3, which overrides the tuned threads=2." in asked(tiny)["notes"]
    (home / "config.toml").write_text("threads = 1\n")
    assert redkiln_json("tune", tiny.path, "--undo") == {"undone": {"threads": 2}}
    assert asked(tiny)["settings"]["threads"] == 1
    assert_clear_error(redkiln("tune", tiny.path, "--undo"), "no tuned profile")


def test_a_knob_that_is_faster_but_wrong_is_refused_for_the_right_reason(tiny):
    fault, effort = "none", Effort(steps=24, seeds=0, patience_s=6)
    with WorkerHarness(tiny, faulty_starter(lambda: fault), effort, None) as harness:
        returned(harness.open({"threads": 1}))
        evaluator = TrialEvaluator(harness, returned(calibrate(harness, {}, "balanced", None)), Request([]), {})

        def evaluated(stage):
            trial = Trial(knob="test", value="on", change=SWITCH, stage=stage)
            while trial.verdict == "waiting":
                trial = returned(evaluator.take_step(trial, TEST_KNOB))
            return trial

        sound = evaluated("screen")
        assert sound.verdict == "won" and sound.speeds.decode.gain == pytest.approx(0.5)
        for fault, (stage, verdict, words) in {  # noqa: B007
            "prefill": ("grade", "degraded", "most in the prefill phase"),
            "decode": ("grade", "degraded", "changes what the model predicts"),
            "long prompt": ("grade", "degraded", "most in the long prompt phase"),
            "second turn": ("grade", "degraded", "most in the second turn phase"),
            "nan": ("grade", "failed", "not a number"),
            "crash": ("screen", "failed", "process ended"),
            "hang": ("screen", "failed", "hung for 6 s"),
            "deaf": ("screen", "no-op", "did not engage"),
        }.items():
            trial = evaluated(stage)
            assert trial.verdict == verdict and words in trial.reason, trial


def test_own_chats_reach_the_worker_and_no_file(tiny, home, monkeypatch):
    def run(worker, job, *rest, real=Worker.run):
        sent.update(message.text for message in getattr(job, "turns", ()))
        return real(worker, job, *rest)

    sent, tuning = set(), Tuning(tiny, {}, faulty_starter(), QUICK)
    monkeypatch.setattr(Worker, "run", run)
    request = Request([Knob(id="chunk", settings={"prefill_chunk": 64})], named=True, timed_on="chats")
    request = dataclasses.replace(request, recent_chats=partial(recent_turns, 5))
    with pytest.raises(RedkilnError, match="no saved chats"):
        list(tuning.run(request))
    save_chats("m", "My telltale question")
    *_, outcome = tuning.run(request)
    assert outcome.trials[0].verdict == "no gain" and sent == {"My telltale question"}
    holding = [path.name for path in home.rglob("*") if path.is_file() and b"telltale" in path.read_bytes()]
    assert holding and all(name.startswith("chats.") for name in holding)


def test_what_does_not_apply_or_does_not_combine_is_skipped_with_the_reason(tiny):
    knobs = [*named_knobs(load_catalogue(), ["graphics-queue"]), Knob(id="kv", settings={"kv_type": "q8_0"})]
    *_, outcome = Tuning(tiny, {"flash_attention": "off"}, faulty_starter(), QUICK).run(Request(knobs, named=True))
    reasons = {trial.knob: trial.reason for trial in outcome.trials if trial.verdict == "skipped"}
    assert "runtime is vulkan" in reasons["graphics-queue"] and "requires flash_attn" in reasons["kv"]


KILLED = """
import sys
from redkiln.app.library.hub.obtain import find_local
from redkiln.app.measure.disturbance import DisturbanceMonitor
from test_tune import TEST_KNOB, TWO_THREADS, tuned
DisturbanceMonitor.since = lambda *_: None
tuned(find_local(sys.argv[1]), [TEST_KNOB, TWO_THREADS], {"threads": 1}, "hang")
"""


def test_a_killed_tune_leaves_the_profile_and_no_worker_and_resumes_past_that_knob(tiny, home):
    adopt(tiny, {"prefill_chunk": 64})
    before = ProfileStore(tiny, None).path.read_bytes()
    tuner = subprocess.Popen([sys.executable, "-c", KILLED, tiny.path], env=os.environ | {"PYTHONPATH": TEST_FOLDERS})
    try:
        wait_until(lambda: (home / "hanging.pid").exists() and (home / "hanging.pid").read_text(), timeout=90)
        worker = psutil.Process(int((home / "hanging.pid").read_text()))
    finally:
        tuner.kill()
        tuner.wait()
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    assert ProfileStore(tiny, None).path.read_bytes() == before

    tuning, outcome = tuned(tiny, [TEST_KNOB, TWO_THREADS], {"threads": 1}, "hang")
    assert [trial.verdict for trial in outcome.trials] == ["skipped", "won"]
    assert "ended unexpectedly" in outcome.trials[0].reason and not list(home.glob("grade-*"))
    tuning.adopt()
    assert tuning.profile_in_use().settings == {"prefill_chunk": 64, "threads": 2}


def cancel(*_):
    raise Stopped


def loaded_with(model, **overrides):
    with Session(model, overrides) as session:
        *_, loaded = session.load()
    return loaded


def test_a_stale_profile_says_so_and_a_recheck_drops_what_no_longer_wins(tiny):
    trial = Trial(knob="kv-type", value="q8_0", change={"kv_type": "q8_0"}, verdict="adopted")
    adopt(tiny, trial.change, software={"driver": "", "runtime": "older"}, knobs=(trial,))
    stale = loaded_with(tiny)
    assert stale.settings.kv_type == "q8_0" and "stale: the runtime changed" in stale.notes[0]
    assert loaded_with(tiny, profile="off").settings.kv_type == "f16"
    tuning = Tuning(tiny, {}, faulty_starter(), QUICK)
    list(tuning.recheck(Request(load_catalogue(), consult=cancel)))
    assert not tuning.has_offer
    *_, outcome = tuning.recheck(Request(load_catalogue()))
    assert [(trial.label, trial.verdict) for trial in outcome.trials] == [("kv-type=q8_0", "no gain")]
    tuning.adopt()
    fresh = loaded_with(tiny)
    assert (fresh.settings.kv_type, fresh.notes) == ("f16", ())


def test_a_profile_serves_only_its_own_model_and_runtime(tiny, tiny_model):
    adopt(tiny, {"threads": 7}, runtime="vulkan")
    loaded = loaded_with(tiny)
    assert loaded.settings.threads == usable_cores() and "vulkan, is gone" in loaded.notes[0]
    assert not ProfileStore(replace(tiny, path=str(tiny_model)), None).history()


def test_the_server_command_quotes_the_path_and_carries_the_variables():
    settings = {"kv_type": "q8_0", "env.RADV_PERFTEST": "nogttspill", "prefill_chunk": 1024}
    profile = Profile(
        created="", engine="llamacpp", runtime="vulkan", chooses_engine=True, software={}, settings=settings
    )
    words = shlex.split(server_command(profile, "/my models/a;b.gguf", windows=False))
    assert words[:4] == ["RADV_PERFTEST=nogttspill", "llama-server", "--model", "/my models/a;b.gguf"]
    assert {"--ubatch-size": "1024", "--cache-type-v": "q8_0"}.items() <= dict(
        zip(words[2::2], words[3::2], strict=True)
    ).items()
