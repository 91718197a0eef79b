"""The chat loop's own time for a token on llama.cpp, with Qwen3's vocabulary: `python tests/benchmark_host_time.py`.

A GPU waits from its logits to the next llama_decode. What follows llama_decode runs while the GPU works. Here a tiny
model runs on the CPU in between, so the caches are cold.
"""

import os
import statistics
import tempfile
import threading
import time
from itertools import pairwise
from pathlib import Path

from redkiln.engine.api.events import ignore_progress
from redkiln.engine.backends.llamacpp.library import llama
from redkiln.engine.backends.llamacpp.tokenizer import Tokenizer
from redkiln.engine.backends.opening import open_model
from redkiln.engine.generation.reply import stream_reply
from redkiln.engine.generation.sequence import Sequence
from redkiln.engine.settings import Sampling
from redkiln.engine.text.prompt import Prompt
from redkiln.engine.worker.messages import encode
from support.models import write_tiny

CASES = {"greedy": {"temperature": 0}, "sampled": {}, "sampled, with a penalty": {"repetition_penalty": 1.1}}
TOKENS = 300


def note_calls(name, calls):
    call = getattr(llama, name)

    def noted(*arguments):
        begun, result = time.perf_counter(), call(*arguments)
        calls.append((name, begun, time.perf_counter()))
        return result

    setattr(llama, name, noted)


def main(folder):
    path, calls = write_tiny(folder, "qwen3", vocabulary=151_936), []
    model, tokenizer = open_model(path, {"gpu": "none", "threads": 1}, ignore_progress), Tokenizer(path)
    for name in ("llama_decode", "llama_get_logits_ith"):
        note_calls(name, calls)
    for title, changes in CASES.items():
        calls.clear()
        sequence, sampling = Sequence(model, looks_up=False), Sampling(max_tokens=TOKENS, seed=1, **changes)
        with Path(os.devnull).open("wb", buffering=0) as pipe:
            for event in stream_reply(sequence, tokenizer, Prompt([300] * 16), sampling, threading.Event(), True):
                pipe.write(encode(1, event))
        waited, overlapped = (
            statistics.median(then[1] - first[2] for first, then in pairwise(calls) if first[0] == name) * 1e6
            for name in ("llama_get_logits_ith", "llama_decode")
        )
        print(f"{title}: a GPU would wait {waited:.0f} µs, and {overlapped:.0f} µs more overlap its step")
    model.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
