"""One reply's sampling on llama.cpp."""

from collections.abc import Callable
from dataclasses import dataclass

from redkiln.engine.backend import Logits
from redkiln.engine.llamacpp.sampler import Sampler


@dataclass
class ChainDecoding:
    sampler: Sampler
    logits_at: Callable[[int], Logits]
    logit_row: int
    """Of the last batch: where the next token's logits are."""
    run_chunk: Callable[[list[int]], None]
    keep: Callable[[int], None]
    _drawn: int | None = None

    def next_token(self) -> int:
        if self._drawn is None:
            self._drawn = self._draw(self.logit_row)
        return self._drawn

    def append_next(self) -> int:
        token = self.next_token()
        self.run_chunk([token])  # on a GPU this runs while the caller handles the token
        self._drawn, self.logit_row = None, -1
        return token

    def verify(self, draft: list[int]) -> int:
        self.run_chunk([self.next_token(), *draft])
        accepted = 0
        # The token that differs is kept as the next. Drawn again, it would favour the draft.
        while [drawn := self._draw(accepted)] == draft[accepted : accepted + 1]:
            accepted += 1
        self._drawn = drawn
        self.keep(1 + accepted)
        return accepted

    def _draw(self, row: int) -> int:
        return self.sampler.draw(self.logits_at(row))
