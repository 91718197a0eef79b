"""From paired timings to a decision. Nothing here runs a model.

A decision is looked for only at fixed numbers of pairs, and strictly, because each look is a chance for noise to pass.
The gain is a trimmed mean: a burst of load that falls on one side of a pair makes an outlier, in either direction.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec

from redkiln.app.stats.student import critical_t

Rate = Literal["decode", "prefill"]
RATES: tuple[Rate, Rate] = ("decode", "prefill")
Finding = Literal["faster", "no gain", "slower", "trade-off", "inconclusive"]
Sample = dict[Rate, float]
Pair = tuple[Sample, Sample]
"""Off, then on."""

MOST_COST = 0.02
"""What a win may take from the other rate."""
_LEAST_SCREEN_NOISE = 0.02  # a few pairs can agree by chance
_TRIMMED_ONE_IN = 8
_WORTH_MORE_PAIRS = 0.06
"""While so large a gain could hide in the noise, a knob is not dismissed."""


@dataclass(frozen=True, eq=False)
class Rule:
    threshold: float
    lead: float
    """The gain that is worth confirming when the screen is still in doubt."""
    screen_looks: tuple[int, ...]
    usual_screen: int
    """The later looks are for noisy timings."""
    confirm_looks: tuple[int, ...]
    risk: float
    """At each of those, the chance that a knob which does nothing passes."""


LIVE = Rule(0.01, 0.008, (4, 8, 12, 16, 24), 12, (8, 16, 32, 48, 64), 0.001)
START_UP = Rule(0.03, 0.033, (2, 4, 6, 8, 12), 4, (4, 6, 8, 12, 16, 24), 0.005)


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
    """With `on_mean`, the geometric means of the pairs that count, whose ratio is the gain. Older trials have none."""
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
    kept = _trimmed(pairs, rate)
    margin = error * critical_t(0.005, len(kept) - 1)
    gain, low, high = (math.expm1(min(one, 20)) for one in (mean, mean - margin, mean + margin))
    off, on = ([pair[arm][rate] for pair in kept] for arm in (0, 1))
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
    if len(pairs) < rule.usual_screen:
        return None
    if mean > rule.lead:
        return Decision("faster", rate)
    is_in_doubt = mean + 1.5 * error > _WORTH_MORE_PAIRS and len(pairs) < rule.screen_looks[-1]
    return None if is_in_doubt else _refusal(pairs, rule, rate)


def confirm(pairs: Sequence[Pair], rule: Rule, rate: Rate, guard_other: bool, is_last: bool) -> Decision | None:
    """On pairs that the screen has not seen. None asks for more, unless this look `is_last`."""
    if len(pairs) not in rule.confirm_looks:
        return None
    is_last = is_last or len(pairs) == max(rule.confirm_looks)
    mean, error = _log_gain(pairs, rate)
    if math.expm1(mean) > rule.threshold and mean > critical_t(rule.risk, len(_trimmed(pairs, rate)) - 1) * error:
        cost, cost_error = _log_gain(pairs, other_rate(rate))
        if not guard_other or cost - (0 if is_last else cost_error / 2) > -MOST_COST:
            return Decision("faster", rate)
        return Decision("trade-off", rate) if is_last or cost + 3 * cost_error < -MOST_COST else None
    is_hopeless = len(pairs) > min(rule.confirm_looks) and mean < rule.threshold / 2
    is_small = (is_hopeless or (is_last and mean <= rule.threshold)) and mean + 1.5 * error < _WORTH_MORE_PAIRS
    if is_small or mean + 2.5 * error < rule.threshold:
        return _refusal(pairs, rule, rate)
    return Decision("inconclusive", rate) if is_last else None


def _refusal(pairs: Sequence[Pair], rule: Rule, rate: Rate) -> Decision:
    for either in (rate, other_rate(rate)):
        mean, error = _log_gain(pairs, either, _LEAST_SCREEN_NOISE)
        if mean + 3 * error < -rule.threshold:
            return Decision("slower", either)
    return Decision("no gain", rate)


def _trimmed(pairs: Sequence[Pair], rate: Rate) -> list[Pair]:
    """In the order of their gains, without as many at either end."""
    cut = len(pairs) // _TRIMMED_ONE_IN
    return sorted(pairs, key=lambda pair: pair[1][rate] / pair[0][rate])[cut : len(pairs) - cut]


def _log_gain(pairs: Sequence[Pair], rate: Rate, least_noise: float = 0.0) -> tuple[float, float]:
    """The trimmed mean, and Yuen's standard error of it, in which a trimmed pair counts as the nearest one kept."""
    gains = [math.log(on[rate] / off[rate]) for off, on in _trimmed(pairs, rate)]
    winsorised = gains + [gains[0], gains[-1]] * ((len(pairs) - len(gains)) // 2)
    centre = statistics.fmean(winsorised)
    error = math.sqrt(sum((gain - centre) ** 2 for gain in winsorised) / (len(gains) * (len(gains) - 1)))
    return statistics.fmean(gains), max(error, least_noise / math.sqrt(len(pairs)))
