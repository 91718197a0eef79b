"""Drafts from a small model with the same vocabulary."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol, Self

from redkiln.engine.api.backend import Logits, Model

_LONGEST_STEPPED = 8


class DraftSequence(Protocol):
    """A `Sequence` on the small model."""

    model: Model
    tokens: list[int]

    @property
    def parked_bytes(self) -> int: ...
    def prefill(self, token_ids: Iterable[int]) -> Logits: ...
    def checkpoint(self) -> None: ...
    def rewind(self, length: int) -> int: ...
    def reset(self) -> None: ...
    def fork(self) -> Self: ...


@dataclass
class ModelDrafter:
    """It catches up with the text only when it is asked for a draft, so a pause in drafting costs nothing."""

    sequence: DraftSequence
    vocabulary_size: int
    """The large model's. Either may have padding that the other lacks."""
    agreed: int = 0
    """So many of its tokens are known to be the text's. Those after may be its own guesses."""

    def may_draft(self, tokens: list[int]) -> bool:
        return True

    def draft(self, tokens: list[int], following: int, count: int) -> list[int]:
        logits = self._read(self._unread(tokens) + self._known([following]))
        self.agreed = len(tokens)
        if self.sequence.model.cache.is_recurrent:
            self.sequence.checkpoint()
        draft = [int(logits[: self.vocabulary_size].argmax())]
        while len(draft) < count:
            draft.append(int(self._read(draft[-1:])[: self.vocabulary_size].argmax()))
        return draft

    def follow(self, tokens: list[int]) -> None:
        """A prompt is read chunk by chunk with the model, where that shows as progress and can be stopped."""
        if unread := self._unread(tokens):
            self.sequence.prefill(unread)
        self.agreed = len(tokens)

    def forget_after(self, length: int) -> None:
        self.agreed = min(self.agreed, length)
        if not length:
            self.sequence.reset()

    def fork(self) -> "ModelDrafter":
        return ModelDrafter(self.sequence.fork(), self.vocabulary_size, self.agreed)

    def _unread(self, tokens: list[int]) -> list[int]:
        """Take back the guesses that were wrong."""
        own, shared = self.sequence.tokens, self.agreed
        while shared < min(len(own), len(tokens)) and own[shared] == tokens[shared]:
            shared += 1
        return self._known(tokens[self.sequence.rewind(shared) :])

    def _known(self, tokens: list[int]) -> list[int]:
        """It reads no image, and a stand-in only costs drafts."""
        return [token if 0 <= token < self.sequence.model.vocabulary_size else 0 for token in tokens]

    def _read(self, tokens: list[int]) -> Logits:
        # On the Triton engine a step is one graph replay, and a chunk is hundreds of launches.
        if self.sequence.model.settings.graph and len(tokens) <= _LONGEST_STEPPED:
            return [self.sequence.prefill([token]) for token in tokens][-1]
        return self.sequence.prefill(tokens)
