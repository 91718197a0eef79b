"""What the tuner and a rates record say is so: the figures add up, and they are of these weights and this model."""

import os
import re
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from redkiln.app.library.hub.obtain import find_local, obtain
from redkiln.app.library.local.store import LocalModel
from redkiln.app.profiles.store import Profile, ProfileStore
from redkiln.app.profiles.trial import Outcome, Result, Speeds, Trial
from redkiln.app.rates.describing import describe_model
from redkiln.app.rates.sweep import Sweep, SweepRequest
from redkiln.app.session.tuned import TunedSettings
from redkiln.app.stats.speed import RATES, effect
from redkiln.app.stats.verdict import Grade
from redkiln.app.tuner.wording import describe_outcome, trial_cells
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.settings import Settings
from redkiln.engine.worker.client import Worker
from redkiln.engine.worker.messages import Load
from support.commands import returned
from support.faulty_worker import faulty_starter
from support.models import split, write_tiny

PROFILE = Profile(
    created="2026-01-01", engine="llamacpp", runtime="app", chooses_engine=False, software={}, settings={"threads": 1}
)


@pytest.mark.parametrize("scale", [0.01, 1, 50])
def test_a_gain_is_that_between_the_two_rates_beside_it(scale):
    timings = [(49.9, 63.0), (50.1, 62.9), (49.9, 63.2), (33.0, 63.0), (50.3, 64.0), (40.0, 61.0)]
    pairs = [tuple(dict.fromkeys(RATES, scale * rate) for rate in pair) for pair in timings]
    speeds = Speeds(effect(pairs, "decode"), effect(pairs, "prefill"), len(pairs), 0, 0)
    result = Result(("k=1",), {"threads": 1}, speeds, Grade(verdict="identical", reason=""), Settings())
    summary = describe_outcome(Outcome((), result, 1, 1, False)).splitlines()[1]
    for text in (summary, " ".join(trial_cells(Trial(knob="k", value="v", change={}, speeds=speeds)))):
        off, _, on, _, gain = map(float, re.findall(r"[\d.]+", text.replace(",", "")))
        assert 100 * (on / off - 1) == pytest.approx(gain, abs=0.3)
        assert gain == round(100 * speeds.decode.gain, 1)


@pytest.mark.parametrize("fault", ["crash", "error", "no room"])
def test_a_tier_does_not_fit_only_if_the_memory_plan_says_so(tiny, undisturbed, monkeypatch, fault):
    def run(worker, job, *rest, real=Worker.run):
        if isinstance(job, Load) and job.settings["context"] > 5000:
            if fault == "error":
                raise RedkilnError("llama.cpp could not make a context.")
            if fault == "crash":
                worker.close()
            job = replace(job, settings=job.settings | {"ram_budget": "1MiB"})
        return real(worker, job, *rest)

    monkeypatch.setattr(Worker, "run", run)
    ProfileStore(tiny, None).adopt(PROFILE)
    *_, last = Sweep(tiny, {}, SweepRequest(["6K"]), faulty_starter()).run()
    assert last.record.left_out == {"6K": "does not fit" if fault == "no room" else "the engine failed"}


def change_the_middle(path):
    """As a fine-tune does, copied over it with its date."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("is_split", [False, True])
def test_a_profile_follows_its_weights_and_no_others(tmp_path, is_split):
    path = write_tiny(tmp_path, "llama", "F32")
    model = find_local(str(split(path, 15) if is_split else path))
    ProfileStore(model, None).adopt(PROFILE)
    moved = find_local(str(shutil.copytree(tmp_path, tmp_path / "moved") / Path(model.path).name))
    change_the_middle(max(tmp_path.glob("split-*")) if is_split else path)
    assert not TunedSettings(model, {}).by_runtime and TunedSettings(moved, {}).by_runtime
    assert ProfileStore(model, None).has_only_other_weights and not ProfileStore(moved, None).has_only_other_weights


def test_a_profile_of_the_first_release_goes_to_the_weights_that_it_is_next_used_with(home):
    (home / "profiles").mkdir(parents=True)
    for name, suffix in (("profile.json", ".json"), ("tune.json", ".tune.json")):
        shutil.copy(Path(__file__).parent / "stored/v1" / name, home / f"profiles/8a64fb9d598bad99488309d1{suffix}")
    (path := home / "m.gguf").write_bytes(b"GGUF" + bytes(range(256)) * 9000)
    store = ProfileStore(LocalModel("m", str(path), 0), None)
    assert store.history() and store.path.with_suffix(".tune.json").exists()
    change_the_middle(path)
    assert not ProfileStore(LocalModel("m", str(path), 0), None).history()


@pytest.mark.parametrize(
    ("user", "spec", "name", "is_public"),
    [
        ("llama", "meta-llama/Llama-3-GGUF", "Llama-3-GGUF", True),
        ("spark", "owner/Spark-2", "Spark-2", True),
        ("bart", "bartowski/m", "m", True),
        ("alice", "alice/alices-tune", "privates-tune", False),
        ("llama", "tiny-llama-Q8_0.gguf", "tiny-llama", False),
        ("mist", "Mistral-by-mist-Q8_0.gguf", "Mistral-by-private", False),
    ],
)
def test_a_users_name_is_taken_only_out_of_names_of_their_own(
    hub, tiny_model, tmp_path, monkeypatch, user, spec, name, is_public
):
    monkeypatch.setenv("USER", user)
    hub.repos[spec] = {"m-Q8_0.gguf": tiny_model.read_bytes()}
    *_, model = obtain(spec if "/" in spec else str(shutil.copy(tiny_model, tmp_path / spec)))
    described = returned(describe_model(model))
    assert (described.name, described.quant, described.source) == (name, "Q8_0", model.name if is_public else None)
