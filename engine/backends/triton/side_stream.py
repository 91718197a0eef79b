"""A second queue of work on the device, for copies that run beside the kernels."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch


class SideStream:
    """With no GPU, its work is done on the spot."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def follow(self) -> None:
        """Its later work waits for all that has been launched so far."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())

    def entered(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def beside(self) -> AbstractContextManager[object]:
        self.follow()
        return self.entered()

    def mark(self) -> Callable[[], None]:
        """Once the result is called, later launches wait for its work up to now, and no further."""
        return self._stream.record_event().wait if self._stream else lambda: None

    def join(self) -> None:
        """Later launches wait for its work. A graph must not end before this."""
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)
