"""Prove the kernels on this card before first use: each against its reference, and a graph against a plain step."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import triton

from redkiln.engine.api.events import Progress, Report
from redkiln.engine.api.kernel_reports import KernelCheck, SelfCheck
from redkiln.engine.backends.triton.device import Target
from redkiln.engine.backends.triton.dummy_model import NO_FEATURES, DummyModel, Features, distinct_layers
from redkiln.engine.backends.triton.precompile import precompile
from redkiln.engine.backends.triton.recording import Replayable
from redkiln.engine.common.cached_results import CachedResult, kernels_fingerprint
from redkiln.engine.gguf.header import Header
from redkiln.engine.gguf.parts import joined, tensor_files
from redkiln.engine.hardware.placement import Placement
from redkiln.engine.hardware.variables import variables_in_effect
from redkiln.engine.memory.offload import Offload
from redkiln.engine.models.reading import read_spec
from redkiln.engine.models.refusals import FailedSelfCheck
from redkiln.engine.settings import Settings
from redkiln.kernels.checks.compare import TOLERANCE, reference_error
from redkiln.kernels.core.launch import Arguments, Op, run_kernel
from redkiln.kernels.matmul.dequantise import embed

STAGE = "Checking kernels (only the first time)"
_OUTLIER = 1e5


class CacheKind(NamedTuple):
    context: int
    """One at which the model's windows wrap, or 0."""
    kv_type: str


_PLAIN = CacheKind(0, "f16")


def features_of(settings: Settings, offload: Offload | None) -> Features:
    drafts = Features(settings.step_tokens - 1, settings.speculation == "mtp")
    if offload is None:
        return drafts
    return Features(*drafts[:2], True, offload.swaps, bool(offload.mapped_layers), settings.expert_prefetch or 0)


def cache_kind(header: Header, context: int, kv_type: str) -> CacheKind:
    """All that the kernels are compiled for, of a cache."""
    ring = max((attention.ring(context) for attention in read_spec(header).attentions), default=0)
    return CacheKind(ring and ring + 1, kv_type)


class _KernelBroke(Exception):
    pass


class _Checker:
    """A runner that compares while `comparing` is on."""

    def __init__(self, report: Report) -> None:
        self.checks: dict[str, KernelCheck] = {}
        self.comparing = True
        self.plants_outliers = False
        self._report = report

    def __call__(self, op: Op[Arguments], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        if not self.comparing:
            run_kernel(op, *args, **kwargs)
            return
        self._report(Progress(f"{STAGE}: {op.name}"))
        try:
            error = reference_error(op, *args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # a compiler can fail in any way
            self.checks[op.name] = KernelCheck(op.name, None, False, f"{type(failure).__name__}: {_last_line(failure)}")
            raise _KernelBroke from failure
        earlier = self.checks.get(op.name)
        error = max(error, earlier.error or 0.0) if earlier else error
        self.checks[op.name] = KernelCheck(op.name, error if math.isfinite(error) else None, error < TOLERANCE)
        if error >= TOLERANCE:  # what follows would be fed garbage
            raise _KernelBroke
        if self.plants_outliers and op.name == embed.name and isinstance(residual := args[0], torch.Tensor):
            residual[len(residual) // 2, 5] = _OUTLIER


def _on_triton(op: Op[Arguments], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
    if not op.name.startswith("vendor"):
        op.kernel(*args, **kwargs)


def _files_of(header: Header) -> list[Path]:
    """A synthetic shape has none yet."""
    return list(dict.fromkeys(tensor_files(header).values())) if header.path.is_file() else []


def _last_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [""])[-1][:200]


def run_self_check(
    header: Header,
    placement: Placement,
    target: Target,
    report: Report,
    cache: CacheKind = _PLAIN,
    features: Features = NO_FEATURES,
) -> SelfCheck:
    checker, layers, on_gpu = _Checker(report), distinct_layers(header), target.device.type == "cuda"
    graphs: tuple[bool | None, bool | None] = None, None
    if on_gpu:
        weightless = DummyModel(header, placement.preset, torch.device("meta"), _on_triton, layers, *cache, features)
        precompile(weightless.exercise, _files_of(header), report)
    try:
        dummy = DummyModel(header, placement.preset, target.device, checker, layers, *cache, features)
        # Once plain, where every element counts, and once with the activations that real models reach.
        for checker.plants_outliers in (False, True):
            dummy.exercise()
    except _KernelBroke:
        pass
    else:
        checker.comparing = False
        graphs = replays_match(dummy) if on_gpu else graphs
    result = SelfCheck(target.label, placement.preset.name, TOLERANCE, tuple(checker.checks.values()), *graphs)
    if not any(check.failure for check in result.kernels):  # what stopped a kernel running may be put right
        self_check_cache(header, placement, cache, features).put(result)
    return result


def passed_self_check(
    header: Header,
    placement: Placement,
    target: Target,
    report: Report,
    cache: CacheKind,
    features: Features = NO_FEATURES,
) -> SelfCheck:
    """Run only if no result is kept. Raise unless every kernel passed."""
    if (result := self_check_cache(header, placement, cache, features).get()) is None:
        result = run_self_check(header, placement, target, report, cache, features)
    for check in result.failed:
        fix = "Use --set engine=llamacpp. `redkiln kernels check MODEL` runs the check again."
        raise FailedSelfCheck(f"failed its self-check: the kernel {check.kernel} {check.describe_failure()}", fix)
    return result


def replays_match(dummy: DummyModel) -> tuple[bool, bool | None]:
    """For the steps, and for the shortest and the longest chunk that has a graph."""
    if not _replay_matches(dummy, dummy.stepper.all_steps):
        return False, None
    chunks = dummy.chunk_graphs.graphs
    return True, _replay_matches(dummy, chunks[:1] + chunks[1:][-1:]) if chunks else None


def _replay_matches(dummy: DummyModel, steps: Sequence[Replayable]) -> bool:
    model, logits, state = dummy.model, dummy.stepper.decoder.logits, dummy.model.recurrent_state.clone()
    history = model.history.clone()

    def three_passes() -> list[torch.Tensor]:
        model.length.fill_(dummy.start)
        model.recurrent_state.copy_(state)
        model.history.copy_(history)
        for filled in (7, 2, 5):
            dummy.prefiller.filled.fill_(filled)
            for step in steps:
                step.step()
        return [logits.clone(), model.history.clone(), model.length.clone()]

    eager = three_passes()
    try:
        for step in steps:
            step.capture()
    except RuntimeError:
        return False
    logits.zero_()
    return all(map(torch.equal, eager, three_passes()))


def self_check_cache(
    header: Header, placement: Placement, cache: CacheKind = _PLAIN, features: Features = NO_FEATURES
) -> CachedResult[SelfCheck]:
    gpu = placement.gpu
    card = gpu and (gpu.name, gpu.pci, gpu.driver)
    software = str(torch.__version__), triton.__version__, kernels_fingerprint(), variables_in_effect()
    model = (
        read_spec(header, features.has_draft_layer),
        sorted((name, tensor.format) for name, tensor in joined(header).tensors.items()),
    )
    return CachedResult("self-checks", SelfCheck, card, software, model, placement.preset, cache, features)
