"""llama.cpp's forward passes."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np

from redkiln.engine.api.backend import Constraint, Drafter, Logits, ModelRunner, ReplySampler
from redkiln.engine.backends.llamacpp.context import Context
from redkiln.engine.backends.llamacpp.projector import Tile
from redkiln.engine.backends.llamacpp.sampler import SamplerChain
from redkiln.engine.memory.needs import LLAMACPP_LOGIT_ROWS
from redkiln.engine.settings import Sampling


@dataclass
class LlamaCppRunner(ModelRunner):
    context: Context
    vocabulary_size: int
    suppressed: list[int]
    longest_draft: int

    @property
    def draft_lengths(self) -> tuple[int, ...]:
        return tuple(range(1, self.longest_draft + 1))

    @property
    def drafter(self) -> Drafter | None:
        return self.context.draft_layer

    def chunk_size(self, start: int, scoring: bool) -> int:
        return min(self.context.chunk, LLAMACPP_LOGIT_ROWS) if scoring else self.context.chunk

    def forward(self, start: int, chunk: list[int]) -> None:
        self.context.decode(start, chunk)
        self.context.synchronize()

    def forward_tile(self, start: int, tile: Tile) -> None:
        tile.projector.read(tile, self.context, start)

    def last_logits(self) -> Logits:
        return self.context.logits_at(self.context.logit_row).copy()

    def verified_logits(self, row: int) -> Logits:
        return self.context.logits_at(row).copy()

    def score(self, start: int, chunk: list[int]) -> Logits:
        self.context.decode(start, chunk, all_logits=True)
        return np.stack([self.context.logits_at(row) for row in range(len(chunk))])

    def score_draft(self, start: int, chunk: list[int], kept: int) -> Logits:
        rows = self.score(start, chunk)
        self.context.keep(start, kept)
        return rows[:kept]

    @contextmanager
    def sampler(self, tokens: list[int], sampling: Sampling, constraint: Constraint | None) -> Iterator[ReplySampler]:
        with closing(SamplerChain(sampling, self.vocabulary_size, tokens, self.suppressed)) as chain:
            yield HostSampler(chain, self.context, len(tokens), constraint)


@dataclass
class HostSampler:
    chain: SamplerChain
    context: Context
    position: int
    constraint: Constraint | None
    _drawn: int | None = None

    def next_token(self) -> int:
        if self._drawn is None:
            self._drawn = self._draw(self.context.logit_row)
        return self._drawn

    def append_next(self) -> int:
        token = self.next_token()
        self.context.decode(self.position, [token])  # on a GPU this runs while the caller handles the token
        self._drawn, self.position = None, self.position + 1
        return token

    def verify(self, draft: list[int]) -> int:
        self.context.decode(self.position, [self.next_token(), *draft], all_logits=True)
        accepted = 0
        # The token that differs is kept as the next. Drawn again, it would favour the draft.
        while [drawn := self._draw(accepted)] == draft[accepted : accepted + 1]:
            accepted += 1
        self.context.keep(self.position, 1 + accepted)
        self._drawn, self.position = drawn, self.position + 1 + accepted
        return accepted

    def _draw(self, row: int) -> int:
        if not self.constraint:
            return self.chain.draw(self.context.logits_at(row))
        # Before the logits, which wait for the device.
        is_banned = np.unpackbits((~self.constraint.mask()).view(np.uint8), bitorder="little").view(bool)
        logits = self.context.logits_at(row)
        logits = np.where(is_banned[: len(logits)], np.float32(-np.inf), logits)  # a copy: logprobs need them whole
        self.constraint.accept(token := self.chain.draw(logits))
        return token
