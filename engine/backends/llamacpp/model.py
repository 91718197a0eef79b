"""A model that llama.cpp has loaded."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from redkiln.engine.api.backend import Model
from redkiln.engine.api.errors import NoVision
from redkiln.engine.api.events import Loaded, Progress, Report
from redkiln.engine.backends.llamacpp.context import Context
from redkiln.engine.backends.llamacpp.devices import Device
from redkiln.engine.backends.llamacpp.draft_layer import Assistant, DraftLayer
from redkiln.engine.backends.llamacpp.kv_cache import LlamaCppCache
from redkiln.engine.backends.llamacpp.library import binding_version, llama, log
from redkiln.engine.backends.llamacpp.loading import choose_devices, context_parameters, load_weights, split_rooms
from redkiln.engine.backends.llamacpp.profiler import LlamaCppProfiler
from redkiln.engine.backends.llamacpp.projector import Projector, mtmd
from redkiln.engine.backends.llamacpp.rpc import remote_devices
from redkiln.engine.backends.llamacpp.runner import LlamaCppRunner
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.common.units import MIB
from redkiln.engine.gguf.header import Header, read_header
from redkiln.engine.gguf.metadata import suppressed_tokens
from redkiln.engine.hardware.cpu import usable_cores
from redkiln.engine.hardware.placement import Placement
from redkiln.engine.hardware.variables import variables_in_effect
from redkiln.engine.memory.planner import Choice, Planner
from redkiln.engine.settings import Settings, defaults_only_for, set_only_for, with_speculation_of
from redkiln.presets.preset import load_preset

_WARM_UP_LENGTHS = (1024, 256, 129, 64, 48, 32, 17, 16, *range(8, 0, -1))
"""Vulkan has a pipeline for each of these kinds of batch, and compiles it when it first meets one."""
_LARGEST_CARRIED_CACHE = 2**29
_CONTEXT_KEYS = ("prefill_chunk", "kv_type", "flash_attention")


class LlamaCppModel(Model):
    _context: Context | None = None
    _draft_head: Any = None
    vision: Projector | None = None

    def __init__(self, header: Header, settings: Settings, placement: Placement, reason: str, report: Report) -> None:
        devices, notes = choose_devices(placement.gpus, settings)
        devices += remote_devices(settings.remote)
        device = next(iter(devices), None)
        rooms = split_rooms(placement.gpus, devices, settings) if settings.is_split else ()
        # A card's defaults do not suit the CPU.
        self._preset = load_preset("cpu") if device is None and settings.preset is None else placement.preset
        gpu = placement.gpu.seen_by(device.api) if placement.gpu and device else placement.gpu
        self._planner, self._on_gpu = Planner(header, "llamacpp", gpu, device is not None, rooms), device is not None
        may_give_way = settings.speculation is None
        settings, self._choice = self._planner.settle(_with_vision(self._with_defaults(settings)), self._preset)
        settings = replace(settings, vision=bool(settings.vision))
        self._model = load_weights(header, settings, self._choice, devices, report)
        self._header, offload = header, self._choice.offload

        offloaded = re.search(r"offloaded (\d+)/(\d+) layers", log.text()) if device else None
        mode = re.search(r"load_mode = (none|mmap)\)", log.text())
        if offloaded and offloaded[1] != offloaded[2]:
            notes.append(f"{offloaded[1]} of {offloaded[2]} layers are on the GPU.")
        if unused := set_only_for("triton", settings):
            notes.append(f"Only the Triton engine takes {', '.join(unused)}.")
        if (settings.expert_cache or settings.expert_cpu_share) and not (offload and offload.cache_bytes):
            notes.append("There is no expert cache: it needs a GPU, and a mixture with experts in RAM.")
        effective = replace(
            settings,
            **defaults_only_for("triton"),
            env=variables_in_effect(Path(llama._base_path)),
            engine="llamacpp",
            preset=self._preset.name,
            context=self._choice.context,
            gpu_layers=int(offloaded[1]) if offloaded else 0,
            load_mode=mode and mode[1],
            cpu_expert_layers=offload.layers if offload else None,
            expert_offload=offload and ("cache" if offload.cache_bytes else "layers"),
            expert_cache=max(offload.cache_bytes, MIB) if offload and offload.cache_bytes else None,
            expert_cpu_share=settings.expert_cpu_share if offload and offload.cache_bytes else None,
        )
        parts = self._choice.plan.devices
        if len(parts) > 1:
            notes.append(f"The layers are split: {', '.join(f'{part.layers} on {part.name}' for part in parts)}.")
        label = " + ".join(one.title for one in devices) or "CPU"
        self.loaded = Loaded(
            "llamacpp",
            label,
            reason,
            effective,
            device.pci if device else None,
            (*self._choice.notes, *notes),
            versions={"llama-cpp-python": binding_version()},
        )
        self.vocabulary_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))
        try:
            if settings.vision and settings.projector:
                projector = read_header(Path(settings.projector))
                where = device if self.settings.gpu_layers and device and not device.is_remote else None
                self.vision = Projector(projector, self._model, where, min(settings.image_tokens, self.context // 2))
            self._start(settings, device, may_give_way, report)
        except BaseException:
            self.close()
            raise

    def _start(self, settings: Settings, device: Device | None, may_give_way: bool, report: Report) -> None:
        try:
            if settings.speculation == "mtp" and settings.draft_model:
                layers = dataclasses.replace(
                    self._choice,
                    gpu_layers=-bool(self.settings.gpu_layers),
                    offload=None,
                    plan=replace(self._choice.plan, devices=()),
                )
                self._draft_head = load_weights(
                    read_header(Path(settings.draft_model)), settings, layers, [device] if device else [], report
                )
            self._open_context(settings, self._choice, report)
        except RedkilnError as failure:
            if not may_give_way or settings.speculation == "off":
                raise
            self._close_drafts()
            settings = replace(settings, speculation="off", draft_model=None)
            notes = *self.loaded.notes, f"Speculation is off: {failure.cause}"
            self.loaded = replace(self.loaded, settings=with_speculation_of(settings, self.settings), notes=notes)
            self._open_context(settings, self._planner.check_kept(settings, self._preset, self._choice), report)

    def adjust(self, settings: Settings, report: Report, held: int) -> bool:
        settings = self._choice.with_chunk(self._with_defaults(with_speculation_of(self.settings, settings)))
        before = self._asked
        settings = replace(settings, vision=before.vision, projector=before.projector, image_tokens=before.image_tokens)
        if all(getattr(settings, key) == getattr(before, key) for key in _CONTEXT_KEYS):
            self._set_threads(settings)
            return True
        choice = self._planner.check_kept(settings, self._preset, self._choice)
        is_carried = held and _layout(settings) == _layout(before)
        is_carried = is_carried and self.cache.snapshot_bytes(held, whole=True) < _LARGEST_CARRIED_CACHE
        snapshot = self.cache.snapshot(held, whole=True) if is_carried else None
        try:
            self._open_context(settings, choice, report)
        except RedkilnError:
            self._open_context(before, self._choice, report)
            raise
        return snapshot is not None and self.cache.restore(snapshot)

    def close(self) -> None:
        self._close_drafts()
        if self.vision:
            self.vision.close()
        if self._model:
            llama.llama_model_free(self._model)
            self._model = None

    def _close_drafts(self) -> None:
        """With the context, which holds on to them."""
        if self._context:
            self._context.close()
        if self._draft_head:
            llama.llama_model_free(self._draft_head)
        if self.draft_model:
            self.draft_model.close()
        self._draft_head = self.draft_model = None

    def _with_defaults(self, settings: Settings) -> Settings:
        if settings.flash_attention is None and self._preset.llamacpp_flash_attention != "auto":
            return replace(settings, flash_attention=self._preset.llamacpp_flash_attention)
        return settings

    def _open_context(self, settings: Settings, choice: Choice, report: Report) -> None:
        if self._context:
            self._context.close()
        chunk = min(settings.prefill_chunk or self._preset.llamacpp_prefill_chunk, choice.context)
        chunk = max(chunk, 2 * settings.step_tokens - 1)  # llama.cpp keeps a draft in one batch, with room to spare
        parameters = context_parameters(self._header, settings, choice, chunk, self._on_gpu)
        self._context = context = Context(
            self._model, parameters, self._draft_layer if settings.speculation == "mtp" else None
        )
        suppressed = suppressed_tokens(self._header, self.vocabulary_size)
        self.runner = LlamaCppRunner(context, self.vocabulary_size, suppressed, settings.step_tokens - 1)
        self.cache = LlamaCppCache(self._model, context, _layout(settings))
        self.profiler = LlamaCppProfiler(context, bool(self.settings.gpu_layers))
        if self.cache.is_recurrent and llama.llama_n_rs_seq(context.handle) < settings.step_tokens - 1:
            cause = "llama.cpp cannot take a draft back out of this model's recurrent state."
            raise RedkilnError(cause, "Use --set speculation=off.")
        self._asked, self._choice = settings, choice
        effective = replace(
            self.settings,
            kv_type=settings.kv_type,
            prefill_chunk=context.chunk,
            flash_attention=settings.flash_attention is not False and not _flash_attention_refused(log.text()),
        )
        longest = self._planner.longest_context(settings, self._preset, choice)
        self.loaded = replace(self.loaded, settings=effective, memory_plan=choice.plan, longest_context=longest)
        self._set_threads(settings)
        if self._on_gpu:
            self._warm_up(context.chunk, report)

    def _draft_layer(self, target: Any, parameters: Any) -> DraftLayer:
        is_gemma = self._draft_head and self._header.architecture == "gemma4"
        return (Assistant if is_gemma else DraftLayer)(self._draft_head or self._model, target, parameters)

    def _warm_up(self, chunk: int, report: Report) -> None:
        """So that the first reply neither waits for the driver's compiler nor counts that in its rates."""
        lengths = list(dict.fromkeys(min(length, chunk) for length in _WARM_UP_LENGTHS))
        for done, length in enumerate(lengths):
            report(Progress("Warming up the GPU", done, len(lengths)))
            self.runner.forward(0, [0] * length)
            self.cache.truncate(length, 0, None)

    def _set_threads(self, settings: Settings) -> None:
        assert self._context
        threads = settings.threads or usable_cores()
        all_on_gpu = (self.settings.gpu_layers or 0) > llama.llama_model_n_layer(self._model)
        self._context.set_threads(threads, has_cpu_work=not all_on_gpu or bool(self._choice.offload))
        if self.vision:
            self.vision.adjust(threads, self._context.chunk)
        self.loaded = replace(self.loaded, settings=replace(self.settings, threads=threads))


def _with_vision(settings: Settings) -> Settings:
    if settings.vision is False or not settings.projector:
        return replace(settings, vision=False)
    try:
        mtmd()
    except NoVision:
        if settings.vision:
            raise
        return replace(settings, vision=False)
    return settings


def _layout(settings: Settings) -> tuple[str, bool | None]:
    return settings.kv_type, settings.flash_attention


def _flash_attention_refused(log_text: str) -> bool:
    return bool(re.search(r"flash.att.*(set to disabled|forcing off)", log_text, re.IGNORECASE))
