"""One reply's sampling on the device, and the little that the host has to know of it."""

import torch

from redkiln.engine.api.backend import Constraint
from redkiln.engine.backends.triton.graphs import Stepper, Verifier
from redkiln.engine.common.errors import EngineFailure
from redkiln.engine.settings import Sampling
from redkiln.kernels.sampling.draw import NO_TOKEN

_MOST_TOKENS = 8


class DeviceSampler:
    """Under a constraint, a step's own draw is made again once its mask is ready, so the graphs stay as they are."""

    def __init__(self, stepper: Stepper, sampling: Sampling, position: int, constraint: Constraint | None) -> None:
        self._stepper, self._model, self.position, self._constraint = stepper, stepper.model, position, constraint
        on_gpu = self._model.device.type == "cuda"
        self._inbox, self._outbox = torch.zeros((2, _MOST_TOKENS), dtype=torch.int32, pin_memory=on_gpu)
        self._mask = torch.empty(
            len(self._model.vocabulary_mask) * bool(constraint), dtype=torch.int32, pin_memory=on_gpu
        )
        self._arrived = torch.cuda.Event() if on_gpu else None
        self._next: int | None = None
        stepper.configure(sampling)
        self._draw(stepper.decoder.logits[0])

    def next_token(self) -> int:
        if self._next is None:
            self._next = self._drawn_at(self.position)
        return self._next

    def append_next(self) -> int:
        """The token's own step is queued before the host waits for the token, so the GPU never idles."""
        if self._next is None:
            self._ask(self.position, 1)
        self._stepper.step()
        token = self._taken(self._receive()[0]) if self._next is None else self._next
        if self._constraint:
            self._draw(self._stepper.decoder.logits[0])
        self._next, self.position = None, self.position + 1
        return token

    def verify(self, draft: list[int]) -> int:
        start = self.position
        self._outbox.numpy()[: len(draft)] = draft
        self._model.history[start + 1 : start + 1 + len(draft)].copy_(self._outbox[: len(draft)], non_blocking=True)
        verifier = self._stepper.verify(len(draft))
        drawn = self._drawn_in_turn(verifier, draft) if self._constraint else self._drawn_at_once(draft)
        verifier.keep(start, len(drawn))
        self._next, self.position = drawn[-1], start + len(drawn)
        return len(drawn) - 1

    def _drawn_at_once(self, draft: list[int]) -> list[int]:
        """Up to the first token that is not the draft's."""
        self._ask(self.position + 1, 1 + len(draft))
        drawn = self._receive()
        accepted = next((index for index, token in enumerate(draft) if token != drawn[index]), len(draft))
        return [*drawn[:accepted], self._taken(drawn[accepted])]

    def _drawn_in_turn(self, verifier: Verifier, draft: list[int]) -> list[int]:
        drawn: list[int] = []
        while drawn == draft[: len(drawn)]:
            self._model.length.fill_(position := self.position + 1 + len(drawn))
            self._draw(verifier.decoder.logits[len(drawn)])
            drawn.append(self._drawn_at(position))
        return drawn

    def _draw(self, logits: torch.Tensor) -> None:
        """The token at the model's length."""
        model = self._model
        if self._constraint:
            self._mask.numpy()[:] = self._constraint.mask()
            model.allowed_tokens.copy_(self._mask, non_blocking=True).bitwise_and_(model.vocabulary_mask)
        else:
            model.allowed_tokens.copy_(model.vocabulary_mask)
        self._stepper.sampler.draw(logits, appended=0)

    def _drawn_at(self, position: int) -> int:
        self._ask(position, 1)
        return self._taken(self._receive()[0])

    def _ask(self, position: int, count: int) -> None:
        self._inbox[:count].copy_(self._model.history[position : position + count], non_blocking=True)
        if self._arrived:
            self._arrived.record()

    def _receive(self) -> list[int]:
        if self._arrived:
            self._arrived.synchronize()
        return list(self._inbox.tolist())

    def _taken(self, token: int) -> int:
        if token == NO_TOKEN:
            self._model.check_queue()
            raise EngineFailure("The model's output is not a number.", "Check the file, or use --set engine=llamacpp.")
        if self._constraint:
            self._constraint.accept(token)
        return token
