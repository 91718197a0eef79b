import pytest
import torch

from redkiln.engine import open_backend
from redkiln.engine.events import ignore_progress
from redkiln.engine.native.stepper import Stepper
from redkiln.engine.profiling import profile_decode


@pytest.mark.skipif(not torch.cuda.is_available(), reason="only a GPU has copies to tell from waits")
def test_a_planted_blocking_copy_shows_as_waiting_and_not_as_transfer(tiny_model, monkeypatch):
    step, busy = Stepper.step, torch.ones((4096, 4096), device="cuda")

    def step_then_copy(stepper):
        step(stepper)
        (busy @ busy)[0, :4].cpu()

    with open_backend(tiny_model, {"engine": "triton"}) as backend:
        monkeypatch.setattr(Stepper, "step", step_then_copy)
        profile = profile_decode(backend, list(range(64)), 0, None, ignore_progress)
    in_copy = sum(ms for call, ms in profile.waits.items() if "memcpy" in call.lower())
    assert in_copy > 0.5 * profile.kernel_ms and profile.transfer_ms < 0.05 * in_copy
