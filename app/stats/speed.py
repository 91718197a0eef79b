"""From paired timings to a decision. Nothing here runs a model.

A decision is looked for only at fixed numbers of pairs, and strictly, because each look is a chance for noise to pass.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec

Rate = Literal["decode", "prefill"]
RATES: tuple[Rate, Rate] = ("decode", "prefill")
Finding = Literal["faster", "no gain", "slower", "trade-off", "inconclusive"]
Sample = dict[Rate, float]
Pair = tuple[Sample, Sample]
"""Off, then on."""

MOST_COST = 0.02
"""What a win may take from the other rate."""
_STUDENT_99 = {2: 63.66, 4: 5.841, 6: 4.032, 8: 3.499, 10: 3.25, 12: 3.106, 16: 2.947, 32: 2.744, 48: 2.685, 64: 2.656}
_LEAST_SCREEN_NOISE = 0.02  # a few pairs can agree by chance


@dataclass(frozen=True, eq=False)
class Rule:
    threshold: float
    lead: float
    """The gain that is worth confirming when the screen is still in doubt."""
    screen_looks: tuple[int, ...]
    confirm_looks: dict[int, float]
    """At each number of pairs, how many standard errors a gain must lie above zero."""


LIVE = Rule(
    0.01, 0.008, (4, 8, 12), {8: 4.785, 16: 3.733, 32: 3.375, 48: 3.273, 64: 3.225}
)  # Student's t, one-sided at 0.1%
START_UP = Rule(0.03, 0.033, (2, 4), {4: 5.841, 6: 4.032, 8: 3.499, 12: 3.106, 16: 2.947})  # at 0.5%


class Spread(msgspec.Struct, frozen=True):
    median: float
    lowest: float
    highest: float


class Effect(msgspec.Struct, frozen=True):
    """On one rate. The gain is a share, and `low` to `high` is its 99% interval."""

    off: Spread
    on: Spread
    gain: float
    low: float
    high: float
    off_mean: float | None = None
    """With `on_mean`, the geometric means, whose ratio is the gain. An earlier release's trials have none."""
    on_mean: float | None = None

    @property
    def figures(self) -> tuple[float, float, float]:
        """To show together: off, on, and the gain from one to the other."""
        off, on = self.off_mean or self.off.median, self.on_mean or self.on.median
        return off, on, on / off - 1


@dataclass(frozen=True)
class Decision:
    finding: Finding
    rate: Rate


def spread(values: Sequence[float]) -> Spread:
    return Spread(statistics.median(values), min(values), max(values))


def other_rate(rate: Rate) -> Rate:
    return "prefill" if rate == "decode" else "decode"


def effect(pairs: Sequence[Pair], rate: Rate) -> Effect:
    mean, error = _log_gain(pairs, rate)
    margin = error * _STUDENT_99[max(count for count in _STUDENT_99 if count <= len(pairs))]
    off, on = ([pair[arm][rate] for pair in pairs] for arm in (0, 1))
    gain, low, high = map(math.expm1, (mean, mean - margin, mean + margin))
    return Effect(spread(off), spread(on), gain, low, high, *map(statistics.geometric_mean, (off, on)))


def screen(pairs: Sequence[Pair], rule: Rule, rates: Sequence[Rate], guard_other: bool) -> Decision | None:
    """Lenient: `faster` only means worth confirming, on the best of `rates`. None asks for more pairs."""
    if len(pairs) not in rule.screen_looks:
        return None
    rate = max(rates, key=lambda rate: _log_gain(pairs, rate)[0])
    mean, error = _log_gain(pairs, rate, _LEAST_SCREEN_NOISE)
    if mean + 1.5 * error < rule.threshold:
        return _refusal(pairs, rule, rate)
    cost, cost_error = _log_gain(pairs, other_rate(rate), _LEAST_SCREEN_NOISE)
    if guard_other and cost + 3 * cost_error < -2 * MOST_COST:
        return Decision("trade-off", rate) if mean > rule.threshold + error else _refusal(pairs, rule, rate)
    if mean - 1.5 * error > rule.threshold:
        return Decision("faster", rate)
    if len(pairs) == rule.screen_looks[-1]:
        return Decision("faster", rate) if mean > rule.lead else _refusal(pairs, rule, rate)
    return None


def confirm(pairs: Sequence[Pair], rule: Rule, rate: Rate, guard_other: bool, is_last: bool) -> Decision | None:
    """On pairs that the screen has not seen. None asks for more, unless this look `is_last`."""
    if len(pairs) not in rule.confirm_looks:
        return None
    is_last = is_last or len(pairs) == max(rule.confirm_looks)
    mean, error = _log_gain(pairs, rate)
    if math.expm1(mean) > rule.threshold and mean > rule.confirm_looks[len(pairs)] * error:
        cost, cost_error = _log_gain(pairs, other_rate(rate))
        if not guard_other or cost - (0 if is_last else cost_error / 2) > -MOST_COST:
            return Decision("faster", rate)
        return Decision("trade-off", rate) if is_last or cost + 3 * cost_error < -MOST_COST else None
    is_hopeless = len(pairs) > min(rule.confirm_looks) and mean < rule.threshold / 2
    if is_hopeless or mean + 2.5 * error < rule.threshold or (is_last and mean <= rule.threshold):
        return _refusal(pairs, rule, rate)
    return Decision("inconclusive", rate) if is_last else None


def _refusal(pairs: Sequence[Pair], rule: Rule, rate: Rate) -> Decision:
    for either in (rate, other_rate(rate)):
        mean, error = _log_gain(pairs, either, _LEAST_SCREEN_NOISE)
        if mean + 3 * error < -rule.threshold:
            return Decision("slower", either)
    return Decision("no gain", rate)


def _log_gain(pairs: Sequence[Pair], rate: Rate, least_noise: float = 0.0) -> tuple[float, float]:
    """The mean and its standard error."""
    gains = [math.log(on[rate] / off[rate]) for off, on in pairs]
    return statistics.fmean(gains), max(statistics.stdev(gains), least_noise) / math.sqrt(len(gains))
