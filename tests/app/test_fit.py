"""What is known of a model before its download, and which one a first run offers."""

import json
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from redkiln.app.cli.library_view import print_fits
from redkiln.app.library.fit import recommending
from redkiln.app.library.fit.assess import Machine
from redkiln.app.library.fit.browsing import Quant, browse, fit_of_file, synthetic_quant
from redkiln.app.library.fit.catalogue import catalogue, starter
from redkiln.app.library.fit.recommending import recommend
from redkiln.app.library.fit.wording import describe_fit, describe_machine
from redkiln.app.library.hub.obtain import STARTER, obtain
from redkiln.app.library.hub.remote_header import remote_header
from redkiln.app.library.hub.search import list_repo
from redkiln.app.library.hub.variants import list_variants
from redkiln.app.library.local.naming import is_repo_id
from redkiln.app.library.local.store import ModelRecord, model_folder, register
from redkiln.app.library.local.suitability import llamacpp_facts
from redkiln.engine.common.units import size
from redkiln.engine.gguf.header import read_header
from redkiln.engine.hardware.placement import place
from redkiln.engine.memory.planner import Planner
from redkiln.engine.runtimes import routes
from redkiln.engine.runtimes.installed import Runtime
from redkiln.engine.settings import Settings
from support import sysfs
from support.commands import redkiln_json
from support.hub_models import hollow, stock_catalogue, write_sparse
from support.models import write_tiny
from support.sysfs import GIB, write_files
from support.vision import write_tiny_vision

pytestmark = pytest.mark.slow

RX_7600 = (0x7480, 0xCF, 110002, 32, 8 * GIB, 16 * GIB)


@pytest.fixture(autouse=True)
def ram(monkeypatch):
    def install(gib):
        memory = psutil.virtual_memory()._replace(total=gib * GIB, available=(gib - 2) * GIB)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)

    install(32)
    monkeypatch.setattr(recommending, "free_bytes", lambda: 500 * GIB)
    return install


def fits(hub, files, **overrides):
    hub.repos["owner/m"] = files
    return {one.quant: one.fit for one in browse("owner/m", Machine(overrides)) if isinstance(one, Quant)}


@pytest.mark.parametrize("honours_range", [True, False])
def test_a_remote_header_is_the_files_own_and_is_fetched_once(hub, tmp_path, honours_range):
    [file] = hollow("qwen3-8b", vocabulary=30_000 + honours_range)
    hub.repos["owner/m"], hub.honours_range = {"m-Q4_K_M.gguf": file}, honours_range
    repo = list_repo("owner/m")
    local = read_header(write_sparse(tmp_path / "m.gguf", file))
    for requests in (None, []):
        hub.requests.clear()
        remote = remote_header(repo, list_variants(repo)[0])
        assert (remote.metadata, remote.tensors, remote.file_bytes) == (local.metadata, local.tensors, file.size)
        assert requests in (None, hub.requests)
    assert hub.sent_bytes < file.size / 20


def test_quants_share_one_reading_of_the_vocabulary(hub):
    def bytes_to_read(quant, last_token):
        tokens = [*(f"token {number}" for number in range(60_000)), last_token]
        [file] = hollow("tiny-llama", quant, {"tokenizer.ggml.tokens": tokens})
        hub.sent_bytes = 0
        assert fits(hub, {f"m-{quant}.gguf": file}, gpu="none")[quant].runs
        return hub.sent_bytes / len(file.head)

    assert bytes_to_read("Q8_0", "last") >= 1 and bytes_to_read("Q4_0", "last") < 0.3
    assert bytes_to_read("Q5_0", "the same start and count, but longer") >= 1


