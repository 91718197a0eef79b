"""A small model drafts for a large one: is the greedy reply the plain one, and how many drafted tokens are kept?

Arguments: [MODEL] [DRAFT_MODEL] [KEY=VALUE ...]. It drafts at every step, so the share does not depend on the clock.
"""

import sys
from pathlib import Path

import pytest

from redkiln.app.config.file import parse_assignments
from redkiln.app.library.hub.obtain import STARTER, obtain
from redkiln.engine import open_backend
from redkiln.engine.api.messages import Message
from redkiln.engine.backends.llamacpp.tokenizer import Tokenizer
from redkiln.engine.generation.sequence import shared_prefix
from redkiln.engine.settings import Sampling
from redkiln.engine.text.prompt import PromptBuilder
from support.drafts import draft_at_every_step

QUESTIONS = (
    "Write a Python function that checks whether a number is prime.",
    "Explain why the sky is blue.",
    "List five things to see in Rome.",
)
GREEDY = Sampling(temperature=0, max_tokens=48)


def main(spec="HuggingFaceTB/SmolLM2-1.7B-Instruct:Q8_0", small=STARTER, *assignments):
    (*_, model), (*_, drafter) = obtain(spec), obtain(small)
    draft_at_every_step(pytest.MonkeyPatch())
    prompts, settings = PromptBuilder(Tokenizer(Path(model.path))), {"context": 512} | parse_assignments(assignments)
    with open_backend(model.path, settings | {"speculation": "model", "draft_model": drafter.path}) as backend:
        for question in QUESTIONS:
            prompt, replies = prompts.build([Message("user", question)]).token_ids, []
            for speculates in (False, True):
                backend.prefill(prompt[backend.rewind(shared_prefix(backend.tokens, prompt[:-1])) :])
                steps = list(backend.generate(GREEDY, speculates=speculates))
                replies.append(list(backend.tokens))
            kept = f"{backend.drafts.accepted} of {backend.drafts.drafted} drafted tokens kept"
            print(f"{question} {kept}, {GREEDY.max_tokens / len(steps):.2f} tokens a step;", end=" ")
            if (same := shared_prefix(*replies)) == len(replies[0]):
                print("the plain reply")
                continue
            logits = backend.prefill(replies[0][backend.rewind(same - 1) : same])
            gap = abs(logits[replies[0][same]] - logits[replies[1][same]])
            print(f"parts from the plain reply at token {same - len(prompt)}, where the two logits are {gap:.3f} apart")


if __name__ == "__main__":
    main(*sys.argv[1:])
