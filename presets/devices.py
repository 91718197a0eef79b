"""The table of known Radeons."""

from functools import cache
from importlib.resources import files

import msgspec


class KnownDevice(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    id: int
    gfx: str
    compute_units: int | None = None
    revisions: tuple[int, ...] = ()
    """Empty where any revision has this name."""
    integrated: bool = False
    vram_gib: int | None = None
    l2_mib: int | None = None
    gb_per_s: int | None = None
    """The rated bandwidth of its memory."""


@cache
def known_devices() -> list[KnownDevice]:
    table = files("redkiln.presets").joinpath("devices.toml").read_bytes()
    return msgspec.toml.decode(table, type=dict[str, list[KnownDevice]])["device"]
