"""A model on the Triton engine: loading it, proving its kernels, and changing its settings."""

import dataclasses
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import triton
from msgspec.structs import replace

from redkiln.engine.api.backend import Model
from redkiln.engine.api.events import Loaded, Report
from redkiln.engine.backends.triton.device import choose_target
from redkiln.engine.backends.triton.kv_cache import TritonCache
from redkiln.engine.backends.triton.profiler import TritonProfiler
from redkiln.engine.backends.triton.runner import Graphs, TritonRunner
from redkiln.engine.backends.triton.self_check import CacheKind, cache_kind, features_of, passed_self_check
from redkiln.engine.backends.triton.support import check_supported
from redkiln.engine.backends.triton.transformer import Transformer
from redkiln.engine.backends.triton.weights import FileWeights
from redkiln.engine.common.cached_results import CachedResult
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.units import MIB
from redkiln.engine.gguf.header import Header
from redkiln.engine.gguf.metadata import suppressed_tokens
from redkiln.engine.gguf.parts import file_stamps
from redkiln.engine.hardware.cpu import usable_cores
from redkiln.engine.hardware.placement import PRESET_SETTINGS, Placement, adjust_preset
from redkiln.engine.hardware.variables import variables_in_effect
from redkiln.engine.memory.offload import Offload
from redkiln.engine.memory.planner import Choice, Planner
from redkiln.engine.models.drafters import with_draft_head
from redkiln.engine.models.reading import read_spec
from redkiln.engine.models.refusals import FailedSelfCheck
from redkiln.engine.settings import Settings, defaults_only_for, set_only_for, with_speculation_of
from redkiln.presets.preset import Preset, load_preset
from redkiln.presets.tiles import tile_texts


