import dataclasses
import re

import psutil
import pytest

from redkiln.engine import open_backend
from redkiln.engine.backends.llamacpp.library import log
from redkiln.engine.common.errors import DoesNotFit, RedkilnError
from redkiln.engine.convert.shapes import MIX, SHAPES
from redkiln.engine.convert.synthetic import synthetic_header
from redkiln.engine.gguf.header import SkippedArray
from redkiln.engine.hardware.detection import detect_gpus
from redkiln.engine.hardware.sensors import Sensors
from redkiln.engine.memory.needs import Footprint
from redkiln.engine.memory.planner import choose
from redkiln.engine.settings import parse_settings
from redkiln.engine.worker.client import Worker
from redkiln.engine.worker.messages import Load
from redkiln.presets.preset import load_preset
from support import sysfs
from support.models import write_tiny
from support.sysfs import GIB


@pytest.fixture
def plan_on(machine):
    def plan(card, shape, engine="llamacpp", ram_gib=64, **overrides):
        machine(card)
        reading = dataclasses.replace(
            Sensors(detect_gpus()[0]).read(), ram_total=ram_gib * GIB, ram_available=(ram_gib - 3) * GIB
        )
        header, settings = synthetic_header(SHAPES[shape], MIX), parse_settings(overrides)
        header.metadata["tokenizer.ggml.tokens"] = SkippedArray(SHAPES[shape].vocabulary)
        return choose(
            Footprint(header, engine, settings, load_preset("generic")), engine, settings, reading, on_gpu=True
        )

    return plan


def test_a_model_that_fits_gets_a_roomy_context_and_all_layers(plan_on):
    choice = plan_on(sysfs.XTX, "qwen3-8b", "triton")
    assert (choice.context, choice.gpu_layers, choice.notes) == (32768, 37, ())
    assert choice.plan.cache == 36 * 2 * 8 * 128 * 2 * 32768


def test_a_small_expert_cache_is_not_rounded_to_a_size_that_was_refused(plan_on):
    with pytest.raises(DoesNotFit, match=r"of 1\.25 MiB cannot(?s:.*)needs 2MiB"):
        plan_on(sysfs.XTX, "tiny-qwen3moe", "triton", expert_cache="1.25MiB", speculation="lookup")
    choice = plan_on(sysfs.XTX, "tiny-qwen3moe", "triton", expert_cache="2MiB", speculation="lookup")
    shown = float(re.search(r"A cache of (\S+) MiB", choice.notes[-1])[1])
    assert 1 < choice.offload.cache_bytes / 2**20 <= shown <= 2


def test_context_gives_way_first_then_experts_and_then_layers(plan_on):
    shorter = plan_on(sysfs.XTX, "qwen3-8b", vram_budget="8GiB")
    assert (shorter.context, shorter.gpu_layers) == (16384, 37) and "16,384" in shorter.notes[0]
    offloaded = plan_on(sysfs.RX_9070, "qwen3-30b-a3b")
    assert (offloaded.context, offloaded.gpu_layers) == (16384, 49) and "layers are in RAM" in offloaded.notes[2]
    assert 14.5 * GIB < offloaded.plan.total < 15.25 * GIB
    dense = plan_on(sysfs.RX_9070, "qwen3-8b", vram_budget="4GiB")
    assert dense.context == 4096 and 15 < dense.gpu_layers < 37 and "on the CPU" in dense.notes[1]
    assert 3.8 * GIB < dense.plan.total <= 4 * GIB


def test_a_refusal_gives_the_numbers_and_a_context_that_fits_and_can_be_overruled(plan_on):
    with pytest.raises(
        DoesNotFit, match=r"needs 23\.\d GiB of GPU memory \(weights 4.7 GiB, cache 18.0 GiB.*15.2 GiB is"
    ) as refusal:
        plan_on(sysfs.RX_9070, "qwen3-8b", "triton", context=131072)
    fitting = int(re.search(r"context=(\d+)", refusal.value.fix)[1])
    assert plan_on(sysfs.RX_9070, "qwen3-8b", "triton", context=fitting).context == fitting
    with pytest.raises(DoesNotFit):
        plan_on(sysfs.RX_9070, "qwen3-8b", "triton", context=fitting + 256)
    assert "Loading anyway" in plan_on(sysfs.RX_9070, "qwen3-8b", "triton", context=131072, memory_check="off").notes[0]


def test_an_apu_counts_shared_memory_once(plan_on):
    assert plan_on(sysfs.HALO_SMALL_CARVE_OUT, "qwen3-30b-a3b", ram_gib=32).gpu_layers == 49
    with pytest.raises(DoesNotFit, match=r"of RAM(.|\n)*A model of up to 1\d\.\d GiB"):
        plan_on(sysfs.HALO_SMALL_CARVE_OUT, "qwen3-30b-a3b", ram_gib=16)


def test_a_large_carve_out_is_budgeted_in_full_beside_little_ram(plan_on):
    choice = plan_on(sysfs.HALO_LARGE_CARVE_OUT, "qwen3-8b", "triton", ram_gib=8, context=262144)
    assert choice.plan.total > 40 * GIB


def test_when_only_the_gtt_limit_is_in_the_way_its_value_is_printed(plan_on):
    small_gtt = (*sysfs.HALO_SMALL_CARVE_OUT[:5], 16 * GIB)
    with pytest.raises(DoesNotFit) as refusal:
        plan_on(small_gtt, "qwen3-8b", "triton", context=131072)
    pages = int(re.search(r"ttm.pages_limit=(\d+)", refusal.value.fix)[1])
    assert plan_on((*small_gtt[:5], pages * 4096), "qwen3-8b", "triton", context=131072).notes == ()
    assert "ttm.pages_limit" in plan_on(small_gtt, "qwen3-30b-a3b").notes[-1]
    with pytest.raises(DoesNotFit) as refusal:
        plan_on(small_gtt, "qwen3-8b", "triton", ram_gib=24, context=131072)
    assert "ttm" not in refusal.value.fix


@pytest.mark.parametrize(("architecture", "kv_type"), [("qwen3", "q8_0"), ("qwen35moe", "f16")])
def test_cache_and_state_are_what_llamacpp_allocates(tmp_path, architecture, kv_type):
    with open_backend(
        write_tiny(tmp_path, architecture), {"engine": "llamacpp", "kv_type": kv_type, "gpu": "none"}
    ) as backend:
        plan, logged = backend.loaded.memory_plan, dict(re.findall(r"(KV|RS) buffer size = +([\d.]+) MiB", log.text()))
    assert plan.cache / 2**20 == pytest.approx(float(logged["KV"]), abs=0.01)
    assert plan.recurrent_state / 2**20 == pytest.approx(float(logged.get("RS", 0)), abs=0.01)


def test_the_watchdog_stops_a_worker_when_ram_runs_out(tiny_model, monkeypatch):
    starved = psutil.virtual_memory()._replace(available=100 * 2**20)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: starved)
    with Worker() as worker, pytest.raises(RedkilnError, match="Only 100 MiB of RAM was left"):
        list(worker.run(Load(str(tiny_model), {"engine": "triton"})))
