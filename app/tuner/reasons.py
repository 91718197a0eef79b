"""A decision about speed, in a sentence."""

from redkiln.app.profiles.trial import Speeds
from redkiln.app.stats.speed import MOST_COST, Decision, Rule, other_rate


def speed_reason(decision: Decision, speeds: Speeds, rule: Rule) -> str:
    rate, other = decision.rate, other_rate(decision.rate)
    own, others = speeds.of(rate), speeds.of(other)
    interval = f"between {own.low:+.1%} and {own.high:+.1%}, from {speeds.pairs} runs each way"
    sentences = {
        "faster": f"{rate.title()} is {own.gain:.1%} faster ({interval}).",
        "no gain": f"{rate.title()} moved by {own.gain:+.1%}, and a win needs a clear {rule.threshold:.0%}.",
        "slower": f"{rate.title()} is {-own.gain:.1%} slower.",
        "trade-off": f"{rate.title()} gains {own.gain:.1%}, but {other} loses {-others.gain:.1%}, "
        f"and {MOST_COST:.0%} is the most that a win may cost.",
        "inconclusive": f"The timings vary too much to tell: the change is {interval}.",
    }
    busy = f" Other programs were busy in {speeds.busy_pairs} of {speeds.pairs} runs each way."
    return sentences[decision.finding] + busy * bool(speeds.busy_pairs)
