"""Experts outside VRAM: the same logits, within the budgets."""

import gc
import sys
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from redkiln.engine import open_backend
from redkiln.engine.backends.triton.blocks.stream_mixer import StreamMixerBlock
from redkiln.engine.backends.triton.dummy_model import DummyModel, Features, _RandomWeights, distinct_layers
from redkiln.engine.backends.triton.expert_cache.planes import as_words
from redkiln.engine.backends.triton.transformer import Transformer
from redkiln.engine.common.errors import DoesNotFit, RedkilnError
from redkiln.engine.common.units import GIB, MIB
from redkiln.engine.convert import synthetic
from redkiln.engine.convert.shapes import SHAPES, FlashNext
from redkiln.engine.convert.synthetic import synthetic_header
from redkiln.engine.memory import offload as offloading
from redkiln.engine.memory import planner
from redkiln.engine.memory.needs import Footprint
from redkiln.engine.memory.offload import Offload
from redkiln.engine.memory.planner import Planner
from redkiln.engine.memory.room import Room
from redkiln.engine.models.reading import read_spec
from redkiln.engine.settings import Sampling, parse_settings
from redkiln.presets.preset import load_preset
from support.models import write_tiny

pytestmark = pytest.mark.slow

TOKENS = [int(token) for token in np.random.default_rng(2).integers(3, 500, 70)]
TRITON = {"engine": "triton", "context": 128, "threads": 1, "speculation": "off"}
LARGE = synthetic_header(SHAPES["qwen35-35b-a3b"], "Q4_K_M")


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("mixture"), "qwen35moe", "Q4_K_M", experts=24, experts_used=3)


def logits(backend):
    """A chunk that streams every expert, one that fetches only the chosen, and decode steps."""
    rows = [backend.prefill(TOKENS[:50]), backend.prefill(TOKENS[50:55])]
    return np.stack([*rows, *backend.replay(TOKENS[55:63])])


def with_pinned_layers(monkeypatch, count, swaps=False):
    chosen = planner.triton_offload

    def forced(experts, *rest):
        offload = chosen(experts, *rest)
        return Offload(count, offload.layers - count, offload.cache_bytes, offload.slots, offload.staged, swaps)

    monkeypatch.setattr(planner, "triton_offload", forced)


def device_bytes(tiers):
    tensors = tiers.streamer.memory, *(plane for one in tiers.layers for plane in as_words(one.cache))
    return sum(storage.nbytes() for storage in {one.untyped_storage() for one in tensors})


@pytest.fixture(scope="module")
def all_in_vram(mixture):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)
        with open_backend(mixture, TRITON) as backend:
            return logits(backend)


@pytest.mark.parametrize(("budget", "pinned"), [(1.0, 2), (1.0, 0), (2.5, 1), (5, 2), (64, 0)])
def test_cached_experts_give_the_logits_of_the_run_in_vram(mixture, all_in_vram, monkeypatch, budget, pinned):
    with_pinned_layers(monkeypatch, pinned)
    with open_backend(mixture, TRITON | {"expert_cache": f"{budget}MiB"}) as backend:
        assert np.array_equal(logits(backend), all_in_vram)
        tiers, traffic = backend.model.transformer.expert_cache, backend.model.profiler.take_expert_traffic()
        assert device_bytes(tiers) <= backend.settings.expert_cache <= budget * MIB
        assert sum(layer.records is not None for layer in tiers.layers) == pinned
        assert traffic.needed == 8 * 2 * 3 and bool(traffic.missed) == (budget < 64)
        assert budget > 1 or tiers.layers[0].cache.gate.experts == 3


@pytest.mark.parametrize(("pinned", "guesses"), [(2, 0), (1, 0), (2, 3)])
def test_experts_that_are_held_once_or_fetched_ahead_give_those_logits_too(
    mixture, all_in_vram, monkeypatch, pinned, guesses
):
    with_pinned_layers(monkeypatch, pinned, swaps=True)
    with open_backend(mixture, TRITON | {"expert_cache": "2.5MiB", "expert_prefetch": guesses}) as backend:
        for _ in range(2):  # the second prompt streams the records that the steps have written back
            backend.reset()
            assert np.array_equal(logits(backend), all_in_vram)
        layer = backend.model.transformer.expert_cache.layers[0]
        assert len(layer.records) + layer.cache.gate.experts == 24
        assert bool(backend.model.transformer.expert_cache.layers[1].residency.counts[2]) == bool(guesses)


