"""The `env` setting in a worker's environment: putting it there, and reading back what took effect."""

import mmap
import os
from collections.abc import Mapping
from pathlib import Path

from redkiln.presets.variables import UNSET, allowed_variables

_LLAMACPP_PREFIXES = ("GGML_", "LLAMA_")


def with_variables(inherited: Mapping[str, str], wanted: Mapping[str, str]) -> dict[str, str]:
    variables = dict(inherited)
    for name, value in wanted.items():
        allowed, before = allowed_variables()[name], variables.pop(name, "")
        options = [one for one in before.split(",") if one and one not in allowed.values] if allowed.is_list else []
        if options := options + ([] if value == UNSET else [value]):
            variables[name] = ",".join(options)
    return variables


def variables_in(environment: Mapping[str, str]) -> dict[str, str]:
    """The allowed variables that are set, each with an allowed value: no other text may reach a shared record."""
    return {
        name: value
        for name, allowed in allowed_variables().items()
        if name in environment
        for value in allowed.values
        if allowed.values == ("1",) or value in environment[name].split(",")
    }


def variables_in_effect(llamacpp_libraries: Path | None = None) -> dict[str, str]:
    """Those of this process, less any of llama.cpp's own whose name its libraries do not even hold."""
    libraries = [path for path in llamacpp_libraries.iterdir() if path.is_file()] if llamacpp_libraries else []
    return {
        name: value
        for name, value in variables_in(os.environ).items()
        if not name.startswith(_LLAMACPP_PREFIXES) or any(_holds(library, name) for library in libraries)
    }


def _holds(library: Path, name: str) -> bool:
    if not library.stat().st_size:
        return False
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(name.encode() + b"\0") >= 0
