"""The contract that both engines meet, in token ids only."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any, Self

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from redkiln.engine.checkpoints import Checkpoints
from redkiln.engine.errors import RedkilnError
from redkiln.engine.events import Loaded, Report
from redkiln.engine.files.header import Header
from redkiln.engine.settings import SPECULATION_KEYS, Sampling, Settings
from redkiln.engine.speculation import Decoding, DraftCounts, Drafter, Lookup, drafted_steps

Logits = NDArray[np.float32]


@dataclass(frozen=True)
class Trace:
    """Totals over some decode steps, in seconds. None is what an engine cannot measure."""

    kernel_s: float | None = None
    transfer_s: float | None = None
    idle_s: float | None = None
    waits: Mapping[str, float] = field(default_factory=dict)
    kernels: Mapping[str, float] = field(default_factory=dict)
    calls: Mapping[str, int] = field(default_factory=dict)
    bytes_each_step: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class ExpertTraffic:
    """What decoding asked of the GPU's cache of experts."""

    needed: int
    missed: int
    missed_bytes: int
    held_share: float

    def figures(self, tokens: int) -> dict[str, float]:
        """Under the names that `Finished` has for them."""
        if not (self.needed and tokens):
            return {}
        figures = {"expert_hit_rate": 1 - self.missed / self.needed, "expert_held_share": self.held_share}
        return figures | {"missed_bytes_per_token": self.missed_bytes / tokens}


