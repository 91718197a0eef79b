"""One contract, on both engines."""

import threading
from collections import Counter

import numpy as np
import pytest

from redkiln.engine import open_backend
from redkiln.engine.backends.llamacpp.tokenizer import Tokenizer
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.generation.reply import stream_reply
from redkiln.engine.settings import Sampling
from redkiln.engine.text.prompt import Prompt
from support.models import rewrite, split, write_tiny
from support.parity import divergences

pytestmark = pytest.mark.slow

TOKENS = list(range(300, 340))


@pytest.fixture(params=["llamacpp", "triton"])
def backend(request, tiny_model):
    with open_backend(tiny_model, {"engine": request.param, "context": 64, "prefill_chunk": 16}) as opened:
        yield opened


def generated(backend, **sampling):
    backend.reset()
    backend.prefill(TOKENS)
    return [token for step in backend.generate(Sampling(**{"max_tokens": 12, **sampling})) for token in step]


def test_prefill_step_and_score_agree(backend):
    rows = backend.score(TOKENS)
    assert (rows.shape, rows.dtype) == ((40, 500), np.float32)
    assert backend.rewind(30) == 30
    stepped = [backend.step(token) for token in TOKENS[30:]]
    backend.reset()
    assert divergences(rows[[*range(30, 40), 20]], np.stack([*stepped, backend.prefill(TOKENS[:21])])).max() < 5e-3
    assert divergences(rows[:-1], rows[1:]).min() > 0.05


def test_reading_reports_each_chunk_and_can_stop_between_them(backend):
    reading = backend.read(TOKENS)
    assert [next(reading), next(reading)] == [16, 32]
    assert backend.tokens == TOKENS[:32] and backend.rewind(99) == 32


def test_greedy_generation_is_the_argmax_and_stays_in_the_cache(backend):
    tokens = generated(backend, temperature=0)
    assert backend.tokens == TOKENS + tokens
    after_generate = backend.step(7)
    backend.reset()
    logits = [backend.prefill(TOKENS)] + [backend.step(token) for token in tokens]
    assert [int(row.argmax()) for row in logits[:-1]] == tokens
    np.testing.assert_allclose(backend.step(7), after_generate, atol=1e-5)


def test_a_seed_repeats_and_penalties_bite(backend):
    assert generated(backend, seed=1) == generated(backend, seed=1) != generated(backend, seed=2)
    assert set(generated(backend, temperature=0, presence_penalty=-50)) <= set(TOKENS)
    avoided = generated(backend, temperature=0, repetition_penalty=100)
    assert len(set(avoided + TOKENS)) == 12 + 40


def test_draws_follow_the_filtered_distribution(backend):
    logits = backend.prefill(TOKENS[:2])
    best = np.argsort(-logits)[:3]
    shares = np.exp(logits[best] / 0.2) / np.exp(logits[best] / 0.2).sum()
    counts = Counter()
    for seed in range(120):
        backend.reset(), backend.prefill(TOKENS[:2])
        counts.update(next(backend.generate(Sampling(temperature=0.2, top_k=3, top_p=1, min_p=0, seed=seed))))
    assert set(counts) <= set(best)
    assert np.abs([counts[token] / 120 for token in best] - shares).max() < 0.14


def test_bad_calls_raise_and_change_nothing(backend):
    backend.prefill(TOKENS)
    with pytest.raises(RedkilnError, match="80 tokens"):
        backend.prefill(TOKENS)
    for bad in ([], [500], [-1]):
        with pytest.raises(ValueError, match="token"):
            backend.prefill(bad)
    assert backend.tokens == TOKENS
    backend.rewind(3)
    with pytest.raises(ValueError, match="rewind"):
        next(backend.generate(Sampling()))


def test_a_reply_reuses_the_shared_prefix_and_ends_at_the_context(backend, tiny_model):
    def reply(tokens):
        events = list(
            stream_reply(
                backend, Tokenizer(tiny_model), Prompt(tokens), Sampling(temperature=0), threading.Event(), True
            )
        )
        return events[-1], list(backend.tokens)

    cold, cold_tokens = reply(TOKENS)
    assert (cold.cached_tokens, cold.generated_tokens, cold.stop_reason) == (0, 24, "context_full")
    assert reply([*cold_tokens[:50], 1, 2])[0].cached_tokens == 50
    assert reply(TOKENS)[0].cached_tokens == 39


