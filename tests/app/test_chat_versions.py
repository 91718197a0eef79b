"""No reply is lost: versions, branches, continuing, edits and summaries."""

import json

import pytest

from redkiln.app.chat.attachments import Attachment
from redkiln.app.chat.export import as_json
from redkiln.app.chat.recorded import ImagesLeftOut, RecordedConversation
from redkiln.app.chat.records import ChatOptions
from redkiln.app.chat.store import ChatStore
from redkiln.app.session.session import Session
from redkiln.engine.common.errors import RedkilnError
from support.chats import saved_chat
from support.scripted_worker import script, start_scripted_worker
from support.vision import png


@pytest.fixture(scope="module")
def session(tiny_model):
    with Session(str(tiny_model), {}, start_scripted_worker) as shared:
        yield shared


@pytest.fixture
def chat(session, tiny_model):
    saved_chat("Q0", "A0", "Q1", "A1", model=tiny_model)
    with ChatStore() as store:
        yield RecordedConversation(session, store, store.load(1))


def shown():
    return [message.text for message in ChatStore().load(1).messages]


def step(chat, direction):
    if message := chat.chat.next_branch(direction):
        chat.show(message)
        chat.save()
    return bool(message)


def test_steps_pass_every_branch_and_the_one_in_view_is_saved(chat):
    list(chat.answer(chat.ask_again()))
    list(chat.answer(chat.ask("other", instead_of=chat.chat.messages[0])))
    branches = [["Q0", "A0", "Q1", "A1"], ["Q0", "A0", "Q1", "Turn 3: Q1"], ["other", "Turn 1: other"]]
    for direction, order in ((-1, branches[::-1]), (1, branches)):
        seen = [shown()]
        while step(chat, direction):
            seen.append(shown())
            assert [turn.text for turn in chat.turns] == shown()
        assert seen == order
    assert len(ChatStore().search()) == len(ChatStore().search("A1")) == 1
    assert [one["text"] for one in json.loads(as_json(ChatStore().load(1)))["other_versions"]][:4] == branches[0]


def test_an_edit_that_is_refused_leaves_no_version(chat):
    failing = chat.ask(script(refuse="no"), instead_of=chat.latest_question)
    chat.save()
    with pytest.raises(RedkilnError):
        list(chat.answer(failing))
    chat.forget_taken_back()
    assert shown() == ["Q0", "A0", "Q1", "A1"] and not ChatStore().load(1).hidden


def test_an_edited_reply_is_what_the_model_is_told_and_the_rest_follows_both(chat):
    chat.edit_reply(chat.chat.messages[1], "better")
    chat.save()
    assert [turn.text for turn in chat.turns] == shown() == ["Q0", "better", "Q1", "A1"]
    assert step(chat, -1) and shown() == ["Q0", "A0", "Q1", "A1"]


def test_a_window_that_is_behind_copies_every_version(chat, session):
    behind = RecordedConversation(session, chat.store, chat.store.load(1))
    list(chat.send("first"))
    list(behind.answer(behind.ask_again()))
    copy = ChatStore().load(2)
    assert [one.text for one in copy.versions()[copy.messages[-1]]] == ["A1", "Turn 3: Q1"] and len(shown()) == 6


def test_a_summary_stands_for_all_before_it_however_long(chat):
    chat.set_options(ChatOptions("Be brief."))
    list(chat.send("Q2", files=[Attachment("long.txt", "kiln " * 5000)]))
    parts = [one for one in chat.answer(chat.ask_for_summary()) if getattr(one, "stage", "") == "Summarising"]
    summary = chat.chat.messages[-1]
    assert len(parts) > 1 and summary.sums_up and "Summary of the start" in summary.text and "Q2" in summary.text
    list(chat.send("Q3"))
    assert chat.turns[0].text.startswith("Be brief.") and chat.turns[0].text.endswith(summary.text)
    assert shown()[:4] == ["Q0", "A0", "Q1", "A1"] and shown()[-1] == "Turn 2: Q3"
    summary.finished = None
    chat.set_options(ChatOptions())
    assert chat.turns[0].text == "Q0"


def test_a_model_with_no_vision_goes_on_with_a_chat_that_had_an_image(chat):
    chat.chat.messages[0].attachments = (Attachment("a.png", "", image=png("red").data),)
    assert ImagesLeftOut() in list(chat.send(script(echo_job=True)))
    assert json.loads(shown()[-1])["messages"][0]["content"] == "[Image a.png, not shown]\n\nQ0"


@pytest.mark.slow
def test_a_continued_reply_is_the_one_that_would_have_been_written(smollm2):
    with Session(str(smollm2), {"temperature": 0, "threads": 1}) as session, ChatStore() as store:
        chat = RecordedConversation.new(session, store, ChatOptions(sampling={"max_tokens": 3}))
        list(chat.send("What is the capital of France?"))
        assert chat.chat.messages[-1].is_cut and shown()[1] == "The capital of"
        chat.set_options(ChatOptions(sampling={"max_tokens": 4}))
        list(chat.answer(chat.ask_to_continue()))
    assert shown()[1:] == ["The capital of France is Paris."] and not ChatStore().load(1).hidden
