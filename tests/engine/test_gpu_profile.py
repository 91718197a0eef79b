from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from redkiln.engine import open_backend
from redkiln.engine.api.events import ignore_progress
from redkiln.engine.backends.triton import profiler as tracing
from redkiln.engine.backends.triton.graphs import Stepper
from redkiln.engine.measure.profiling import profile_decode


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


def test_a_torch_that_cannot_trace_its_gpu_gives_an_empty_trace(monkeypatch):
    monkeypatch.setattr(torch.profiler, "supported_activities", lambda: {torch.profiler.ProfilerActivity.CPU})
    assert tracing._trace_on_gpu(lambda: None, None, 0).kernel_s is None


def test_rocms_names_for_kernels_and_copies(monkeypatch):
    def event(name, device, start, end):
        span = SimpleNamespace(start=start, end=end, elapsed_us=lambda: end - start)
        return SimpleNamespace(name=name, device_type=SimpleNamespace(name=device), time_range=span)

    events = [
        event("_project.kd", "CUDA", 0, 4),
        event("__amd_rocclr_copyBuffer.kd", "CUDA", 5, 7),
        event("hipEventSynchronize", "CPU", 0, 8),
    ]
    monkeypatch.setattr(torch.profiler, "supported_activities", lambda: {torch.profiler.ProfilerActivity.CUDA})
    monkeypatch.setattr(torch.profiler, "profile", lambda **_: nullcontext(SimpleNamespace(events=lambda: events)))
    trace = tracing._trace_on_gpu(lambda: None, lambda _: SimpleNamespace(eager_step=lambda: None), 0)
    assert (trace.kernels, trace.transfer_s, trace.waits) == ({"project": 4e-6}, 2e-6, {"hipEventSynchronize": 8e-6})
