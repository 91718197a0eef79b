import dataclasses
import os

import pytest
from msgspec.structs import replace

from redkiln.app.config.allow_list import check_shared
from redkiln.app.config.knobs import load_catalogue, parse_knobs
from redkiln.app.tuner.offers import out_of_scope
from redkiln.app.tuner.schedule import Request, plan_trials
from redkiln.app.tuner.wording import describe_knob
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.hardware.variables import variables_in, variables_in_effect, with_variables
from redkiln.engine.runtimes.installed import Runtime
from redkiln.engine.settings import flattened, parse_settings
from redkiln.presets.preset import load_preset, preset_files
from redkiln.presets.tiles import tile_texts
from support.commands import assert_clear_error, redkiln
from support.simulated_harness import HIP, SimulatedHarness

LEAST = '[[knob]]\nid = "graphics-queue"\nenv = { GGML_VK_ALLOW_GRAPHICS_QUEUE = "1" }\n'
ROCM = Runtime("rocm", "Triton", "triton", "", "rocm", "1", "gfx1100")


def offered(runtime=None, **change):
    situation = SimulatedHarness(None, change=change).situation()
    situation = dataclasses.replace(situation, runtime=runtime or situation.runtime)
    return {trial.label: trial.change for trial in plan_trials(Request(load_catalogue()), situation)}


@pytest.mark.parametrize(
    ("knob", "device", "visible_bytes", "applies"),
    [
        ("no-gtt-spill", "AMD Radeon RX 7900 XTX (RADV NAVI31) (Vulkan)", 2**34, True),
        ("no-gtt-spill", "NVIDIA H100 (Vulkan)", 2**34, False),
        ("no-host-visible-vram", "", 2**34, True),
        ("no-host-visible-vram", "", 2**28, False),
    ],
)
def test_a_knob_that_would_do_nothing_with_this_driver_or_bios_is_not_offered(knob, device, visible_bytes, applies):
    situation = SimulatedHarness(None).situation()
    gpu = replace(situation.gpu, vram_bytes=2**34, visible_vram_bytes=visible_bytes)
    situation = dataclasses.replace(situation, gpu=gpu, loaded=replace(situation.loaded, device=device))
    [knob] = [replace(one, applies=replace(one.applies, system=())) for one in load_catalogue() if one.id == knob]
    assert (out_of_scope(knob, situation) is None) == applies


def test_each_of_our_knobs_has_words_a_danger_and_a_source():
    knobs = load_catalogue()
    assert len(knobs) >= 20 and all(knob.description and knob.danger and knob.source for knob in knobs)


def test_only_knobs_for_this_card_runtime_and_model_are_offered():
    on_vulkan, on_hip, on_triton = (" ".join(offered(runtime)) for runtime in (None, HIP, ROCM))
    assert on_vulkan.startswith("engine-hip=on") and "graphics-queue" in on_vulkan and "chunk=1024" in on_vulkan
    assert not any(word in on_vulkan for word in ("hipblaslt", "stagger", "delta-net", "threads", "engine-triton"))
    assert "hipblaslt" in on_hip and "graphics-queue" not in on_hip
    assert "no-buffer-loads" in on_triton and "no-hip-graphs" not in on_triton
    assert "chunk=512" not in on_vulkan and "threads=" in " ".join(offered(gpu_layers=10))


def test_a_named_knob_that_does_not_apply_is_listed_with_the_reason():
    (knob,) = parse_knobs("mine.toml", LEAST)
    situation = SimulatedHarness(None).situation()
    for runtime, line in ((situation.runtime, "Tries: "), (HIP, "Tries nothing here. It applies only where")):
        trials = plan_trials(Request([knob], named=True), dataclasses.replace(situation, runtime=runtime))
        assert f"\n{line}" in describe_knob(knob, list(trials))


def test_a_variable_that_is_on_already_is_tried_removed():
    key = "env.GGML_VK_ALLOW_GRAPHICS_QUEUE"
    assert offered(**{key: "1"})["graphics-queue=unset"] == {key: "unset"}


def test_off_removes_a_variable_and_a_list_keeps_the_users_own_options():
    inherited = {"GGML_VK_FORCE_MMVQ": "0", "RADV_PERFTEST": "sam", "PATH": "/bin"}
    assert variables_in(inherited) == {"GGML_VK_FORCE_MMVQ": "1"}  # as ggml reads it
    changed = with_variables(inherited, {"GGML_VK_FORCE_MMVQ": "unset", "RADV_PERFTEST": "nogttspill"})
    assert changed == {"RADV_PERFTEST": "sam,nogttspill", "PATH": "/bin"}
    assert with_variables(changed, {"RADV_PERFTEST": "unset"})["RADV_PERFTEST"] == "sam"


