"""The contract, on llama.cpp. Nothing there raises, so every result is checked here."""

import ctypes
import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from redkiln.engine.backend import Backend, Logits, Trace, without_missing_draft_layer
from redkiln.engine.errors import RedkilnError
from redkiln.engine.events import Loaded, Progress, Report
from redkiln.engine.files.header import Header
from redkiln.engine.files.metadata import suppressed_tokens
from redkiln.engine.hardware.cpu import usable_cores
from redkiln.engine.llamacpp.decoding import ChainDecoding
from redkiln.engine.llamacpp.draft_layer import DraftLayer
from redkiln.engine.llamacpp.library import binding_version, llama, log
from redkiln.engine.llamacpp.loading import choose_device, context_parameters, load_weights
from redkiln.engine.llamacpp.sampler import Sampler
from redkiln.engine.llamacpp.thread_pool import ThreadPool
from redkiln.engine.memory.needs import LLAMACPP_LOGIT_ROWS
from redkiln.engine.memory.planner import Choice, Planner
from redkiln.engine.placement import Placement
from redkiln.engine.settings import TRITON_ONLY, Sampling, Settings
from redkiln.engine.speculation import Decoding, Drafter
from redkiln.engine.units import MIB
from redkiln.engine.variables import variables_in_effect
from redkiln.presets.preset import load_preset

_SEQUENCE = 0
_EVERYTHING, _ONLY_RECURRENT = 0, llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
"""The second also takes the layers with a sliding window."""
_WARM_UP_LENGTHS = (256, 129, 48, 17, *range(8, 0, -1))
"""Vulkan has a pipeline for each of these kinds of batch, and compiles it when it first meets one."""
_LARGEST_CARRIED_CACHE = 2**29
_CONTEXT_KEYS = ("prefill_chunk", "kv_type", "flash_attention")


