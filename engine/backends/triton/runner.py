"""The Triton engine's forward passes, for one preset."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from msgspec.structs import replace

from redkiln.engine.api.backend import Constraint, Drafter, Logits, ModelRunner, ReplySampler
from redkiln.engine.api.events import Progress, Report
from redkiln.engine.backends.triton.graphs import Stepper
from redkiln.engine.backends.triton.kv_cache import TritonCache
from redkiln.engine.backends.triton.prefill import Prefiller
from redkiln.engine.backends.triton.sampler import DeviceSampler
from redkiln.engine.backends.triton.transformer import Transformer
from redkiln.engine.settings import Sampling
from redkiln.kernels.core.launch import Launched, Runner, logged_launches
from redkiln.kernels.elementwise.rows import Rows
from redkiln.presets.preset import Preset


class TritonRunner(ModelRunner):
    def __init__(
        self, transformer: Transformer, cache: TritonCache, preset: Preset, run: Runner, step_tokens: int
    ) -> None:
        self.transformer, self._cache, self._step_tokens = transformer, cache, step_tokens
        self.prefiller = Prefiller(transformer, preset, run)
        self.preset = replace(preset, prefill_chunk=self.prefiller.longest_chunk)
        self.stepper = Stepper(transformer, self.preset, run, step_tokens - 1)

    @property
    def drafter(self) -> Drafter | None:
        return self.stepper if self.stepper.drafters else None

    @property
    def draft_lengths(self) -> tuple[int, ...]:
        return tuple(sorted(self.stepper.verifiers))

    @property
    def warm_up_tokens(self) -> int:
        return max(*self.prefiller.warm_up_lengths(), self._step_tokens)

    def chunk_size(self, start: int, scoring: bool) -> int:
        return self.prefiller.chunk_size(start)

    def forward(self, start: int, chunk: list[int]) -> None:
        if len(chunk) == 1:
            self.stage(start, chunk)
            self.stepper.step()
        else:
            self._prefill(start, chunk)
        self.transformer.synchronize()
        if self.preset.persistent_kernel:
            self.transformer.check_queue()

    def last_logits(self) -> Logits:
        return self.stepper.decoder.logits[0].to("cpu", copy=True).numpy()

    def verified_logits(self, row: int) -> Logits:
        assert self.stepper.verified is not None
        return self.stepper.verified[row].to("cpu", copy=True).numpy()

    def score(self, start: int, chunk: list[int]) -> Logits:
        return self.prefiller.all_logits(self._prefill(start, chunk)).numpy()

    def score_draft(self, start: int, chunk: list[int], kept: int) -> Logits:
        self.stage(start, chunk)
        verifier = self.stepper.verify(len(chunk) - 1)
        verifier.keep(start, kept)
        return verifier.decoder.logits[:kept].to("cpu", copy=True).numpy()

    @contextmanager
    def sampler(self, tokens: list[int], sampling: Sampling, constraint: Constraint | None) -> Iterator[ReplySampler]:
        self.transformer.length.fill_(len(tokens))
        sampler = DeviceSampler(self.stepper, sampling, len(tokens), constraint)
        try:
            yield sampler
        finally:
            self._cache.note_written(sampler.position + self._step_tokens - 1)
            if self.transformer.expert_cache:
                self.transformer.expert_cache.save_frequencies()

    def warm_up(self, start: int, captures: bool, report: Report) -> tuple[list[Launched], int]:
        """Run every path once past `start` tokens, so that no reply waits for the compiler.

        Return the launches, and how many of them make a plain step.
        """
        lengths, state = self.prefiller.warm_up_lengths(), self.transformer.recurrent_state.clone()
        plain, *others = self.stepper.all_steps
        with logged_launches() as launches:
            report(Progress("Loading kernels", 0, len(lengths) + 1))
            self.stage(start, [0])
            plain.eager_step()
            each_step = len(launches)
            for done, length in enumerate(lengths, 1):
                report(Progress("Loading kernels", done, len(lengths) + 1))
                self._prefill(start, [0] * length)
            for step in others:
                self.stage(start, [0] * self._step_tokens)
                step.eager_step()
        self.stepper.draw(appended=0)
        for step in self.stepper.all_steps if captures else ():
            step.capture()
        self.transformer.recurrent_state.copy_(state)
        self.transformer.synchronize()
        return launches, each_step

    def stage(self, start: int, chunk: list[int]) -> None:
        self._cache.note_written(start + len(chunk))
        self.transformer.history[start : start + len(chunk)] = torch.tensor(chunk, dtype=torch.int32)
        self.transformer.length.fill_(start)

    def _prefill(self, start: int, chunk: list[int]) -> Rows:
        self.stage(start, chunk)
        residual, normed = self.prefiller.forward(start, len(chunk))
        self.stepper.decoder.logits_from(residual[-1:])
        return normed
