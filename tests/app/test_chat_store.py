"""Saved chats: the store, what happens when it fails, and the `chats` command."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner

from redkiln.app.chat.attachments import Attachment
from redkiln.app.chat.markdown import code_blocks
from redkiln.app.chat.recorded import RecordedConversation
from redkiln.app.chat.records import ChatMessage, ChatOptions
from redkiln.app.chat.store import ChatStore
from redkiln.app.cli import main
from redkiln.app.cli.reply_view import print_reply
from redkiln.app.session.session import Session
from redkiln.engine.common.errors import RedkilnError
from support.chats import limit_growth, saved_chat
from support.scripted_worker import script, start_scripted_worker

WRITER = """
import sys, time
from redkiln.app.chat.recorded import ChatOptions, ChatStore, Fragment, Session, RecordedConversation
from support.scripted_worker import start_scripted_worker
session = Session(sys.argv[1], {}, start_scripted_worker)
for event in RecordedConversation.new(session, ChatStore(), ChatOptions()).send(sys.argv[2]):
    if isinstance(event, Fragment):
        print(time.monotonic(), flush=True)
"""


@pytest.fixture
def store(home):
    with ChatStore() as opened:
        yield opened


@pytest.fixture
def conversation(store, tiny_model):
    with Session(str(tiny_model), {}, start_scripted_worker) as session:
        yield RecordedConversation.new(session, store, ChatOptions())


def texts(chat_id=1):
    return [message.text for message in ChatStore().load(chat_id).messages]


def test_search_finds_words_phrases_signs_and_files(store, home):
    assert store.search("x") == [] and not home.exists()
    saved_chat("How hot is a kiln?", "Porcelain needs 1300 degrees, café crème.")
    saved_chat("窯の温度は？", "Use C++ or Vec<String> 🔥")  # noqa: RUF001
    chat = saved_chat("See the file", "A kiln, surely")
    chat.messages.append(ChatMessage("user", "", attachments=(Attachment("notes.txt", "one\nglaze"),)))
    store.save(chat)
    expected = {
        "": [3, 2, 1],
        "KILN": [1, 3],
        "porcel hot": [1],
        "CAFE": [1],
        '"needs 1300"': [1],
        '"1300 needs"': [],
        "温度": [2],
        "c++": [2],
        "🔥": [2],
        "vec<str": [2],
        "glaze notes.txt": [3],
        'NEAR( * " AND -\0\udc80': [],
        "%": [],
    }
    assert {words: [chat.id for chat in store.search(words)] for words in expected} == expected
    [found] = store.search("degrees")
    assert "1300 degrees" in found.excerpt and found.message_id == store.load(1).messages[1].id
    store.rename(2, "Firing")
    store.delete(1)
    assert [chat.title for chat in store.search("firing")] == ["Firing"] and store.search("porcelain") == []


def test_a_chat_reads_back_whole_and_outlives_its_deletion_by_another_copy(store):
    chat = saved_chat("a\0b \x1b[2J", "'); DROP TABLE chats; --", options=ChatOptions("S", {"top_k": 3}, False))
    loaded = store.load(chat.id)
    assert loaded.options == chat.options
    assert [one.state for one in loaded.messages] == [one.state for one in chat.messages]
    store.delete(chat.id)
    loaded.messages.append(ChatMessage("user", "more"))
    store.save(loaded)
    assert texts(loaded.id) == [message.text for message in loaded.messages]


def test_a_kill_in_mid_reply_keeps_the_message_and_all_but_a_second(tiny_model):
    message = script(pieces=["word "], repeat=9999, rate=50)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-P", "-c", WRITER, str(tiny_model), message]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as writer:
        times = [float(writer.stdout.readline())]
        while times[-1] - times[0] < 1.5 or len(times) < 10:
            times.append(float(writer.stdout.readline()))
        writer.kill()
        times += map(float, writer.stdout.read().split())
    asked, reply = ChatStore().load(1).messages
    assert asked.text == message and reply.finished is None
    assert len(reply.text.split()) >= sum(time < times[-1] - 1 for time in times) > 0
    assert ChatStore().search("word")


def test_a_full_disk_loses_nothing_and_saving_catches_up(conversation, store):
    list(conversation.send("one"))
    limit_growth(store)
    exchange = conversation.ask(long := "x " * 20000)
    conversation.save()
    assert "is full" in conversation.save_failure.cause and texts() == ["one", "Turn 1: one"]
    list(conversation.answer(exchange))
    list(conversation.send("three"))
    assert conversation.save_failure is None
    assert texts() == ["one", "Turn 1: one", long, f"Turn 3: {long}", "three", "Turn 5: three"]


def spoil_a_page(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 8192 * 4096 : len(data) // 8192 * 4096 + 4096] = b"\xff" * 4096
    path.write_bytes(data)


def run_sql(statement):
    def change(path):
        with closing(sqlite3.connect(path)) as connection:
            connection.execute(statement)

    return change


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.write_bytes(b"not a database " * 99), "is damaged"),
        (lambda path: os.truncate(path, 9000), "is damaged"),
        (spoil_a_page, "is damaged"),
        (run_sql("PRAGMA user_version = 0"), "another program's"),
        (run_sql("PRAGMA user_version = 3"), "format version 3"),
    ],
)
def test_a_damaged_or_newer_file_is_named_and_left_untouched(home, spoil, words):
    saved_chat(*["some words " * 500] * 20)
    spoil(path := home / "chats.db")
    before = path.read_bytes()
    for write in (lambda: saved_chat("new"), lambda: ChatStore().delete(1), lambda: ChatStore().rename(1, "x")):
        with pytest.raises(RedkilnError, match=words) as failure:
            write()
        assert str(path) in failure.value.cause
    assert path.read_bytes() == before


def test_ask_prints_a_models_text_as_written(conversation, capsys, monkeypatch):
    text = "[bold]x[/] Vec<String> [/INST] \x1b]0;title\x07 \x9b2J 窯🔥"
    print_reply(conversation.send(script(reasoning=["\x1b[2J"], pieces=list(text))))
    printed = capsys.readouterr()
    assert printed.out == "[bold]x[/] Vec<String> [/INST] ␛]0;title␇ \\x9b2J 窯🔥\n" and not printed.err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    print_reply(conversation.send(script(reasoning=["\x1b[2J"], pieces=["x"])))
    assert "␛[2J" in capsys.readouterr().err


def test_the_chats_command(tmp_path):
    def chats(*arguments):
        return CliRunner().invoke(main, ["chats", *map(str, arguments)])

    saved_chat("<b>Kiln</b> \x1b[2J", "Stopped in\n```py\nx = 1", "Next", "Done")
    assert "<b>Kiln</b> ␛[2J" in chats().stdout
    assert [found["id"] for found in json.loads(chats("search", "stop", "--json").stdout)] == [1]
    markdown = chats("export", 1).stdout
    assert markdown.startswith("# \\<b\\>Kiln") and "\x1b" not in markdown
    assert [block.code for block in code_blocks(markdown)] == ["<b>Kiln</b> ␛[2J", "x = 1", "Next"]
    assert chats("export", 1, "--out", target := tmp_path / "chat.json").exit_code == 0
    assert [message["text"] for message in json.loads(target.read_bytes())["messages"]] == texts()
    assert "exists already" in chats("export", 1, "--out", target).stderr
    assert ".md or .json" in chats("export", 1, "--out", tmp_path / "chat.pdf").stderr
    assert chats("rename", 1, "Mine").exit_code == 0 and "Mine" in chats("list").stdout
    assert chats("delete", 1).exit_code == 0 and chats("--json").stdout.strip() == "[]"
    assert "There is no chat" in chats("export", 10**30).stderr
