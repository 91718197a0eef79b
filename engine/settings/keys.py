"""Settings by their flat keys, and what the declarations say of each."""

from collections.abc import Mapping
from typing import Any

import msgspec

from redkiln.engine.settings.declaration import About, EngineName, declarations
from redkiln.engine.settings.load import Settings
from redkiln.engine.settings.sampling import Sampling
from redkiln.presets.variables import UNSET

Overrides = dict[str, Any]
"""Flat: a member of the settings `env` and `tiles` has a key of its own, such as `tiles.gemm`."""

DECLARED = declarations(Settings)


def about(key: str) -> About:
    return DECLARED[key.partition(".")[0]].about


def has_members(key: str) -> bool:
    return key in DECLARED and DECLARED[key].has_members


def defaults_only_for(engine: EngineName) -> dict[str, Any]:
    """The settings that no other engine takes."""
    return {key: declared.default for key, declared in DECLARED.items() if declared.about.engine == engine}


def set_only_for(engine: EngineName, settings: Settings) -> list[str]:
    """Those of them that `settings` gives a value."""
    return [key for key, default in defaults_only_for(engine).items() if getattr(settings, key) != default]


def flattened(layer: Mapping[str, Any]) -> Overrides:
    flat: Overrides = {}
    for key, value in layer.items():
        is_group = has_members(key) and isinstance(value, Mapping)
        flat |= {f"{key}.{member}": given for member, given in value.items()} if is_group else {key: value}
    return flat


def with_speculation_of(loaded: Settings, settings: Settings) -> Settings:
    """Speculation cannot change while the weights stay loaded."""
    kept = {key: getattr(loaded, key) for key in ("speculation", "draft_tokens", "draft_model")}
    return msgspec.structs.replace(settings, **kept)


def without_sampling(overrides: Overrides) -> Overrides:
    """Those that a load depends on."""
    return {key: value for key, value in overrides.items() if key not in Sampling.__struct_fields__}


def value_of(settings: Settings, key: str) -> Any:
    """By its flat key. A variable that is absent is `unset`."""
    group, dot, member = key.partition(".")
    return getattr(settings, group).get(member, UNSET if group == "env" else None) if dot else getattr(settings, key)
