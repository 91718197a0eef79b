"""llama.cpp times no kernel. On the CPU a decode call is all kernels; on a GPU only the wait shows."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from redkiln.engine.api.profiler import Profiler, Trace
from redkiln.engine.backends.llamacpp.context import Context


@dataclass
class LlamaCppProfiler(Profiler):
    context: Context
    on_gpu: bool

    def trace(self, decode: Callable[[], None], depth: int) -> Trace:
        context, started = self.context, time.perf_counter()
        context.decode_s = context.wait_s = 0.0
        decode()
        if self.on_gpu:
            return Trace(waits={"llama_synchronize": context.wait_s})
        return Trace(context.decode_s, 0.0, time.perf_counter() - started - context.decode_s)
