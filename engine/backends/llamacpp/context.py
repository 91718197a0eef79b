"""A llama.cpp context, with its batch, its threads and any draft layer. Nothing there raises, so this checks."""

import ctypes
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from redkiln.engine.api.backend import Logits
from redkiln.engine.backends.llamacpp.draft_layer import DraftLayer
from redkiln.engine.backends.llamacpp.library import SEQUENCE, llama, log
from redkiln.engine.backends.llamacpp.positions import Positions
from redkiln.engine.backends.llamacpp.thread_pool import ThreadPool
from redkiln.engine.common.errors import RedkilnError


class Context:
    def __init__(self, model: Any, parameters: Any, draft_layer: Callable[[Any, Any], DraftLayer] | None) -> None:
        """`draft_layer` makes one from this context's handle and parameters."""
        log.clear()
        self.handle = llama.llama_init_from_model(model, parameters)
        if not self.handle:
            fix = "Try a shorter one with --set context=N, and check the settings kv_type and flash_attention."
            raise log.failure(f"set up a context of {parameters.n_ctx:,} tokens", fix)
        self.memory, self._batch = llama.llama_get_memory(self.handle), llama.llama_batch_init(parameters.n_batch, 0, 1)
        # All that can be is done here: between a step's logits and the next step, the GPU waits for us.
        self._fields = self._batch.token, self._batch.pos, self._batch.logits
        for index in range(parameters.n_batch):
            self._batch.n_seq_id[index], self._batch.seq_id[index][0] = 1, SEQUENCE
        self.chunk: int = min(parameters.n_batch, llama.llama_n_ubatch(self.handle))
        row = ctypes.c_float * llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self._row_at: Callable[[int], Logits] = lru_cache(64)(lambda address: np.asarray(row.from_address(address)))
        self.pools: dict[int, ThreadPool] = {}
        self.draft_layer: DraftLayer | None = None
        self.positions = Positions()
        self.logit_row = -1
        """Of the last batch: where the next token's logits are."""
        self.decode_s = self.wait_s = 0.0
        """All the time that was spent in llama_decode, and in waiting for the device's logits."""
        try:
            self.draft_layer = draft_layer(self.handle, parameters) if draft_layer else None
        except RedkilnError:
            self.close()
            raise

    def close(self) -> None:
        if self.handle:
            if self.draft_layer:
                self.draft_layer.close()
            llama.llama_batch_free(self._batch)
            llama.llama_free(self.handle)
            self.handle = None
        while self.pools:
            self.pools.popitem()[1].close()

    def set_threads(self, threads: int, has_cpu_work: bool) -> None:
        if threads not in self.pools:
            self.pools[threads] = ThreadPool(threads, has_cpu_work)
        for context in (self.handle, *([self.draft_layer.context] if self.draft_layer else [])):
            llama.llama_set_n_threads(context, threads, threads)
            self.pools[threads].attach(context)

    def decode(self, start: int, chunk: list[int], all_logits: bool = False) -> None:
        """On a GPU it returns while the device still works."""
        batch, begun, start = self._batch, time.perf_counter(), self.positions.of(start)
        batch.n_tokens, (tokens, positions, wants_logits) = len(chunk), self._fields
        for index, token in enumerate(chunk):
            tokens[index], positions[index], wants_logits[index] = token, start + index, all_logits
        wants_logits[len(chunk) - 1] = True
        log.clear()
        if llama.llama_decode(self.handle, batch):
            raise log.failure("run the model", "If memory ran out, shorten the context with --set context=N.")
        self.logit_row = -1
        if self.draft_layer:
            self.draft_layer.follow(start, chunk, all_logits)
        self.decode_s += time.perf_counter() - begun

    def keep(self, start: int, count: int) -> None:
        """Of the chunk that has just run from `start`, with logits for each token."""
        self.logit_row = count - 1
        if self.draft_layer:
            self.draft_layer.keep(count)
        if not llama.llama_memory_seq_rm(self.memory, SEQUENCE, self.positions.of(start) + count, -1):
            raise RedkilnError("llama.cpp could not take a draft back.", "Use --set speculation=off.")

    def synchronize(self) -> None:
        llama.llama_synchronize(self.handle)

    def logits_at(self, row: int) -> Logits:
        """llama.cpp's own memory, once the device has filled it."""
        begun = time.perf_counter()
        address = ctypes.addressof(llama.llama_get_logits_ith(self.handle, row).contents)
        self.wait_s += time.perf_counter() - begun
        return self._row_at(address)
