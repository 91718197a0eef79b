"""How far two probes' next-token distributions lie apart."""

import math
import statistics
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from redkiln.engine.api.probes import Phase, Probed


@dataclass(frozen=True)
class Distance:
    divergences: list[float]
    """KL of the second probe from the first, at each position. Infinite where either is not a number."""
    phases: tuple[Phase, ...]
    top1: float
    identical: bool

    @property
    def mean(self) -> float:
        return statistics.fmean(self.divergences)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.mean)

    @property
    def standard_error(self) -> float:
        return statistics.stdev(self.divergences) / math.sqrt(len(self.divergences))

    def by_phase(self) -> dict[Phase, float]:
        pairs = list(zip(self.phases, self.divergences, strict=True))
        return {
            phase: statistics.fmean(kl for own, kl in pairs if own == phase) for phase in dict.fromkeys(self.phases)
        }


def distance(first: Probed, second: Probed) -> Distance:
    """Over the positions that both have, one row in memory at a time."""
    divergences, same_top, identical = [], 0, True
    for one, other in zip(np.load(first.path, mmap_mode="r"), np.load(second.path, mmap_mode="r"), strict=False):
        divergences.append(_divergence(one, other))
        same_top += int(one.argmax() == other.argmax())
        identical = identical and np.array_equal(one, other)
    return Distance(divergences, first.phases[: len(divergences)], same_top / len(divergences), identical)


def _divergence(one: NDArray[np.float32], other: NDArray[np.float32]) -> float:
    if not (np.isfinite(one.max()) and np.isfinite(other.max())):
        return math.inf
    p, q = _log_softmax(one), _log_softmax(other)
    possible = np.isfinite(p)  # some models rule tokens out with minus infinity
    return max(float(np.exp(p[possible]) @ (p[possible] - q[possible])), 0.0)


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - float(logits.max())
    return shifted - math.log(np.exp(shifted).sum())
