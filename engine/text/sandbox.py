"""Jinja's sandbox, with limits on time and memory. The memory limit binds the process, so only `rendering` uses it."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from functools import wraps
from typing import Any

import psutil
from jinja2 import Template, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment

_PACED = "paced_by_redkiln"
_LONGEST_REPEAT = 1 << 20
_MOST_BITS = 4096


class Overrun(Exception):
    """Its text ends the sentence "The template "."""


class BoundedSandbox(SandboxedEnvironment):
    """Looks at the clock in each turn of a loop, call and filter. For one thread at a time."""

    intercepted_binops = frozenset(("*", "**"))

    def __init__(self, filters: dict[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(**options)
        self._seconds = self._deadline = self._cpu_deadline = 0.0
        del self.globals["lipsum"]  # it loops for as long as it is told to
        self.filters = {name: self._timed(function) for name, function in (self.filters | filters).items()}
        self.filters[_PACED] = self._paced

    @contextmanager
    def limited(self, seconds: float, memory_bytes: int) -> Iterator[None]:
        self._seconds = seconds
        self._deadline, self._cpu_deadline = time.monotonic() + seconds, time.thread_time() + seconds
        try:
            with _growing_by_at_most(memory_bytes):
                yield
        except MemoryError as error:
            raise Overrun("takes too much memory") from error

    def paced_template(self, source: str) -> Template:
        tree = self.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, _PACED, [], [], None, None, lineno=loop.lineno, environment=self)
        return self.from_string(tree)

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        self._check_clock()
        return super().call(context, function, *arguments, **options)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """These two can do any amount of work in one step."""
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MOST_BITS:
                raise Overrun("computes a huge number")
        for piece, times in ((left, right), (right, left)):
            if isinstance(piece, Sized) and isinstance(times, int) and len(piece) * (times - 1) > _LONGEST_REPEAT:
                raise Overrun("takes too much memory")
        return super().call_binop(context, operator, left, right)

    def _check_clock(self) -> None:
        # Only CPU time counts, since the PC may be busy; but the other clock is cheaper to read.
        if time.monotonic() > self._deadline and time.thread_time() > self._cpu_deadline:
            raise Overrun(f"runs for over {self._seconds:.0f} s")

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def timed(*arguments: Any, **options: Any) -> Any:
            self._check_clock()
            return function(*arguments, **options)

        return timed

    @pass_context  # so that Jinja does not run it while compiling
    def _paced(self, _context: Context, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._check_clock()
            yield item


@contextmanager
def _growing_by_at_most(memory_bytes: int) -> Iterator[None]:
    """Strings have too many ways to grow for each to be checked. Windows has no such limit that can be lifted again."""
    if sys.platform == "linux":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        wanted = psutil.Process().memory_info().vms + memory_bytes
        resource.setrlimit(resource.RLIMIT_AS, (wanted if soft == resource.RLIM_INFINITY else min(wanted, soft), hard))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
    else:
        yield
