"""A decision about speed, in a sentence."""

from redkiln.app.profiles.trial import Speeds
from redkiln.app.stats.speed import MOST_COST, Decision, Rule, other_rate


def speed_reason(decision: Decision, speeds: Speeds, rule: Rule) -> str:
    rate, other = decision.rate, other_rate(decision.rate)
    own, others = speeds.of(rate), speeds.of(other)
    interval = f"{own.low:+.1%} to {own.high:+.1%} over {speeds.pairs} pairs"
    sentences = {
        "faster": f"{rate.title()} is {own.gain:.1%} faster ({interval}).",
        "no gain": f"{rate.title()} moved by {own.gain:+.1%}, which shows no gain over {rule.threshold:.0%}.",
        "slower": f"{rate.title()} is {-own.gain:.1%} slower.",
        "trade-off": f"{rate.title()} gains {own.gain:.1%}, but {other} loses {-others.gain:.1%}, "
        f"and {MOST_COST:.0%} is the most that a win may cost.",
        "inconclusive": f"The timings are too noisy to tell: {interval}. --thorough may add pairs.",
    }
    return sentences[decision.finding]
