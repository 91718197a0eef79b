"""A hybrid model's second turn, regenerate and edit, on both engines, against a cold run with the same chunks."""

import threading

import numpy as np
import pytest

from redkiln.engine import open_backend
from redkiln.engine.api.messages import Message
from redkiln.engine.backends.llamacpp.tokenizer import Tokenizer
from redkiln.engine.generation.checkpoints import Checkpoints
from redkiln.engine.generation.reply import stream_reply
from redkiln.engine.settings import Sampling
from redkiln.engine.text.prompt import PromptBuilder
from support.models import write_tiny

pytestmark = pytest.mark.slow

FIRST = [Message("user", "How hot does a kiln get? " * 4)]
SECOND = [*FIRST, Message("assistant", "Very."), Message("user", "And how long does it take to cool down again?")]
OPENING = len("assistant\n") + 1


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("hybrid"), "qwen35moe", "F32")


class Chat:
    def __init__(self, path, backend):
        self.backend, self.tokenizer, self.chunks = backend, Tokenizer(path), []
        forward = backend.model.runner.forward

        def noting_the_chunk(held, chunk):
            self.chunks = [(start, size) for start, size in self.chunks if start < len(backend.tokens)]
            self.chunks.append((len(backend.tokens), len(chunk)))
            forward(held, chunk)
            self.logits = backend.model.runner.last_logits()

        backend.model.runner.forward = noting_the_chunk

    def send(self, turns, cancel_at=None):
        """Return how many tokens were read."""
        self.prompt, cancel = PromptBuilder(self.tokenizer).build(turns), threading.Event()
        for count, event in enumerate(
            stream_reply(self.backend, self.tokenizer, self.prompt, Sampling(max_tokens=6), cancel, True)
        ):
            if count == cancel_at:
                cancel.set()
            self.finished = event
        return self.finished.prompt_tokens - self.finished.cached_tokens

    def error_against_a_cold_run(self, path, settings):
        with open_backend(path, settings) as cold:
            rows = [cold.prefill(self.prompt.token_ids[start : start + size]) for start, size in self.chunks]
        assert sum(size for _, size in self.chunks) == len(self.prompt.token_ids)
        return np.abs(rows[-1] - self.logits).max()


@pytest.fixture(params=["llamacpp", "triton"])
def settings(request):
    return {"engine": request.param, "gpu": "none", "context": 512, "prefill_chunk": 32}


def test_a_second_turn_a_regenerate_and_an_edit_read_only_what_is_new(hybrid, settings):
    with open_backend(hybrid, settings) as backend:
        chat = Chat(hybrid, backend)
        first = chat.send(FIRST, cancel_at=8)
        assert chat.finished.stop_reason == "cancelled" and chat.finished.generated_tokens
        assert chat.send(SECOND) == len(chat.prompt.token_ids) - first + OPENING
        assert chat.error_against_a_cold_run(hybrid, settings) < 1e-3
        assert chat.send(SECOND) == OPENING and chat.error_against_a_cold_run(hybrid, settings) < 1e-3
        chat.send([*SECOND[:2], Message("user", "A long question that is stopped while it is read. " * 3)], cancel_at=1)
        assert chat.finished.generated_tokens == 0
        assert chat.send([*SECOND[:2], Message("user", "Why?")]) == len(chat.prompt.token_ids) - first + OPENING
        assert chat.error_against_a_cold_run(hybrid, settings) < 1e-3


@pytest.mark.parametrize("fault", ["stale", "swapped"])
def test_a_wrong_state_fails_that_comparison(hybrid, settings, fault):
    with open_backend(hybrid, settings) as backend:
        chat = Chat(hybrid, backend)
        chat.send([Message("user", "Why is the glaze so blue?" * 4)])
        (other,) = backend.checkpoints._states.values()
        chat.send(FIRST)
        (length,) = backend.checkpoints._states
        if fault == "stale":  # as it is two tokens later, but at this position, or llama.cpp would refuse it
            backend.reset()
            backend.prefill(chat.prompt.token_ids[2 : length + 2])
            other = backend.model.cache.snapshot(len(backend.tokens), whole=False)
            chat.send(FIRST)
        backend.checkpoints.add(length, other)
        chat.send(SECOND)
        assert chat.finished.cached_tokens == length and chat.error_against_a_cold_run(hybrid, settings) > 1e-2


def test_checkpoints_keep_to_their_budget_and_thin_out_where_they_crowd(hybrid, settings):
    with open_backend(hybrid, settings | {"checkpoint_budget": "1MiB"}) as backend:
        for _ in range(30):
            backend.prefill([5, 6, 7])
        assert 2**19 < backend.checkpoints.nbytes <= 2**20 and backend.rewind(89) == 87

    checkpoints = Checkpoints(30)
    for length in (100, 110, 300, 400):
        assert checkpoints.make_room(10)
        checkpoints.add(length, np.empty(10, np.uint8))
    assert [length in checkpoints for length in (100, 110, 300, 400)] == [True, False, True, True]
    assert not checkpoints.make_room(31)
