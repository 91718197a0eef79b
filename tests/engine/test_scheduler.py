"""Several conversations on one model: each reads only its new tokens, and gets the logits of a cold run."""

import threading
from contextlib import closing

import numpy as np
import pytest

from redkiln.engine.api.backend import mask_without
from redkiln.engine.api.events import Finished, Fragment, ignore_progress
from redkiln.engine.api.messages import Message, Request
from redkiln.engine.backends.llamacpp.tokenizer import Tokenizer
from redkiln.engine.backends.opening import open_model
from redkiln.engine.common.errors import Stopped
from redkiln.engine.generation import sequence as sequences
from redkiln.engine.generation.reply import stream_reply
from redkiln.engine.generation.scheduler import Scheduler
from redkiln.engine.generation.sequence import Sequence
from redkiln.engine.settings import Sampling, parse_settings
from redkiln.engine.text.prompt import Prompt
from redkiln.engine.worker.client import Worker
from redkiln.engine.worker.messages import Load
from support.models import write_tiny
from support.parity import divergences

pytestmark = pytest.mark.slow

ENGINES = ("llamacpp", "triton")
SETTINGS = {"gpu": "none", "context": 1024, "prefill_chunk": 64}
OPENING = [1, 2, 3]
SYSTEM = list(range(100, 130))


def text(seed, count):
    return np.random.default_rng(seed).integers(10, 500, size=count).tolist()


class Chats:
    def __init__(self, path, **settings):
        self.model, self._tokenizer = open_model(path, SETTINGS | settings, ignore_progress), Tokenizer(path)
        self.scheduler = Scheduler(self.model)

    def close(self):
        self.model.close()

    def reply(self, conversation):
        """Return the conversation with its reply, and how many tokens were read for that."""
        prompt = Prompt(conversation + OPENING, settled=len(conversation))
        self.sequence = self.scheduler.sequence_for(prompt)
        sampling = Sampling(temperature=0, max_tokens=5)
        *_, finished = stream_reply(self.sequence, self._tokenizer, prompt, sampling, threading.Event(), True)
        return list(self.sequence.tokens), finished.prompt_tokens - finished.cached_tokens


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("architecture", "speculation"), [("llama", "off"), ("gemma3", "lookup"), ("qwen35moe", "off"), ("qwen35", "mtp")]
)
def test_two_chats_in_turn_read_only_their_new_tokens(tmp_path, engine, architecture, speculation):
    path = write_tiny(tmp_path, architecture, "F32", **({"has_draft_layer": True} if speculation == "mtp" else {}))
    with closing(Chats(path, engine=engine, speculation=speculation)) as chats:
        talks = [chats.reply(SYSTEM + text(seed, 280))[0] for seed in (0, 1)]
        for turn in range(4):
            talks[turn % 2], read = chats.reply(talks[turn % 2] + text(turn + 2, 12))
            assert read == 12 + len(OPENING)
        for talk in talks:
            warm = chats.scheduler.sequence_for(Prompt([*talk, 7]))
            assert warm.tokens == talk
            assert divergences(warm.step(7), Sequence(chats.model).prefill([*talk, 7])) < 1e-5


@pytest.mark.parametrize("engine", ENGINES)
def test_a_new_chat_shares_the_start_and_leaves_the_old_one_whole(tiny_model, engine):
    with closing(Chats(tiny_model, engine=engine)) as chats:
        first, _ = chats.reply(SYSTEM + text(0, 50))
        chats.reply(text(9, 40))
        assert chats.reply(SYSTEM + text(1, 20))[1] == 23
        assert chats.reply(SYSTEM + text(2, 20))[1] == 23
        assert chats.reply([*first, 9])[1] == 4


def test_the_least_recently_used_goes_first_and_a_regenerate_takes_no_new_place(tiny_model):
    with closing(Chats(tiny_model, engine="llamacpp", cache_ram="1MiB")) as chats:
        first, _ = chats.reply(text(0, 400))
        assert 2**20 / 3 < chats.sequence.parked_bytes < 2**20 / 2
        second, third = (chats.reply(text(seed, 400))[0] for seed in (1, 2))
        assert [chats.reply(text(2, 400))[1] for _ in range(3)] == [1, 1, 1]
        assert chats.reply([*first, 9])[1] == 4
        chats.reply(text(3, 400))
        assert chats.reply([*third, 9])[1] == 4 and chats.reply([*second, 9])[1] > 400