def test_a_variable_whose_value_is_read_is_not_on_at_zero():
    zeros = {"GGML_CUDA_ENABLE_UNIFIED_MEMORY": "0", "LLAMA_ATTN_ROT_DISABLE": "0"}
    assert variables_in(zeros) == zeros


def test_a_variable_that_the_build_does_not_hold_is_not_in_effect(tmp_path, monkeypatch):
    (tmp_path / "libggml.so").write_bytes(b"\0GGML_VK_FORCE_MMVQ\0")
    monkeypatch.setattr(os, "environ", {"GGML_VK_FORCE_MMVQ": "1", "GGML_VK_DISABLE_F16": "1"})
    assert variables_in_effect(tmp_path) == {"GGML_VK_FORCE_MMVQ": "1"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_file_adds_knobs_however_it_was_saved(home, encoding):
    (home / "knobs").mkdir(parents=True)
    text = LEAST.replace("graphics-queue", "mine") + '[[knob]]\nid = "t"\nsettings.tiles.gemm = ["64x64x32x4x1"]\n'
    (home / "knobs" / "mine.toml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert [knob.id for knob in load_catalogue()[-2:]] == ["mine", "t"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('env = { LD_PRELOAD = "/tmp/x.so" }', "allow-list"),
        ('env = { TRITON_CACHE_MANAGER = "evil:Manager" }', "allow-list"),
        ('env = { GGML_BACKEND_PATH = "libx.so" }', "allow-list"),
        ('settings = { "env.PYTHONPATH" = "." }', "allow-list"),
        ('env = { GPU_MAX_HW_QUEUES = "/dev/null" }', "cannot be"),
        ('env = { GGML_VK_FORCE_MMVQ = "0" }', "1, unset"),
        ('settings = { runtime = "../../bin" }', "cannot be"),
        ('settings = { preset = "/etc/passwd" }', "cannot be"),
        ("settings = { memory_check = false }", "allow-list"),
        ('settings = { kv_type = ["q8_0", "q3"] }', "cannot be 'q3'"),
        ('settings = { tiles = { gemm = "9999x64x32x4x1" } }', "tokens may be"),
        ("settings = { threads = [1], prefill_chunk = [64] }", "Only one"),
        ('library = "libx.so"', "unknown field"),
        ('moves = "sideways"', "sideways"),
        ('applies = { engine = "triton" }', "array"),
        ("settings = { threads = ", "not valid TOML"),
    ],
)
def test_a_bad_knob_is_refused_with_its_line(line, words):
    with pytest.raises(RedkilnError) as refusal:
        parse_knobs("shared.toml", f'{LEAST}\n[[knob]]\nid = "second"\n{line}\n')
    assert "line 7" in refusal.value.cause and words in str(refusal.value)


@pytest.mark.parametrize("text", ["", "[knob]\nid = 'x'", LEAST + LEAST, "[[knob]]\nid = 'x'", "[[knobs]]\nid = 'x'"])
def test_a_file_of_the_wrong_shape_is_refused(text):
    with pytest.raises(RedkilnError, match=r"shared\.toml, line \d"):
        parse_knobs("shared.toml", text)


def test_the_command_refuses_before_it_loads_anything(tmp_path):
    (tmp_path / "bad.toml").write_text(LEAST.replace("GGML_VK_ALLOW_GRAPHICS_QUEUE", "LD_PRELOAD"))
    assert_clear_error(redkiln("tune", "no-model", "--knobs-file", tmp_path / "bad.toml"), "line 3", "LD_PRELOAD")
    assert_clear_error(redkiln("tune", "no-model", "--knob", "thread"), "Did you mean 'threads'")


@pytest.mark.parametrize("name", sorted(preset_files().keys() - {"interpreter"}))
def test_every_presets_own_tiles_may_be_shared(name):
    check_shared(flattened({"tiles": tile_texts(load_preset(name))}))


def test_auto_is_a_value_to_try():
    knobs = parse_knobs("", '[[knob]]\nid = "c"\nsettings = { prefill_chunk = ["auto", 1024, 99999] }')
    assert [trial.value for trial in plan_trials(Request(knobs), SimulatedHarness(None).situation())] == [
        "auto",
        "1024",
    ]


def test_later_layers_change_one_member_of_a_group():
    settings = parse_settings({"tiles": {"gemm": "64x64x32x4x1", "matvec_qkv": "2x32x1x1"}}, {"tiles.gemm": "auto"})
    assert settings.tiles == {"matvec_qkv": "2x32x1x1"}
