"""Sizes, as messages and screens write them."""

import math

MIB = 2**20
GIB = 2**30
MISSING = "n/a"


def size(count: int | None) -> str:
    if count is None:
        return MISSING
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / MIB:.0f} MiB"


def size_rounded_up(count: int) -> str:
    """With a decimal under 10 MiB, where a whole number could be one that is too small for the purpose."""
    return f"{math.ceil(10 * count / MIB) / 10:g} MiB" if count < 10 * MIB else size(count)
