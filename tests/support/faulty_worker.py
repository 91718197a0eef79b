"""A real worker whose backend goes wrong in one way, named by the setting `preset=generic` and $FAULT."""

import os
import sys
import time

import numpy as np

from redkiln.engine.worker.client import Worker
from redkiln.engine.worker.serving import serve

SWITCH = {"preset": "generic"}


def faulty_starter(fault):
    """`fault` is read at each start, so a test can change it between grades."""
    return lambda *_: Worker([sys.executable, "-P", __file__], os.environ | {"FAULT": fault()})


def _plant(fault):
    from redkiln.engine.backend import Backend

    step, score, rewind = Backend.step, Backend.score, Backend.rewind

    def bend(backend, logits, phase):
        applies = {phase, "everywhere"} | ({"long prompt"} if len(backend.tokens) > 2300 else set())
        applies |= {"second turn"} if getattr(backend, "was_rewound", False) else set()
        if fault == "always" and backend.settings.gpu is None:
            return logits * 3
        if backend.settings.preset != SWITCH["preset"]:
            return logits
        if fault == "crash":
            os.abort()
        if fault == "hang":
            time.sleep(60)
        return logits * np.nan if fault == "nan" else logits * 1.4 if fault in applies else logits

    def note_rewind(backend, length):
        backend.was_rewound = 0 < length < len(backend.tokens)
        return rewind(backend, length)

    Backend.step = lambda backend, token: bend(backend, step(backend, token), "decode")
    Backend.score = lambda backend, tokens: bend(backend, score(backend, tokens), "prefill")
    Backend.rewind = note_rewind


if __name__ == "__main__":
    from redkiln.engine.worker.jobs import Jobs

    _plant(os.environ["FAULT"])
    serve(Jobs())
