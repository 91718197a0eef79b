"""The contract, on llama.cpp. Nothing there raises, so every result is checked here."""

import ctypes
import re
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType
from msgspec.structs import replace
from numpy.typing import NDArray

from redkiln.engine.backend import Backend, Logits, Trace
from redkiln.engine.errors import RedkilnError
from redkiln.engine.events import Loaded, Progress, Report
from redkiln.engine.files.header import Header
from redkiln.engine.hardware.cpu import usable_cores
from redkiln.engine.hardware.detection import NO_GPU
from redkiln.engine.hardware.gpu import Gpu
from redkiln.engine.llamacpp.devices import Device, gpu_devices
from redkiln.engine.llamacpp.library import binding_version, llama, load_model, log
from redkiln.engine.llamacpp.sampler import sampler_chain
from redkiln.engine.memory.needs import LLAMACPP_LOGIT_ROWS
from redkiln.engine.memory.planner import Choice, Planner
from redkiln.engine.placement import Placement
from redkiln.engine.settings import TRITON_ONLY, Sampling, Settings
from redkiln.engine.variables import variables_in_effect
from redkiln.presets.preset import load_preset

_SEQUENCE = 0
_EVERYTHING, _ONLY_RECURRENT = 0, llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
_LARGEST_CARRIED_CACHE = 2**29
_CONTEXT_KEYS = ("prefill_chunk", "kv_type", "flash_attention")


