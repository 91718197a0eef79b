"""What a profile of decoding reports. Light, so that the UI process can import it. None is not recorded."""

from typing import Literal

import msgspec

from redkiln.engine.api.events import Event

Bound = Literal["memory", "kernels", "launches", "transfer"]


class KernelShare(msgspec.Struct, frozen=True):
    kernel: str
    ms: float
    share: float
    calls: float
    bytes_read: int | None
    gb_per_s: float | None


class DecodeProfile(Event, frozen=True, kw_only=True):
    """Times are for one token. On the device it is kernels, transfer and idle; waiting is the CPU's, meanwhile."""

    wall_ms: float
    """From runs with no tracing."""
    kernel_ms: float | None
    transfer_ms: float | None
    idle_ms: float | None
    waiting_ms: float | None
    waits: dict[str, float]
    """By the call that blocked."""
    kernels: tuple[KernelShare, ...]
    bytes_read: int
    bandwidth_gb_per_s: float | None
    bandwidth_is_measured: bool
    bound: Bound | None
