"""Hold a real sweep's rates against an outside stopwatch, and against llama.cpp's C API called directly.

A machine's speed drifts by more than the difference that is sought. So the C API does a run's work during that run,
and the two processes run in turns of a tenth of a second. That halves both rates, and leaves their ratio.
Exits with 1 if a median ratio is more than 5% from one.
"""

import ctypes
import os
import statistics
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import psutil

from redkiln.app.library.hub.obtain import STARTER, obtain
from redkiln.app.measure.arm import Arm
from redkiln.app.rates.sweep import Sweep, SweepRequest
from redkiln.app.rates.tiers import GENERATED_TOKENS, tier_tokens
from redkiln.engine.api.events import Fragment, PromptRead
from redkiln.engine.backends.llamacpp.library import llama
from redkiln.engine.backends.llamacpp.tokenizer import Tokenizer
from redkiln.engine.measure.timing import Prose

TURN_S = 0.1
TOLERANCE = 0.05


@cache
def direct_context(path, threads, chunk):
    """In a process of its own for each sweep, and kept from run to run, as the sweep's is."""
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    parameters = llama.llama_context_default_params()
    parameters.n_ctx, parameters.n_batch, parameters.n_ubatch = 4096 + GENERATED_TOKENS, chunk, chunk
    parameters.n_threads = parameters.n_threads_batch = threads
    return llama.llama_init_from_model(model, parameters), llama.llama_sampler_init_greedy()


def decode(context, tokens):
    array = (ctypes.c_int32 * len(tokens))(*tokens)
    assert not llama.llama_decode(context, llama.llama_batch_get_one(array, len(tokens)))


def direct_rates(path, threads, chunk, tokens, steps):
    context, greedy = direct_context(path, threads, chunk)
    llama.llama_memory_clear(llama.llama_get_memory(context), False)
    started = time.perf_counter()
    for start in range(0, len(tokens), chunk):
        decode(context, tokens[start : start + chunk])
    read = time.perf_counter()
    for _ in range(steps):
        decode(context, [llama.llama_sampler_sample(greedy, context, -1)])
    return len(tokens) / (read - started), steps / (time.perf_counter() - read)


@contextmanager
def taking_turns(*pids):
    """An idle process keeps its turns, so whichever ends last gains nothing."""
    processes, over = [psutil.Process(pid) for pid in pids], threading.Event()

    def alternate():
        for resting in cycle(processes):
            resting.suspend()
            is_over = over.wait(TURN_S)
            resting.resume()
            if is_over:
                return

    thread = threading.Thread(target=alternate)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def sweep(model):
    *_, swept = Sweep(model, {"engine": "llamacpp", "gpu": "none"}, SweepRequest(["1K", "4K", "32K"])).run()
    assert all(run.prompt_tokens == tier_tokens(run.tier) for run in swept.record.runs)
    return swept.record


def beside_a_stopwatch(model):
    """Return the record, and each run's rates by the times at which its events reached the app."""
    rates, follow = [], Arm._follow

    def stamped(events):
        started, tokens = time.perf_counter(), 0
        for event in events:
            if isinstance(event, PromptRead):
                read = time.perf_counter()
            tokens = event.generated_tokens if isinstance(event, Fragment) else tokens
            yield event
        if tokens == GENERATED_TOKENS:
            rates.append((event.prompt_tokens / (read - started), tokens / (time.perf_counter() - read)))

    with patch.object(Arm, "_follow", lambda arm, events, last: follow(arm, stamped(events), last)):
        return sweep(model), rates


def beside_the_c_api(model):
    """Return the record, and the C API's rates during each run."""
    rates, measure = [], Arm.measure

    def shared(arm, prompt_tokens, steps):
        if steps != GENERATED_TOKENS:
            return (yield from measure(arm, prompt_tokens, steps))
        settings, tokens = arm.session.loaded.settings, Prose(Tokenizer(Path(model.path))).tokens(prompt_tokens)
        setup = model.path, settings.threads, settings.prefill_chunk
        process.submit(direct_rates, *setup, tokens[: settings.prefill_chunk], 4).result()
        with taking_turns(arm.session.worker_pid, process.submit(os.getpid).result()):
            direct = process.submit(direct_rates, *setup, tokens, steps)
            finished = yield from measure(arm, prompt_tokens, steps)
            rates.append(direct.result())
        return finished

    with ProcessPoolExecutor(1, get_context("spawn")) as process, patch.object(Arm, "measure", shared):
        return sweep(model), rates


def main(rounds):
    *_, model = obtain(STARTER)
    ratios = defaultdict(list)
    for name, beside in [("stopwatch", beside_a_stopwatch), *[("C API", beside_the_c_api)] * rounds]:
        record, others = beside(model)
        print(f"Beside the {name}. Left out: {record.left_out}")
        for run, (prefill_tps, decode_tps) in zip(record.runs, others, strict=True):
            ours, theirs = f"{run.prefill_tps:.1f}, {run.decode_tps:.2f}", f"{prefill_tps:.1f}, {decode_tps:.2f}"
            print(f"  {run.tier}: {ours} tok/s against {theirs}", flush=True)
            ratios[name, "prefill", run.tier].append(run.prefill_tps / prefill_tps)
            ratios[name, "decode", run.tier].append(run.decode_tps / decode_tps)
    for (name, rate, tier), each in sorted(ratios.items()):
        print(f"{tier} {rate} over the {name}: {statistics.median(each):.3f} ({min(each):.3f} to {max(each):.3f})")
    return any(abs(statistics.median(each) - 1) > TOLERANCE for each in ratios.values())


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 1))
