"""Everything that a user can set. sampling.py and load.py declare each setting, once."""

from redkiln.engine.settings.declaration import EngineName, Share, spelled
from redkiln.engine.settings.keys import (
    DECLARED,
    Overrides,
    about,
    defaults_only_for,
    flattened,
    set_only_for,
    value_of,
    with_speculation_of,
    without_sampling,
)
from redkiln.engine.settings.load import Settings
from redkiln.engine.settings.parsing import nearest, parse_settings
from redkiln.engine.settings.sampling import PENALTY_WINDOW, Sampling

__all__ = [
    "DECLARED",
    "PENALTY_WINDOW",
    "EngineName",
    "Overrides",
    "Sampling",
    "Settings",
    "Share",
    "about",
    "defaults_only_for",
    "flattened",
    "nearest",
    "parse_settings",
    "set_only_for",
    "spelled",
    "value_of",
    "with_speculation_of",
    "without_sampling",
]