def test_flash_next_guesses_through_the_next_layers_mixer_and_its_logits_stay(tmp_path, monkeypatch):
    def run(**settings):
        with open_backend(path, TRITON | settings) as backend:
            rows = np.stack([backend.step(token).copy() for token in TOKENS[:40]])
            return rows, settings and backend.model.profiler.take_expert_traffic().missed

    path, cached = write_tiny(tmp_path, "qwen4exp", "F32", layers=6, experts=32), {"expert_cache": "30MiB"}
    whole, _ = run()
    through_mixer, missed = run(**cached, expert_prefetch=2)
    monkeypatch.setattr(StreamMixerBlock, "peek", lambda _, step: step.normed)
    assert np.array_equal(through_mixer, whole)
    assert missed < run(**cached, expert_prefetch=2)[1] < run(**cached)[1]


@pytest.mark.parametrize("swaps", [False, True])
def test_a_prompt_borrows_the_first_caches_and_gives_them_back_even_if_it_fails(tmp_path, monkeypatch, swaps):
    path, tokens = write_tiny(tmp_path, "qwen3moe", "F32", layers=8, experts=40), TOKENS * 2
    settings = TRITON | {"context": 256}

    def run(backend):
        backend.reset()
        return np.concatenate([backend.score(tokens[:100]), logits(backend)])

    with open_backend(path, settings) as backend:
        whole, scratch = run(backend), backend.loaded.memory_plan.scratch
    if swaps:
        monkeypatch.setattr(offloading, "_RAM_FOR_A_WHOLE_COPY", 0)
    with open_backend(path, settings | {"expert_cache": "180MiB", "expert_prefetch": 1}) as backend:
        model = backend.model.transformer
        assert backend.model._choice.offload.loan.scratch > scratch / 2
        assert [layer.residency.SWAPS.value for layer in model.expert_cache.layers[::7]] == [False, swaps]
        assert np.array_equal(run(backend), whole)
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(model.moes[3], "prefill", lambda *_: 1 / 0)
            backend.model.runner.forward(0, tokens[:100])
        assert np.array_equal(run(backend), whole)


@pytest.mark.parametrize("name", [name for name, shape in SHAPES.items() if shape.experts and "tiny" not in name])
def test_a_chunk_of_any_length_stays_within_what_it_borrows(name):
    header = synthetic_header(SHAPES[name], SHAPES[name].default_format)
    features = Features(has_draft_layer=SHAPES[name].has_draft_layer, caches_experts=True)
    for card in ("rx7900xtx", "h100"):
        given = header, load_preset(card), torch.device("meta"), lambda *_: None, distinct_layers(header)
        prefiller = DummyModel(*given, features=features).prefiller
        for count in (2, 64, 65, 96, 97, 129, 512):
            assert len(prefiller.forward(0, count)[1].scaled) == count


def test_a_draft_fetches_an_expert_once_for_all_of_its_tokens(mixture):
    with open_backend(mixture, TRITON | {"expert_cache": "3.5MiB", "speculation": "lookup"}) as backend:
        backend.prefill(TOKENS[:20])
        backend.model.runner.score_draft(20, [7] * 4, 4)
        assert 2 * 3 <= backend.model.profiler.take_expert_traffic().needed < 4 * 2 * 3


@pytest.mark.parametrize(("kind", "format_name"), [("gpt-oss", "MXFP4"), ("qwen3moe", "Q4_K")])
def test_biases_travel_with_their_experts_and_drafts_fit(tmp_path, kind, format_name):
    path, settings = write_tiny(tmp_path, kind, format_name, experts=12), {"speculation": "lookup", "draft_tokens": 1}
    with open_backend(path, TRITON | settings) as backend:
        whole = logits(backend)
    with open_backend(path, TRITON | settings | {"expert_cache": "2MiB"}) as backend:
        assert np.array_equal(logits(backend), whole) and backend.model.profiler.take_expert_traffic().missed


def test_the_kernels_too_give_the_same_logits(real_kernels, tmp_path):
    path, results = write_tiny(tmp_path, "qwen3moe", "Q4_K", layers=1, experts=12, hidden=256), []
    for cache in ("auto", "1MiB"):
        with open_backend(path, TRITON | {"expert_cache": cache}) as backend:
            results.append([backend.prefill(TOKENS[:3]), *map(backend.step, TOKENS[3:9])])
            assert cache == "auto" or backend.model.profiler.take_expert_traffic().missed
    assert np.array_equal(*results)


