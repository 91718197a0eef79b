import csv
import io
import json
import platform
import shutil
import threading
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import msgspec
import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

from redkiln.app.config.knobs import load_catalogue
from redkiln.app.library.hub.obtain import find_local
from redkiln.app.rates.borrowing import knobs_of_record
from redkiln.app.rates.compare import compare
from redkiln.app.rates.describing import describe_setup
from redkiln.app.rates.export import SUFFIXES, exported
from redkiln.app.rates.markdown import rate_table
from redkiln.app.rates.record import read_rates
from redkiln.app.rates.sweep import Sweep, SweepPlan, SweepRequest, Swept
from redkiln.app.rates.tiers import parse_tiers
from redkiln.app.session.session import Session
from redkiln.app.stats.speed import RATES
from redkiln.engine.api.events import DevicePlan, Loaded, MemoryPlan
from redkiln.engine.common.errors import DoesNotFit, RedkilnError
from redkiln.engine.hardware.placement import place
from redkiln.engine.measure.profiling import bound_by
from redkiln.engine.settings import Settings
from redkiln.engine.worker.client import Worker
from redkiln.engine.worker.messages import Load
from support import sysfs
from support.commands import assert_clear_error
from support.faulty_worker import faulty_starter
from support.in_process import redkiln, redkiln_json
from support.records import XTX_RECORD, saved
from support.simulated_harness import VULKAN

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("undisturbed")]


def swept(model, fault="none", overrides=None, **request):
    *_, last = Sweep(model, overrides or {"threads": 1}, SweepRequest(**request), faulty_starter(lambda: fault)).run()
    return last


def test_a_row_pastes_as_one_table_and_one_caption_and_the_rest_is_folded():
    shown, folded = exported([XTX_RECORD], "markdown").split("<details>")
    table, caption = shown.strip().split("\n\n")
    assert table.splitlines() == [
        "| Model | tok/s | 1K | 4K | 32K |",
        "| --- | --- | ---: | ---: | ---: |",
        "| **Example-8B Q4_K_M** (AMD RX 7900 XTX, gfx1100) | prefill | 760 | 1,275 | 1,641 |",
        "|  | decode | 120.0 | 110.0 | 70.0 |",
    ]
    assert "llama.cpp Vulkan" in caption and "Tuned: kv_type=q8_0 (accuracy: equivalent)." in caption
    assert "- Knobs and accuracy: kv_type=q8_0: equivalent (same next token 95.7%, KL 0.0031)" in folded
    assert "RAM not recorded" in folded and "- Reproduce: `redkiln bench owner/" in folded
    assert (
        "| Model | 1K | 4K | 32K | 64K | 128K | 262K |" in folded and "| 120.0 | 110.0 | 70.0 | - | - | - |" in folded
    )


def test_a_row_of_two_cards_names_each_with_its_layers(machine, tiny):
    machine(sysfs.XTX, sysfs.RX_9070)
    session = Session(tiny, {"gpu": "0,1"})
    parts = [DevicePlan(gpu.name, gpu.pci, 0, 0, 0) for gpu in place(session.settings()).gpus]
    plan = MemoryPlan(0, 0, 0, 0, 0, 0, devices=(*parts, DevicePlan("remote 1", None, 0, 0, 0)))
    session.runtime = VULKAN
    session.loaded = Loaded("llamacpp", "", "", Settings(gpu_layers=37, remote=("telltale:1",)), memory_plan=plan)
    runs = tuple(replace(run, device_layers=(20, 12, 5)) for run in XTX_RECORD.runs)
    record = replace(describe_setup(session, XTX_RECORD.model), runs=runs)
    text = exported([record], "markdown")
    assert "(AMD RX 7900 XTX, gfx1100 + AMD RX 9070, gfx1201 + remote 1) | prefill |" in text
    assert "RX 9070 with 16.0 GiB" in text and "RX 7900 XTX 20, Radeon RX 9070 12, remote 1 5" in text
    assert "--set gpu=0,1`" in text and not any("telltale" in exported([record], name) for name in SUFFIXES)
    assert "hardware.gpu" in [one.what for one in compare(XTX_RECORD, record).differences]