class Backend(ABC):
    """One loaded model and the tokens that its cache holds."""

    def __init__(self, loaded: Loaded, vocabulary_size: int, is_recurrent: bool = False) -> None:
        self.loaded = loaded
        self.vocabulary_size = vocabulary_size
        self.tokens: list[int] = []
        self.is_recurrent = is_recurrent
        self.keeps_checkpoints = is_recurrent
        """Whether a rewind may need one: for a recurrent state, or for a sliding window that has moved on."""
        self.checkpoints = Checkpoints(loaded.settings.checkpoint_budget)
        self.drafts = DraftCounts()
        """Of the latest `generate`."""
        self._has_logits = False

    @property
    def settings(self) -> Settings:
        return self.loaded.settings

    @property
    def context(self) -> int:
        assert self.settings.context
        return self.settings.context

    @property
    def prefill_chunk(self) -> int:
        assert self.settings.prefill_chunk
        return self.settings.prefill_chunk

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def read(self, token_ids: Sequence[int]) -> Iterator[int]:
        """Append `token_ids` chunk by chunk, yielding how many are in. Stop iterating to cancel."""
        start = len(self.tokens)
        for chunk in self._chunks(token_ids):
            self._append(chunk)
            self._record(chunk)
            yield len(self.tokens) - start

    def prefill(self, token_ids: Sequence[int]) -> Logits:
        """Append `token_ids`; return the last position's logits."""
        for _ in self.read(token_ids):
            pass
        if len(token_ids) > 1:
            self.checkpoint()
        return self._last_logits()

    def step(self, token_id: int) -> Logits:
        return self.prefill([token_id])

    def score(self, token_ids: Sequence[int]) -> Logits:
        """Append `token_ids`; return the logits at each position, `[len(token_ids), vocabulary]`."""
        rows = []
        for chunk in self._chunks(token_ids, scoring=True):
            rows.append(self._score(chunk))
            self._record(chunk)
        return np.concatenate(rows)

    def generate(self, sampling: Sampling) -> Generator[list[int], None, None]:
        """Sample and append until `sampling.max_tokens` or a full context, yielding each step's tokens."""
        if not self._has_logits:
            raise ValueError("generate() follows prefill(), step() or score(): a rewind leaves no logits")
        room = self.context - len(self.tokens)
        room, self.drafts = min(room, sampling.max_tokens or room), DraftCounts()
        with self._decoding(sampling) as decoding:
            steps: Iterator[list[int]] = ([decoding.append_next()] for _ in range(room))
            if self.settings.speculation != "off":
                drafter = self._draft_layer() if self.settings.speculation == "mtp" else Lookup()
                limits = len(self.tokens) + room, self.settings.draft_tokens
                steps = drafted_steps(decoding, drafter, self.tokens, *limits, self.drafts)
            for tokens in steps:
                self.tokens += tokens
                yield tokens

    def replay(self, token_ids: Sequence[int]) -> Iterator[Logits]:
        """Append `token_ids` as decoding would have, and yield the logits after each.

        With speculation on they go as drafts that fail at each place in turn, so this covers the rollback too.
        """
        pending, width = [int(token) for token in token_ids], self.settings.step_tokens
        for count in cycle(range(width, 0, -1)):
            if not pending:
                return
            if width == 1 or not self.tokens or len(self.tokens) + width > self.context:
                yield self.step(pending.pop(0))
                continue
            kept, pending = pending[:count], pending[count:]
            self._check_tokens(kept)
            rows = self._score_draft(kept + [(kept[-1] + 1) % self.vocabulary_size] * (width - len(kept)), len(kept))
            self._record(kept)
            yield from rows

    def checkpoint(self) -> None:
        """Let a later rewind reach this length. `prefill` ends with one."""
        length = len(self.tokens)
        if (
            self.keeps_checkpoints
            and length
            and length not in self.checkpoints
            and self.checkpoints.make_room(self._state_bytes())
        ):
            self.checkpoints.add(length, self._copy_state())

    def rewind(self, length: int) -> int:
        """Keep at most the first `length` tokens; return how many were kept."""
        if length < 0:
            raise ValueError(f"cannot rewind to {length} tokens")
        if length < len(self.tokens):
            length, state = (length, None) if self._can_truncate(length) else self.checkpoints.rewind(length)
            del self.tokens[self._truncate(length, state) :]
            self.checkpoints.rewind(len(self.tokens))
            self._has_logits = False
        return len(self.tokens)

    def reset(self) -> None:
        self.rewind(0)

    def _can_truncate(self, length: int) -> bool:
        """Whether the cache can go back to `length` with no checkpoint."""
        return not self.is_recurrent

    def _with_loaded_speculation(self, settings: Settings) -> Settings:
        return replace(settings, **{key: getattr(self.settings, key) for key in SPECULATION_KEYS})

    def _record(self, chunk: list[int]) -> None:
        self.tokens += chunk
        self._has_logits = True

    def _chunks(self, token_ids: Sequence[int], scoring: bool = False) -> Iterator[list[int]]:
        pending, done = [int(token) for token in token_ids], 0
        self._check_tokens(pending)
        while chunk := pending[done : done + self._next_chunk_size(scoring)]:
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

    @abstractmethod
    def adjust(self, settings: Settings, report: Report) -> None:
        """Take on the `LIVE_KEYS` of `settings`. The cache may be lost; the weights stay."""

    @abstractmethod
    def trace(self, steps: int) -> Trace:
        """Decode `steps` tokens, and say where the time went."""

    def take_expert_counts(self) -> list[int] | None:
        """For each mixture, how many distinct experts decoding has used since the last call, where that is known."""
        return None

    def take_expert_traffic(self) -> ExpertTraffic | None:
        """Since the last call, where experts are cached and the engine counts that."""
        return None

    def read_ceiling_gb_per_s(self) -> float | None:
        """How fast the GPU can read at all, where the engine can measure that."""
        return None

    @abstractmethod
    def _next_chunk_size(self, scoring: bool) -> int: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _append(self, chunk: list[int]) -> None:
        """Run `chunk` after `self.tokens`, and wait until the device has finished."""

    @abstractmethod
    def _score(self, chunk: list[int]) -> Logits: ...

    @abstractmethod
    def _last_logits(self) -> Logits: ...

    @abstractmethod
    def _decoding(self, sampling: Sampling) -> AbstractContextManager[Decoding]: ...

    @abstractmethod
    def _draft_layer(self) -> Drafter: ...

    @abstractmethod
    def _score_draft(self, chunk: list[int], kept: int) -> Logits:
        """Run `chunk` as a step with a draft does, and take back all but the first `kept`. Return their logits."""

    @abstractmethod
    def _truncate(self, length: int, state: Any) -> int:
        """`state` is a recurrent model's at that length. Return the length, or 0 if all had to go."""

    @abstractmethod
    def _state_bytes(self) -> int: ...

    @abstractmethod
    def _copy_state(self) -> Any: ...


def without_missing_draft_layer(settings: Settings, header: Header) -> tuple[Settings, list[str]]:
    """The settings that a model can follow, and a note if they differ."""
    if settings.speculation != "mtp" or header.hyperparameter("nextn_predict_layers"):
        return settings, []
    return replace(settings, speculation="off"), ["Speculation is off: this file has no draft layer for `mtp`."]


def too_long(prompt_tokens: int, context: int) -> RedkilnError:
    return no_room_for(f"{prompt_tokens:,} tokens", context)


def no_room_for(length: str, context: int) -> RedkilnError:
    return RedkilnError(
        f"The prompt is {length} long, which leaves no room in the context of {context:,} tokens.",
        "Shorten it, or raise the limit with --set context=N.",
    )
