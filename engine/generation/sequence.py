"""One conversation's tokens, and its share of the model's KV cache."""

from collections.abc import Generator, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import cycle, takewhile
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np

from redkiln.engine.api.backend import Constraint, ImageTile, Logits, Model, Snapshot
from redkiln.engine.api.events import Loaded, Report
from redkiln.engine.common.errors import RedkilnError, too_long
from redkiln.engine.generation.checkpoints import Checkpoints
from redkiln.engine.generation.draft_model import ModelDrafter
from redkiln.engine.generation.pace import Pace
from redkiln.engine.generation.speculation import DraftCounts, Lookup, drafted_steps
from redkiln.engine.settings import Sampling, Settings

_PACES = WeakKeyDictionary[Model, Pace]()
"""What one reply learns of a model's drafts serves the next."""


class Sequence:
    """The device holds one sequence at a time. Using this one parks that one in RAM, and brings this one back."""

    def __init__(self, model: Model, looks_up: bool = True) -> None:
        """One that is timed never `looks_up`: a model that is made to run on repeats itself, and flatters lookup."""
        self.model, self.looks_up = model, looks_up
        self.tokens: list[int] = []
        self.checkpoints = Checkpoints(model.settings.checkpoint_budget)
        self.drafts = DraftCounts()
        """Of the latest `generate`."""
        self._parked: tuple[Hashable, Snapshot] | None = None
        self._has_logits = False
        self._drafter = ModelDrafter(Sequence(small), model.vocabulary_size) if (small := model.draft_model) else None

    @property
    def loaded(self) -> Loaded:
        return self.model.loaded

    @property
    def settings(self) -> Settings:
        return self.model.settings

    @property
    def context(self) -> int:
        return self.model.context

    @property
    def vocabulary_size(self) -> int:
        return self.model.vocabulary_size

    @property
    def is_resident(self) -> bool:
        return self.model.resident is self

    @property
    def parked_bytes(self) -> int:
        """What it takes of RAM once it is parked."""
        own = self.model.cache.snapshot_bytes(len(self.tokens), whole=True) if self.is_resident else 0
        drafter = self._drafter.sequence.parked_bytes if self._drafter else 0
        return self.checkpoints.nbytes + drafter + (self._parked[1].nbytes if self._parked else own)

    def read(self, token_ids: Iterable[int], tiles: Mapping[int, ImageTile] = {}) -> Iterator[int]:
        """Append `token_ids` chunk by chunk, yielding how many are in. Stop iterating to cancel."""
        done = 0
        for chunk in self._chunks(token_ids, tiles):
            with self._running():
                if chunk[0] < 0:
                    self.model.runner.forward_tile(len(self.tokens), tiles[chunk[0]])
                else:
                    self.model.runner.forward(len(self.tokens), chunk)
            self._record(chunk)
            if self._drafter and len(chunk) > 1:
                self._drafter.follow(self.tokens)
            yield (done := done + len(chunk))

    def prefill(self, token_ids: Iterable[int]) -> Logits:
        """Append `token_ids`; return the last position's logits."""
        if max(self.read(token_ids)) > 1:
            self.checkpoint()
        return self.model.runner.last_logits()

    def step(self, token_id: int) -> Logits:
        return self.prefill([token_id])

    def score(self, token_ids: Iterable[int]) -> Logits:
        """Append `token_ids`; return the logits at each position, `[len(token_ids), vocabulary]`."""
        rows = []
        for chunk in self._chunks(token_ids, {}, scoring=True):
            with self._running():
                rows.append(self.model.runner.score(len(self.tokens), chunk))
            self._record(chunk)
        return np.concatenate(rows)

    def generate(
        self, sampling: Sampling, constraint: Constraint | None = None, speculates: bool = True
    ) -> Generator[list[int], None, None]:
        """Sample and append until `sampling.max_tokens` or a full context, yielding each step's tokens."""
        if not self._has_logits:
            raise ValueError("generate() follows prefill(), step() or score(): a rewind leaves no logits")
        runner, room = self.model.runner, self.context - len(self.tokens)
        room, self.drafts = min(room, sampling.max_tokens or room), DraftCounts()
        with self._running(), runner.sampler(self.tokens, sampling, constraint) as sampler:
            steps: Iterator[list[int]] = ([sampler.append_next()] for _ in range(room))
            drafter = self._drafter or runner.drafter or (Lookup() if self.looks_up else None)
            if speculates and drafter and runner.draft_lengths:
                pace = self._pace(is_seeded=sampling.seed is not None)
                steps = drafted_steps(sampler, drafter, pace, self.tokens, len(self.tokens) + room, self.drafts)
            for tokens in steps:
                self.tokens += tokens
                yield tokens
                if not self._has_logits:
                    raise ValueError("the sequence was rewound or parked in the middle of generate()")

    def replay(self, token_ids: Iterable[int]) -> Iterator[Logits]:
        """Append `token_ids` as decoding would have, and yield the logits after each.

        With speculation on, plain steps take turns with drafts that fail at each place, which covers the rollback.
        """
        pending, lengths = [int(token) for token in token_ids], self.model.runner.draft_lengths or (0,)
        drafts = [(1 + lengths[-1], count) for count in range(1 + lengths[-1], 0, -1)] + [(1 + lengths[0], 1)]
        for width, count in cycle([step for draft in drafts for step in (draft, (1, 1), (1, 1))]):
            if not pending:
                return
            if width == 1 or not self.tokens or len(self.tokens) + width > self.context:
                yield self.step(pending.pop(0))
                continue
            kept, pending = pending[:count], pending[count:]
            self._check_tokens(kept)
            chunk = kept + [(kept[-1] + 1) % self.vocabulary_size] * (width - len(kept))
            with self._running():
                rows = self.model.runner.score_draft(len(self.tokens), chunk, len(kept))
            self._record(kept)
            yield from rows

    def checkpoint(self) -> None:
        """Let a later rewind reach this length, where the cache alone could not. `prefill` ends with one."""
        self.activate()
        cache, length = self.model.cache, len(self.tokens)
        is_needed = cache.keeps_checkpoints and length and length not in self.checkpoints
        if is_needed and self.checkpoints.make_room(cache.snapshot_bytes(length, whole=False)):
            self.checkpoints.add(length, cache.snapshot(length, whole=False))

    def reachable(self, length: int) -> int:
        """The most that `rewind(length)` can keep."""
        if length >= len(self.tokens) or not self.model.cache.is_recurrent:
            return min(length, len(self.tokens))
        return self.checkpoints.latest(length)[0]

    def rewind(self, length: int) -> int:
        """Keep at most the first `length` tokens; return how many were kept."""
        if length < 0:
            raise ValueError(f"cannot rewind to {length} tokens")
        self.activate()
        if length < len(self.tokens):
            cache = self.model.cache
            if self.tokens[length] < 0:  # a tile is never cut
                length = self.tokens.index(self.tokens[length])
            length, state = (length, None) if cache.can_truncate(length) else self.checkpoints.latest(length)
            self._forget_after(cache.truncate(len(self.tokens), length, state))
        return len(self.tokens)

    def reset(self) -> None:
        if self.is_resident:
            self.model.cache.truncate(len(self.tokens), 0, None)
        self._parked = None
        self._forget_after(0)

    def adjust(self, settings: Settings, report: Report) -> None:
        """Change the model's live settings. This sequence keeps its tokens where it can."""
        self.activate()
        try:
            is_kept = self.model.adjust(settings, report, len(self.tokens))
        except RedkilnError:
            self.reset()
            raise
        _PACES.pop(self.model, None)
        self._forget_after(len(self.tokens) * is_kept)

    def park(self) -> None:
        if self.is_resident:
            cache, self._has_logits, self.model.resident = self.model.cache, False, None
            self._parked = (cache.layout, cache.snapshot(len(self.tokens), whole=True)) if self.tokens else None

    def activate(self) -> None:
        if self.is_resident:
            return
        if self.model.resident:
            self.model.resident.park()
        cache, parked = self.model.cache, self._parked
        self.model.resident, self._parked = self, None
        if not (parked and parked[0] == cache.layout and cache.restore(parked[1])):
            self.reset()

    def fork(self) -> "Sequence":
        """Another sequence with the same tokens. It takes this one's place on the device, which costs no reading."""
        other, was_resident = Sequence(self.model, self.looks_up), self.is_resident
        other._drafter = self._drafter.fork() if self._drafter else None
        self.park()
        other.tokens, other.checkpoints = list(self.tokens), self.checkpoints.copy()
        if was_resident:
            self.model.resident = other
        else:
            other._parked = self._parked
        return other

    def _pace(self, is_seeded: bool) -> Pace:
        """Steps of different widths round differently, so no clock may choose them for a reply that has to repeat."""
        fresh = Pace(self.model.runner.draft_lengths, not self.settings.has_drafter, is_timed=not is_seeded)
        return fresh if is_seeded else _PACES.setdefault(self.model, fresh)

    @contextmanager
    def _running(self) -> Iterator[None]:
        self.activate()
        try:
            yield
        except RedkilnError:  # nothing says how much of the pass reached the cache
            self.reset()
            raise

    def _record(self, chunk: list[int]) -> None:
        self.tokens += chunk
        self._has_logits = chunk[-1] >= 0

    def _forget_after(self, length: int) -> None:
        del self.tokens[length:]
        self.checkpoints.forget_after(length)
        if self._drafter:
            self._drafter.forget_after(length)
        self._has_logits = False

    def _chunks(
        self, token_ids: Iterable[int], tiles: Mapping[int, ImageTile], scoring: bool = False
    ) -> Iterator[list[int]]:
        """Each is text, or one tile."""
        pending, done = [int(token) for token in token_ids], 0
        self._check_tokens([0 if token in tiles else token for token in pending] if tiles else pending)
        self.activate()
        while chunk := pending[done : done + self.model.runner.chunk_size(len(self.tokens), scoring)]:
            if tile := tiles.get(chunk[0]):
                chunk = [tile.id] * tile.length
            elif tiles:
                chunk = list(takewhile(lambda token: token >= 0, chunk))
            done += len(chunk)
            yield chunk

    def _check_tokens(self, pending: list[int]) -> None:
        """Native code would abort the process, or read out of bounds."""
        if not pending:
            raise ValueError("no tokens to append")
        if min(pending) < 0 or max(pending) >= self.vocabulary_size:
            raise ValueError(f"token ids must lie in 0..{self.vocabulary_size - 1}")
        if len(self.tokens) + len(pending) > self.context:
            raise too_long(len(self.tokens) + len(pending), self.context)


class Backend(Sequence):
    """A model with one sequence, which closes the model with itself."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.model.close()


def shared_prefix(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
