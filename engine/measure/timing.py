"""Prompts for timing, and the rate of an engine's bare forward pass."""

import time
from itertools import islice

import numpy as np

from redkiln.engine.api.events import Finished
from redkiln.engine.api.tokenizer import Vocabulary
from redkiln.engine.generation.sequence import Sequence
from redkiln.engine.text.filler import endless_sentences

_PARAGRAPH_SENTENCES = 8
_VARIANT_TOKENS = 61


def random_tokens(sequence: Sequence, count: int, seed: int = 0) -> list[int]:
    """Seeded, so that both engines get the same ones."""
    return list(map(int, np.random.default_rng(seed).integers(sequence.vocabulary_size, size=count)))


class Prose:
    """The start of one endless text, in a model's tokens."""

    def __init__(self, tokenizer: Vocabulary) -> None:
        self._tokenizer, self._sentences = tokenizer, endless_sentences(seed=2)
        self._tokens = [tokenizer.bos] if tokenizer.adds_bos else []

    def tokens(self, count: int) -> list[int]:
        while len(self._tokens) < count:
            self._tokens += self._tokenizer.encode(" ".join(islice(self._sentences, _PARAGRAPH_SENTENCES)) + "\n\n")
        return self._tokens[:count]

    def variant(self, count: int, kept: int, number: int) -> list[int]:
        """The first `kept` tokens, and then from further on in the text, the higher the `number`."""
        kept, skipped = max(kept, self._tokenizer.adds_bos), number * _VARIANT_TOKENS
        tokens = self.tokens(count + skipped)
        return tokens[:kept] + tokens[kept + skipped :]


def time_bare_steps(sequence: Sequence, prompt_tokens: int, steps: int, seed: int = 0) -> Finished:
    """Append given tokens one at a time, with no sampling and no text, as llama-bench does."""
    tokens = random_tokens(sequence, prompt_tokens + steps, seed)
    started = time.perf_counter()
    list(sequence.read(tokens[:prompt_tokens]))
    prefill_s, _ = time.perf_counter() - started, sequence.model.profiler.take_expert_counts()
    sequence.model.profiler.take_expert_traffic()
    read = time.perf_counter()
    for token in tokens[prompt_tokens:]:
        next(sequence.read([token]))
    rates = prompt_tokens / prefill_s, steps / (time.perf_counter() - read)
    counts, traffic = sequence.model.profiler.take_expert_counts(), sequence.model.profiler.take_expert_traffic()
    figures = {"distinct_experts": sum(counts) / len(counts)} if counts else {}
    figures |= traffic.figures(steps) if traffic else {}
    return Finished("max_tokens", prompt_tokens, 0, steps, *rates, None, **figures)


def time_bare_turn(sequence: Sequence, tokens: list[int]) -> Finished:
    """Append `tokens` to those that are cached, keep a checkpoint where the model needs one, and fetch the logits."""
    cached, started = len(sequence.tokens), time.perf_counter()
    sequence.prefill(tokens)
    seconds = time.perf_counter() - started
    return Finished("max_tokens", cached + len(tokens), cached, 0, len(tokens) / seconds, None, seconds)
