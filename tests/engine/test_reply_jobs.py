"""What a server asks of a worker: schemas, forced calls, completions, counts and logprobs."""

import json
import threading

import jsonschema
import numpy as np
import pytest

from redkiln.engine import open_backend
from redkiln.engine.api.errors import PromptTooLong
from redkiln.engine.api.events import Fragment
from redkiln.engine.api.messages import Completion, Message, NamedTool, Request, Tool
from redkiln.engine.backends.llamacpp.tokenizer import Tokenizer
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.generation.constraints import Constraints
from redkiln.engine.generation.reply import stream_reply
from redkiln.engine.settings import Sampling
from redkiln.engine.text.prompt import Prompt, PromptBuilder
from redkiln.engine.worker.client import Worker
from redkiln.engine.worker.messages import CountTokens, Load
from support.models import rewrite, write_tiny
from support.replies import joined_calls

pytestmark = pytest.mark.slow

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = (Tool("get_time", "The time."), Tool("get_weather", "The forecast.", SCHEMA))
QUESTION = (Message("user", "What is the weather in Paris for 3 days?"),)
GREEDY = Sampling(temperature=0, max_tokens=12)


@pytest.fixture(scope="module")
def worker(smollm2):
    with Worker() as worker:
        list(worker.run(Load(str(smollm2), {"engine": "llamacpp", "context": 512, "threads": 1})))
        yield worker


def reply(worker, job):
    *events, finished = worker.run(job)
    fragments = [event for event in events if isinstance(event, Fragment)]
    return "".join(one.answer for one in fragments), fragments, finished


def test_a_reply_follows_its_schema(worker):
    for seed in range(2):
        answer, _, finished = reply(worker, Request(QUESTION, Sampling(temperature=1, seed=seed), constraint=SCHEMA))
        assert finished.stop_reason == "end_of_turn"
        jsonschema.validate(json.loads(answer), SCHEMA)


def test_a_named_tool_is_called_and_none_hides_the_tools(worker):
    job = Request(QUESTION, Sampling(seed=1), tools=TOOLS, tool_choice=NamedTool("get_weather"))
    answer, fragments, finished = reply(worker, job)
    [(name, arguments)] = joined_calls(delta for one in fragments for delta in one.calls)
    assert (answer, name, finished.stop_reason) == ("", "get_weather", "end_of_turn")
    jsonschema.validate(arguments, SCHEMA)
    jobs = job, Request(QUESTION, GREEDY, tools=TOOLS, tool_choice="none"), Request(QUESTION, GREEDY)
    with_tools, hidden, without = (next(worker.run(CountTokens(one))).prompt_tokens for one in jobs)
    assert finished.prompt_tokens == with_tools > hidden == without


def test_a_completion_of_a_text_or_its_tokens_names_its_stop_string(worker, smollm2):
    text = "1, 2, 3, 4,"
    for prompt in (text, tuple(Tokenizer(smollm2).encode(text))):
        job = Completion(prompt, Sampling(temperature=0, stop=("never", ", 7")), logprobs=2)
        answer, fragments, finished = reply(worker, job)
        assert (answer, fragments[-1].stop_string, finished.stop_reason) == (" 5, 6", ", 7", "stop_string")
        assert b"".join(one.top[0].piece for fragment in fragments for one in fragment.logprobs) == b" 5, 6, 7"


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (Completion("", GREEDY), "empty"),
        (Completion((1, 10**6), GREEDY), "token 1000000"),
        (Completion("def ", GREEDY, suffix=":"), "filling in the middle"),
        (Request(QUESTION, GREEDY, constraint={"uniqueItems": True}), "uniqueItems"),
    ],
)
def test_a_refusal_leaves_the_worker_alive(worker, job, words):
    with pytest.raises(RedkilnError, match=words):
        list(worker.run(job))
    assert next(worker.run(CountTokens(Completion((1, 2), GREEDY)))).prompt_tokens == 2


def test_an_editors_completions_evict_no_chat(worker):
    chat = Request((Message("user", "Tell me of kilns."),), Sampling(max_tokens=1))
    reply(worker, chat)
    for typed in range(18):
        reply(worker, Completion((500, 600 + typed), chat.sampling))
    finished = reply(worker, chat)[2]
    assert finished.cached_tokens == finished.prompt_tokens - 1


def test_a_prompt_over_the_context_has_its_own_error(worker):
    for job in (Completion("word " * 600, GREEDY), Request((Message("user", "word " * 600),), GREEDY)):
        [counted] = worker.run(CountTokens(job))
        with pytest.raises(PromptTooLong) as refusal:
            list(worker.run(job))
        assert (refusal.value.prompt_tokens, refusal.value.context) == (counted.prompt_tokens, 512)


def test_infill_puts_the_texts_between_the_models_tokens(tmp_path):
    spelling = Tokenizer(path := write_tiny(tmp_path, "llama")).spelling
    changes = {
        "tokenizer.ggml.tokens": [*map(spelling, range(497)), "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * 238 + [3] * 3,
    }
    tokenizer = Tokenizer(rewrite(path, changes))
    token_ids = PromptBuilder(tokenizer).infill("a<|fim_middle|>", "b")
    assert [token for token in token_ids if token >= 497] == [497, 498, 499]
    assert b"".join(map(tokenizer.piece, token_ids)).endswith(b"|>a<|fim_middle|><|fim_suffix|>b<|fim_middle|>")


@pytest.mark.parametrize("engine", ["llamacpp", "triton"])
def test_logprobs_are_the_models_own_under_a_constraint_and_drafts(tiny_model, engine, monkeypatch):
    monkeypatch.setattr("redkiln.engine.generation.speculation.Pace.allows_draft", True)
    monkeypatch.setattr("redkiln.engine.generation.speculation.Pace.note_draft", lambda *_: None)
    tokenizer, schema = Tokenizer(tiny_model), {"const": "ab" * 8}
    prompt, sampling = Prompt(tokenizer.encode('"abababab"')), Sampling(seed=0, repetition_penalty=1.5)
    with open_backend(tiny_model, {"engine": engine, "speculation": "lookup", "context": 128, "threads": 1}) as backend:
        constraint = Constraints(PromptBuilder(tokenizer).encoder, backend.vocabulary_size).for_reply(None, schema, ())
        *events, finished = stream_reply(backend, tokenizer, prompt, sampling, threading.Event(), False, constraint, 3)
        given = [one for event in events if isinstance(event, Fragment) for one in event.logprobs]
        backend.reset()
        rows = [backend.prefill(prompt.token_ids), *(backend.step(one.token) for one in given[:-1])]
    assert json.loads(b"".join(one.piece for one in given)) == "ab" * 8 and finished.tokens_per_step > 1
    for one, row in zip(given, rows, strict=True):
        expected = row - np.logaddexp.reduce(row)
        assert one.logprob == pytest.approx(expected[one.token], abs=0.02)
        assert [best.logprob for best in one.top] == pytest.approx(np.sort(expected)[:-4:-1], abs=0.02)
