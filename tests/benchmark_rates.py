"""Hold a real sweep's rates against an outside stopwatch, and against llama.cpp's C API called directly.

A machine's speed drifts by more than the difference that is sought. So the C API reads its prompt just before a cell,
and decodes just after it.
"""

import ctypes
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import cache
from multiprocessing import get_context
from pathlib import Path

from redkiln.app.library.obtain import STARTER, obtain
from redkiln.app.rates.sweep import Sweep, SweepPlan, SweepRequest, Swept
from redkiln.app.rates.tiers import CLEAN_CELLS, GENERATED_TOKENS, tier_tokens
from redkiln.app.tuner.arm import Arm
from redkiln.engine.events import Fragment, PromptRead
from redkiln.engine.llamacpp.library import llama
from redkiln.engine.text.tokenizer import Tokenizer
from redkiln.engine.timing import Prose


@cache
def direct_context(path, threads, chunk):
    """In a process of its own for each round, and kept from cell to cell, as the sweep's is."""
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    parameters = llama.llama_context_default_params()
    parameters.n_ctx, parameters.n_batch, parameters.n_ubatch = 4096 + GENERATED_TOKENS, chunk, chunk
    parameters.n_threads = parameters.n_threads_batch = threads
    return llama.llama_init_from_model(model, parameters), llama.llama_sampler_init_greedy()


def decode(context, tokens):
    array = (ctypes.c_int32 * len(tokens))(*tokens)
    assert not llama.llama_decode(context, llama.llama_batch_get_one(array, len(tokens)))


def direct_prefill_tps(path, threads, chunk, prompt_tokens):
    tokens, (context, _) = Prose(Tokenizer(Path(path))).tokens(prompt_tokens), direct_context(path, threads, chunk)
    llama.llama_memory_clear(llama.llama_get_memory(context), False)
    decode(context, tokens[:chunk])
    llama.llama_memory_clear(llama.llama_get_memory(context), False)
    started = time.perf_counter()
    for start in range(0, prompt_tokens, chunk):
        decode(context, tokens[start : start + chunk])
    return prompt_tokens / (time.perf_counter() - started)


def direct_decode_tps(path, threads, chunk):
    """After the prompt that `direct_prefill_tps` left."""
    (context, greedy), started = direct_context(path, threads, chunk), time.perf_counter()
    for _ in range(GENERATED_TOKENS):
        decode(context, [llama.llama_sampler_sample(greedy, context, -1)])
    return GENERATED_TOKENS / (time.perf_counter() - started)


def stopwatch_on_cells():
    """Return the times at which the latest cell's events reached the app."""
    marks, follow = {}, Arm._follow

    def stamped(events):
        marks.update(start=time.perf_counter(), tokens=0)
        for event in events:
            marks["read" if isinstance(event, PromptRead) else "end"] = time.perf_counter()
            marks["tokens"] = event.generated_tokens if isinstance(event, Fragment) else marks["tokens"]
            yield event

    Arm._follow = lambda arm, events, last: follow(arm, stamped(events), last)
    return marks


def paired_cells(model, marks):
    """One sweep. Yield each cell, and the others' prefill and decode rates around it."""
    events = Sweep(model, {"engine": "llamacpp", "gpu": "none"}, SweepRequest(["1K", "4K", "32K"])).run()
    plan = next(event for event in events if isinstance(event, SweepPlan))
    record, setup = plan.setup, (model.path, plan.setup.settings["threads"], plan.setup.settings["prefill_chunk"])
    print("left out:", record.left_out)
    with ProcessPoolExecutor(1, get_context("spawn")) as process, closing(events):
        for tier in plan.tiers:
            while len(record.clean_cells(tier)) < CLEAN_CELLS:
                prefill_tps = process.submit(direct_prefill_tps, *setup, tier_tokens(tier)).result()
                record = next(event for event in events if isinstance(event, Swept)).record
                decode_tps, cell = process.submit(direct_decode_tps, *setup).result(), record.cells[-1]
                assert cell.prompt_tokens == tier_tokens(tier)
                read_s, write_s = marks["read"] - marks["start"], marks["end"] - marks["read"]
                outside = cell.prompt_tokens / read_s, marks["tokens"] / write_s
                yield cell, {"stopwatch": outside, "C API": (prefill_tps, decode_tps)}


def main(rounds):
    *_, model = obtain(STARTER)
    marks, pairs = stopwatch_on_cells(), defaultdict(list)
    for _ in range(rounds):
        for cell, others in paired_cells(model, marks):
            for name, (prefill_tps, decode_tps) in others.items():
                pairs[cell.tier, "prefill", name].append((cell.prefill_tps, prefill_tps))
                pairs[cell.tier, "decode", name].append((cell.decode_tps, decode_tps))
    for (tier, rate, name), each in sorted(pairs.items()):
        figure, ratios = statistics.median(ours for ours, _ in each), [ours / other for ours, other in each]
        ratio = f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
        print(f"{tier} {rate} {figure:.1f} tok/s, over the {name}: {ratio}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1)
