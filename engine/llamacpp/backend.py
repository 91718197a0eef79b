"""The contract, on llama.cpp. Nothing there raises, so every result is checked here."""

import ctypes
import re
from collections.abc import Generator
from contextlib import ExitStack
from typing import Any

import msgspec
import numpy as np
from gguf import GGMLQuantizationType

from redkiln.engine.backend import Backend, Logits
from redkiln.engine.errors import RedkilnError
from redkiln.engine.events import Loaded, Progress, Report
from redkiln.engine.files.header import Header
from redkiln.engine.hardware.cpu import usable_cores
from redkiln.engine.hardware.detection import NO_GPU
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.llamacpp.devices import Device, gpu_devices
from redkiln.engine.llamacpp.library import llama, load_model, log
from redkiln.engine.llamacpp.sampler import sampler_chain
from redkiln.engine.memory.needs import LLAMACPP_LOGIT_ROWS
from redkiln.engine.memory.planner import plan_memory
from redkiln.engine.placement import Placement
from redkiln.engine.settings import TRITON_ONLY, Sampling, Settings
from redkiln.presets.preset import load_preset

_SEQUENCE = 0


class LlamaCppBackend(Backend):
    def __init__(self, header: Header, settings: Settings, placement: Placement, reason: str, report: Report) -> None:
        device, notes = _choose_device(placement.gpu, settings)
        if device is None and settings.preset is None:  # a card's defaults do not suit the CPU
            placement = Placement(None, load_preset("cpu"))
        if settings.flash_attention is None and placement.preset.llamacpp_flash_attention != "auto":
            settings = msgspec.structs.replace(settings, flash_attention=placement.preset.llamacpp_flash_attention)
        choice = plan_memory(header, "llamacpp", settings, placement, on_gpu=device is not None)
        context = choice.context
        chunk = min(settings.prefill_chunk or placement.preset.llamacpp_prefill_chunk, context)
        with ExitStack() as owned:
            model = _load_weights(header, choice.gpu_layers or 0, device, report)
            owned.callback(llama.llama_model_free, model)
            self._context = _new_context(model, settings, context, chunk, on_gpu=device is not None)
            owned.callback(llama.llama_free, self._context)
            self._batch = llama.llama_batch_init(chunk, 0, 1)
            owned.callback(llama.llama_batch_free, self._batch)
            self._owned = owned.pop_all()
        offloaded = re.search(r"offloaded (\d+)/(\d+) layers", log.text()) if device else None
        if offloaded and offloaded[1] != offloaded[2]:
            notes.append(f"{offloaded[1]} of {offloaded[2]} layers are on the GPU.")
        if unused := [key for key in TRITON_ONLY if getattr(settings, key) is not None]:
            notes.append(f"Only the Triton engine takes {', '.join(unused)}.")
        effective = msgspec.structs.replace(
            settings,
            **dict.fromkeys(TRITON_ONLY),
            engine="llamacpp",
            preset=placement.preset.name,
            context=context,
            prefill_chunk=min(chunk, llama.llama_n_ubatch(self._context)),
            threads=llama.llama_n_threads(self._context),
            gpu_layers=int(offloaded[1]) if offloaded else 0,
            flash_attention=settings.flash_attention is not False and not _flash_attention_refused(log.text()),
        )
        label = f"{device.description} ({device.api})" if device else "CPU"
        pci = device.pci if device else None
        loaded = Loaded("llamacpp", label, reason, effective, pci, (*choice.notes, *notes), memory_plan=choice.plan)
        super().__init__(loaded, llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model)))

    def close(self) -> None:
        self._owned.close()

    def _decode(self, chunk: list[int], all_logits: bool = False) -> None:
        batch, start = self._batch, len(self.tokens)
        batch.n_tokens = len(chunk)
        for index, token in enumerate(chunk):
            batch.token[index] = token
            batch.pos[index] = start + index
            batch.n_seq_id[index] = 1
            batch.seq_id[index][0] = _SEQUENCE
            batch.logits[index] = all_logits or index == len(chunk) - 1
        log.clear()
        if llama.llama_decode(self._context, batch):
            self.reset()
            raise log.failure("run the model", "If memory ran out, lower context or prefill_chunk.")

    def _append(self, chunk: list[int]) -> None:
        self._decode(chunk)
        llama.llama_synchronize(self._context)

    def _score(self, chunk: list[int]) -> Logits:
        self._decode(chunk, all_logits=True)
        return np.ctypeslib.as_array(llama.llama_get_logits(self._context), (len(chunk), self.vocabulary_size)).copy()

    def _last_logits(self) -> Logits:
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(self._context, -1), (self.vocabulary_size,)).copy()

    def _sample_and_append(self, sampling: Sampling) -> Generator[int, None, None]:
        with sampler_chain(sampling, self.vocabulary_size, self.tokens) as chain:
            while True:
                token = llama.llama_sampler_sample(chain, self._context, -1)
                self._decode([token])  # on a GPU this runs while the caller handles the token
                yield token

    def _next_chunk_size(self, scoring: bool) -> int:
        return min(self.prefill_chunk, LLAMACPP_LOGIT_ROWS) if scoring else self.prefill_chunk

    def _truncate(self, length: int) -> int:
        memory = llama.llama_get_memory(self._context)
        llama.llama_synchronize(self._context)
        # A recurrent state cannot give back part of what it has read.
        if length and llama.llama_memory_seq_rm(memory, _SEQUENCE, length, -1):
            return length
        llama.llama_memory_clear(memory, False)
        return 0