def test_the_fit_is_the_plan_of_a_load_and_counts_what_others_hold(hub, machine, tmp_path):
    [device] = machine(sysfs.RX_9070)
    files = {"m-Q4_K_M.gguf": hollow("qwen3-8b")[0]}
    header, placement = read_header(write_sparse(tmp_path / "m.gguf", *files.values())), place(Settings())
    seen = []
    for used_gib in (0, 8, 12):
        write_files(device, {"mem_info_vram_used": used_gib * GIB})
        fit = fits(hub, files)["Q4_K_M"]
        choice = Planner(header, "llamacpp", placement.gpu, True).choose(Settings(), placement.preset)
        assert (fit.context, fit.memory_bytes) == (choice.context, choice.plan.total)
        seen.append(fit)
    assert [fit.verdict for fit in seen] == ["gpu", "gpu", "partly_cpu"] and seen[0].context > seen[1].context
    assert 0.6 < seen[0].estimated_decode_tps * 4.7e9 / 640e9 < 0.9
    assert seen[2].estimated_decode_tps < seen[0].estimated_decode_tps / 2
    assert [one.verdict for one in seen[0].contexts if one.context in (65_536, 262_144)] == ["gpu", "partly_cpu"]


def test_each_kind_of_file_gets_its_verdict(hub, machine):
    machine(sysfs.RX_9070)
    split = hollow("qwen3-30b-a3b", parts=3)
    files = {f"m-Q4_K_M-0000{number}-of-00003.gguf": part for number, part in enumerate(split, 1)}
    for quant, changes in {
        "Q2_K": {"metadata": {"general.architecture": "novel"}},
        "Q3_K": {"extra_tensors": [("odd", 158)]},
        "Q4_0": {"metadata": {"llama.pooling_type": 1}},
        "Q5_0": {"metadata": {"general.type": "adapter"}},
        "Q6_K": {"metadata": {"tokenizer.chat_template": None}, "extra_tensors": [("newer", 43)]},
    }.items():
        files[f"m-{quant}.gguf"] = hollow("tiny-llama", **changes)[0]
    found = fits(hub, files | {"m-Q8_0.gguf": b"GGUF\3\0\0\0", "mmproj-F16.gguf": b""})
    for quant, verdict, words in [
        ("Q4_K_M", "experts_in_ram", "in RAM"),
        ("Q2_K", "no_engine", "'novel'"),
        ("Q3_K", "no_engine", "type 158"),
        ("Q4_0", "not_chat", "embedding"),
        ("Q5_0", "not_chat", "LoRA"),
        ("Q6_K", "gpu", "base model"),
        ("Q8_0", "damaged", "ends inside its header"),
        ("MMPROJ-F16", "not_chat", "projector"),
    ]:
        assert found[quant].verdict == verdict and words in " ".join(found[quant].notes), quant


def test_the_engine_is_one_that_is_installed_and_takes_the_model(hub, machine, monkeypatch):
    machine(sysfs.XTX)
    runtimes = [
        Runtime(build, build, engine, "python", build, "1")
        for build, engine in (("rocm", "triton"), ("vulkan", "llamacpp"), ("cpu", "llamacpp"))
    ]
    monkeypatch.setattr(routes, "installed_runtimes", lambda: runtimes)
    files = {"m-Q8_0.gguf": hollow("tiny-qwen3")[0], "m-Q4_0.gguf": hollow("tiny-qwen3", extra_tensors=[("odd", 0)])[0]}
    found = fits(hub, files)
    assert (found["Q8_0"].engines, found["Q4_0"].engines) == (("llamacpp", "triton"), ("llamacpp",))
    assert "does not implement the tensor odd" in found["Q4_0"].notes[0]
    assert fits(hub, files, engine="triton")["Q4_0"].verdict == "no_engine"
    split = {f"m-Q8_0-0000{number}-of-00002.gguf": part for number, part in enumerate(hollow("tiny-qwen3", parts=2), 1)}
    assert fits(hub, split)["Q8_0"].engines == ("llamacpp", "triton")


