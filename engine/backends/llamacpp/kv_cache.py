"""llama.cpp's KV cache and recurrent state, and their copies in RAM."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from redkiln.engine.api.backend import KVCache
from redkiln.engine.backends.llamacpp.context import Context
from redkiln.engine.backends.llamacpp.library import SEQUENCE, llama
from redkiln.engine.backends.llamacpp.positions import Positions

_EVERYTHING, _PARTIAL = 0, llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
"""The second takes only a recurrent state, and the layers with a sliding window."""


class _Snapshot(NamedTuple):
    states: list[NDArray[np.uint8]]
    """Of each context."""
    draft_state: NDArray[np.float32] | None
    positions: Positions

    @property
    def nbytes(self) -> int:
        return sum(state.nbytes for state in self.states)


class LlamaCppCache(KVCache):
    def __init__(self, model: Any, context: Context, layout: Hashable) -> None:
        self._context, self._window, self.layout = context, llama.llama_model_n_swa(model), layout
        self.is_recurrent = llama.llama_model_is_hybrid(model) or llama.llama_model_is_recurrent(model)
        loses_window = 0 < self._window < llama.llama_n_ctx(context.handle) - context.chunk
        self.keeps_checkpoints = self.is_recurrent or loses_window

    def can_truncate(self, length: int) -> bool:
        # llama.cpp lets a rewind pass what a window has overwritten, and the result is then wrong.
        oldest: int = llama.llama_memory_seq_pos_min(self._context.memory, SEQUENCE)
        return not self.is_recurrent and oldest <= max(self._context.positions.of(length) - self._window + 1, 0)

    def truncate(self, held: int, length: int, checkpoint: _Snapshot | None) -> int:
        context = self._context
        if not context.handle:  # it could not be opened again
            return 0
        context.synchronize()
        # The state first: the other way round, the result is wrong and nothing says so.
        is_ready = checkpoint is None or _load(context.handle, checkpoint.states[0], _PARTIAL)
        position = context.positions.of(length)
        if not (length and is_ready and llama.llama_memory_seq_rm(context.memory, SEQUENCE, position, -1)):
            llama.llama_memory_clear(context.memory, False)
            length = 0
        context.positions = context.positions.cut_to(length)
        if context.draft_layer:
            context.draft_layer.resume(checkpoint.draft_state if checkpoint and length else None)
        return length

    def snapshot_bytes(self, held: int, whole: bool) -> int:
        return sum(_size(handle, _EVERYTHING if whole else _PARTIAL) for handle in self._handles(whole))

    def snapshot(self, held: int, whole: bool) -> _Snapshot:
        states = [_saved(handle, _EVERYTHING if whole else _PARTIAL) for handle in self._handles(whole)]
        draft_layer = self._context.draft_layer
        return _Snapshot(states, draft_layer.state() if draft_layer else None, self._context.positions)

    def restore(self, snapshot: _Snapshot) -> bool:
        self.truncate(0, 0, None)
        self._context.positions = snapshot.positions
        if self._context.draft_layer:
            self._context.draft_layer.resume(snapshot.draft_state)
        pairs = zip(self._handles(whole=True), snapshot.states, strict=True)
        return all(_load(handle, state, _EVERYTHING) for handle, state in pairs)

    def _handles(self, whole: bool) -> list[Any]:
        draft_layer = self._context.draft_layer
        return [
            self._context.handle,
            *([draft_layer.context] if whole and draft_layer and draft_layer.has_own_cache else []),
        ]


def _size(handle: Any, flags: int) -> int:
    return int(llama.llama_state_seq_get_size_ext(handle, SEQUENCE, flags))


def _saved(handle: Any, flags: int) -> NDArray[np.uint8]:
    state = np.empty(_size(handle, flags), np.uint8)
    llama.llama_state_seq_get_data_ext(handle, np.ctypeslib.as_ctypes(state), state.size, SEQUENCE, flags)
    return state


def _load(handle: Any, state: NDArray[np.uint8], flags: int) -> bool:
    return bool(llama.llama_state_seq_set_data_ext(handle, np.ctypeslib.as_ctypes(state), state.size, SEQUENCE, flags))
