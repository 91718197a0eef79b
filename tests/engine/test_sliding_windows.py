"""A sliding window's cache: what the plan counts, what llama.cpp allocates, and going back past it."""

import re
import threading
from pathlib import Path

import numpy as np
import pytest

from redkiln.engine import open_backend
from redkiln.engine.backends.llamacpp.library import log
from redkiln.engine.backends.llamacpp.tokenizer import Tokenizer
from redkiln.engine.common.units import GIB, MIB
from redkiln.engine.generation.reply import stream_reply
from redkiln.engine.gguf.header import Header, TensorInfo
from redkiln.engine.memory.needs import Footprint
from redkiln.engine.settings import Sampling, parse_settings
from redkiln.engine.text.prompt import Prompt
from redkiln.presets.preset import load_preset
from support.models import write_tiny
from support.parity import ON_CPU, divergences

TOKENS = np.random.default_rng(0).integers(500, size=900).tolist()
SETTINGS = {**ON_CPU, "context": 2048, "prefill_chunk": 64}


def plan_of(architecture, keys, tensors=None, context=32768):
    metadata = {"general.architecture": architecture} | {f"{architecture}.{key}": one for key, one in keys.items()}
    sizes = {f"blk.{layer}.attn_output.weight": MIB for layer in range(keys["block_count"])} | (tensors or {})
    header = Header(Path("x.gguf"), metadata, {name: TensorInfo((1, 1), "F16", 0, one) for name, one in sizes.items()})
    footprint = Footprint(header, "llamacpp", parse_settings({"prefill_chunk": 512}), load_preset("generic"))
    return footprint.plan(context, footprint.all_layers)


def gemma4(layers, **changes):
    slides = [(layer + 1) % 6 != 0 for layer in range(layers)]
    attention = {"sliding_window": 1024, "sliding_window_pattern": slides, "head_count": 16}
    attention |= {"head_count_kv": [8 if one else 1 for one in slides], "key_length": 512, "value_length": 512}
    attention |= {"key_length_swa": 256, "value_length_swa": 256} | changes
    return {"block_count": layers} | {f"attention.{key}": value for key, value in attention.items()}


def test_gemma4_is_planned_layer_by_layer():
    local, whole = 8 * 512 * 2 * (1024 + 512), 1 * 1024 * 2 * 32768
    assert plan_of("gemma4", gemma4(48)).cache == 40 * local + 8 * whole < GIB
    assert plan_of("gemma4", gemma4(48, shared_kv_layers=24)).cache == 20 * local + 4 * whole


def test_a_window_that_llamacpp_does_not_use_is_not_counted_on():
    keys = {"block_count": 4, "embedding_length": 256, "attention.head_count": 4}
    assert plan_of("phi3", keys | {"attention.sliding_window": 64}) == plan_of("phi3", keys)


def test_a_large_table_stays_on_disk_and_a_small_one_does_not():
    keys = {"block_count": 4, "embedding_length": 256, "attention.head_count": 4}
    without, small, large = (plan_of("qwen4exp", keys, {"per_layer_token_embd.weight": n * GIB}) for n in (0, 1, 27))
    assert large == without and small.host == without.host + GIB


@pytest.mark.parametrize("architecture", ["gemma3", "gpt-oss"])
def test_the_plan_is_what_llamacpp_allocates(tmp_path, architecture):
    with open_backend(write_tiny(tmp_path, architecture), SETTINGS | {"context": 8192}) as backend:
        allocated = [float(size) for size in re.findall(r"KV buffer size = +([\d.]+) MiB", log.text())]
    assert backend.loaded.memory_plan.cache / MIB == pytest.approx(sum(allocated), abs=0.02)
    assert min(allocated) < max(allocated) / 4


@pytest.mark.parametrize(("target", "kept"), [(899, 899), (880, 880), (500, 300), (300, 300), (299, 0)])
def test_a_rewind_past_the_window_goes_to_a_checkpoint_and_equals_a_cold_run(tmp_path, target, kept):
    with open_backend(write_tiny(tmp_path, "gemma3", "F32"), SETTINGS) as backend:
        cold = backend.prefill([*TOKENS[:target], 7])
        backend.reset()
        backend.prefill(TOKENS[:300]), backend.prefill(TOKENS[300:])
        assert backend.rewind(target) == kept
        assert divergences(cold, backend.prefill([*TOKENS[kept:target], 7])) < 1e-5


def test_a_regenerate_after_a_long_reply_reads_only_the_opening_again(tmp_path):
    path = write_tiny(tmp_path, "gemma3", "F32")
    with open_backend(path, SETTINGS) as backend:

        def reply():
            prompt, sampling = Prompt(TOKENS[:400], settled=396), Sampling(seed=1, max_tokens=300)
            *_, finished = stream_reply(backend, Tokenizer(path), prompt, sampling, threading.Event(), True)
            return finished.cached_tokens, backend.tokens[:420]

        (_, first), (cached, second) = reply(), reply()
    assert cached == 396 and first == second