class LlamaCppBackend(Backend):
    def __init__(self, header: Header, settings: Settings, placement: Placement, reason: str, report: Report) -> None:
        device, notes = choose_device(placement.gpu, settings)
        # A card's defaults do not suit the CPU.
        self._preset = load_preset("cpu") if device is None and settings.preset is None else placement.preset
        gpu = placement.gpu.seen_by(device.api) if placement.gpu and device else placement.gpu
        self._planner, self._on_gpu = Planner(header, "llamacpp", gpu, device is not None), device is not None
        settings, missing = without_missing_draft_layer(self._with_defaults(settings), header)
        notes += missing
        self._choice = self._planner.choose(settings, self._preset)
        settings = self._choice.with_chunk(settings)
        self._model = load_weights(header, settings, self._choice, device, report)
        self._header, self._window = header, llama.llama_model_n_swa(self._model)
        self._pools: dict[int, ThreadPool] = {}
        self._context: Any = None
        self._batch: Any = None
        self._drafter: DraftLayer | None = None
        self._logit_row, offload = -1, self._choice.offload

        offloaded = re.search(r"offloaded (\d+)/(\d+) layers", log.text()) if device else None
        mode = re.search(r"load_mode = (none|mmap)\)", log.text())
        if offloaded and offloaded[1] != offloaded[2]:
            notes.append(f"{offloaded[1]} of {offloaded[2]} layers are on the GPU.")
        if unused := [key for key in (*TRITON_ONLY, "tiles") if getattr(settings, key) not in (None, {})]:
            notes.append(f"Only the Triton engine takes {', '.join(unused)}.")
        if (settings.expert_cache or settings.expert_cpu_share) and not (offload and offload.cache_bytes):
            notes.append("There is no expert cache: it needs a GPU, and a mixture with experts in RAM.")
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
            cpu_expert_layers=offload.layers if offload else None,
            expert_offload=offload and ("cache" if offload.cache_bytes else "layers"),
            expert_cache=max(offload.cache_bytes, MIB) if offload and offload.cache_bytes else None,
            expert_cpu_share=settings.expert_cpu_share if offload and offload.cache_bytes else None,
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
        self._banned = suppressed_tokens(header, self.vocabulary_size)
        try:
            self._open_context(settings, self._choice, report)
        except BaseException:
            self.close()
            raise

    def adjust(self, settings: Settings, report: Report) -> None:
        settings = self._choice.with_chunk(self._with_defaults(self._with_loaded_speculation(settings)))
        before = self._asked
        if all(getattr(settings, key) == getattr(before, key) for key in _CONTEXT_KEYS):
            self._set_threads(settings)
            return
        choice = self._planner.check_kept(settings, self._preset, self._choice)
        is_alike = (settings.kv_type, settings.flash_attention) == (before.kv_type, before.flash_attention)
        is_alike &= settings.speculation != "mtp"
        is_carried = is_alike and not self.is_recurrent and self._state_bytes(_EVERYTHING) < _LARGEST_CARRIED_CACHE
        tokens, cache = self.tokens, self._copy_state(_EVERYTHING) if is_carried and self.tokens else None
        try:
            self._open_context(settings, choice, report)
        except RedkilnError:
            self._open_context(before, self._choice, report)
            raise
        if cache is not None and self._restore(cache, _EVERYTHING):
            self.tokens = tokens

    def trace(self, steps: int) -> Trace:
        """llama.cpp times no kernel. On the CPU a decode call is all kernels; on a GPU only the wait shows."""
        decode_s = wait_s = 0.0
        started = time.perf_counter()
        with self._sampler(Sampling(temperature=0)) as sampler:
            for _ in range(steps):
                token, sampled = sampler.draw(self._logits_at(self._logit_row)), time.perf_counter()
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

    def _open_context(self, settings: Settings, choice: Choice, report: Report) -> None:
        self._close_context()
        chunk = min(settings.prefill_chunk or self._preset.llamacpp_prefill_chunk, choice.context)
        chunk = max(chunk, 2 * settings.step_tokens - 1)  # llama.cpp keeps a draft in one batch, with room to spare
        log.clear()
        parameters = context_parameters(self._header, settings, choice, chunk, self._on_gpu)
        if not (context := llama.llama_init_from_model(self._model, parameters)):
            fix = "Check context, kv_type and flash_attention."
            raise log.failure(f"set up a context of {choice.context:,} tokens", fix)
        self._context, self._batch = context, llama.llama_batch_init(chunk, 0, 1)
        if self.is_recurrent and llama.llama_n_rs_seq(context) < settings.step_tokens - 1:
            cause = "llama.cpp cannot take a draft back out of this model's recurrent state."
            raise RedkilnError(cause, "Use --set speculation=off.")
        if settings.speculation == "mtp":
            self._drafter = DraftLayer(self._model, context, parameters)
        self._asked, self._choice = settings, choice
        effective = replace(
            self.settings,
            kv_type=settings.kv_type,
            prefill_chunk=min(chunk, llama.llama_n_ubatch(self._context)),
            flash_attention=settings.flash_attention is not False and not _flash_attention_refused(log.text()),
        )
        longest = self._planner.longest_context(settings, self._preset, choice)
        self.loaded = replace(self.loaded, settings=effective, memory_plan=choice.plan, longest_context=longest)
        self.keeps_checkpoints = self.is_recurrent or 0 < self._window < choice.context - chunk
        self._set_threads(settings)
        if self._on_gpu:
            self._warm_up(report)

    def _warm_up(self, report: Report) -> None:
        """So that the first reply neither waits for the driver's compiler nor counts that in its rates."""
        lengths = list(dict.fromkeys(min(length, self.prefill_chunk) for length in _WARM_UP_LENGTHS))
        for done, length in enumerate(lengths):
            report(Progress("Warming up the GPU", done, len(lengths)))
            self.reset()
            next(self.read([0] * length))
        self.reset()

    def _close_context(self) -> None:
        if self._drafter:
            self._drafter.close()
        if self._context:
            llama.llama_batch_free(self._batch)
            llama.llama_free(self._context)
        while self._pools:
            self._pools.popitem()[1].close()
        self._context, self._drafter, self.tokens, self._has_logits = None, None, [], False
        self.checkpoints.rewind(0)

    def _set_threads(self, settings: Settings) -> None:
        threads = settings.threads or usable_cores()
        if threads not in self._pools:
            all_on_gpu = (self.settings.gpu_layers or 0) > llama.llama_model_n_layer(self._model)
            self._pools[threads] = ThreadPool(threads, has_work=not all_on_gpu or bool(self._choice.offload))
        for context in (self._context, *([self._drafter.context] if self._drafter else [])):
            llama.llama_set_n_threads(context, threads, threads)
            self._pools[threads].attach(context)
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
        self._logit_row = -1
        if self._drafter:
            self._drafter.follow(start, chunk)

    def _keep(self, count: int) -> None:
        """Of the chunk that has just run, with logits for each token."""
        self._logit_row, memory = count - 1, llama.llama_get_memory(self._context)
        if self._drafter:
            self._drafter.keep(count)
        if not llama.llama_memory_seq_rm(memory, _SEQUENCE, len(self.tokens) + count, -1):
            self.reset()
            raise RedkilnError("llama.cpp could not take a draft back.", "Use --set speculation=off.")

    def _score_draft(self, chunk: list[int], kept: int) -> Logits:
        rows = self._score(chunk)
        self._keep(kept)
        return rows[:kept]

    def _append(self, chunk: list[int]) -> None:
        self._decode(chunk)
        llama.llama_synchronize(self._context)

    def _score(self, chunk: list[int]) -> Logits:
        self._decode(chunk, all_logits=True)
        return np.ctypeslib.as_array(llama.llama_get_logits(self._context), (len(chunk), self.vocabulary_size)).copy()

    def _last_logits(self) -> Logits:
        return self._logits_at(self._logit_row).copy()

    def _logits_at(self, row: int) -> Logits:
        """llama.cpp's own memory, once the device has filled it."""
        address = ctypes.addressof(llama.llama_get_logits_ith(self._context, row).contents)
        return np.asarray((ctypes.c_float * self.vocabulary_size).from_address(address))

    def _sampler(self, sampling: Sampling) -> closing[Sampler]:
        return closing(Sampler(sampling, self.vocabulary_size, self.tokens, self._banned))

    @contextmanager
    def _decoding(self, sampling: Sampling) -> Iterator[Decoding]:
        with self._sampler(sampling) as sampler:
            run = partial(self._decode, all_logits=True)
            yield ChainDecoding(sampler, self._logits_at, self._logit_row, run, self._keep)

    def _draft_layer(self) -> Drafter:
        assert self._drafter
        return self._drafter

    def _next_chunk_size(self, scoring: bool) -> int:
        return min(self.prefill_chunk, LLAMACPP_LOGIT_ROWS) if scoring else self.prefill_chunk

    def _can_truncate(self, length: int) -> bool:
        # llama.cpp lets a rewind pass what a window has overwritten, and the result is then wrong.
        oldest: int = llama.llama_memory_seq_pos_min(llama.llama_get_memory(self._context), _SEQUENCE)
        return not self.is_recurrent and oldest <= max(length - self._window + 1, 0)

    def _truncate(self, length: int, state: Any) -> int:
        memory = llama.llama_get_memory(self._context)
        llama.llama_synchronize(self._context)
        # The state first: the other way round, the result is wrong and nothing says so.
        is_ready = state is None or self._restore(state, _ONLY_RECURRENT)
        if not (length and is_ready and llama.llama_memory_seq_rm(memory, _SEQUENCE, length, -1)):
            llama.llama_memory_clear(memory, False)
            length = 0
        if self._drafter:
            self._drafter.rewind(length)
        return length

    def _state_bytes(self, flags: int = _ONLY_RECURRENT) -> int:
        return int(llama.llama_state_seq_get_size_ext(self._context, _SEQUENCE, flags))

    def _copy_state(self, flags: int = _ONLY_RECURRENT) -> NDArray[np.uint8]:
        if self._drafter:
            self._drafter.checkpoint(len(self.tokens))
        state = np.empty(self._state_bytes(flags), np.uint8)
        llama.llama_state_seq_get_data_ext(self._context, np.ctypeslib.as_ctypes(state), state.size, _SEQUENCE, flags)
        return state

    def _restore(self, state: NDArray[np.uint8], flags: int) -> bool:
        data = np.ctypeslib.as_ctypes(state)
        return bool(llama.llama_state_seq_set_data_ext(self._context, data, state.size, _SEQUENCE, flags))


def _flash_attention_refused(log_text: str) -> bool:
    return bool(re.search(r"flash.att.*(set to disabled|forcing off)", log_text, re.IGNORECASE))
