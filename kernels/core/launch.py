"""How a kernel is declared, paired with its reference, and launched."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, ParamSpec, Protocol, TypeVar, cast

import triton
import triton.language as tl

Arguments = ParamSpec("Arguments")
Function = TypeVar("Function", bound=Callable[..., Any])
Grid = tuple[int, ...]
Launcher = Callable[[Any, Grid, tuple[Any, ...], dict[str, Any]], None]

# Annotations for kernel arguments. Triton evaluates them, and accepts only its own classes.
# A Record is a tuple, of blocks or of pointers and constants. It cannot have a field named
# `values` or `type`: Triton's own tuple has those.
if TYPE_CHECKING:
    Pointer = Any
    Scalar = Any
    Block = Any
    Record = Any
else:
    Pointer = Scalar = Block = tl.tensor
    Record = tl.tuple

GROUP = 32
"""Weights and activations are scaled in groups of this many."""


def jit(function: Function) -> Function:
    return cast(Function, triton.jit(function))


def jit_any_length(*lengths: str) -> Callable[[Function], Function]:
    """For kernels with arguments that change with the prompt, which must not cause a recompile."""
    return cast(Callable[[Function], Function], triton.jit(do_not_specialize=lengths))


def compile_time(function: Function) -> Function:
    """Plain Python that a kernel may call on constants."""
    return cast(Function, triton.constexpr_function(function))


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def padded(count: int, at_least: int = 1) -> int:
    """Triton's blocks are powers of two."""
    return max(at_least, 1 << (count - 1).bit_length())


def _launch_now(kernel: Any, grid: Grid, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    kernel[grid](*arguments, **options)


_launcher: ContextVar[Launcher] = ContextVar("launcher", default=_launch_now)


def launch(kernel: Callable[..., None], grid: Grid, *arguments: Any, **options: Any) -> None:
    # Said outright, because Triton's default for fused multiply-add is changing.
    _launcher.get()(kernel, grid, arguments, {"enable_fp_fusion": True, **options})


@contextmanager
def redirected_launches(launcher: Launcher) -> Iterator[None]:
    """Hand each launch to `launcher` instead: to count it, or to compile it with no card."""
    token = _launcher.set(launcher)
    try:
        yield
    finally:
        _launcher.reset(token)


class Launched(NamedTuple):
    kernel: str
    grid: Grid
    constants: tuple[Any, ...]
    options: dict[str, Any]


@contextmanager
def logged_launches() -> Iterator[list[Launched]]:
    """Launches go ahead, and are listed with what they were compiled for."""
    log: list[Launched] = []
    go_ahead = _launcher.get()

    def logging(kernel: Any, grid: Grid, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        declared = inspect.signature(kernel.fn).parameters.values()
        fixed = (
            argument
            for argument, parameter in zip(arguments, declared, strict=True)
            if parameter.annotation is not tl.tensor
        )
        log.append(Launched(kernel.fn.__name__, grid, _constants(tuple(fixed)), options))
        go_ahead(kernel, grid, arguments, options)

    with redirected_launches(logging):
        yield log


def _constants(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    kept = (argument for argument in arguments if not hasattr(argument, "data_ptr"))
    return tuple(_constants(argument) if isinstance(argument, tuple) else argument for argument in kept)


@dataclass(frozen=True)
class Op(Generic[Arguments]):
    """One operation, twice: on Triton and in plain torch. Both write into their arguments."""

    name: str
    kernel: Callable[Arguments, None]
    reference: Callable[Arguments, None]


def with_reference(reference: Callable[Arguments, None]) -> Callable[[Callable[Arguments, None]], Op[Arguments]]:
    return lambda kernel: Op(kernel.__name__, kernel, reference)


class Runner(Protocol):
    """Decides which half of an `Op` runs."""

    def __call__(self, op: Op[Arguments], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None: ...


def run_kernel(op: Op[Arguments], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
    op.kernel(*args, **kwargs)


def run_reference(op: Op[Arguments], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
    op.reference(*args, **kwargs)
