"""Timings as text, for a tune and for a comparison of records."""

from redkiln.app.common.display import rate
from redkiln.app.stats.speed import Spread


def with_spread(spread: Spread, middle: float | None = None) -> str:
    """`middle` or the median, and half the range. Three digits at least, so that a gain beside it adds up."""
    middle = middle or spread.median
    return f"{rate(middle) if middle >= 10 else f'{middle:#.3g}'} ±{(spread.highest - spread.lowest) / 2 / middle:.0%}"
