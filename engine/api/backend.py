"""The contract that both engines meet, in token ids only.

A `Model` is loaded once. Its `runner` computes, its `cache` holds one sequence at a time, and its `profiler` says where
the time goes. None of them remembers tokens: `generation.sequence.Sequence` does, for both engines.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from redkiln.engine.api.events import Loaded, Report
from redkiln.engine.api.messages import Image
from redkiln.engine.api.profiler import Profiler
from redkiln.engine.settings import Sampling, Settings

Logits = NDArray[np.float32]
TokenMask = NDArray[np.int32]
"""A bit for each token, the lowest first. A token whose bit is clear is never drawn."""


class Constraint(Protocol):
    """Limits what a reply may say, a token at a time."""

    def mask(self) -> TokenMask:
        """For the next token. It is asked for while the device works on the step before."""
        ...

    def accept(self, token: int) -> None: ...


class ReplySampler(Protocol):
    """One reply's sampling. The token that comes next is drawn once, whichever call meets it first."""

    def next_token(self) -> int:
        """Wait for it, without appending it."""
        ...

    def append_next(self) -> int:
        """Start the step that appends it, and return it."""
        ...

    def verify(self, draft: list[int]) -> int:
        """Append it and as much of `draft` as the model goes on to sample. Return how much that was."""
        ...


class Drafter(Protocol):
    def may_draft(self, tokens: list[int]) -> bool:
        """Asked before the next token is known, so that a GPU waits for the host only where a draft is likely."""
        ...

    def draft(self, tokens: list[int], following: int, count: int) -> list[int]:
        """`count` guesses at what comes after `tokens` and `following`, or none."""
        ...


class ImageTile(Protocol):
    """An image, or one of the tiles that a model cuts it into. It is read whole or not at all.

    Among token ids it is its `id`, `length` times over. That is negative, and a hash of the image's content.
    """

    @property
    def id(self) -> int: ...

    @property
    def length(self) -> int: ...


class Vision(Protocol):
    def lay_out(self, image: Image, index: int) -> Sequence[int | ImageTile]:
        """A prompt's image number `index`: its tiles, among the tokens that the model wants around them."""
        ...


class ModelRunner(ABC):
    """Forward passes. `start` is the number of tokens that the cache holds."""

    @property
    @abstractmethod
    def draft_lengths(self) -> tuple[int, ...]:
        """Those that `verify` takes, the shortest first."""

    @property
    def drafter(self) -> Drafter | None:
        """The model's own, where one is loaded."""
        return None

    @abstractmethod
    def chunk_size(self, start: int, scoring: bool) -> int: ...

    @abstractmethod
    def forward(self, start: int, chunk: list[int]) -> None:
        """It returns once the device has finished."""

    def forward_tile(self, start: int, tile: Any) -> None:
        """As `forward`, for a tile from this model's `vision`. It leaves no logits."""
        raise NotImplementedError

    @abstractmethod
    def last_logits(self) -> Logits: ...

    @abstractmethod
    def verified_logits(self, row: int) -> Logits:
        """After a sampler's `verify`: the logits that followed token `row` of that step."""

    @abstractmethod
    def score(self, start: int, chunk: list[int]) -> Logits:
        """As `forward`, and return the logits at each position."""

    @abstractmethod
    def score_draft(self, start: int, chunk: list[int], kept: int) -> Logits:
        """Run `chunk` as a step with a draft does, and take back all but the first `kept`. Return their logits."""

    @abstractmethod
    def sampler(
        self, tokens: list[int], sampling: Sampling, constraint: Constraint | None
    ) -> AbstractContextManager[ReplySampler]:
        """For the reply that follows `tokens`, from the last logits."""


class Snapshot(Protocol):
    """A copy in RAM of some or all of a KV cache. It is never changed, so sequences can share one."""

    @property
    def nbytes(self) -> int: ...


class KVCache(ABC):
    """All that the device remembers of a sequence, with any recurrent state. `held` is that sequence's length."""

    is_recurrent = False
    keeps_checkpoints = False
    """Whether a rewind may need one: for a recurrent state, or for a sliding window that has moved on."""
    layout: Hashable = None
    """A snapshot fits only the layout that it was taken from."""

    def can_truncate(self, length: int) -> bool:
        """Whether it can go back to `length` with no checkpoint."""
        return not self.is_recurrent

    def wait_for_copies(self) -> None:  # noqa: B027
        """Where a checkpoint reaches RAM in the background."""

    @abstractmethod
    def truncate(self, held: int, length: int, checkpoint: Any) -> int:
        """Return the length, or 0 if all had to go."""

    @abstractmethod
    def snapshot_bytes(self, held: int, whole: bool) -> int: ...

    @abstractmethod
    def snapshot(self, held: int, whole: bool) -> Snapshot:
        """One that is not `whole` is a checkpoint: only what a rewind cannot give back."""

    @abstractmethod
    def restore(self, snapshot: Any) -> bool:
        """Replace all that it holds with a whole snapshot. False if that failed, and it is empty."""


class Resident(Protocol):
    def park(self) -> None: ...


class Model(ABC):
    loaded: Loaded
    vocabulary_size: int
    runner: ModelRunner
    cache: KVCache
    profiler: Profiler
    draft_model: "Model | None" = None
    """A small one that drafts for this one, and is closed with it."""
    vision: Vision | None = None
    resident: Resident | None = None
    """The sequence that the cache holds."""

    @property
    def settings(self) -> Settings:
        return self.loaded.settings

    @property
    def context(self) -> int:
        assert self.settings.context
        return self.settings.context

    @abstractmethod
    def adjust(self, settings: Settings, report: Report, held: int) -> bool:
        """Take on the live ones of `settings`. The weights stay. Return whether the `held` tokens did too."""

    @abstractmethod
    def close(self) -> None: ...


def packed_mask(allowed: NDArray[np.bool_]) -> TokenMask:
    return np.packbits(np.pad(allowed, (0, -len(allowed) % 32)), bitorder="little").view(np.int32)


def mask_without(tokens: list[int], vocabulary_size: int) -> TokenMask:
    allowed = np.ones(vocabulary_size, bool)
    allowed[tokens] = False
    return packed_mask(allowed)