@pytest.mark.parametrize("architecture", ["qwen3moe", "qwen35moe"])
def test_llamacpp_runs_the_other_synthetic_shapes_and_rewinds_them_truly(tmp_path, architecture):
    with open_backend(write_tiny(tmp_path, architecture, "Q4_K_M"), {"engine": "llamacpp"}) as backend:
        whole = backend.prefill(TOKENS)
        kept = backend.rewind(25)
        assert kept == (0 if architecture == "qwen35moe" else 25)
        assert divergences(whole, backend.prefill(TOKENS[kept:])) < 5e-3
        assert 0.7 < whole.std() < 1.4


@pytest.mark.parametrize("engine", ["llamacpp", "triton"])
@pytest.mark.parametrize("speculation", ["off", "lookup"])
def test_suppressed_tokens_are_never_drawn(tmp_path, engine, speculation):
    path = write_tiny(tmp_path, "llama", vocabulary=1000)
    path = rewrite(path, {"tokenizer.ggml.suppress_tokens": [*range(990), 5000]})
    with open_backend(path, {"engine": engine, "context": 128, "speculation": speculation}) as backend:
        drawn = generated(backend, temperature=0, max_tokens=40) + generated(backend, temperature=5, top_k=0, min_p=0)
    assert len(drawn) == 52 and min(drawn) >= 990


@pytest.mark.parametrize("size", [500, 2048, 49_152, 151_936])
@pytest.mark.parametrize("wanted", [1, 40, 104, 5000])
def test_the_shortlist_holds_the_best_tokens(size, wanted):
    from redkiln.engine.backends.llamacpp.sampler import shortlist

    logits = np.random.default_rng(size).normal(size=size).astype(np.float32)
    logits[5::1024] += 3  # many of the best in one column
    logits[-1], logits[7] = 6, -np.inf
    listed = shortlist(logits, wanted).tolist()
    assert listed == sorted(set(listed)) and set(np.argsort(-logits)[: min(wanted, size - 1)]) <= set(listed)
    assert 7 not in listed and (wanted > 1000 or len(listed) < wanted + 200)
    assert shortlist(logits, wanted, [7]).tolist() == sorted([7, *listed])


@pytest.mark.parametrize("temperature", [0, 1])
def test_one_logit_that_is_no_number_is_never_passed_over(temperature):
    from redkiln.engine.backends.llamacpp.sampler import SamplerChain

    chain, logits = SamplerChain(Sampling(temperature=temperature), 3000, [], [5]), np.zeros(3000, np.float32)
    logits[5], logits[9] = 99, 50
    assert chain.draw(logits) == 9
    logits[2999] = np.nan
    with pytest.raises(RedkilnError, match="not a number"):
        chain.draw(logits)
    chain.close()


@pytest.mark.parametrize("engine", ["llamacpp", "triton"])
def test_logits_that_are_no_numbers_end_the_reply_with_an_error(engine, tmp_path):
    broken = rewrite(write_tiny(tmp_path, "llama", "F16"), tensors={"output_norm.weight": np.full(256, np.nan)})
    with open_backend(broken, {"engine": engine}) as backend, pytest.raises(RedkilnError, match="not a number"):
        generated(backend)


@pytest.mark.parametrize("engine", ["llamacpp", "triton"])
def test_a_split_file_gives_the_logits_of_the_whole(engine, tmp_path):
    whole = write_tiny(tmp_path, "qwen3moe", "Q4_K")
    results = []
    for path in (whole, split(whole, tensors_each=7)):
        with open_backend(path, {"engine": engine, "context": 64, "expert_cache": "1MiB"}) as backend:
            results.append([backend.prefill([5, 6, 7]), backend.step(8)])
    assert path.name.endswith("-00001-of-00004.gguf") and np.array_equal(*results)
