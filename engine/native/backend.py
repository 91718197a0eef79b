"""The contract, on torch and our Triton kernels."""

from collections.abc import Generator

import msgspec
import torch

from redkiln.engine.backend import Backend, Logits
from redkiln.engine.errors import RedkilnError
from redkiln.engine.events import Loaded, Progress, Report
from redkiln.engine.files.header import Header
from redkiln.engine.hardware.cpu import usable_cores
from redkiln.engine.kernel_reports import SelfCheck
from redkiln.engine.memory.planner import plan_memory
from redkiln.engine.native.dense import DenseModel
from redkiln.engine.native.device import Target, choose_target
from redkiln.engine.native.prefill import Prefiller
from redkiln.engine.native.self_check import run_self_check, self_check_cache
from redkiln.engine.native.stepper import Stepper
from redkiln.engine.native.support import Unsupported, read_config
from redkiln.engine.native.weights import FileWeights
from redkiln.engine.placement import PRESET_SETTINGS, Placement
from redkiln.engine.settings import Sampling, Settings
from redkiln.kernels.rows import Rows


class TritonBackend(Backend):
    def __init__(self, header: Header, settings: Settings, placement: Placement, reason: str, report: Report) -> None:
        config, target = read_config(header), choose_target(placement.gpu)
        self._on_gpu = target.device.type == "cuda"
        choice = plan_memory(header, "triton", settings, placement, self._on_gpu)
        context, notes, graph = choice.context, choice.notes, settings.graph is not False and self._on_gpu
        if self._on_gpu and not _passed_self_check(header, placement, target, report).graph_matches and graph:
            notes, graph = (*notes, "Graphs are off: in the self-check, a replay differed from a plain step."), False
        preset = msgspec.structs.replace(placement.preset, prefill_chunk=min(placement.preset.prefill_chunk, context))
        effective = msgspec.structs.replace(
            settings,
            **{key: getattr(preset, key) for key in PRESET_SETTINGS},
            engine="triton",
            preset=preset.name,
            context=context,
            flash_attention=True,
            threads=settings.threads or usable_cores(),
            gpu_layers=config.layers + 1 if self._on_gpu else 0,
            graph=graph,
        )
        pci = placement.gpu.pci if placement.gpu else None
        loaded = Loaded("triton", target.label, reason, effective, pci, notes, memory_plan=choice.plan)
        super().__init__(loaded, config.vocabulary)
        torch.set_num_threads(settings.threads or usable_cores())
        try:
            torch.cuda.empty_cache()  # of the self-check's tensors, or the weights would be scattered among them
            weights = FileWeights(header, target.device)
            self._model = DenseModel(config, weights, context)
            self._prefiller = Prefiller(self._model, preset, target.run)
            self._stepper = Stepper(self._model, preset, target.run)
            weights.fill(report)
            if self._on_gpu:
                self._warm_up(report)
        except torch.OutOfMemoryError as error:
            cause = f"{header.path.name} with a context of {context:,} does not fit in the memory of {target.label}."
            raise RedkilnError(cause, "Lower it with --set context=N, or use a smaller quant.") from error

    def close(self) -> None:
        if hasattr(self, "_model"):
            self._wait()
            del self._stepper, self._prefiller, self._model
            if self._on_gpu:
                torch.cuda.empty_cache()

    def _warm_up(self, report: Report) -> None:
        """Run every path once, so that no reply waits for the compiler."""
        torch.cuda.empty_cache()
        lengths = [1, *self._prefiller.warm_up_lengths()]
        for done, length in enumerate(lengths):
            report(Progress("Loading kernels", done, len(lengths)))
            self._append([0] * length)
        self._stepper.draw(appended=0)
        if self.settings.graph:
            self._stepper.capture()
        self.loaded = msgspec.structs.replace(self.loaded, launches_per_token=self._stepper.count_launches())

    def _wait(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize(self._model.device)

    def _stage(self, chunk: list[int]) -> None:
        start = len(self.tokens)
        self._model.history[start : start + len(chunk)] = torch.tensor(chunk, dtype=torch.int32)
        self._model.length.fill_(start)

    def _read_chunk(self, chunk: list[int]) -> Rows:
        self._stage(chunk)
        residual, normed = self._prefiller.forward(len(self.tokens), len(chunk))
        self._stepper.decoder.logits_from(residual[-1:])
        return normed

    def _append(self, chunk: list[int]) -> None:
        if len(chunk) == 1:
            self._stage(chunk)
            self._stepper.step()
        else:
            self._read_chunk(chunk)
        self._wait()

    def _score(self, chunk: list[int]) -> Logits:
        return self._prefiller.all_logits(self._read_chunk(chunk)).numpy()

    def _last_logits(self) -> Logits:
        return self._stepper.decoder.logits[0].to("cpu", copy=True).numpy()

    def _sample_and_append(self, sampling: Sampling) -> Generator[int, None, None]:
        self._model.length.fill_(len(self.tokens))
        return self._stepper.tokens(sampling, len(self.tokens))

    def _truncate(self, length: int) -> int:
        return length  # the kernels read no further than the length that each call is given

    def _next_chunk_size(self, scoring: bool) -> int:
        return self._prefiller.chunk_size(len(self.tokens))


def _passed_self_check(header: Header, placement: Placement, target: Target, report: Report) -> SelfCheck:
    if (result := self_check_cache(header, placement).get()) is None:
        result = run_self_check(header, placement, target, report)
    for check in result.failed:
        fix = "Use --set engine=llamacpp. `redkiln kernels check MODEL` runs the check again."
        raise Unsupported(f"failed its self-check: the kernel {check.kernel} {check.describe_failure()}", fix)
    return result
