"""llama.cpp's sampler chain, fed only the tokens that can be drawn.

Given a whole vocabulary, the chain takes a tenth of a GPU's step, and the GPU waits for it.
"""

import ctypes
import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from redkiln.engine.api.backend import Logits
from redkiln.engine.backends.llamacpp.library import llama
from redkiln.engine.common.errors import EngineFailure
from redkiln.engine.settings import PENALTY_WINDOW, Sampling

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_COLUMNS = 1024
_LOWEST = np.finfo(np.float32).min


class SamplerChain:
    def __init__(self, sampling: Sampling, vocabulary_size: int, history: Sequence[int], banned: Sequence[int]) -> None:
        self._chain = _chain(sampling, vocabulary_size)
        penalises = (sampling.repetition_penalty, sampling.presence_penalty) != (1, 0)
        self._recent: deque[int] = deque(maxlen=PENALTY_WINDOW * penalises)
        # A penalty can push each recent token out of the best, and let another in.
        self._wanted = (sampling.top_k or vocabulary_size if sampling.temperature else 1) + PENALTY_WINDOW * penalises
        self._is_greedy = not sampling.temperature and not penalises
        self._banned = np.array(banned, np.intp)
        self._candidates = np.zeros(vocabulary_size, _CANDIDATE)
        self._ids, self._logits = self._candidates["id"], self._candidates["logit"]
        self._array = llama.llama_token_data_array(self._candidates.ctypes.data_as(llama.llama_token_data_p))
        self._pointer = ctypes.pointer(self._array)
        for token in history[-PENALTY_WINDOW:]:
            if token >= 0:  # the others are an image's
                self._accept(token)

    def close(self) -> None:
        llama.llama_sampler_free(self._chain)

    def draw(self, logits: Logits) -> int:
        """Banned tokens are struck out of `logits` itself."""
        if len(self._banned):
            logits[self._banned] = -np.inf
        if self._is_greedy:
            _check_finite(logits[token := int(logits.argmax())])  # which stops at the first NaN
            return token
        tokens = shortlist(logits, self._wanted, [*self._recent])  # a negative penalty can lift any of those
        array, count = self._array, len(tokens)
        self._ids[:count], self._logits[:count] = tokens, logits[tokens]
        array.size, array.selected, array.sorted = count, -1, False
        llama.llama_sampler_apply(self._chain, self._pointer)
        self._accept(token := int(self._ids[array.selected]))
        return token

    def _accept(self, token: int) -> None:
        if self._recent.maxlen:  # no other stage has a memory
            llama.llama_sampler_accept(self._chain, token)
            self._recent.append(token)


def shortlist(logits: Logits, wanted: int, also: list[int] | None = None) -> NDArray[np.intp]:
    """The `wanted` best tokens, those in `also` and a few more, in order of their ids."""
    whole = len(logits) - len(logits) % _COLUMNS
    peaks = np.maximum.reduce(logits[:whole].reshape(-1, _COLUMNS), initial=-np.inf)
    np.maximum(rest := peaks[: len(logits) - whole], logits[whole:], out=rest)
    peaks.sort()
    _check_finite(peaks[-1])
    # At least `wanted` tokens reach the peak that so many columns do.
    cut = max(peaks[-wanted], _LOWEST) if wanted <= _COLUMNS else _LOWEST
    is_listed = logits >= cut
    if also:
        is_listed[also] = True
    return is_listed.nonzero()[0]


def _check_finite(best: float) -> None:
    if not math.isfinite(best):
        raise EngineFailure("The model's output is not a number.", "Check the file, or try another engine or quant.")


def _chain(sampling: Sampling, vocabulary_size: int) -> Any:
    stages = [
        llama.llama_sampler_init_penalties(
            vocabulary_size, PENALTY_WINDOW, sampling.repetition_penalty, 0.0, sampling.presence_penalty
        )
    ]
    if sampling.temperature == 0:
        stages.append(llama.llama_sampler_init_greedy())
    else:
        stages += [
            llama.llama_sampler_init_top_k(sampling.top_k),
            llama.llama_sampler_init_top_p(sampling.top_p, 1),
            llama.llama_sampler_init_min_p(sampling.min_p, 1),
            llama.llama_sampler_init_temp(sampling.temperature),
            llama.llama_sampler_init_dist(llama.LLAMA_DEFAULT_SEED if sampling.seed is None else sampling.seed),
        ]
    chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    for stage in stages:
        llama.llama_sampler_chain_add(chain, stage)
    return chain
