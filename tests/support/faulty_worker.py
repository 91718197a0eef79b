"""A real worker that reports scripted rates, and that goes wrong in the way $FAULT names while `SWITCH` is on.

It is half as fast again with `SWITCH`, and twice as fast on two threads as on one.
"""

import os
import sys
import time
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from redkiln.engine.api.events import Finished, Loaded
from redkiln.engine.worker.client import Worker
from redkiln.engine.worker.messages import Measure
from redkiln.engine.worker.serving import serve

SWITCH = {"preset": "generic"}


def faulty_starter(fault=lambda: "none"):
    """`fault` is read at each start, so a test can change it between grades."""
    return lambda *_: Worker([sys.executable, "-P", __file__], os.environ | {"FAULT": fault()})


def _plant(fault):
    from redkiln.engine.generation.sequence import Sequence

    step, score, rewind, reset = Sequence.step, Sequence.score, Sequence.rewind, Sequence.reset

    def bend(sequence, logits, phase):
        applies = {phase, "everywhere"} | ({"long prompt"} if len(sequence.tokens) > 700 else set())
        applies |= {"second turn"} if getattr(sequence, "was_rewound", False) else set()
        if fault == "always" and sequence.settings.gpu is None:
            return logits * 3
        if sequence.settings.preset != SWITCH["preset"]:
            return logits
        _break_down(fault)
        return logits * np.nan if fault == "nan" else logits * 1.4 if fault in applies else logits

    def note_rewind(sequence, length):
        sequence.was_rewound = 0 < length < len(sequence.tokens)
        return rewind(sequence, length)

    def note_reset(sequence):
        sequence.was_rewound = False
        reset(sequence)

    Sequence.step = lambda sequence, token: bend(sequence, step(sequence, token), "decode")
    Sequence.score = lambda sequence, tokens: bend(sequence, score(sequence, tokens), "prefill")
    Sequence.rewind, Sequence.reset = note_rewind, note_reset


def _break_down(fault):
    if fault == "crash":
        os.abort()
    if fault == "hang":
        Path(os.environ["REDKILN_HOME"], "hanging.pid").write_text(str(os.getpid()))
        time.sleep(60)


def _with_scripted_rates(jobs, fault):
    runs = []

    def handle(job, send, cancel):
        if not isinstance(job, Measure):
            deaf = fault == "deaf"
            jobs(job, lambda e: send(_unswitched(e) if deaf and isinstance(e, Loaded) else e), cancel)
            return
        settings = jobs._held.scheduler.model.settings
        if is_on := settings.preset == SWITCH["preset"]:
            _break_down(fault)
        runs.extend([job] * (job.sampling.max_tokens == 256))
        stalls = (fault == "stalls once" and len(runs) == 2) or (fault == "stalls on" and len(runs) > 1)
        rate = 100 * min(settings.threads, 2) * (1.5 if is_on else 1) * (0.2 if stalls else 1)
        send(Finished("max_tokens", job.prompt_tokens, 0, job.sampling.max_tokens, 20 * rate, rate, 0.1))

    return handle


def _unswitched(loaded):
    return replace(loaded, settings=replace(loaded.settings, preset="cpu"))


if __name__ == "__main__":
    from redkiln.engine.worker.jobs import Jobs

    _plant(os.environ["FAULT"])
    serve(_with_scripted_rates(Jobs(), os.environ["FAULT"]))
