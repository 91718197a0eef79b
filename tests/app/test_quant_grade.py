"""Files of one model against a better one: which belong together, how they rank, and both views of it."""

import ctypes
import os
import shutil
from functools import partial

import numpy as np
import pytest

from redkiln.app.library.fit.quant_families import difference, quants_beside
from redkiln.app.library.hub.obtain import STARTER, find_local, obtain
from redkiln.app.tui.app import RedkilnApp
from redkiln.app.tuner import quant_grade
from redkiln.app.tuner.grade import Effort
from redkiln.app.tuner.quant_grade import QuantGrade, QuantGrader
from redkiln.app.tuner.quant_wording import describe_quant
from redkiln.engine.backends.llamacpp.library import llama
from support.commands import assert_clear_error
from support.faulty_worker import faulty_starter
from support.in_process import redkiln, redkiln_json
from support.models import rewrite, write_tiny
from support.pilot import screen_text, until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("undisturbed")]


def quantised(path, name, target):
    """By llama.cpp's own quantiser."""
    parameters = llama.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{name}")
    assert llama.llama_model_quantize(os.fsencode(path), os.fsencode(target), ctypes.byref(parameters)) == 0
    return target


@pytest.fixture
def quants(tiny, short_texts, home, tmp_path, monkeypatch):
    """The same weights in three formats, in a folder that the library lists."""
    (folder := tmp_path / "quants").mkdir(), home.mkdir()
    (home / "config.toml").write_text(f"threads = 1\nmodel_folders = ['{folder}']")
    monkeypatch.setattr(quant_grade, "Effort", partial(Effort, steps=24, long_prompt=512, cases_each=1, seeds=1))
    monkeypatch.setattr(quant_grade, "_PHASE_S", 0.02)
    better = shutil.copy(tiny.path, folder / "m-F16.gguf")
    return better, *(quantised(better, name, folder / f"m-{name}.gguf") for name in ("Q8_0", "Q4_0"))


def test_the_command_ranks_quants_and_its_json_has_the_figures(quants):
    better, *others = quants
    fine, coarse = redkiln_json("grade", *others, "--against", better)
    assert 0 < 10 * fine["kl_mean"] < coarse["kl_mean"] and fine["top1"] > coarse["top1"] > 0.1
    assert (fine["quant"], fine["verdict"], fine["against"]["quant"]) == ("Q8_0", "equivalent", "F16")
    assert fine["bytes"] > coarse["bytes"] and coarse["decode_tps"] > 0 and coarse["longest_context"] == 8192


def test_files_of_different_models_are_refused_before_any_load(quants, tmp_path):
    assert_clear_error(redkiln("grade", write_tiny(tmp_path, "qwen3"), "--against", quants[0]), "the architecture is")
    renamed = shutil.copy(quants[1], tmp_path / "other-Q8_0.gguf")
    trained = rewrite(renamed, tensors={"blk.0.attn_norm.weight": np.full(256, 1.1)})
    better = find_local(str(quants[0]))
    assert not difference(find_local(str(renamed)), better) and "fine-tune" in difference(
        find_local(str(trained)), better
    )
    shutil.copy(trained, quants[0].parent / "m-chat-Q8_0.gguf")
    assert [entry.model.path for entry in quants_beside(better)] == list(map(str, quants))


async def test_one_key_compares_a_models_quants_and_enter_takes_one(quants):
    app = RedkilnApp(str(quants[1]), start_worker=faulty_starter())
    async with app.run_test(size=(80, 24)) as pilot:
        await until(pilot, lambda: app.session.worker_pid and app.session.loaded and "F4 Tune" in screen_text(app))
        await pilot.press("ctrl+o")
        await until(pilot, "m-Q4_0")
        await pilot.press("c")
        await until(pilot, "is the smallest with no loss to speak of against F16")
        assert all(f"● {name}" in screen_text(app) for name in ("F16", "Q8_0", "Q4_0"))
        await pilot.press("down", "down", "enter")
        await until(pilot, lambda: app.session.loaded and app.session.model.path == str(quants[2]))


@pytest.mark.exhaustive
def test_smollm2s_quants_rank_by_their_bits():
    better, *others = (list(obtain(STARTER.replace("Q8_0", name)))[-1] for name in ("F16", "Q4_0", "Q5_0", "Q8_0"))
    events = QuantGrader(better, {}, effort=Effort(steps=24, long_prompt=512, seeds=0)).run(others)
    _, four, five, eight = (event for event in events if isinstance(event, QuantGrade))
    assert four.kl_mean > five.kl_mean > eight.kl_mean and four.top1 < eight.top1
    assert (four.verdict, eight.verdict) == ("degraded", "equivalent")


@pytest.mark.parametrize("disturbance", [None, "Other programs kept a core busy."])
def test_no_speedup_is_claimed_over_a_file_that_was_timed_beside_load(disturbance):
    timed = partial(QuantGrade, model="m", path="m", engine="llamacpp", prefill_tps=100)
    better = timed(quant="F16", bytes=4, decode_tps=10, disturbance=disturbance)
    one = timed(quant="Q4_0", bytes=1, decode_tps=70, verdict="degraded", kl_mean=0.2, top1=0.7)
    assert ("7.00 times the decode rate" in " ".join(describe_quant(one, better))) == (disturbance is None)
