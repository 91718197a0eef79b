"""Checkpoints of the recurrent state, taken without holding up the next pass."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch

from redkiln.engine.backends.triton.side_stream import SideStream


class StateCopier:
    """A copy within the device is quick. From there a thread takes it to RAM, whose fresh pages are the slow part."""

    def __init__(self, state: torch.Tensor) -> None:
        self._state, self._kept = state, torch.empty_like(state)
        self._stream, self._thread = SideStream(state.device), ThreadPoolExecutor(1)
        self._latest: Future[torch.Tensor] | None = None

    def copy(self) -> Future[torch.Tensor]:
        self.wait()
        self._kept.copy_(self._state)
        self._stream.follow()
        self._latest = self._thread.submit(self._to_ram)
        return self._latest

    def wait(self) -> None:
        """No graph can be recorded while the thread copies."""
        if self._latest:
            self._latest.result()
            self._latest = None

    def _to_ram(self) -> torch.Tensor:
        in_ram = torch.empty_like(self._kept, device="cpu")
        in_ram.numpy().fill(0)  # so that the driver meets no page fault, and holds no launch up for one
        with self._stream.entered():
            return in_ram.copy_(self._kept)
