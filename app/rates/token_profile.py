"""`profile`: running it, and its result in words."""

from collections.abc import Iterator

from redkiln.app.common.display import NOT_RECORDED
from redkiln.app.session.session import Session
from redkiln.engine.api.decode_profile import DecodeProfile
from redkiln.engine.api.events import Event
from redkiln.engine.settings import Overrides
from redkiln.engine.worker.messages import ProfileDecode


def run_profile(spec: str, overrides: Overrides, depth: int) -> Iterator[Event]:
    """Yield progress, `Loaded`, and at last the `DecodeProfile`."""
    with Session(spec, overrides) as session:
        yield from session.load()
        yield from session.run(ProfileDecode(depth))


def time_rows(profile: DecodeProfile) -> list[tuple[str, str, str]]:
    def row(title: str, ms: float | None) -> tuple[str, str, str]:
        return (title, NOT_RECORDED, "") if ms is None else (title, f"{ms:.3f} ms", f"{ms / profile.wall_ms:.0%}")

    return [
        row("Wall time", profile.wall_ms),
        row("  Kernels", profile.kernel_ms),
        row("  Transfer", profile.transfer_ms),
        row("  Idle between them", profile.idle_ms),
        row("CPU waiting, meanwhile", profile.waiting_ms),
        *(row(f"  in {call}", ms) for call, ms in profile.waits.items()),
    ]


def kernel_rows(profile: DecodeProfile) -> list[tuple[str, ...]]:
    ceiling = profile.bandwidth_gb_per_s
    return [
        (
            one.kernel[:40],
            f"{one.calls:g}",
            f"{one.ms:.3f}",
            f"{one.share:.0%}",
            f"{one.bytes_read / 1e6:,.1f}" if one.bytes_read else "-",
            f"{one.gb_per_s:,.1f}" if one.gb_per_s else "-",
            f"{one.gb_per_s / ceiling:.0%}" if one.gb_per_s and ceiling else "-",
        )
        for one in profile.kernels
    ]


def conclusion(profile: DecodeProfile) -> str:
    reached, ceiling = profile.bytes_read / profile.wall_ms / 1e6, profile.bandwidth_gb_per_s
    kind = "measured" if profile.bandwidth_is_measured else "rated"
    against = f", {reached / ceiling:.0%} of the {kind} {ceiling:,.0f} GB/s" if ceiling else ""
    reads = f"A token reads {profile.bytes_read / 1e6:,.0f} MB: {reached:,.1f} GB/s{against}."
    return f"{reads}\nBound by: {profile.bound or NOT_RECORDED}"