def test_a_closed_model_frees_its_tiers_at_once(mixture):
    gc.disable()
    try:
        with open_backend(mixture, TRITON | {"expert_cache": "2MiB"}) as backend:
            backend.prefill(TOKENS[:3])
            layer = weakref.ref(backend.model.transformer.expert_cache.layers[0])
        assert layer() is None
    finally:
        gc.enable()


def test_a_cache_too_small_for_one_step_is_refused_with_the_size_that_would_do(mixture):
    with pytest.raises(DoesNotFit, match="3MiB at least"):
        open_backend(mixture, TRITON | {"expert_cache": "1MiB", "speculation": "lookup", "draft_tokens": 2})


def test_the_cache_adapts_and_is_warm_after_a_restart(mixture):
    def misses(backend):
        backend.reset()
        backend.model.profiler.take_expert_traffic()
        for token in TOKENS[:3]:
            backend.step(token)
        return backend.model.profiler.take_expert_traffic().missed

    with open_backend(mixture, TRITON | {"expert_cache": "3.5MiB"}) as backend:
        cold, _, warm = (misses(backend) for _ in range(3))
        list(backend.generate(Sampling(max_tokens=1)))
    with open_backend(mixture, TRITON | {"expert_cache": "3.5MiB"}) as backend:
        assert cold > 5 and warm == misses(backend) == 0


def test_tail_skip_lowers_misses_and_changes_the_logits(mixture, all_in_vram):
    missed = []
    for share in (0, 0.3, 1):
        with open_backend(mixture, TRITON | {"expert_cache": "1.5MiB", "tail_skip": share}) as backend:
            assert np.array_equal(logits(backend), all_in_vram) == (share == 0)
            assert any("changes answers" in note for note in backend.loaded.notes) == (share > 0)
            missed.append(backend.model.profiler.take_expert_traffic().missed)
    assert missed[0] > missed[1] > missed[2] > 0


def choose(monkeypatch, engine, room, is_apu=False, **settings):
    monkeypatch.setattr(planner, "measure_room", lambda *_: room)
    planning = Planner(LARGE, engine, None, on_gpu=True)
    if is_apu:
        monkeypatch.setattr(
            planner, "triton_offload", lambda *given, tiers=planner.triton_offload: tiers(*given[:-1], True)
        )
    return planning.choose(parse_settings(settings), load_preset("rx9000"))


@pytest.mark.parametrize(("vram", "ram"), [(4.5, 64), (12, 64), (12, 14), (15, 3)])
def test_the_plan_fills_the_budgets_and_the_engine_stays_within_the_plan(monkeypatch, vram, ram):
    room = Room(int(vram * GIB), ram * GIB, False)
    choice = choose(monkeypatch, "triton", room)
    assert room.holds(choice.plan) and room.gpu - choice.plan.total < 100 * MIB
    assert choice.prefill_chunk == (4096 if vram > 5 else None)  # the smallest cache cannot lend that much
    assert (choice.plan.scratch < 200 * MIB) == bool(choice.offload.loan.layers) == (ram > 3)
    assert (
        (choice.offload.mapped_layers > 0) == (ram < 12)
        and choice.offload.swaps == (ram < 24)
        and "experts" in choice.notes[-1]
    )

    spec, meta = read_spec(LARGE), torch.device("meta")
    tiers = Transformer(spec, _RandomWeights(LARGE, range(40), meta), 16, offload=choice.offload).expert_cache
    assert 0 <= choice.offload.cache_bytes - device_bytes(tiers) < MIB
    plain = Footprint(LARGE, "triton", parse_settings(), load_preset("rx9000")).plan(choice.context, 41)
    assert (
        sum(layer.records.nbytes for layer in tiers.layers if layer.records is not None)
        <= choice.plan.host - plain.host + 100
    )


