"""Recording launches as graphs. Where the host has to take part, one graph ends and the next begins."""

from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import torch

Work = Callable[[], None]
_between_graphs: ContextVar[Callable[[Work], None] | None] = ContextVar("between_graphs", default=None)


def on_host(work: Work, device: torch.device) -> None:
    """Do `work` at this point of each pass, recorded or not. It may wait for the device."""
    if between := _between_graphs.get():
        between(work)
    elif device.type != "meta":
        work()


def shared_pool() -> Any:
    """Memory for graphs that never run at once, and leave nothing in it for each other."""
    return torch.cuda.graph_pool_handle()


class Replayable:
    _recorded: list[Work] | None = None

    def eager_step(self) -> None:
        raise NotImplementedError

    @property
    def is_recorded(self) -> bool:
        return self._recorded is not None

    def capture(self, pool: Any = None) -> None:
        """Record a step. Its kernels must have run once: nothing can be compiled during a capture."""
        recorded: list[Work] = []
        pool = pool or shared_pool()
        with ExitStack() as open_graph:

            def begin() -> None:
                graph = torch.cuda.CUDAGraph()
                recorded.append(graph.replay)
                open_graph.enter_context(torch.cuda.graph(graph, pool))

            def between(work: Work) -> None:
                open_graph.close()
                recorded.append(work)
                begin()

            token = _between_graphs.set(between)
            try:
                begin()
                self.eager_step()
            finally:
                _between_graphs.reset(token)
        self._recorded = recorded

    def step(self) -> None:
        for work in self._recorded or (self.eager_step,):
            work()
