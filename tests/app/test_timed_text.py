from pathlib import Path

import pytest

from redkiln.app.library.hub.obtain import obtain
from redkiln.app.measure.arm import Arm
from redkiln.engine.backends.llamacpp.tokenizer import Tokenizer
from redkiln.engine.measure.timing import Prose
from redkiln.engine.runtimes.routes import start_worker

pytestmark = pytest.mark.slow


def test_variants_of_a_prompt_share_only_the_context_before_it(tiny_model):
    prose = Prose(Tokenizer(Path(tiny_model)))
    prompts = [prose.variant(100, 60, number) for number in range(20)]
    assert prompts[0] == prose.tokens(100)
    assert all(len(prompt) == 100 and prompt[:60] == prose.tokens(60) for prompt in prompts)
    assert len({tuple(prompt[60:]) for prompt in prompts}) == 20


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
