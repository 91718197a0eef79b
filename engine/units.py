"""Sizes, as messages and screens write them."""

MIB = 2**20
GIB = 2**30
MISSING = "n/a"


def size(count: int | None) -> str:
    if count is None:
        return MISSING
    return f"{count / GIB:.1f} GiB" if count >= GIB else f"{count / MIB:.0f} MiB"
