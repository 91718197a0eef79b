"""Dropping old turns, the forms that templates demand, and a model's own sampling values."""

import math

import pytest

from redkiln.app.chat.conversation import Conversation
from redkiln.app.session.session import Session
from redkiln.engine.api.events import Finished, Loaded
from redkiln.engine.api.messages import Message
from redkiln.engine.backends.llamacpp.tokenizer import Tokenizer
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.gguf.recommended import recommended_sampling, sampling_metadata
from redkiln.engine.text.dialect import Dialect
from redkiln.engine.text.prompt import PromptBuilder
from redkiln.engine.text.template import ChatTemplate
from redkiln.engine.text.window import Fitted, turns_to_drop, without_oldest
from support.models import rewrite, write_tiny

EACH = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
STRICT = """{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) or not m.content %}
{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}"""


def letters(turns):
    return sum(len(turn.content) for turn in turns)


def rendered(source, turns, reasoning=None):
    return Dialect(ChatTemplate(source, "", "")).render([Message(*turn) for turn in turns], reasoning)


@pytest.mark.parametrize("system", [1, 1500])
@pytest.mark.parametrize("exchange", [20, 90, 160, 400])
def test_twenty_turns_past_the_limit_move_the_start_seldom_and_keep_half(system, exchange):
    context = 8192
    turns, dropped, starts = [Message("system", "s" * system)], 0, []
    while len([start for start in starts if start]) < 20:
        turns.append(Message("user", "q" * (exchange // 4)))
        starts.append(dropped := turns_to_drop(turns, dropped, letters, context, None))
        kept = without_oldest(turns, dropped)
        assert kept[0] == turns[0] and kept[1].role == "user" and kept[-3:] == turns[-3:]
        assert letters(kept) <= context * 3 / 4
        assert 2 * (len(kept) - 1) >= len(turns) - 1 - starts[-2:][0]
        turns.append(Message("assistant", "a" * (exchange * 3 // 4)))
    between_drops = (context * 3 // 4 - system) // exchange // 2
    assert len(set(starts) - {0}) <= math.ceil(20 / between_drops)


@pytest.mark.parametrize("sizes", [[230] * 27, [20] * 22 + [1150] * 5, [1150] * 5 + [20] * 22])
def test_the_first_overflow_keeps_at_least_half(sizes):
    turns = [Message("assistant" if at % 2 else "user", "x" * size) for at, size in enumerate(sizes)]
    kept = without_oldest(turns, turns_to_drop(turns, 0, letters, 8192, None))
    assert 14 <= len(kept) < 27 and 6144 / 2 <= letters(kept) <= 6144


def test_a_message_that_fills_the_context_goes_alone():
    turns = [Message("user", "q" * 20), Message("assistant", "a" * 20), Message("user", "q" * 70)]
    assert turns_to_drop(turns, 0, letters, 100, None) == 2
    assert turns_to_drop(turns[:1], 2, letters, 100, None) == 0


def test_a_real_worker_rereads_at_most_twice_and_starts_from_the_models_values(tmp_path):
    values = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.min_p": 7.0}
    path = rewrite(write_tiny(tmp_path, "llama", context=2048), values)
    with Session(str(path), {"context": 2048, "max_tokens": 4, "top_k": 5, "threads": 1}) as runner:
        conversation, past_the_limit = Conversation(runner, "Be brief."), []
        [loaded] = [event for event in conversation.send("hi") if isinstance(event, Loaded)]
        assert (loaded.settings.temperature, loaded.settings.top_k, loaded.settings.min_p) == (0.6, 5, 0.05)
        while len(past_the_limit) < 20:
            events = list(conversation.send(f"{len(conversation.turns)} is a question of some length."))
            conversation.turns[-1] = Message("assistant", "An answer.")  # random bytes would not read back as they came
            fitted, finished = (next(one for one in events if isinstance(one, kind)) for kind in (Fitted, Finished))
            past_the_limit += [finished] if fitted.dropped_turns else []
        assert 1 <= sum(one.cached_tokens < one.prompt_tokens / 2 for one in past_the_limit) <= 2
        assert all(one.cached_tokens > len("Be brief.") for one in past_the_limit)
        for words, length in ((3000, r"15,\d+ tokens"), (300_000, "1,500,009 characters")):
            with pytest.raises(RedkilnError, match=f"is {length} long, which leaves no room") as refusal:
                list(conversation.send("word " * words))
            assert "new chat" not in refusal.value.fix  # old turns are dropped, so that would not help
        assert list(conversation.send("And now?"))[-1].cached_tokens > 100


def test_a_huge_prompt_is_tokenised_only_until_it_is_known_not_to_fit(tiny_model, monkeypatch):
    tokenizer, seen = Tokenizer(tiny_model), []
    encode, prompts = tokenizer.encode, PromptBuilder(tokenizer)
    monkeypatch.setattr(tokenizer, "encode", lambda text: seen.append(len(text)) or encode(text))
    assert prompts.far_exceeds([Message("user", "word " * 1_000_000)], None, 2048) and sum(seen) < 100_000
    turns = [Message("user", "word " * 15_000)]
    assert not prompts.far_exceeds(turns, None, len(prompts.build(turns).token_ids))
    tokenizer.close()


@pytest.mark.parametrize("stopped", [[("assistant", "")], []])
def test_a_strict_template_takes_a_system_prompt_and_a_stopped_reply(stopped):
    turns = [("system", "S"), ("user", "Q1"), *stopped, ("user", "Q2"), ("assistant", "A"), ("user", "Q3")]
    assert rendered(STRICT + EACH, turns) == "[user:S\n\nQ1\n\nQ2][assistant:A][user:Q3]"
    assert rendered(EACH, turns) == "[system:S][user:Q1\n\nQ2][assistant:A][user:Q3]"


def test_a_system_prompt_that_the_template_would_leave_out_joins_the_first_message():
    silent = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    assert rendered(silent, [("system", "S"), ("user", "Q")]) == "S\n\nQ"


@pytest.mark.parametrize(
    ("source", "default_off_on"),
    [
        ("go{% if enable_thinking is false %} quiet{% endif %}", ["go", "go quiet", "go"]),
        ("go{% if thinking %} think{% endif %}", ["go", "go", "go think"]),
        ("effort {{ reasoning_effort or 'medium' }}", ["effort medium", "effort low", "effort medium"]),
        ("go<think>", ["go<think>", "go<think></think>", "go<think>"]),
    ],
)
def test_reasoning_is_switched_in_the_templates_own_way(source, default_off_on):
    assert [rendered(source, [("user", "Q")], switch) for switch in (None, False, True)] == default_off_on


def test_a_checkpoints_sampling_values_reach_the_gguf():
    config = {"temperature": 0.7, "top_k": -1, "top_p": "high", "repetition_penalty": 1.05, "do_sample": True}
    assert recommended_sampling(sampling_metadata(config)) == {
        "temperature": 0.7,
        "top_k": 0,
        "repetition_penalty": 1.05,
    }
