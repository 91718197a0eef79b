"""How an expert cache learns a short text: decode's rate the first time, and once the text has come again."""

import statistics
import sys
import time

from redkiln.app.config.file import parse_assignments
from redkiln.app.library.hub.obtain import obtain
from redkiln.engine import open_backend
from redkiln.engine.measure.timing import random_tokens

LENGTHS = (8, 16, 32, 64, 128)
REPEATS = 3


def decode_rate(backend, tokens):
    backend.reset()
    started = time.perf_counter()
    for token in tokens:
        next(backend.read([token]))
    return len(tokens) / (time.perf_counter() - started)


def main(spec, *assignments):
    *_, model = obtain(spec)
    with open_backend(model.path, {"context": 4096} | parse_assignments(assignments)) as backend:
        print(f"{backend.loaded.engine} on {backend.loaded.device}, expert_offload={backend.settings.expert_offload}")
        decode_rate(backend, random_tokens(backend, 256))  # fills the cache with another text's experts
        for length in LENGTHS:
            tokens = random_tokens(backend, length, seed=length)
            first, *again = (decode_rate(backend, tokens) for _ in range(REPEATS + 1))
            print(f"{length} tokens: {first:.0f} tok/s the first time, {statistics.median(again):.0f} when repeated")


if __name__ == "__main__":
    main(*sys.argv[1:])
