"""Running one model on one machine."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from redkiln.engine.generation.standalone import open_backend

__all__ = ["open_backend"]


def __getattr__(name: str) -> object:
    # Imported on demand: the UI process passes through this package and must start fast.
    if name == "open_backend":
        return import_module("redkiln.engine.generation.standalone").open_backend
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
