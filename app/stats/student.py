"""Student's t distribution, for whole degrees of freedom."""

import math
from functools import cache


@cache
def critical_t(risk: float, freedom: int) -> float:
    """The value that t passes with the chance `risk`."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _share_within(angle, freedom) < 1 - 2 * risk else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _share_within(angle: float, freedom: int) -> float:
    """The chance that |t| is under sqrt(freedom) * tan(angle), which is a finite series in the angle's cosine."""
    is_odd, total = freedom % 2, 0.0
    term = math.cos(angle) if is_odd else 1.0
    for power in range(is_odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return (angle + math.sin(angle) * total) * 2 / math.pi if is_odd else math.sin(angle) * total