def _choose_device(gpu: Gpu | None, settings: Settings) -> tuple[Device | None, list[str]]:
    if settings.gpu in NO_GPU:
        return None, []
    devices = gpu_devices()
    if gpu is None:
        if settings.gpu and not devices:
            raise RedkilnError(f"This build of llama.cpp has no device {settings.gpu}.", "Run `redkiln setup`.")
        return min(devices, key=lambda device: device.integrated, default=None), []
    # Each API numbers cards its own way; the PCI address is the same in all. Not every driver tells it.
    matches = [device for device in devices if device.pci and device.pci == gpu.pci] or [
        device for device in devices if not (device.pci and gpu.pci) and device.integrated == gpu.integrated
    ]
    if matches:
        return matches[0], []
    cause = f"This build of llama.cpp cannot use the {gpu.name}"
    if settings.gpu is not None:
        raise RedkilnError(f"{cause}.", "Run `redkiln setup`, or use --set gpu=none.")
    return None, [f"{cause}, so the model runs on the CPU. See `redkiln doctor`."]


def _load_weights(header: Header, gpu_layers: int, device: Device | None, report: Report) -> Any:
    def on_progress(share: float, _user_data: object) -> bool:
        report(Progress("Loading the model", round(share * 100), 100))
        return True

    handles = (ctypes.c_void_p * 2)(device.handle if device else None, None)
    parameters = llama.llama_model_default_params()
    parameters.devices = ctypes.addressof(handles)
    parameters.n_gpu_layers = gpu_layers
    parameters.progress_callback = llama.llama_progress_callback(on_progress)
    return load_model(header.path, parameters)


def _new_context(model: Any, settings: Settings, context: int, chunk: int, on_gpu: bool) -> Any:
    parameters = llama.llama_context_default_params()
    parameters.n_ctx = context
    parameters.n_batch = parameters.n_ubatch = chunk
    parameters.n_outputs_max = min(chunk, LLAMACPP_LOGIT_ROWS)
    parameters.n_threads = parameters.n_threads_batch = settings.threads or usable_cores()
    parameters.type_k = parameters.type_v = GGMLQuantizationType[settings.kv_type.upper()]
    parameters.op_offload = on_gpu
    parameters.flash_attn_type = {
        None: llama.LLAMA_FLASH_ATTN_TYPE_AUTO,
        True: llama.LLAMA_FLASH_ATTN_TYPE_ENABLED,
        False: llama.LLAMA_FLASH_ATTN_TYPE_DISABLED,
    }[settings.flash_attention]
    if created := llama.llama_init_from_model(model, parameters):
        return created
    raise log.failure(f"set up a context of {context:,} tokens", "Check context, kv_type and flash_attention.")


def _flash_attention_refused(log_text: str) -> bool:
    return bool(re.search(r"flash.att.*(set to disabled|forcing off)", log_text, re.IGNORECASE))
