"""What a draft layer would gain if 70% of its guesses were right. Random weights guess nothing, so that is FORCED.

Arguments: [MODEL ...] [KEY=VALUE ...]. Every draft is really made, checked and taken back, and sized as in a chat. Only
the comparison with the sampled token is rigged: each drafted token is kept with that chance, if those before it were.
"""

import random
import statistics
import sys
import time

import pytest

from redkiln.app.config.file import parse_assignments
from redkiln.app.library.hub.obtain import obtain
from redkiln.engine import open_backend
from redkiln.engine.measure.timing import random_tokens
from redkiln.engine.settings import Sampling

ACCEPTANCE, ROUNDS, TOKENS = 0.7, 5, 256
MODELS = ("synthetic:qwen35-27b-mtp", "synthetic:qwen35-35b-a3b-mtp")


class Rigged(int):
    """A token that equals every other, or none."""

    __hash__ = int.__hash__

    def __init__(self, _token):
        self.is_kept = random.random() < ACCEPTANCE

    def __eq__(self, _other):
        return self.is_kept

    def __ne__(self, _other):
        return not self.is_kept


def measure(path, settings):
    """The median rate, and the tokens a step."""
    with open_backend(path, settings) as backend, pytest.MonkeyPatch.context() as patch:
        assert backend.settings.speculation == settings["speculation"], backend.loaded.notes
        if drafter := backend.model.runner.drafter:
            patch.setattr(drafter, "draft", lambda *asked, real=drafter.draft: list(map(Rigged, real(*asked))))
        rates, steps = [], []
        for seed in range(ROUNDS + 1):
            backend.reset()
            backend.prefill(random_tokens(backend, 16, seed))
            started = time.perf_counter()
            steps.append(len(list(backend.generate(Sampling(max_tokens=TOKENS)))))
            rates.append(TOKENS / (time.perf_counter() - started))
        return statistics.median(rates[1:]), TOKENS / statistics.mean(steps[1:]), backend.loaded


def main(*arguments):
    random.seed(0)
    settings = {"context": 1024} | parse_assignments([one for one in arguments if "=" in one])
    for spec in [one for one in arguments if "=" not in one] or MODELS:
        *_, model = obtain(spec)
        (off, *_), (on, each, loaded) = (measure(model.path, settings | {"speculation": way}) for way in ("off", "mtp"))
        print(
            f"{spec} on {loaded.engine}, {loaded.device}, with {ACCEPTANCE:.0%} acceptance FORCED: "
            f"{on:.1f} tok/s against {off:.1f}, {on / off:.2f}x, at {each:.2f} tokens a step"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