@pytest.mark.parametrize(("tiers", "words"), [("6K", "No run was finished (6K: does not fit)"), ("1K,6K", "6K failed")])
def test_bench_fails_if_a_length_gave_no_figure(tiny, monkeypatch, tiers, words):
    def run(worker, job, *rest, real=Worker.run):
        if isinstance(job, Load) and job.settings["context"] > 5000:
            raise DoesNotFit("There is no room.")
        return real(worker, job, *rest)

    monkeypatch.setattr(Worker, "run", run)
    monkeypatch.setattr("redkiln.app.rates.sweep.Sweep", partial(Sweep, start=faulty_starter()))
    done = redkiln("bench", tiny.path, "--tiers", tiers)
    assert done.returncode == 1 and words in done.stderr and ("| decode |" in done.stdout) == ("1K" in tiers)


def test_a_real_sweep_is_saved_rebuilt_and_reproduced(tmp_path):
    record = tmp_path / "row.json"
    done = redkiln(
        "bench",
        "synthetic:tiny-qwen3",
        "--tiers",
        "1k,2K,4K",
        "--set",
        "kv_type=q8_0",
        "--set",
        "threads=1",
        "--out",
        record,
    )
    assert done.returncode == 0 and "will take about" in done.stderr.partition("1K: prefill")[0]
    assert redkiln("rates", "export", record).stdout == done.stdout
    row = next(line for line in done.stdout.splitlines() if line.startswith("| **tiny-qwen3 Q4_K_M**"))
    assert "synthetic weights, CPU only" in row and "| Model | tok/s | 1K | 2K |" in done.stdout
    assert "Set by hand: kv_type=q8_0, threads=1." in done.stdout and "set by hand, not graded" in done.stdout
    assert "4K past the context of 2,048" in done.stdout
    assert [run.prompt_tokens for run in read_rates(record).runs if not run.stall][::3] == [1024, 2048 - 256]

    theirs = replace(read_rates(record), runs=read_rates(record).runs[:3])
    theirs = replace(theirs, model=replace(theirs.model, sha256="0" * 64))
    again = redkiln_json("rates", "reproduce", saved(theirs, tmp_path))
    assert [one["what"] for one in again["differences"]] == ["model.sha256"]
    assert again["record"]["settings"]["kv_type"] == "q8_0" and {one["tier"] for one in again["changes"]} == {"1K"}


def test_a_stall_is_recorded_left_out_and_replaced(tiny):
    record = swept(tiny, "stalls once", tiers=["1K"]).record
    assert [run.stall for run in record.runs] == [False, True, False, False]
    assert record.figure("1K", "decode").lowest == 100 and "1 at 1K, left out" in exported([record], "markdown")


def test_a_tier_that_never_gets_three_clean_runs_says_so(tiny):
    record = swept(tiny, "stalls on", tiers=["1K"]).record
    shown = MarkdownIt("gfm-like", {"linkify": False}).render(exported([record], "markdown").partition("<details>")[0])
    assert (
        len(record.runs) == 6
        and ">100.0*<" in shown
        and "<p>" in shown
        and "* From fewer than 3 runs (1 at 1K)" in shown
    )


def test_a_later_run_can_show_that_the_first_had_stalled():
    record = XTX_RECORD.with_run(replace(XTX_RECORD.runs[0], decode_tps=400))
    assert [run.stall for run in record.runs_of("1K")] == [True, True, True, False]


