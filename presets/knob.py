"""A knob: a switch that somebody recommends, as data. `knobs/*.toml` and users' files share this form."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

Value = bool | int | float | str
Moves = Literal["decode", "prefill", "both", "long"]


class Scope(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Where a knob applies. An empty field does not narrow it."""

    engine: tuple[Literal["llamacpp", "triton"], ...] = ()
    runtime: tuple[Literal["cpu", "vulkan", "hip", "rocm", "cuda"], ...] = ()
    gfx: tuple[str, ...] = ()
    """Prefixes, such as `gfx11`."""
    device: tuple[Literal["discrete", "integrated", "cpu"], ...] = ()
    """`cpu` also holds where only some layers are there."""
    system: tuple[Literal["linux", "windows"], ...] = ()
    model: tuple[Literal["dense", "moe", "hybrid", "offloaded", "speculating"], ...] = ()
    """`offloaded` holds where some experts are outside the GPU."""


class Knob(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    id: Annotated[str, Meta(pattern=r"^[a-z0-9][a-z0-9_.-]{0,39}\Z")]
    description: str = ""
    settings: dict[str, Value | list[Value]] = {}
    """One entry here or in `env` may be a list: the values to try."""
    env: dict[str, Value | list[Value]] = {}
    applies: Scope = Scope()
    moves: Moves = "both"
    accuracy: Literal["exact", "rounding", "lossy", "unknown"] = "unknown"
    promise: Annotated[float, Meta(ge=0, le=1)] = 0.1
    """A guess at the gain, which only orders the trials."""
    danger: str = ""
    source: str = ""
