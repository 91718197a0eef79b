"""llama.cpp's sampler chain, built from our settings."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from redkiln.engine.llamacpp.library import llama
from redkiln.engine.settings import PENALTY_WINDOW, Sampling


@contextmanager
def sampler_chain(sampling: Sampling, vocabulary_size: int, history: Sequence[int]) -> Iterator[Any]:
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
    try:
        for stage in stages:
            llama.llama_sampler_chain_add(chain, stage)
        for token in history[-PENALTY_WINDOW:]:
            llama.llama_sampler_accept(chain, token)
        yield chain
    finally:
        llama.llama_sampler_free(chain)
