"""The contract, on torch and our Triton kernels."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch
import triton
from msgspec.structs import replace

from redkiln.engine.backend import Backend, ExpertTraffic, Logits, Trace, without_missing_draft_layer
from redkiln.engine.cache import CachedResult
from redkiln.engine.errors import RedkilnError
from redkiln.engine.events import Loaded, Progress, Report
from redkiln.engine.files.header import Header
from redkiln.engine.files.metadata import suppressed_tokens
from redkiln.engine.files.parts import file_stamps
from redkiln.engine.hardware.cpu import usable_cores
from redkiln.engine.memory.offload import Offload
from redkiln.engine.memory.planner import Choice, Planner
from redkiln.engine.native.decoding import DeviceDecoding
from redkiln.engine.native.device import choose_target
from redkiln.engine.native.kernel_bench import read_ceiling
from redkiln.engine.native.model import Model
from redkiln.engine.native.prefill import Prefiller
from redkiln.engine.native.self_check import CacheKind, cache_kind, features_of, passed_self_check
from redkiln.engine.native.spec import DeltaNet
from redkiln.engine.native.stepper import Stepper
from redkiln.engine.native.support import check_supported, read_spec
from redkiln.engine.native.tracing import trace_on_cpu, trace_on_gpu
from redkiln.engine.native.weights import FileWeights
from redkiln.engine.placement import PRESET_SETTINGS, Placement, adjust_preset
from redkiln.engine.settings import LLAMACPP_ONLY, Sampling, Settings
from redkiln.engine.speculation import Decoding, Drafter
from redkiln.engine.units import MIB
from redkiln.engine.variables import variables_in_effect
from redkiln.kernels.launch import logged_launches
from redkiln.kernels.rows import Rows
from redkiln.presets.preset import Preset, load_preset
from redkiln.presets.tiles import tile_texts


class TritonBackend(Backend):
    def __init__(self, header: Header, settings: Settings, placement: Placement, reason: str, report: Report) -> None:
        settings, notes = without_missing_draft_layer(settings, header)
        spec, target = read_spec(header, settings.speculation == "mtp"), choose_target(placement.gpu)
        self._header, self._gpu, self._target = header, placement.gpu, target
        self._on_gpu = target.device.type == "cuda"
        self._planner = Planner(header, "triton", placement.gpu, self._on_gpu)
        self._choice = choice = self._planner.choose(settings, placement.preset)
        settings = choice.with_chunk(settings)
        preset = adjust_preset(placement.preset, settings, placement.gpu)
        self._cache_kind = cache_kind(header, choice.context, settings.kv_type)
        graph_is_sound = self._check(settings, preset, self._cache_kind, report)
        layers = header.hyperparameter("block_count") + 1 if self._on_gpu else 0
        effective = replace(
            settings,
            env=variables_in_effect(),
            engine="triton",
            context=choice.context,
            flash_attention=True,
            **dict.fromkeys(LLAMACPP_ONLY) | {"gpu_layers": layers},
            expert_cache=max(choice.offload.cache_bytes, MIB) if choice.offload else None,
        )
        notes += [*choice.notes, *_notes(settings, choice.offload, self._on_gpu, graph_is_sound)]
        versions = {"torch": str(torch.__version__), "triton": triton.__version__}
        pci = placement.gpu.pci if placement.gpu else None
        loaded = Loaded("triton", target.label, reason, effective, pci, tuple(notes), versions=versions)
        super().__init__(loaded, spec.vocabulary, any(isinstance(part, DeltaNet) for part in spec.parts))
        self._furthest = 0
        """The most tokens that the cache has held since it was empty."""
        with self._naming_a_shortage():
            torch.cuda.empty_cache()  # or the weights would be scattered among the self-check's leftovers
            weights = FileWeights(header, target.device, keeps_pages=not (placement.gpu and placement.gpu.integrated))
            self._model = Model(spec, weights, choice.context, settings.kv_type, choice.offload)
            self._model.ban(suppressed_tokens(header, spec.vocabulary))
            self._build_paths(settings, preset, choice, graph_is_sound)
            weights.fill(report)
            if tiers := self._model.tiers:
                self._heat = CachedResult("experts", list[list[int]], file_stamps(header.path))
                tiers.fill(self._heat.get(), target.run, preset.expert_streaming, report)
            torch.cuda.empty_cache()
            self._warm_up(report)

    def adjust(self, settings: Settings, report: Report) -> None:
        settings = self._choice.with_chunk(self._with_loaded_speculation(settings))
        preset = adjust_preset(load_preset(self._preset.name), settings, self._gpu)
        check_supported(self._header, settings, preset)
        choice = self._planner.check_kept(settings, preset, self._choice)
        kind, before = cache_kind(self._header, self.context, settings.kv_type), self._cache_kind
        with self._naming_a_shortage():
            graph_is_sound = self._check(settings, preset, kind, report)
        del self._stepper, self._prefiller
        if kind != before:
            self.reset()
            self._cache_kind = kind
            for block in self._model.attentions:
                block.allocate_cache(kind.kv_type)
        self._build_paths(settings, preset, choice, graph_is_sound)
        self._warm_up(report)

    def trace(self, steps: int) -> Trace:
        def decode() -> None:
            for _ in self.generate(Sampling(temperature=0, max_tokens=steps)):
                pass
            self._wait()

        stepper_on, depth = partial(Stepper, self._model, self._preset), len(self.tokens)
        if self._on_gpu:
            return trace_on_gpu(decode, stepper_on, depth)
        self._stage([0])
        traced = trace_on_cpu(steps, stepper_on, self._target.run, depth)
        self._record(self._model.history[depth : depth + steps].tolist())
        return traced

    def take_expert_counts(self) -> list[int] | None:
        counts = [int(block.uses.count_nonzero()) for block in self._model.mixtures]
        for block in self._model.mixtures:
            block.uses.zero_()
        return counts or None

    def take_expert_traffic(self) -> ExpertTraffic | None:
        return self._model.tiers.take_traffic() if self._model.tiers else None

    def read_ceiling_gb_per_s(self) -> float | None:
        try:
            return read_ceiling(self._model.device) / 1e9
        except torch.OutOfMemoryError:
            return None

    def close(self) -> None:
        if hasattr(self, "_model"):
            self._wait()
            del self._stepper, self._prefiller, self._model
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

    def _check(self, settings: Settings, preset: Preset, cache: CacheKind, report: Report) -> bool:
        """Raise unless the kernels pass the self-check. Return whether a graph may be used."""
        if not self._on_gpu:
            return False
        placement, features = Placement(self._gpu, preset), features_of(settings, bool(self._choice.offload))
        return bool(passed_self_check(self._header, placement, self._target, report, cache, features).graph_matches)

    def _build_paths(self, settings: Settings, preset: Preset, choice: Choice, graph_is_sound: bool) -> None:
        preset = replace(preset, prefill_chunk=min(preset.prefill_chunk, self.context))
        self._prefiller = Prefiller(self._model, preset, self._target.run)
        self._preset = preset = replace(preset, prefill_chunk=self._prefiller.longest_chunk)
        self._stepper = Stepper(self._model, preset, self._target.run, settings.step_tokens - 1)
        if tiers := self._model.tiers:
            tiers.tail_skip.fill_(settings.tail_skip or 0.0)
        self._has_logits = False
        torch.set_num_threads(threads := settings.threads or usable_cores())
        effective = replace(
            self.settings,
            **{key: getattr(preset, key) for key in PRESET_SETTINGS},
            tiles=tile_texts(preset),
            kv_type=settings.kv_type,
            preset=preset.name,
            threads=threads,
            graph=graph_is_sound and settings.graph is not False and not (tiers and tiers.reads_from_disk),
            tail_skip=settings.tail_skip if tiers else None,
        )
        longest = self._planner.longest_context(settings, preset, choice)
        self.loaded = replace(self.loaded, settings=effective, memory_plan=choice.plan, longest_context=longest)

    def _warm_up(self, report: Report) -> None:
        """Run every path once, past the cached tokens, so that no reply waits for the compiler."""
        if not self._on_gpu:
            return
        lengths = [1, *self._prefiller.warm_up_lengths()]
        self.rewind(max(self.context - max(*lengths, self.settings.step_tokens), 0))
        state = self._model.recurrent_state.clone()
        with logged_launches() as launches:
            for done, length in enumerate(lengths):
                report(Progress("Loading kernels", done, len(lengths)))
                self._stage([0] * length)
                if length == 1:
                    self._stepper.eager_step()
                    launches_per_token = len(launches)
                else:
                    self._read_chunk([0] * length)
            for step in self._stepper.all_steps[1:]:
                self._stage([0] * self.settings.step_tokens)
                step.eager_step()
        self._stepper.draw(appended=0)
        for step in self._stepper.all_steps if self.settings.graph else ():
            step.capture()
        self._model.recurrent_state.copy_(state)
        self.take_expert_traffic()  # or the first reply would count the warm-up's
        self._wait()
        paths = launches, self.settings.graph, self.prefill_chunk, self.settings.tail_skip, self.settings.expert_cache
        digest = hashlib.sha256(repr(paths).encode()).hexdigest()[:16]
        self.loaded = replace(self.loaded, launches_per_token=launches_per_token, launch_digest=digest)

    def _wait(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize(self._model.device)

    def _stage(self, chunk: list[int]) -> None:
        start = len(self.tokens)
        self._furthest = max(self._furthest, start + len(chunk))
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
        if self._preset.persistent_kernel:
            self._model.check_queue()

    def _score(self, chunk: list[int]) -> Logits:
        return self._prefiller.all_logits(self._read_chunk(chunk)).numpy()

    def _last_logits(self) -> Logits:
        return self._stepper.decoder.logits[0].to("cpu", copy=True).numpy()

    @contextmanager
    def _decoding(self, sampling: Sampling) -> Iterator[Decoding]:
        self._model.length.fill_(len(self.tokens))
        try:
            yield DeviceDecoding(self._stepper, sampling, len(self.tokens))
        finally:
            if self._model.tiers:
                with suppress(OSError):  # a full disk only costs the next load its warm start
                    self._heat.put(self._model.tiers.heat.tolist())

    def _draft_layer(self) -> Drafter:
        assert self._stepper.drafter
        return self._stepper.drafter

    def _score_draft(self, chunk: list[int], kept: int) -> Logits:
        verifier = self._stepper.verifier
        assert verifier
        self._stage(chunk)
        verifier.step()
        verifier.keep(len(self.tokens), kept)
        return verifier.decoder.logits[:kept].to("cpu", copy=True).numpy()

    def _truncate(self, length: int, state: torch.Tensor | None) -> int:
        # The kernels read no further than the length that each call is given, so only a ring can have lost anything.
        self._furthest = max(self._furthest, len(self.tokens) + self.settings.step_tokens - 1)
        if not length or self._furthest - length > self._model.ring_slack:
            self._furthest = length = 0
        elif state is not None:
            self._model.recurrent_state.copy_(state)
        return length

    def _state_bytes(self) -> int:
        return self._model.recurrent_state.nbytes

    def _copy_state(self) -> torch.Tensor:
        return self._model.recurrent_state.to("cpu", copy=True)

    def _next_chunk_size(self, scoring: bool) -> int:
        return self._prefiller.chunk_size(len(self.tokens))


def _notes(settings: Settings, offload: Offload | None, on_gpu: bool, graph_is_sound: bool) -> Iterator[str]:
    """What a user would expect of these settings, and does not get."""
    if on_gpu and settings.graph is not False and not graph_is_sound:
        yield "Graphs are off: in the self-check, a replay differed from a plain step."
    elif on_gpu and settings.graph is not False and offload and offload.mapped_layers:
        yield "Graphs are off: a step has to wait for experts from disk."
    if settings.tail_skip and offload:
        yield "tail_skip leaves experts out, which changes answers; `redkiln grade` shows by how much."
    elif settings.tail_skip:
        yield "tail_skip does nothing: no expert is outside the GPU."
    if unused := [key for key in LLAMACPP_ONLY if getattr(settings, key) is not None]:
        yield f"Only llama.cpp takes {', '.join(unused)}."
