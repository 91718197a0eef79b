"""How likely the model found each token of its reply, before any penalty, filter or constraint."""

import numpy as np

from redkiln.engine.api.backend import Logits, ModelRunner
from redkiln.engine.api.events import Logprob
from redkiln.engine.api.tokenizer import Vocabulary

_LEAST = -9999.0
"""JSON has no infinity."""


class Logprobs:
    def __init__(self, runner: ModelRunner, tokenizer: Vocabulary, top: int) -> None:
        self._runner, self._tokenizer, self._top = runner, tokenizer, top
        self._next = runner.last_logits()

    def of_step(self, tokens: list[int]) -> tuple[Logprob, ...]:
        """Call it after every step. The first token follows the step before, and any others were this one's draft."""
        rows = [self._next, *(self._runner.verified_logits(row) for row in range(len(tokens) - 1))]
        self._next = self._runner.last_logits()
        return tuple(map(self._of_token, tokens, rows))

    def _of_token(self, token: int, logits: Logits) -> Logprob:
        shifted = logits[: self._tokenizer.size] - logits.max()
        values = np.maximum(shifted - np.log(np.exp(shifted).sum()), _LEAST)
        best = np.argpartition(-values, self._top)[: self._top].tolist()
        top = (Logprob(one, self._tokenizer.piece(one), float(values[one])) for one in best)
        ranked = tuple(sorted(top, key=lambda one: -one.logprob))
        return Logprob(token, self._tokenizer.piece(token), float(values[token]), ranked)
