"""Drafts change how far a step gets, and nothing else."""

import itertools
from collections import Counter

import numpy as np
import pytest

from redkiln.engine import open_backend
from redkiln.engine.backends.llamacpp.runner import HostSampler
from redkiln.engine.backends.triton.draft_layer import DraftLayer
from redkiln.engine.backends.triton.graphs import Verifier
from redkiln.engine.backends.triton.sampler import DeviceSampler
from redkiln.engine.generation import sequence, speculation
from redkiln.engine.generation.speculation import DraftCounts, Lookup, Pace, drafted_steps
from redkiln.engine.settings import Sampling
from support.models import write_tiny

ENGINES = ("llamacpp", "triton")
PROMPT = [int(token) for token in np.random.default_rng(1).integers(3, 500, 30)]
EXACT = {"context": 256, "gpu": "none", "threads": 1}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("hybrid"), "qwen35moe-mtp", "F32")


@pytest.fixture
def always_drafting(monkeypatch):
    """Whether a draft pays depends on the machine's load."""
    monkeypatch.setattr(Pace, "allows_draft", True)
    monkeypatch.setattr(Pace, "note_draft", lambda *_: None)


def drafting_with(monkeypatch, guess):
    class Scripted:
        def may_draft(self, tokens):
            return True

        def draft(self, tokens, following, count):
            return guess([*tokens, following], count)

    monkeypatch.setattr(sequence, "Lookup", Scripted)


def reply(backend, sampling):
    backend.reset()
    backend.prefill(PROMPT)
    return list(backend.generate(sampling))


def test_lookup_continues_the_longest_and_latest_match():
    lookup, tokens = Lookup(), [1, 2, 3, 4, 5, 6, 7, 8, 0, 4, 5, 9, 9, 1, 2, 3, 4]
    assert lookup.may_draft(tokens)
    assert lookup.draft(tokens, 5, 3) == [6, 7, 8]
    assert lookup.draft([*tokens, 0, 4], 5, 3) == [9, 9, 1]
    assert Lookup().draft([7, 1, 2, 1], 2, 5) == [1, 2, 1, 2, 1]
    assert not Lookup().may_draft([1, 2, 3]) and Lookup().draft([1, 2, 3], 4, 3) == []


class TimedText:
    """A model whose plain step takes 1, and whose step with a draft takes 1.4."""

    def __init__(self, text):
        self.text, self.tokens, self.now = text, [], 0.0

    def next_token(self):
        return self.text[len(self.tokens)]

    def append_next(self):
        self.now += 1
        return self.next_token()

    def verify(self, draft):
        self.now += 1.4
        pairs = zip(draft, self.text[len(self.tokens) + 1 :], strict=False)
        return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))

    def run(self):
        for step in drafted_steps(self, Lookup(), self.tokens, len(self.text), 3, DraftCounts(), lambda: self.now):
            self.tokens += step
        assert self.tokens == self.text
        return self.now / len(self.text)


def test_drafting_backs_off_where_it_does_not_pay_and_comes_back(monkeypatch):
    misleading = [token for fresh in range(10, 510) for token in (1, 2, 3, fresh)][:2000]
    noise = np.random.default_rng(0).integers(12, size=2000).tolist()
    assert TimedText(noise).run() < 1.02
    assert TimedText(list(range(1000))).run() == 1
    assert TimedText(noise + misleading[:40] * 50).run() < 0.75
    monkeypatch.setattr(speculation, "_TOLERATED_STEPS", np.inf)
    assert TimedText(noise).run() > 1.15


@pytest.mark.parametrize("engine", ENGINES)
def test_greedy_and_seeded_text_is_the_plain_runs(engine, hybrid, monkeypatch, always_drafting):
    with open_backend(hybrid, {"engine": engine, **EXACT}) as backend:
        samplings = [Sampling(temperature=0, max_tokens=24, repetition_penalty=1.3), Sampling(seed=3, max_tokens=24)]
        plain = [PROMPT + [token for (token,) in reply(backend, sampling)] for sampling in samplings]
        after = backend.step(5)
    with open_backend(hybrid, {"engine": engine, "speculation": "lookup", **EXACT}) as backend:
        for sampling, text in zip(samplings, plain, strict=True):
            right = itertools.cycle(range(4))
            drafting_with(monkeypatch, lambda known, count: (text[len(known) :][: next(right)] + [0] * count)[:count])  # noqa: B023
            steps = reply(backend, sampling)
            assert backend.tokens == text
            assert {len(step) for step in steps} == {1, 2, 3, 4}
            assert backend.drafts.accepted == 24 - len(steps)
        assert np.abs(backend.step(5) - after).max() < 0.02


@pytest.mark.parametrize("engine", ENGINES)
def test_a_rollback_restores_the_cache_and_the_recurrent_state(engine, hybrid, monkeypatch):
    def logits(**settings):
        with open_backend(hybrid, {"engine": engine, **EXACT, **settings}) as backend:
            backend.prefill(PROMPT[:9])
            return np.stack(list(backend.replay(PROMPT[9:])))

    plain = logits()
    assert np.abs(logits(speculation="lookup") - plain).max() < 0.02
    if engine == "triton":
        keep = Verifier.keep
        monkeypatch.setattr(Verifier, "keep", lambda self, start, count: keep(self, start, min(count + 1, 4)))
        assert np.abs(logits(speculation="lookup") - plain).max() > 0.2


