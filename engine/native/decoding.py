"""One reply's sampling on the device, and the little that the host has to know of it."""

import torch

from redkiln.engine.errors import EngineFailure
from redkiln.engine.native.stepper import Stepper
from redkiln.engine.settings import Sampling
from redkiln.kernels.sampling import NO_TOKEN

_MOST_TOKENS = 8


class DeviceDecoding:
    def __init__(self, stepper: Stepper, sampling: Sampling, position: int) -> None:
        self._stepper, self._model, self._position = stepper, stepper.model, position
        on_gpu = self._model.device.type == "cuda"
        self._inbox, self._outbox = torch.zeros((2, _MOST_TOKENS), dtype=torch.int32, pin_memory=on_gpu)
        self._arrived = torch.cuda.Event() if on_gpu else None
        self._next: int | None = None
        stepper.configure(sampling)
        stepper.draw(appended=0)

    def next_token(self) -> int:
        if self._next is None:
            self._ask(self._position, 1)
            self._next = self._checked(self._receive()[0])
        return self._next

    def append_next(self) -> int:
        """The token's own step is queued before the host waits for the token, so the GPU never idles."""
        if self._next is None:
            self._ask(self._position, 1)
        self._stepper.step()
        token = self._checked(self._receive()[0]) if self._next is None else self._next
        self._next, self._position = None, self._position + 1
        return token

    def verify(self, draft: list[int]) -> int:
        verifier, start = self._stepper.verifier, self._position
        assert verifier
        self._outbox.numpy()[: len(draft)] = draft
        self._model.history[start + 1 : start + 1 + len(draft)].copy_(self._outbox[: len(draft)], non_blocking=True)
        verifier.step()
        self._ask(start + 1, 1 + len(draft))
        drawn = self._receive()
        accepted = next((index for index, token in enumerate(draft) if token != drawn[index]), len(draft))
        verifier.keep(start, 1 + accepted)
        self._next, self._position = self._checked(drawn[accepted]), start + 1 + accepted
        return accepted

    def _ask(self, position: int, count: int) -> None:
        self._inbox[:count].copy_(self._model.history[position : position + count], non_blocking=True)
        if self._arrived:
            self._arrived.record()

    def _receive(self) -> list[int]:
        if self._arrived:
            self._arrived.synchronize()
        return list(self._inbox.tolist())

    def _checked(self, token: int) -> int:
        if token == NO_TOKEN:
            self._model.check_queue()
            raise EngineFailure("The model's output is not a number.", "Check the file, or use --set engine=llamacpp.")
        return token