class TritonModel(Model):
    runner: TritonRunner
    cache: TritonCache
    _cache_kind: CacheKind

    def __init__(self, header: Header, settings: Settings, placement: Placement, reason: str, report: Report) -> None:
        target, asked = choose_target(placement.gpu), settings
        self._header, self._gpu, self._target = header, placement.gpu, target
        self._on_gpu = target.device.type == "cuda"
        self._planner = Planner(header, "triton", placement.gpu, self._on_gpu)
        settings, preset, graphs = self._settle(asked, placement.preset, report)
        choice, parts = self._choice, with_draft_head(header, settings)
        spec = read_spec(parts, settings.speculation == "mtp")
        layers = header.hyperparameter("block_count") + 1 if self._on_gpu else 0
        effective = replace(
            settings,
            env=variables_in_effect(),
            engine="triton",
            context=choice.context,
            flash_attention=True,
            **defaults_only_for("llamacpp") | {"gpu_layers": layers},
            expert_cache=max(choice.offload.cache_bytes, MIB) if choice.offload else None,
        )
        notes = [*choice.notes, *_notes(settings, choice.offload, self._on_gpu, graphs)]
        versions = {"torch": str(torch.__version__), "triton": triton.__version__}
        pci = placement.gpu.pci if placement.gpu else None
        self.loaded = Loaded("triton", target.label, reason, effective, pci, tuple(notes), versions=versions)
        self.vocabulary_size = spec.vocabulary
        with self._naming_a_shortage():
            torch.cuda.empty_cache()  # or the weights would be scattered among the self-check's leftovers
            weights = FileWeights(parts, target.device, keeps_pages=not (placement.gpu and placement.gpu.integrated))
            self.transformer = Transformer(spec, weights, choice.context, settings.kv_type, choice.offload)
            self.transformer.suppress(suppressed_tokens(header, spec.vocabulary))
            self.cache = TritonCache(self.transformer, settings.kv_type, settings.step_tokens)
            self._make_runner(settings, preset, choice, graphs)
            weights.fill(report)
            if expert_cache := self.transformer.expert_cache:
                saved = CachedResult("experts", list[list[int]], file_stamps(header.path))
                expert_cache.fill(saved, target.run, preset.expert_streaming, report)
            torch.cuda.empty_cache()
            self._warm_up(0, graphs, report)

    def adjust(self, settings: Settings, report: Report, held: int) -> bool:
        settings = self._choice.with_chunk(with_speculation_of(self.settings, settings))
        preset = adjust_preset(load_preset(self.runner.preset.name), settings, self._gpu)
        check_supported(self._header, settings, preset)
        choice = self._planner.check_kept(settings, preset, self._choice)
        kind, before = cache_kind(self._header, self.context, settings.kv_type), self._cache_kind
        self.cache.wait_for_copies()
        with self._naming_a_shortage():
            graphs = self._check(settings, preset, kind, report)
        del self.runner, self.profiler
        if kind != before:
            self._cache_kind = kind
            self.cache.reallocate(kind.kv_type)
        self._make_runner(settings, preset, choice, graphs)
        is_kept = kind == before and (not self._on_gpu or held + self.runner.warm_up_tokens <= self.context)
        self._warm_up(held * is_kept, graphs, report)
        return is_kept

    def close(self) -> None:
        if self.draft_model:
            self.draft_model.close()
        if hasattr(self, "transformer"):
            self.cache.wait_for_copies()
            self.transformer.synchronize()
            del self.runner, self.profiler, self.cache, self.transformer
            if self._on_gpu:
                torch.cuda.empty_cache()

    @contextmanager
    def _naming_a_shortage(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            what = f"{self._header.path.name} with a context of {self.context:,}"
            fix = "Lower it with --set context=N, or use a smaller quant."
            raise RedkilnError(f"{what} does not fit in the memory of {self._target.label}.", fix) from error

    def _settle(self, asked: Settings, card: Preset, report: Report) -> tuple[Settings, Preset, Graphs]:
        """Plan the load and prove its kernels. Drafts that nobody asked for must not cost the model this engine."""
        settings, self._choice = self._planner.settle(asked, card)
        preset = adjust_preset(card, settings, self._gpu)
        self._cache_kind = cache_kind(self._header, self._choice.context, settings.kv_type)
        try:
            return settings, preset, self._check(settings, preset, self._cache_kind, report)
        except FailedSelfCheck as failure:
            if asked.speculation or settings.speculation == "off":
                raise
            note = f"Speculation is off: with drafts, the Triton engine {failure.lack}."
        plain = self._settle(replace(asked, speculation="off"), card, report)
        self._choice = dataclasses.replace(self._choice, notes=(note, *self._choice.notes))
        return plain

    def _check(self, settings: Settings, preset: Preset, cache: CacheKind, report: Report) -> Graphs:
        """Raise unless the kernels pass the self-check. Return which graphs may be used."""
        if not self._on_gpu:
            return Graphs()
        placement, features = Placement(self._gpu, preset), features_of(settings, self._choice.offload)
        header = with_draft_head(self._header, settings)
        passed = passed_self_check(header, placement, self._target, report, cache, features)
        return Graphs(bool(passed.graph_matches), bool(passed.chunk_graph_matches))

    def _make_runner(self, settings: Settings, preset: Preset, choice: Choice, graphs: Graphs) -> None:
        preset, run = replace(preset, prefill_chunk=min(preset.prefill_chunk, self.context)), self._target.run
        self.runner = TritonRunner(self.transformer, self.cache, preset, run, settings.step_tokens)
        self.profiler, preset = TritonProfiler(self.runner, run), self.runner.preset
        if expert_cache := self.transformer.expert_cache:
            expert_cache.tail_skip.fill_(settings.tail_skip or 0.0)
            expert_cache.guesses = settings.expert_prefetch or 0
        torch.set_num_threads(threads := settings.threads or usable_cores())
        effective = replace(
            self.settings,
            **{key: getattr(preset, key) for key in PRESET_SETTINGS},
            tiles=tile_texts(preset),
            kv_type=settings.kv_type,
            preset=preset.name,
            threads=threads,
            graph=graphs.for_steps and settings.graph is not False,
            tail_skip=settings.tail_skip if expert_cache else None,
            expert_prefetch=settings.expert_prefetch if expert_cache else None,
        )
        longest = self._planner.longest_context(settings, preset, choice)
        self.loaded = replace(self.loaded, settings=effective, memory_plan=choice.plan, longest_context=longest)

    def _warm_up(self, held: int, graphs: Graphs, report: Report) -> None:
        if not self._on_gpu:
            return
        settings = self.settings
        launches, each_step = self.runner.warm_up(held, graphs if settings.graph else Graphs(), report)
        self.profiler.take_expert_traffic()  # or the first reply would count the warm-up's
        paths = launches, settings.graph, settings.prefill_chunk, settings.tail_skip, settings.expert_cache
        digest = hashlib.sha256(repr(paths).encode()).hexdigest()[:16]
        self.loaded = replace(self.loaded, launches_per_token=each_step, launch_digest=digest)


def _notes(settings: Settings, offload: Offload | None, on_gpu: bool, graphs: Graphs) -> Iterator[str]:
    """What a user would expect of these settings, and does not get."""
    if on_gpu and settings.graph is not False and not graphs.for_steps:
        yield "Graphs are off: in the self-check, a replay differed from a plain step."
    elif on_gpu and settings.graph is not False and not graphs.for_chunks and not offload:
        yield "Short prompts are read without graphs, so more slowly: in the self-check, a replay of one differed."
    if settings.tail_skip and offload:
        yield "tail_skip leaves experts out, which changes answers; `redkiln grade` shows by how much."
    elif settings.tail_skip:
        yield "tail_skip does nothing: no expert is outside the GPU."
    if settings.expert_prefetch and not (offload and offload.pinned_layers):
        yield "expert_prefetch does nothing: no expert is fetched from RAM."
    if unused := set_only_for("llamacpp", settings):
        yield f"Only llama.cpp takes {', '.join(unused)}."
