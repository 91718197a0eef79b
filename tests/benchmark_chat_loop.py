"""What sampling, text and the pipe add to llama.cpp's decode: `python tests/benchmark_chat_loop.py MODEL [KEY=VALUE]`.

The chat loop and the bare API (given tokens, no sampling) take turns on one loaded model, so that drift cancels.
"""

import statistics
import sys

from redkiln.app.session.session import Session
from redkiln.engine.settings import Sampling
from redkiln.engine.worker.messages import Measure

PAIRS, PROMPT_TOKENS, STEPS = 9, 16, 128


def main(model, *pairs):
    settings = {"engine": "llamacpp", "context": 1024, "profile": False} | dict(pair.split("=", 1) for pair in pairs)
    with Session(model, settings) as session:
        list(session.load())

        def run(bare, variant):
            sampling = Sampling(max_tokens=STEPS, seed=variant)
            return list(session.run(Measure(PROMPT_TOKENS, sampling, bare, variant=variant)))[-1]

        first = run(False, 0)
        print(f"{model} {' '.join(pairs)} on {session.loaded.device}: the first reply began after {first.ttft_s:.3f} s")
        rates = [{bare: run(bare, n).decode_tps for bare in (n % 2 == 0, n % 2 == 1)} for n in range(1, PAIRS + 1)]
    chat, bare = (statistics.median(pair[kind] for pair in rates) for kind in (False, True))
    ratios = sorted(pair[False] / pair[True] for pair in rates)
    spread = f"{ratios[0]:.3f} to {ratios[-1]:.3f}"
    print(f"chat loop {chat:.1f} tok/s, bare API {bare:.1f}: {statistics.median(ratios):.3f}x ({spread})")


if __name__ == "__main__":
    main(*sys.argv[1:])
