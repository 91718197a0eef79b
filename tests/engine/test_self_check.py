import pytest
import torch

from redkiln.engine.api.events import ignore_progress
from redkiln.engine.backends.triton import self_check
from redkiln.engine.backends.triton.blocks import feed_forward
from redkiln.engine.backends.triton.device import choose_target
from redkiln.engine.backends.triton.dummy_model import DummyModel, Features, distinct_layers
from redkiln.engine.backends.triton.expert_cache.cache import ExpertCache
from redkiln.engine.backends.triton.self_check import CacheKind, run_self_check
from redkiln.engine.convert.shapes import SHAPES
from redkiln.engine.convert.synthetic import synthetic_header
from redkiln.engine.gguf.header import read_header
from redkiln.engine.hardware.placement import place
from redkiln.engine.models.refusals import Unsupported
from redkiln.engine.settings import Settings
from redkiln.kernels.core.launch import Op, logged_launches, redirected_launches, run_kernel
from redkiln.kernels.matmul.matvec import gate_up
from redkiln.presets.preset import load_preset
from support.models import write_tiny
from support.tiers import in_ci

pytestmark = pytest.mark.slow

TINY_SHAPES = [shape for shape in SHAPES if shape.startswith("tiny-")]


def slightly_off(out, *arguments):
    gate_up.kernel(out, *arguments)
    out.floats.mul_(1.02)


def wrong_only_on_outliers(out, gate, up, x, *arguments):
    gate_up.kernel(out, gate, up, x, *arguments)
    if x.floats.abs().max() > 6e4:
        out.floats.fill_(torch.inf)


def does_not_compile(*_):
    raise RuntimeError("LLVM ERROR: cannot select")


@pytest.fixture
def setting(real_kernels, tiny_model):
    placement = place(Settings(engine="triton"))
    return read_header(tiny_model), placement, choose_target(placement.gpu), ignore_progress


@pytest.mark.parametrize(
    ("kernel", "words"),
    [(slightly_off, "differs"), (wrong_only_on_outliers, "differs"), (does_not_compile, "cannot select")],
)
def test_a_planted_wrong_kernel_is_caught_and_named(setting, monkeypatch, kernel, words):
    kernel.__wrapped__ = gate_up.kernel
    monkeypatch.setattr(feed_forward, "gate_up", Op("gate_up", kernel, gate_up.reference))
    [failed] = run_self_check(*setting).failed
    assert failed.kernel == "gate_up" and words in failed.describe_failure()


def test_a_result_is_kept_and_a_failure_refuses_the_engine(setting, monkeypatch):
    slightly_off.__wrapped__ = gate_up.kernel
    with monkeypatch.context() as planted:
        planted.setattr(feed_forward, "gate_up", Op("gate_up", slightly_off, gate_up.reference))
        with pytest.raises(Unsupported, match="self-check: the kernel gate_up"):
            self_check.passed_self_check(*setting, CacheKind(0, "f16"))
    with pytest.raises(Unsupported, match="gate_up"):
        self_check.passed_self_check(*setting, CacheKind(0, "f16"))


def test_each_mix_of_formats_is_checked_once(tmp_path):
    assert len(distinct_layers(read_header(write_tiny(tmp_path, "llama", "Q4_K_M", layers=6)))) == 2


@pytest.mark.parametrize("kv_type", in_ci(["f16", "q8_0"], "f16"))
@pytest.mark.parametrize(
    "shape", in_ci(TINY_SHAPES, "tiny-deepseek2", "tiny-gemma4-moe", "tiny-gemma4-e", "tiny-qwen4exp")
)
def test_the_check_finds_no_fault_between_two_references(monkeypatch, shape, kv_type):
    """Parity cannot show this: no load checks itself on the CPU, and a GPU refuses a model that fails."""
    compare = self_check.reference_error

    def with_itself(op, *arguments):
        return compare(Op(op.name, op.reference, op.reference), *arguments)

    monkeypatch.setattr(self_check, "reference_error", with_itself)
    placement = place(Settings(engine="triton", gpu="none"))
    header = synthetic_header(SHAPES[shape], SHAPES[shape].default_format)
    result = run_self_check(header, placement, choose_target(None), ignore_progress, CacheKind(0, kv_type))
    assert len(result.kernels) >= 12 and not result.failed


@pytest.mark.parametrize("shape", TINY_SHAPES)
def test_what_is_compiled_ahead_with_no_weights_is_what_the_check_launches(monkeypatch, shape):
    header, preset = synthetic_header(SHAPES[shape], SHAPES[shape].default_format), load_preset("cpu")
    has_experts = bool(SHAPES[shape].experts)
    features = Features(1, SHAPES[shape].has_draft_layer, has_experts, has_experts, has_experts, 2 * has_experts)

    def launches(device):
        dummy = DummyModel(header, preset, torch.device(device), run_kernel, distinct_layers(header), features=features)
        with redirected_launches(lambda *_: None), logged_launches() as log:
            dummy.exercise()
        return log

    monkeypatch.setattr(ExpertCache, "fill", lambda *_: None)
    assert launches("meta") == launches("cpu") != []


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", TINY_SHAPES)
def test_sound_kernels_pass_in_every_architecture(setting, shape):
    result = run_self_check(synthetic_header(SHAPES[shape], SHAPES[shape].default_format), *setting[1:])
    assert len(result.kernels) >= 12 and not result.failed
