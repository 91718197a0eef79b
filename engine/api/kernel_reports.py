"""What checking, compiling and timing the kernels report. Light, so that the UI process can import it."""

import msgspec

from redkiln.engine.api.events import Event

LDS_LIMIT_BYTES = 64 * 1024


class KernelCheck(msgspec.Struct, frozen=True):
    kernel: str
    error: float | None
    """None where the kernel wrote no number, or did not run."""
    passed: bool
    failure: str = ""

    def describe_failure(self) -> str:
        if self.failure:
            return f"did not run ({self.failure})"
        return "differs from its reference" + ("" if self.error is None else f" by {self.error:.1%}")


class SelfCheck(Event, frozen=True):
    device: str
    preset: str
    tolerance: float
    kernels: tuple[KernelCheck, ...]
    graph_matches: bool | None
    """None where no graph was tried."""
    chunk_graph_matches: bool | None = None
    """The same for a short chunk of the prompt."""

    @property
    def failed(self) -> list[KernelCheck]:
        return [check for check in self.kernels if not check.passed]


class HotLoop(msgspec.Struct, frozen=True):
    """Instructions that one wave runs in one turn of a kernel's main loop."""

    wmma: int
    wmma_needed: int
    """Any more repeat another wave's work."""
    valu: int
    barriers: int
    peak_share: float | None
    """An estimate of the useful share of the card's float16 peak, if LDS traffic overlaps the arithmetic."""
    peak_share_low: float | None
    """The same, if it never does."""


class CompiledKernel(Event, frozen=True):
    kernel: str
    target: str
    preset: str
    formats: tuple[str, ...]
    vgprs: int
    spills: int
    lds_bytes: int
    dot_instructions: int
    matrix_instructions: int
    problems: tuple[str, ...]
    hot_loop: HotLoop | None = None


class KernelTiming(msgspec.Struct, frozen=True):
    kernel: str
    bytes_read: int
    microseconds: float
    gb_per_s: float
    share_of_ceiling: float


class KernelBench(Event, frozen=True):
    device: str
    preset: str
    read_ceiling_gb_per_s: float
    kernels: tuple[KernelTiming, ...]
