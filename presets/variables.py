"""The environment variables that a setting or a knob may change.

Names are exact and values are listed: a prefix would admit TRITON_CACHE_MANAGER, which imports a module.
"""

from functools import cache
from importlib.resources import files

import msgspec

UNSET = "unset"


class Variable(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    builds: tuple[str, ...]
    """The runtime builds that it acts on."""
    values: tuple[str, ...] = ("1",)
    is_list: bool = False
    """It holds options separated by commas, among which the user's own are kept."""
    driver: str = ""
    """The Vulkan driver that alone reads it, by the word that it adds to a device's name."""


@cache
def allowed_variables() -> dict[str, Variable]:
    table = files("redkiln.presets").joinpath("variables.toml").read_bytes()
    return msgspec.toml.decode(table, type=dict[str, Variable])