@pytest.mark.parametrize(
    ("card", "held_gib", "title"),
    [
        (sysfs.XTX, 0, "Qwen3.8 27B"),
        (sysfs.RX_9070, 0, "gpt-oss 20B"),
        (sysfs.RX_9070, 5, "Gemma 4 12B"),
        (RX_7600, 0, "Qwen3.5 9B"),
        (sysfs.HALO_LARGE_CARVE_OUT, 0, "Gemma 4 26B-A4B"),  # the stand-in lacks the two of 128 GB
        (RX_7600, 7, "SmolLM2 135M"),
    ],
)
def test_the_recommendation_fits_the_card(hub, machine, card, held_gib, title):
    write_files(machine(card)[0], {"mem_info_vram_used": held_gib * GIB})
    stock_catalogue(hub)
    *_, advice = recommend(Machine({}))
    assert advice.listed.title == title and (advice.listed == starter() or advice.fit.verdict == "gpu")


def test_the_header_overrules_the_catalogue_and_being_offline_is_said(hub, machine):
    machine(sysfs.RX_9070)
    stock_catalogue(hub)
    hub.repos["ggml-org/gpt-oss-20b-GGUF"] = {"m-MXFP4.gguf": hollow("qwen35-35b-a3b")[0]}
    assert list(recommend(Machine({})))[-1].listed.title == "Gemma 4 12B"
    hub.shutdown(), hub.server_close()
    *_, advice = recommend(Machine({}))
    assert (advice.listed.title, advice.fit) == ("gpt-oss 20B", None) and "Cannot reach" in advice.unchecked_because


def test_the_catalogue_covers_each_class_with_models_that_fit_it():
    assert {listed.memory_gb for listed in catalogue()} == {0, 8, 16, 24, 128} and starter().spec == STARTER
    assert all(is_repo_id(one.repo) and one.bytes < 0.9 * (one.memory_gb or 1) * GIB for one in catalogue())


def test_the_list_of_architectures_is_the_pinned_llamacpps():
    facts = llamacpp_facts()
    folder = Path(find_spec("llama_cpp").origin).with_name("lib")
    library = next(folder.glob("llama.dll" if sys.platform == "win32" else "libllama.*")).read_bytes()
    assert facts.binding == version("llama-cpp-python")
    assert [name for name in facts.chat_architectures if name.encode() + b"\0" not in library] == []


def test_the_commands_search_and_give_fits(hub, machine):
    machine(sysfs.XTX)
    hub.repos["owner/m"], hub.facts["owner/m"] = {"m-Q4_K_M.gguf": hollow("qwen3-8b")[0]}, {"downloads": 7}
    assert redkiln_json("search", "m") == [{"repo": "owner/m", "downloads": 7, "gated": False, "task": None}]
    [row] = redkiln_json("fit", "owner/m", "--set", "context=8192")
    assert (row["spec"], row["verdict"], row["context"], row["here"]) == ("owner/m:Q4_K_M", "gpu", 8192, None)


def test_a_model_that_fits_two_cards_but_neither_is_offered_the_split_and_shown_by_card(hub, machine):
    machine(sysfs.RX_9070, sysfs.RX_9060_XT)
    files = {"m-Q4_K_M.gguf": hollow("qwen3-30b-a3b")[0]}
    alone, split = fits(hub, files)["Q4_K_M"], fits(hub, files, gpu="0,1")["Q4_K_M"]
    assert alone.verdict == "experts_in_ram" and not alone.devices and "gpu=0,1" in " ".join(alone.notes)
    assert (split.verdict, split.engines) == ("gpu", ("llamacpp",)) and sum(one.layers for one in split.devices) == 49
    assert all(8 * GIB < one.needed <= one.available for one in split.devices)
    lines = describe_fit(split)
    assert lines[1].startswith("Radeon RX 9070: ") and lines[2].startswith("Radeon RX 9060 XT: ")
    assert "9070 (15." in (heading := describe_machine(Machine({"gpu": "0,1"}))) and "9060 XT (15." in heading

    small = {"m-Q4_K_M.gguf": hollow("qwen3-8b")[0]}
    fast, both, slow = (fits(hub, small, gpu=gpu)["Q4_K_M"].estimated_decode_tps for gpu in ("0", "0,1", "1"))
    assert fast > both > slow