def test_the_budget_chooses_tiers_and_the_others_can_be_added_later(tiny):
    first = swept(tiny, budget_s=12)
    assert first.record.measured_tiers == ["1K"] and "for time" in first.record.left_out["4K"]
    extends = Path(first.path), first.record
    more = swept(tiny, extends=extends).record
    assert more.measured_tiers == ["1K", "4K"] and more.runs[:3] == first.record.runs and read_rates(extends[0]) == more
    with pytest.raises(RedkilnError, match=r"settings\.threads was 1 and is 2"):
        swept(tiny, overrides={"threads": 2}, extends=extends)


def test_cancelling_keeps_the_finished_runs(tiny):
    stop, events = threading.Event(), []
    for event in Sweep(tiny, {}, SweepRequest(["1K", "4K"]), faulty_starter()).run(stop):
        events.append(event)
        if isinstance(event, Swept) and len(event.record.runs) == 2:
            stop.set()
    assert any(isinstance(event, SweepPlan) and event.estimate_s > 0 for event in events)
    assert len(events[-1].record.runs) == 2 and events[-1].record.left_out == {"4K": "cancelled"}


def test_no_export_holds_anything_private(tiny, tmp_path, monkeypatch):
    secrets = {"USER": "zbeeblebrox", "HF_TOKEN": "hf_telltale42", "HOME": str(tmp_path / "heartofgold")}
    for name, value in (secrets | {"RADV_PERFTEST": "zbeeblebrox", "GPU_MAX_HW_QUEUES": "hf_telltale42"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(platform, "node", lambda: "magrathea.local")
    (tmp_path / "heartofgold").mkdir()
    path = shutil.copy(tiny.path, tmp_path / "heartofgold" / "ZBeeblebrox_on_magrathea-F16.gguf")
    record = swept(find_local(str(path)), overrides={"stop": "hf_telltale42"}, tiers=["1K"]).record
    for format_name in SUFFIXES:
        text = exported([record], format_name).lower()
        assert "private_on_private" in text
        assert not any(word in text for word in ("beeblebrox", "telltale", "heartofgold", "magrathea", str(tmp_path)))


def test_a_hostile_name_stays_text_everywhere():
    name = "=1+1 | <script>alert(1)</script>\n**[x](y)** `z` \x1b[2J"
    record = replace(XTX_RECORD, model=replace(XTX_RECORD.model, name=name, quant=None, source="`; rm -rf ~`"))
    html = MarkdownIt("gfm-like", {"html": True, "linkify": False}).render(exported([record], "markdown"))
    assert "<script>" not in html and "<a " not in html and html.count("<td") == 2 * 5 + 2 * 7
    assert "=1+1 | &lt;script&gt;alert(1)&lt;/script&gt; **[x](y)** `z` ␛[2J" in html
    assert "bench MODEL.gguf" in html and html.count("<code>") == 1
    card = ElementTree.fromstring(exported([record], "svg"))
    assert not any(node.tag.endswith("script") for node in card.iter()) and "<script>" in "".join(card.itertext())
    rows = list(csv.DictReader(io.StringIO(exported([record], "csv"))))
    assert len(rows) == 9 and rows[0]["model"] == "'" + name.replace("\x1b", "␛")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_record_is_read_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "r.json").write_bytes(exported([XTX_RECORD], "json").replace("\n", "\r\n").encode(encoding))
    assert read_rates(tmp_path / "r.json") == XTX_RECORD


def test_a_newer_or_cut_record_is_refused(tmp_path):
    assert_clear_error(redkiln("rates", "export", saved(replace(XTX_RECORD, format_version=2), tmp_path)), "version 2")
    (tmp_path / "cut.json").write_text(exported([XTX_RECORD], "json")[:700])
    assert_clear_error(redkiln("rates", "export", tmp_path / "cut.json"), "damaged", "cut short")
    fields = json.loads(msgspec.json.encode(XTX_RECORD))
    fields["cells"][0]["decode_tps"] = 0
    (tmp_path / "zero.json").write_text(json.dumps(fields))
    with pytest.raises(RedkilnError, match="decode_tps"):
        read_rates(tmp_path / "zero.json")


def test_a_comparison_gives_the_spread_and_all_that_differs():
    runs = tuple(replace(run, decode_tps=run.decode_tps * 1.2) for run in XTX_RECORD.runs[:6])
    settings = XTX_RECORD.settings | {"env.RADV_PERFTEST": "nogttspill"}
    other = replace(XTX_RECORD, runs=runs, settings=settings, hardware=replace(XTX_RECORD.hardware, driver="6.19"))
    comparison = compare(XTX_RECORD, other)
    changes = {(change.tier, change.rate): change for change in comparison.changes}
    assert changes["1K", "decode"].change == pytest.approx(0.2) and not changes["1K", "decode"].is_within_spread
    assert changes["1K", "prefill"].is_within_spread and changes["32K", "decode"].second is None
    assert [(one.what, one.first) for one in comparison.differences] == [
        ("hardware.driver", "6.18"),
        ("settings.env.RADV_PERFTEST", "unset"),
    ]


def test_a_shared_record_passes_the_allow_list(tmp_path, tiny):
    (knob,) = knobs_of_record(saved(XTX_RECORD, tmp_path), load_catalogue())
    assert knob.settings == {"kv_type": "q8_0"} and knob.danger
    preloading = replace(XTX_RECORD, adopted=(replace(XTX_RECORD.adopted[0], change={"env.LD_PRELOAD": "x.so"}),))
    assert_clear_error(redkiln("tune", tiny.path, "--from", saved(preloading, tmp_path)), "LD_PRELOAD", "allow-list")
    unchecked = replace(XTX_RECORD, settings={"memory_check": False}, chosen=("memory_check",))
    assert_clear_error(redkiln("rates", "reproduce", saved(unchecked, tmp_path)), "memory_check", "allow-list")
    assert "Reproduce: not recorded" in exported([unchecked], "markdown")
    local = replace(XTX_RECORD, model=replace(XTX_RECORD.model, source=tiny.path))
    assert_clear_error(redkiln("rates", "reproduce", saved(local, tmp_path)), "--model")
    assert_clear_error(redkiln("rates", "reproduce", saved(XTX_RECORD, tmp_path)), "not in your library")


def test_the_docs_show_what_their_records_give():
    docs = Path(__file__).parents[2] / "docs"
    records = [read_rates(path) for path in sorted((docs / "rates").glob("*.json"))]
    assert all(rate_table(records, rate) in (docs / "performance.md").read_text("utf-8") for rate in RATES)
    assert exported(records[1:2], "svg") == (docs / "rates" / "qwen3-8b-h100-triton.svg").read_text("utf-8")


def test_tiers_are_named_as_in_the_tables():
    assert parse_tiers("4k, 1024,256K,300") == ["300", "1K", "4K", "262K"]
    with pytest.raises(RedkilnError, match="no tier"):
        parse_tiers("1K,")


@pytest.mark.parametrize("engine", ["llamacpp", "triton"])
def test_a_profile_has_each_part_that_its_engine_can_measure(tiny, engine):
    profile = redkiln_json("profile", tiny.path, "--set", f"engine={engine}", "--set", "gpu=none", "--set", "threads=1")
    assert profile["kernel_ms"] > 0 and profile["transfer_ms"] == 0 and profile["bytes_read"] > 2e6
    calls = {kernel["kernel"]: kernel["calls"] for kernel in profile["kernels"]}
    assert {"gate_up": 2, "add_residual": 4}.items() <= calls.items() if engine == "triton" else not calls


def test_the_bound_follows_the_largest_part():
    cases = [(9, 0, 1, 0.8), (9, 0, 1, 0.3), (3, 0, 7, 0.8), (3, 6, 1, 0.8), (None, None, None, 0.3)]
    assert [bound_by(*case) for case in cases] == ["memory", "kernels", "launches", "transfer", None]
