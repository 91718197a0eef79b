"""A GPU's graphs on the CPU. Recording runs nothing, and a replay runs the same operations on the same memory.

So whatever the host knew when it recorded is frozen, as on a GPU, and reading a result while recording is an error.
"""

from contextlib import contextmanager
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from redkiln.engine.backends.triton import device


class Graph(TorchDispatchMode):
    recording = None

    def __init__(self):
        super().__init__()
        self.work = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        call = partial(function, *args, **(kwargs or {}))
        if function.__name__.startswith(("_local_scalar_dense", "lift_fresh", "nonzero")):
            raise RuntimeError(f"{function} would wait for the host in a graph")
        if function._schema.is_mutable:
            self.work.append(call)
            return (kwargs or {}).get("out", args[0])
        if function.is_view:
            return call()
        result = function(*tree_map_only(torch.Tensor, torch.zeros_like, args), **(kwargs or {}))
        self.work.append(lambda: result.copy_(call()))
        return result

    def replay(self):
        for work in self.work:
            work()


@contextmanager
def _recording(graph, _pool):
    Graph.recording = graph
    try:
        with graph:
            yield
    finally:
        Graph.recording = None


def _run(op, *arguments):
    if Graph.recording is None:
        op.reference(*arguments)
    else:
        Graph.recording.work.append(partial(op.reference, *arguments))


def with_graphs(monkeypatch):
    """For models that are opened after this."""
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", _recording)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(device, "run_reference", _run)
