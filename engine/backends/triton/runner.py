"""The Triton engine's forward passes, for one preset."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from msgspec.structs import replace

from redkiln.engine.api.backend import Constraint, Drafter, Logits, ModelRunner, ReplySampler
from redkiln.engine.api.events import Progress, Report
from redkiln.engine.backends.triton.chunk_graphs import ChunkGraphs
from redkiln.engine.backends.triton.graphs import Stepper
from redkiln.engine.backends.triton.kv_cache import TritonCache
from redkiln.engine.backends.triton.prefill import Prefiller
from redkiln.engine.backends.triton.sampler import DeviceSampler
from redkiln.engine.backends.triton.transformer import Transformer
from redkiln.engine.settings import Sampling
from redkiln.kernels.core.launch import Launched, Runner, logged_launches
from redkiln.kernels.elementwise.rows import Rows
from redkiln.presets.preset import Preset


class Graphs(NamedTuple):
    """What may be recorded."""

    for_steps: bool = False
    for_chunks: bool = False


class TritonRunner(ModelRunner):
    def __init__(
        self, transformer: Transformer, cache: TritonCache, preset: Preset, run: Runner, step_tokens: int
    ) -> None:
        self.transformer, self._cache, self._step_tokens = transformer, cache, step_tokens
        self.prefiller = Prefiller(transformer, preset, run)
        self.preset = replace(preset, prefill_chunk=self.prefiller.longest_chunk)
        self.stepper = Stepper(transformer, self.preset, run, step_tokens - 1)
        self.chunk_graphs = ChunkGraphs(transformer, self.preset, self.prefiller, self.stepper.decoder)

    @property
    def drafter(self) -> Drafter | None:
        return self.stepper if self.stepper.drafters else None

    @property
    def draft_lengths(self) -> tuple[int, ...]:
        return tuple(sorted(self.stepper.verifiers))

    @property
    def warm_up_tokens(self) -> int:
        return max(*self._warm_up_lengths(), self._step_tokens)

    def chunk_size(self, start: int, scoring: bool) -> int:
        return self.prefiller.chunk_size(start)

    def forward(self, start: int, chunk: list[int]) -> None:
        if len(chunk) == 1:
            self.stage(start, chunk)
            self.stepper.step()
        elif graph := self.chunk_graphs.graph_for(start, len(chunk)):
            self.stage(start, chunk + chunk[-1:] * (graph.count - len(chunk)))
            self.prefiller.filled.fill_(len(chunk))
            graph.step()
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
        self.stage(start, chunk)  # in place of what was sampled, since later n-grams reach back to them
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

    def warm_up(self, start: int, graphs: Graphs, report: Report) -> tuple[list[Launched], int]:
        """Run every path once past `start` tokens, so that no reply waits for the compiler.

        Return the launches, and how many of them make a plain step.
        """
        self._cache.wait_for_copies()
        lengths, state = self._warm_up_lengths(), self.transformer.recurrent_state.clone()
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
        for step in self.stepper.all_steps if graphs.for_steps else ():
            step.capture()
        if graphs.for_chunks:
            self.chunk_graphs.capture()
        self.transformer.recurrent_state.copy_(state)
        self.transformer.synchronize()
        return launches, each_step

    def stage(self, start: int, chunk: list[int]) -> None:
        self._cache.note_written(start + len(chunk))
        self.transformer.history[start : start + len(chunk)] = torch.tensor(chunk, dtype=torch.int32)
        self.transformer.length.fill_(start)

    def _prefill(self, start: int, chunk: list[int]) -> Rows:
        self.stage(start, chunk)
        self.prefiller.filled.fill_(len(chunk))
        last, normed = self.prefiller.forward(start, len(chunk))
        self.stepper.decoder.logits_from(last)
        return normed

    def _warm_up_lengths(self) -> list[int]:
        return sorted({*self.prefiller.warm_up_lengths(), *(graph.count for graph in self.chunk_graphs.graphs)})
