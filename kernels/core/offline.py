"""Compile launches for a GPU that is not here, exactly as Triton would for one that is."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from redkiln.kernels.core.launch import Grid, redirected_launches


class _AbsentCard:
    """As much of a driver as compiling asks for."""

    def __init__(self, target: str) -> None:
        self._name = target

    def get_current_target(self) -> Any:
        if self._name.startswith("sm_"):
            return GPUTarget("cuda", int(self._name.removeprefix("sm_")), 32)
        return GPUTarget("hip", self._name, 64 if self._name.startswith("gfx9") else 32)

    def get_current_device(self) -> str:
        return self._name  # keys Triton's cache in memory, which keeps targets apart

    def get_current_stream(self, _device: str) -> None:
        return None


@contextmanager
def compiling_for(target: str) -> Iterator[list[Any]]:
    """Inside the block, launches compile and do not run. Yields the list of distinct compiled kernels."""
    compiled: list[Any] = []

    def compile_only(kernel: Any, grid: Grid, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        binary = kernel.run(*arguments, grid=grid, warmup=True, **options)
        if binary not in compiled:
            compiled.append(binary)

    drivers = triton.runtime.driver
    before = drivers._active  # `active` would look for a real card
    drivers.set_active(_AbsentCard(target))
    try:
        with redirected_launches(compile_only):
            yield compiled
    finally:
        drivers.set_active(before)