@pytest.mark.parametrize("name", ["flash-next", "gpt-oss-20b", "gemma4-26b-a4b", "glm-4.7-flash"])
def test_the_caches_that_lend_hold_the_buffers_and_the_scratch_within_the_plan(monkeypatch, name):
    header, preset = synthetic_header(SHAPES[name], SHAPES[name].default_format), load_preset("rx9000")
    monkeypatch.setattr(
        planner, "measure_room", lambda *_: Room((16 if "flash-n" in name else 11) * GIB, 64 * GIB, False)
    )
    choice = Planner(header, "triton", None, on_gpu=True).choose(parse_settings({"context": 4096}), preset)
    spec = read_spec(header)
    weights = _RandomWeights(header, range(len(spec.layers)), torch.device("meta"))
    cache = Transformer(spec, weights, 16, offload=choice.offload).expert_cache
    scratch = cache.scratch(spec.scratch_bytes(choice.prefill_chunk, preset.prefill_gemm == "vendor"))
    assert scratch.untyped_storage() is cache.layers[0].cache.gate.codes.untyped_storage()
    assert device_bytes(cache) <= choice.offload.cache_bytes


def test_flash_next_needs_no_disk_for_its_experts_with_24_gb_of_vram_and_64_of_ram(monkeypatch):
    header = synthetic_header(SHAPES["flash-next"], "IQ3_S")
    assert sum(tensor.size for tensor in header.tensors.values()) == pytest.approx(83.6e9, rel=0.03)
    monkeypatch.setattr(planner, "measure_room", lambda *_: Room(22 * GIB, 54 * GIB, False))
    choice = Planner(header, "triton", None, on_gpu=True).choose(parse_settings(), load_preset("rx7900xtx"))
    assert (choice.offload.mapped_layers, choice.offload.swaps, choice.context) == (0, True, 32768)
    assert choice.plan.host < 36 * GIB


def test_a_synthetic_table_takes_no_disk_and_a_model_too_large_for_it_is_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(synthetic, "_LONGEST_TABLE", 4000)
    shape = replace(SHAPES["tiny-qwen4exp"], flash_next=FlashNext(64, 32, 32, 2, 10**6))
    monkeypatch.setattr(synthetic.shutil, "disk_usage", lambda _: SimpleNamespace(free=20 * MIB))
    if sys.platform != "win32":
        synthetic.write_synthetic(path := tmp_path / "x.gguf", "x", shape, "Q8_0")
        assert path.stat().st_blocks * 512 < 20 * MIB < 200 * MIB < path.stat().st_size
        with open_backend(path, TRITON) as backend:
            assert np.isfinite(backend.prefill(TOKENS[:5])).all()
    with pytest.raises(RedkilnError, match="disk space"):
        synthetic.write_synthetic(tmp_path / "y.gguf", "y", SHAPES["flash-next"], "IQ3_S")


def test_an_apu_holds_nothing_twice(monkeypatch):
    offload = choose(monkeypatch, "triton", Room(12 * GIB, 100 * GIB, True), is_apu=True).offload
    assert (offload.pinned_layers, offload.mapped_layers) == (0, 40)


def test_llamacpp_offloads_the_fewest_layers_or_fills_the_card_with_its_cache(monkeypatch):
    room = Room(12 * GIB, 64 * GIB, False)
    by_layer = choose(monkeypatch, "llamacpp", room)
    assert by_layer.gpu_layers == 41 and room.gpu - 550 * MIB < by_layer.plan.total <= room.gpu
    assert by_layer.offload.pinned_layers and not by_layer.offload.mapped_layers
    cached = choose(monkeypatch, "llamacpp", room, expert_offload="cache")
    assert cached.offload.pinned_layers == 40 and cached.plan.total == room.gpu
    assert choose(monkeypatch, "llamacpp", Room(12 * GIB, 6 * GIB, False)).offload.mapped_layers
    assert choose(monkeypatch, "llamacpp", Room(40 * GIB, 64 * GIB, False)).offload is None


def test_flash_next_runs_on_llamacpp_with_its_experts_offloaded(tmp_path):
    path, results = write_tiny(tmp_path, "qwen4exp", "F32"), []
    for layers in ("auto", 2):
        with open_backend(path, {"engine": "llamacpp", "context": 128, "cpu_expert_layers": layers}) as backend:
            results.append(logits(backend))
            effective = backend.settings
    assert (effective.engine, effective.cpu_expert_layers, effective.load_mode) == ("llamacpp", 2, "none")
    assert results[0].std() > 0.1 and np.abs(results[0] - results[1]).max() < 0.05