def test_a_name_stands_for_every_quant_of_it_on_this_pc(hub, tmp_path, capsys):
    hub.repos["owner/m-GGUF"] = {
        f"m-{one}.gguf": write_tiny(tmp_path, "llama", one).read_bytes() for one in ("Q8_0", "Q4_0")
    }
    for quant in ("Q8_0", "Q4_0"):
        list(obtain(f"owner/m-GGUF:{quant}"))
    hub.requests.clear()

    def listed(name):
        print_fits(name, {}, as_json=True)
        return [row["here"] for row in json.loads(capsys.readouterr().out)]

    assert listed("m") == listed("M-gguf") == ["owner/m-GGUF:Q4_0", "owner/m-GGUF:Q8_0"]
    assert listed("m-GGUF:Q4_0") == ["m-GGUF:Q4_0"] and not hub.requests
    print_fits("m", {}, as_json=False)
    assert "redkiln grade owner/m-GGUF:Q4_0 --against owner/m-GGUF:Q8_0" in capsys.readouterr().err


def test_a_synthetic_model_is_judged_without_being_written(home):
    before = synthetic_quant("synthetic:tiny-qwen3", Machine({}))
    assert synthetic_quant("synthetic:qwen3-8b", Machine({})).fit.verdict == "cpu" and not list(home.rglob("*.gguf*"))
    list(obtain("synthetic:tiny-qwen3"))
    after = synthetic_quant("synthetic:tiny-qwen3", Machine({}))
    assert (before.here, after.here) == (None, "synthetic:tiny-qwen3") and before.fit.notes == after.fit.notes
    assert (before.fit.context, before.fit.verdict) == (after.fit.context, after.fit.verdict)
    assert before.fit.memory_bytes == pytest.approx(after.fit.memory_bytes, rel=0.01)


def test_a_checkpoints_repo_lists_the_quants_that_were_made_of_it(hub):
    hub.repos["owner/m"] = {"config.json": b'{"model_type": "llama"}', "model.safetensors": b"weights"}
    for quant in ("Q8_0", "Q4_0"):
        (folder := model_folder("owner/m", quant)).mkdir(parents=True)
        register(folder, ModelRecord(name=f"owner/m:{quant}", files=(write_tiny(folder, "llama", quant).name,)))

    def listed(spec):
        quants = {one.spec: one for one in browse(spec, Machine({})) if isinstance(one, Quant)}
        return {one.quant: (one.fit.runs, one.is_default) for one in quants.values()}

    assert listed("owner/m") == {"checkpoint": (False, True), "Q4_0": (True, False), "Q8_0": (True, False)}
    assert listed("owner/m:Q8_0") == {"Q4_0": (True, False), "Q8_0": (True, True)}


def test_with_vision_on_the_projector_counts(tmp_path):
    path = write_tiny_vision(tmp_path)
    blind, seeing = (fit_of_file(path, "m", Machine({"vision": one})) for one in ("auto", "on"))
    assert seeing.runs and seeing.memory_bytes > blind.memory_bytes
    assert any(f"To read images, it takes {size(seeing.memory_bytes)}" in note for note in blind.notes)
    assert not any("images" in note for note in fit_of_file(path, "m", Machine({"vision": "off"})).notes)


def test_an_apus_carve_out_and_gtt_count_together_as_they_do_under_vulkan(hub, machine, ram):
    machine((0x1586, 0xC1, 110501, 40, 12 * GIB, 12 * GIB)), ram(32)
    assert fits(hub, {"m-Q4_K_M.gguf": hollow("qwen3-30b-a3b")[0]})["Q4_K_M"].verdict == "gpu"