class LlamaCppBackend(Backend):
    def __init__(self, header: Header, settings: Settings, placement: Placement, reason: str, report: Report) -> None:
        device, notes = _choose_device(placement.gpu, settings)
        # A card's defaults do not suit the CPU.
        self._preset = load_preset("cpu") if device is None and settings.preset is None else placement.preset
        self._planner, self._on_gpu = Planner(header, "llamacpp", placement.gpu, device is not None), device is not None
        settings = self._with_defaults(settings)
        self._choice = self._planner.choose(settings, self._preset)
        self._model = _load_weights(header, settings, self._choice.gpu_layers or 0, device, report)
        self._context: Any = None
        self._batch: Any = None

        offloaded = re.search(r"offloaded (\d+)/(\d+) layers", log.text()) if device else None
        mode = re.search(r"load_mode = (none|mmap)\)", log.text())
        if offloaded and offloaded[1] != offloaded[2]:
            notes.append(f"{offloaded[1]} of {offloaded[2]} layers are on the GPU.")
        if unused := [key for key in (*TRITON_ONLY, "tiles") if getattr(settings, key) not in (None, {})]:
            notes.append(f"Only the Triton engine takes {', '.join(unused)}.")
        effective = replace(
            settings,
            **dict.fromkeys(TRITON_ONLY),
            tiles={},
            env=variables_in_effect(Path(llama._base_path)),
            engine="llamacpp",
            preset=self._preset.name,
            context=self._choice.context,
            gpu_layers=int(offloaded[1]) if offloaded else 0,
            load_mode=mode and mode[1],
        )
        label = f"{device.description} ({device.api})" if device else "CPU"
        loaded = Loaded(
            "llamacpp",
            label,
            reason,
            effective,
            device.pci if device else None,
            (*self._choice.notes, *notes),
            versions={"llama-cpp-python": binding_version()},
        )
        is_recurrent = llama.llama_model_is_hybrid(self._model) or llama.llama_model_is_recurrent(self._model)
        super().__init__(loaded, llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model)), is_recurrent)
        try:
            self._open_context(settings, self._choice)
        except BaseException:
            self.close()
            raise

    def adjust(self, settings: Settings, report: Report) -> None:
        settings, before = self._with_defaults(settings), self._asked
        if all(getattr(settings, key) == getattr(before, key) for key in _CONTEXT_KEYS):
            self._set_threads(settings)
            return
        placed = replace(settings, context=self.context, gpu_layers=self._choice.gpu_layers)
        is_alike = (settings.kv_type, settings.flash_attention) == (before.kv_type, before.flash_attention)
        is_carried = is_alike and not self.is_recurrent and self._state_bytes(_EVERYTHING) < _LARGEST_CARRIED_CACHE
        tokens, cache = self.tokens, self._copy_state(_EVERYTHING) if is_carried and self.tokens else None
        try:
            self._open_context(settings, self._planner.choose(placed, self._preset))
        except RedkilnError:
            self._open_context(before, self._choice)
            raise
        if cache is not None and self._restore(cache, _EVERYTHING):
            self.tokens = tokens

    def trace(self, steps: int) -> Trace:
        """llama.cpp times no kernel. On the CPU a decode call is all kernels; on a GPU only the wait shows."""
        decode_s = wait_s = 0.0
        started = time.perf_counter()
        with sampler_chain(Sampling(temperature=0), self.vocabulary_size, self.tokens) as chain:
            for _ in range(steps):
                token, sampled = llama.llama_sampler_sample(chain, self._context, -1), time.perf_counter()
                self._decode([token])
                queued = time.perf_counter()
                llama.llama_synchronize(self._context)
                decode_s, wait_s = decode_s + queued - sampled, wait_s + time.perf_counter() - queued
                self._record([token])
        if self.settings.gpu_layers:
            return Trace(waits={"llama_synchronize": wait_s})
        return Trace(decode_s, 0.0, time.perf_counter() - started - decode_s)

    def close(self) -> None:
        self._close_context()
        if self._model:
            llama.llama_model_free(self._model)
            self._model = None

    def _with_defaults(self, settings: Settings) -> Settings:
        if settings.flash_attention is None and self._preset.llamacpp_flash_attention != "auto":
            return replace(settings, flash_attention=self._preset.llamacpp_flash_attention)
        return settings

    def _open_context(self, settings: Settings, choice: Choice) -> None:
        self._close_context()
        chunk = min(settings.prefill_chunk or self._preset.llamacpp_prefill_chunk, choice.context)
        log.clear()
        self._context = _new_context(self._model, settings, choice.context, chunk, self._on_gpu)
        self._batch = llama.llama_batch_init(chunk, 0, 1)
        self._asked, self._choice = settings, choice
        effective = replace(
            self.settings,
            kv_type=settings.kv_type,
            prefill_chunk=min(chunk, llama.llama_n_ubatch(self._context)),
            flash_attention=settings.flash_attention is not False and not _flash_attention_refused(log.text()),
        )
        longest = self._planner.longest_context(settings, self._preset, choice)
        self.loaded = replace(self.loaded, settings=effective, memory_plan=choice.plan, longest_context=longest)
        self._set_threads(settings)

    def _close_context(self) -> None:
        if self._context:
            llama.llama_batch_free(self._batch)
            llama.llama_free(self._context)
        self._context, self.tokens, self._has_logits = None, [], False
        self.checkpoints.rewind(0)

    def _set_threads(self, settings: Settings) -> None:
        llama.llama_set_n_threads(self._context, *2 * [settings.threads or usable_cores()])
        self.loaded = replace(
            self.loaded, settings=replace(self.settings, threads=llama.llama_n_threads(self._context))
        )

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

    def _truncate(self, length: int, state: Any) -> int:
        memory = llama.llama_get_memory(self._context)
        llama.llama_synchronize(self._context)
        # The state first: the other way round, the result is wrong and nothing says so.
        is_ready = state is None or self._restore(state, _ONLY_RECURRENT)
        if length and is_ready and llama.llama_memory_seq_rm(memory, _SEQUENCE, length, -1):
            return length
        llama.llama_memory_clear(memory, False)
        return 0

    def _state_bytes(self, flags: int = _ONLY_RECURRENT) -> int:
        return int(llama.llama_state_seq_get_size_ext(self._context, _SEQUENCE, flags))

    def _copy_state(self, flags: int = _ONLY_RECURRENT) -> NDArray[np.uint8]:
        state = np.empty(self._state_bytes(flags), np.uint8)
        llama.llama_state_seq_get_data_ext(self._context, np.ctypeslib.as_ctypes(state), state.size, _SEQUENCE, flags)
        return state

    def _restore(self, state: NDArray[np.uint8], flags: int) -> bool:
        data = np.ctypeslib.as_ctypes(state)
        return bool(llama.llama_state_seq_set_data_ext(self._context, data, state.size, _SEQUENCE, flags))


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


def _load_weights(header: Header, settings: Settings, gpu_layers: int, device: Device | None, report: Report) -> Any:
    def on_progress(share: float, _user_data: object) -> bool:
        report(Progress("Loading the model", round(share * 100), 100))
        return True

    handles = (ctypes.c_void_p * 2)(device.handle if device else None, None)
    parameters = llama.llama_model_default_params()
    parameters.devices = ctypes.addressof(handles)
    parameters.n_gpu_layers = gpu_layers
    parameters.load_mode = getattr(llama, f"LLAMA_LOAD_MODE_{(settings.load_mode or 'auto').upper()}")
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
