import threading
from pathlib import Path

import pytest

from redkiln.app.library.hub.obtain import obtain
from redkiln.app.measure.arm import Arm
from redkiln.app.measure.timed_texts import code_edit, own_turns
from redkiln.engine import open_backend
from redkiln.engine.api.messages import Message
from redkiln.engine.backends.llamacpp.tokenizer import Tokenizer
from redkiln.engine.measure.timing import Prose
from redkiln.engine.runtimes.routes import start_worker
from redkiln.engine.settings import Sampling
from redkiln.engine.text.prompt import PromptBuilder
from redkiln.engine.worker.messages import Measure
from redkiln.engine.worker.timed_runs import run_timed
from support.models import write_tiny

pytestmark = pytest.mark.slow


def test_variants_of_a_prompt_share_only_the_context_before_it(tiny_model):
    prose = Prose(Tokenizer(Path(tiny_model)))
    prompts = [prose.variant(100, 60, number) for number in range(20)]
    assert prompts[0] == prose.tokens(100)
    assert all(len(prompt) == 100 and prompt[:60] == prose.tokens(60) for prompt in prompts)
    assert len({tuple(prompt[60:]) for prompt in prompts}) == 20


def test_own_turns_are_the_latest_questions_of_each_chat_in_turn():
    def chat(*texts):
        roles = {"s": "system", "q": "user", "a": "assistant"}
        return [Message(roles[text[0]], text) for text in texts]

    found = own_turns([chat("s", "q1", "a1", "q2"), chat("q3", "q4"), chat("s")])
    assert [[one.text for one in turns] for turns in found] == [["q1", "a1", "q2"], ["q4"], ["q1"], ["q3"]]


@pytest.mark.parametrize("kind", ["llama", "qwen35"])
def test_a_timed_run_reads_just_its_prompt_after_its_depth(kind, tmp_path):
    path, events = write_tiny(tmp_path, kind), []
    prompts, prose = PromptBuilder(tokenizer := Tokenizer(path)), Prose(tokenizer)

    def timed(tokens, **fields):
        job = Measure(tokens, Sampling(max_tokens=1), depth=100, **fields)
        run_timed(sequence, prompts, prose, job, events.append, threading.Event())
        assert (events[-1].cached_tokens, events[-1].prompt_tokens) == (100, 100 + tokens) and events[-1].ttft_s
        return sequence.tokens[: 100 + tokens]

    with open_backend(path, {"engine": "llamacpp", "context": 1024}) as sequence:
        for bare in (False, True, False):
            timed(32, is_turn=True, bare=bare)
        assert sum(getattr(event, "stage", "") == "Filling the context" for event in events) == 1
        said = prompts.build(code_edit(3), reasoning=False).token_ids
        assert timed(800, prose=True, turns=code_edit(3))[-len(said) :] == said
        assert timed(40, prose=True, turns=code_edit(3))[100:] == said[-40:]


@pytest.mark.parametrize(("settings", "replies"), [({"engine": "triton", "expert_cache": "2MiB"}, 3), ({}, 1)])
def test_an_expert_cache_is_never_timed_on_a_reply_that_it_has_seen(settings, replies, monkeypatch):
    *_, model = obtain("synthetic:tiny-qwen3moe")
    with Arm("Timing", model, settings | {"context": 64, "threads": 1}, start_worker, 60) as arm:
        list(arm.load())
        run, texts = arm.session.run, []

        def noting_text(job, stop):
            events = list(run(job, stop))
            texts.append("".join(getattr(event, "answer", "") for event in events))
            return events

        monkeypatch.setattr(arm.session, "run", noting_text)
        for _ in range(3):
            list(arm.measure(16, 8))
    assert len(set(texts)) == replies