@pytest.mark.parametrize("engine", ENGINES)
def test_a_measurement_costs_a_chat_nothing_and_another_cache_format_its_tokens(tiny_model, engine):
    with closing(Chats(tiny_model, engine=engine)) as chats:
        talk, _ = chats.reply(text(0, 50))
        chats.scheduler.scratch().prefill(text(1, 30))
        chats.scheduler.scratch().adjust(parse_settings(SETTINGS, {"prefill_chunk": 32}), ignore_progress)
        talk, read = chats.reply([*talk, 9])
        assert read == 4
        chats.scheduler.scratch().adjust(parse_settings(SETTINGS, {"kv_type": "q8_0"}), ignore_progress)
        assert chats.reply([*talk, 9])[1] == len(talk) + 4


class Rising:
    """Each token must be larger than the one before by 1 to 9."""

    def __init__(self):
        self.accepted = [0]

    def mask(self):
        return mask_without([token for token in range(500) if not 0 < token - self.accepted[-1] < 10], 500)

    def accept(self, token):
        self.accepted.append(token)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_mask_holds_for_every_token_with_drafts_and_without(tiny_model, engine, monkeypatch):
    def reply(speculation):
        with closing(open_model(tiny_model, SETTINGS | {"engine": engine, "speculation": speculation}, print)) as model:
            (sequence := Sequence(model)).prefill([5, 6])
            steps = list(sequence.generate(Sampling(seed=1, max_tokens=24), Rising()))
            assert max(token for step in sequence.generate(Sampling(seed=1, max_tokens=8)) for token in step) > 250
            return sequence.tokens[2:26], len(steps)

    plain, _ = reply("off")
    assert set(np.diff([0, *plain])) <= set(range(1, 10))

    class Oracle:
        def may_draft(self, tokens):
            return True

        def draft(self, tokens, following, count):
            return [*plain[len(tokens) - 1 :][:2], *count * [499]][:count]

    monkeypatch.setattr(sequences, "Lookup", Oracle)
    drafted, steps = reply("lookup")
    assert drafted == plain and steps < 20


def test_stopped_abandoned_and_waiting_requests_leave_the_worker_and_its_cache(tiny_model):
    def request(letter, tokens):
        return Request(
            (Message("user", letter * 300),), Sampling(temperature=0, repetition_penalty=9, max_tokens=tokens)
        )

    with Worker() as worker:
        list(worker.run(Load(str(tiny_model), {"gpu": "none", "context": 2048})))
        with closing(worker.run(request("a", None))) as abandoned:
            next(event for event in abandoned if isinstance(event, Fragment))
        stop, endings = threading.Event(), []
        for event in worker.run(request("b", None), stop):
            stop.set() if isinstance(event, Fragment) else None
        endings += [list(worker.run(request(letter, 1)))[-1] for letter in "ab"]
        assert all(isinstance(one, Finished) and one.cached_tokens == one.prompt_tokens - 1 for one in endings)


def test_requests_from_two_threads_get_their_own_events_and_a_waiting_one_stops_at_once():
    from support.scripted_worker import script, start_scripted_worker

    def request(**steps):
        return Request((Message("user", script(**steps)),), Sampling())

    with start_scripted_worker() as worker:
        first = worker.run(request(endless_prefill=True), stop_first := threading.Event())
        next(first)
        (stopped := threading.Event()).set()
        with pytest.raises(Stopped):
            list(worker.run(request(pieces=["never"]), stopped))
        events = []
        (second := threading.Thread(target=lambda: events.extend(worker.run(request(pieces=["b"]))))).start()
        stop_first.set()
        assert list(first)[-1].stop_reason == "cancelled"
        second.join()
        assert [event.answer for event in events if isinstance(event, Fragment)] == ["b"] and worker.alive
