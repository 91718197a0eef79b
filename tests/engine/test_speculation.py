"""Drafts change how far a step gets, and nothing else."""

import itertools
from collections import Counter

import numpy as np
import pytest

from redkiln.engine import open_backend
from redkiln.engine.backends.llamacpp.runner import HostSampler
from redkiln.engine.backends.triton.draft_layer import DraftLayer
from redkiln.engine.backends.triton.graphs import Verifier
from redkiln.engine.backends.triton.runner import Graphs
from redkiln.engine.backends.triton.sampler import DeviceSampler
from redkiln.engine.generation import sequence
from redkiln.engine.generation.pace import Pace
from redkiln.engine.generation.speculation import DraftCounts, Lookup, drafted_steps
from redkiln.engine.settings import Sampling
from support.drafts import draft_at_every_step, draft_logits
from support.models import write_tiny

pytestmark = pytest.mark.slow

ENGINES = ("llamacpp", "triton")
PROMPT = [int(token) for token in np.random.default_rng(1).integers(3, 500, 30)]
EXACT = {"context": 256, "gpu": "none", "threads": 1}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("hybrid"), "qwen35moe-mtp", "F32")


@pytest.fixture
def always_drafting(monkeypatch):
    draft_at_every_step(monkeypatch)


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
    """A model whose plain step takes 1, and `each` more for a drafted token. As a drafter it is right by `chances`."""

    def __init__(self, text, each=0.13, chances=None):
        self.text, self.each, self.chances, self.tokens, self.now = text, each, chances, [], 0.0
        self.lengths, self.rng = Counter(), np.random.default_rng(0)

    def next_token(self):
        return self.text[len(self.tokens)]

    def append_next(self):
        self.now += 1
        return self.next_token()

    def verify(self, draft):
        self.now += 1 + self.each * len(draft)
        self.lengths[len(draft)] += 1
        pairs = zip(draft, self.text[len(self.tokens) + 1 :], strict=False)
        return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))

    def may_draft(self, tokens):
        return True

    def draft(self, tokens, following, count):
        right = self.text[len(tokens) + 1 :][:count]
        return [token if self.rng.random() < self.chances[len(tokens)] else -1 for token in right]

    def run(self, lengths=(1, 2, 3)):
        """The time that a token took."""
        drafter, pace = self if self.chances else Lookup(), Pace(lengths, is_lookup=not self.chances)
        for step in drafted_steps(self, drafter, pace, self.tokens, len(self.text), DraftCounts(), lambda: self.now):
            self.tokens += step
        assert self.tokens == self.text
        return self.now / len(self.text)


@pytest.mark.parametrize("lengths", [(1, 2, 3), (1, 3), (3,)])
@pytest.mark.parametrize("each", [0.1, 0.35])
def test_drafts_that_never_match_cost_under_two_percent_and_come_back(each, lengths):
    noise, copied = np.random.default_rng(0).integers(12, size=1000).tolist(), list(range(20, 60)) * 25
    assert TimedText(noise, each).run(lengths) < 1.02
    assert TimedText(list(range(1000)), each).run(lengths) == 1
    assert TimedText(noise, each, [0] * 1000).run(lengths) < 1.02
    at_best = (1 + (1 + 3 * each) / 4) / 2
    assert TimedText(noise + copied, each).run(lengths) < at_best + 0.03
    assert TimedText(noise + copied, each, [0] * 1000 + [1] * 1000).run(lengths) < at_best + 0.08


@pytest.mark.parametrize(("chance", "each", "best"), [(0.9, 0.1, 3), (0.55, 0.35, 1), (0.95, 1.5, 0)])
def test_a_draft_is_as_long_as_pays(chance, each, best):
    timed = TimedText(list(range(2000)), each, [chance] * 2000)
    assert timed.run() < 1.05 * (1 + each * best) / sum(chance**kept for kept in range(best + 1))
    assert timed.lengths.most_common(1)[0][0] == best if best else timed.lengths.total() < 40


def test_a_length_that_was_timed_under_load_is_tried_again():
    class Disturbed(TimedText):
        def verify(self, draft):
            self.now += 5 * (len(draft) > 1 and len(self.tokens) < 50)
            return super().verify(draft)

    timed = Disturbed(list(range(2000)), 0.1, [0.9] * 2000)
    timed.run()
    assert timed.lengths[1] > 100 and timed.lengths[3] > 400


def test_a_seeded_replys_drafts_do_not_depend_on_the_clock(tiny_model, monkeypatch):
    monkeypatch.setattr(Pace, "note_plain", lambda pace, _, noted=Pace.note_plain: noted(pace, next(seconds)))
    with open_backend(tiny_model, EXACT) as backend:
        seconds, sampling = itertools.repeat(1), Sampling(seed=1, max_tokens=40)
        text, replies = [*PROMPT, *itertools.chain(*reply(backend, sampling))], []
        drafting_with(monkeypatch, lambda known, count: text[len(known) :][:count])
        for plain_s in (1e-9, 1e3):
            seconds = itertools.repeat(plain_s)
            replies.append(reply(backend, sampling))
    assert replies[0] == replies[1] and len(replies[0]) < 20


@pytest.mark.parametrize("engine", ENGINES)
def test_greedy_and_seeded_text_is_the_plain_runs(engine, hybrid, monkeypatch, always_drafting):
    with open_backend(hybrid, {"engine": engine, "speculation": "off", **EXACT}) as backend:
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

    plain = logits(speculation="off")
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
        drafting_with(monkeypatch, lambda known, _: [next(iter(shares.get(known[-1], [0])))])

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


def drafts_along_a_chat(path, engine):
    """After a prompt in two chunks, after drafts that fail at each place, and after a rewind."""
    with open_backend(path, {"engine": engine, "speculation": "mtp", "prefill_chunk": 16, **EXACT}) as backend:
        backend.prefill(PROMPT[:20])
        rows = [draft_logits(backend, 10)]
        for count in (4, 2, 1):
            list(backend.replay(PROMPT[20 : 20 + count]))
            rows.append(draft_logits(backend, 10))
        backend.step(9)
        rows.append(draft_logits(backend, 10))
        assert backend.rewind(22) == 20
        backend.prefill([11, 12])
        return np.stack([*rows, draft_logits(backend, 10)])


def test_the_draft_layer_matches_llamacpps(hybrid, monkeypatch):
    theirs = drafts_along_a_chat(hybrid, "llamacpp")
    assert np.abs(drafts_along_a_chat(hybrid, "triton") - theirs).max() < 0.05
    monkeypatch.setattr(DraftLayer, "_shifted", lambda self, hidden, last, _: self.state.copy_(last) * 0 + hidden)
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
        backend.model.runner.warm_up(len(PROMPT), graphs=Graphs(), report=print)
        assert np.array_equal(draft_logits(backend, 7), before[0]) and np.array_equal(backend.step(7), before[1])
