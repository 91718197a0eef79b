"""A model's own draft layer (MTP), in a second llama.cpp context.

At each position the layer takes that token and the model's hidden state for the one before, and guesses the one after.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from redkiln.engine.api.backend import Logits
from redkiln.engine.backends.llamacpp.library import SEQUENCE, llama, log


class DraftLayer:
    has_own_cache = True

    def __init__(self, model: Any, target: Any, parameters: Any) -> None:
        """`parameters` are those that the `target` context was made with."""
        parameters.ctx_type, parameters.n_rs_seq, parameters.moe_cache_size = llama.LLAMA_CONTEXT_TYPE_MTP, 0, 0
        self._target, self.context = target, llama.llama_init_from_model(model, parameters)
        if not self.context:
            raise log.failure("set up the draft layer", "Use --set speculation=lookup.")
        llama.llama_set_embeddings_nextn(target, True, not self.has_own_cache)
        llama.llama_set_embeddings_nextn(self.context, True, True)
        self._batch, self._memory = llama.llama_batch_ext_init(self.context), llama.llama_get_memory(self.context)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self._hidden = np.zeros((1, llama.llama_model_n_embd_out(model)), np.float32)
        """The model's last states, the newest last."""

    def close(self) -> None:
        llama.llama_batch_ext_free(self._batch)
        llama.llama_free(self.context)

    def follow(self, start: int, tokens: list[int], all_logits: bool) -> None:
        """Take in the tokens that the model has just run."""
        self._take_states(len(tokens))
        self._run(start, tokens, self._hidden[:-1], wants_logits=False)

    def pass_over(self, start: int, end: int) -> None:
        """An image's positions. The layer reads no image, and stand-ins for it only cost drafts."""
        self.resume(None)
        for position in range(start, end if self.has_own_cache else start, chunk := llama.llama_n_batch(self.context)):
            count = min(chunk, end - position)
            self._run(position, [0] * count, np.repeat(self._hidden, count, 0), wants_logits=False)

    def keep(self, count: int) -> None:
        """Of those that `follow` was last given."""
        self._hidden = self._hidden[: 1 + count]

    def state(self) -> NDArray[np.float32]:
        return self._hidden[-1:].copy()

    def resume(self, state: NDArray[np.float32] | None) -> None:
        """Without one the next token gets no state, which can cost a draft and nothing more."""
        self._hidden = np.zeros_like(self._hidden[:1]) if state is None else state

    def may_draft(self, tokens: list[int]) -> bool:
        return True

    def draft(self, tokens: list[int], following: int, count: int) -> list[int]:
        start = llama.llama_memory_seq_pos_max(llama.llama_get_memory(self._target), SEQUENCE) + 1
        return [int(row.argmax()) for row in self.draft_logits(start, following, count)]

    def draft_logits(self, start: int, token: int, count: int) -> Logits:
        rows, state = np.empty((count, self._vocabulary), np.float32), self._hidden[-1:]
        for index in range(count):
            self._run(start + index * self.has_own_cache, [token], state, wants_logits=True)
            rows[index] = np.ctypeslib.as_array(llama.llama_get_logits_ith(self.context, 0), (self._vocabulary,))
            state = np.ctypeslib.as_array(llama.llama_get_embeddings_nextn_ith(self.context, 0), state.shape).copy()
            token = int(rows[index].argmax())
        return rows

    def _take_states(self, count: int) -> None:
        states = np.ctypeslib.as_array(llama.llama_get_embeddings_nextn(self._target), (count, self._hidden.shape[1]))
        self._hidden = np.concatenate([self._hidden[-1:], states])

    def _run(self, start: int, tokens: Sequence[int], states: NDArray[np.float32], wants_logits: bool) -> None:
        if self.has_own_cache:
            llama.llama_memory_seq_rm(self._memory, SEQUENCE, start, -1)
        llama.llama_batch_ext_clear(self._batch)
        for position, (token, state) in enumerate(zip(tokens, states, strict=True), start):
            index = llama.llama_batch_ext_add_token(self._batch, SEQUENCE, token)
            llama.llama_batch_ext_set_pos(self._batch, index, (ctypes.c_int32 * 4)(*4 * [position]))
            values = state.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
            llama.llama_batch_ext_set_embd_state(self._batch, index, llama.llama_embd(values, 1, len(state)))
            llama.llama_batch_ext_set_output_logits(self._batch, index, wants_logits)
        if llama.llama_process(self.context, llama.LLAMA_PROCESS_TYPE_DECODE, self._batch):
            raise log.failure("run the draft layer", "Use --set speculation=lookup.")


class Assistant(DraftLayer):
    """Gemma 4's. Every guess attends to the model's own cache, from the same position."""

    has_own_cache = False

    def __init__(self, model: Any, target: Any, parameters: Any) -> None:
        parameters.ctx_other = target
        super().__init__(model, target, parameters)

    def follow(self, start: int, tokens: list[int], all_logits: bool) -> None:
        self._take_states(len(tokens) if all_logits else 1)
