"""What a file from somebody else may set: a knob file or a rates record. Nothing here names a path or runs code."""

from collections.abc import Mapping
from typing import Any

from redkiln.engine.common.errors import RedkilnError, quoted
from redkiln.engine.settings import DECLARED, nearest, parse_settings
from redkiln.presets.preset import preset_files

SHARED_KEYS = tuple(key for key, declared in DECLARED.items() if declared.about.shared)
_RUNTIMES = ("app", "cpu", "vulkan", "hip", "rocm", "cuda")


def is_shared(key: str) -> bool:
    return key.partition(".")[0] in SHARED_KEYS


def check_shared(overrides: Mapping[str, Any]) -> None:
    for key, value in overrides.items():
        if not is_shared(key):
            hint = f"Did you mean {nearest(key, list(SHARED_KEYS))!r}?"
            raise RedkilnError(f"The setting {quoted(key)} is not on the allow-list for shared files.", hint)
        settings = parse_settings({key: value})
        for name, known in ((settings.runtime, _RUNTIMES), (settings.preset, preset_files())):
            if name is not None and name not in known:
                raise RedkilnError(f"Setting {key!r} cannot be {quoted(value)}.", f"Use one of: {', '.join(known)}.")