@pytest.mark.parametrize(("engine", "decoding"), [("llamacpp", HostSampler), ("triton", DeviceSampler)])
def test_sampling_is_unbiased(engine, decoding, tmp_path, monkeypatch, always_drafting):
    """The likeliest token is always drafted. Chi-squared, on the second token given the first."""
    path = write_tiny(tmp_path, "llama", "F32", layers=1, hidden=64, feed_forward=64, heads=1, kv_heads=1)
    with open_backend(path, {"engine": engine, "speculation": "lookup", "draft_tokens": 1, **EXACT}) as backend:
        shares = {}
        for first in np.argsort(-backend.prefill(PROMPT[:2]))[:3].tolist():
            backend.rewind(2)
            best = np.argsort(-(logits := backend.step(first)))[:3]
            shares[first] = dict(zip(best.tolist(), np.exp(logits[best]) / np.exp(logits[best]).sum(), strict=True))
        drafting_with(monkeypatch, lambda known, _: [next(iter(shares[known[-1]]))])

        def chi_squared(runs):
            pairs = Counter()
            for seed in range(runs):
                backend.rewind(1)
                backend.step(PROMPT[1])
                list(backend.generate(Sampling(temperature=1, top_k=3, top_p=1, min_p=0, seed=seed, max_tokens=2)))
                pairs[tuple(backend.tokens[2:])] += 1
            firsts = Counter(first for first, _ in pairs.elements())
            expected = {(one, two): firsts[one] * share for one in shares for two, share in shares[one].items()}
            return sum((pairs[pair] - count) ** 2 / count for pair, count in expected.items())

        limit = 22.5  # 6 degrees of freedom, one run in a thousand
        assert chi_squared(300) < limit
        verify = decoding.verify
        monkeypatch.setattr(decoding, "verify", lambda self, draft: verify(self, draft) | 1)
        assert chi_squared(40) > limit


def draft_logits(backend, token):
    if backend.loaded.engine == "llamacpp":
        return backend.model.runner.drafter.draft_logits(len(backend.tokens), token, 3)
    backend.model.runner.stage(len(backend.tokens), [token])
    backend.model.runner.stepper.drafter.step()
    return backend.model.runner.stepper.drafter.logits[:, 0].cpu().numpy().copy()


def drafts_along_a_chat(path, engine):
    """After a prompt in two chunks, after drafts that fail at each place, and after a rewind."""
    with open_backend(path, {"engine": engine, "speculation": "mtp", "prefill_chunk": 16, **EXACT}) as backend:
        backend.prefill(PROMPT[:20])
        rows = [draft_logits(backend, 7)]
        for count in (4, 2, 1):
            list(backend.replay(PROMPT[20 : 20 + count]))
            rows.append(draft_logits(backend, 7))
        backend.step(9)
        rows.append(draft_logits(backend, 7))
        assert backend.rewind(22) == 20
        backend.prefill([11, 12])
        return np.stack([*rows, draft_logits(backend, 7)])


def test_the_draft_layer_matches_llamacpps(hybrid, monkeypatch):
    theirs = drafts_along_a_chat(hybrid, "llamacpp")
    assert np.abs(drafts_along_a_chat(hybrid, "triton") - theirs).max() < 0.05
    monkeypatch.setattr(DraftLayer, "_shifted", lambda self, hidden, length: self.state.copy_(hidden[-1]) * 0 + hidden)
    assert np.abs(drafts_along_a_chat(hybrid, "triton") - theirs).max() > 0.5


@pytest.mark.parametrize("engine", ENGINES)
def test_mtp_writes_the_plain_text_and_says_when_a_file_lacks_it(engine, hybrid, tiny_model, always_drafting):
    texts = []
    for way in ("off", "mtp"):
        with open_backend(hybrid, {"engine": engine, "speculation": way, **EXACT}) as backend:
            reply(backend, Sampling(temperature=0, max_tokens=10))
            texts.append(backend.tokens)
            assert bool(backend.drafts.drafted) == (way == "mtp")
    assert texts[0] == texts[1]
    with open_backend(tiny_model, {"engine": engine, "speculation": "mtp", **EXACT}) as backend:
        assert backend.settings.speculation == "off" and "no draft layer" in backend.loaded.notes[0]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_draft_never_passes_the_end_of_the_context(engine, tiny_model, monkeypatch, always_drafting):
    drafting_with(monkeypatch, lambda known, count: known[-count:])
    with open_backend(tiny_model, {"engine": engine, "speculation": "lookup", **EXACT, "context": 48}) as backend:
        reply(backend, Sampling(temperature=0))
        assert len(backend.tokens) == 48


def test_a_warm_up_leaves_the_chat_as_it_was(hybrid):
    """Only a GPU needs one, so this is all that runs it elsewhere."""
    settings = {"engine": "triton", "speculation": "mtp", "expert_cache": "16MiB", "prefill_chunk": 16}
    with open_backend(hybrid, settings | EXACT) as backend:
        backend.prefill(PROMPT)
        before = draft_logits(backend, 7), backend.step(7)
        backend.rewind(len(PROMPT))
        backend.model.runner.warm_up(len(PROMPT), captures=False, report=print)
        assert np.array_equal(draft_logits(backend, 7), before[0]) and np.array_equal(backend.step(7), before[1])
