"""Stops a worker before RAM runs out. A PC that starts to swap a model can freeze for minutes."""

from collections.abc import Callable

import psutil

from redkiln.engine.common.units import MIB, size

_FLOOR = 300 * MIB
_INTERVAL_S = 0.2


def watch_ram(worker_has_ended: Callable[[float], bool]) -> str | None:
    """Block until RAM is nearly gone, and say how nearly; or until the worker ends, and return None."""
    while not worker_has_ended(_INTERVAL_S):
        if (available := psutil.virtual_memory().available) < _FLOOR:
            return f"Only {size(available)} of RAM was left, so the engine was stopped."
    return None
