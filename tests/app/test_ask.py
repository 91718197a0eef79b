"""What `ask` says of a reply, in its figures and its exit code."""

import json
import subprocess
import threading

import pytest

from redkiln.app.chat.conversation import Conversation
from redkiln.app.cli.reply_view import print_reply, print_reply_json
from redkiln.app.common.display import describe_engine, describe_reply
from redkiln.app.session.session import Session
from redkiln.engine.api.events import Finished, Fragment, Loaded, PromptRead
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.settings import Settings
from support.chats import saved_chat
from support.commands import COMMAND, assert_clear_error
from support.documents import pdf
from support.in_process import redkiln
from support.scripted_worker import script, start_scripted_worker


def reply(reason, answer="So", reasoning=""):
    return [Fragment(answer, reasoning, 2, 9.0), Finished(reason, 10, 0, 2, 99.0, 9.0, 0.1)]


def test_a_reply_that_the_context_cut_is_printed_and_fails(tiny_model, capsys):
    done = redkiln("ask", tiny_model, "hi", "--temperature", 0, "--set", "context=64", "--json")
    assert json.loads(done.stdout)["stop_reason"] == "context_full"
    assert done.returncode == 1 and "the context is full" in done.stderr
    with pytest.raises(RedkilnError, match="cut off after 2 tokens"):
        print_reply(reply("context_full"))
    assert capsys.readouterr().out == "So\n"


def test_the_users_own_limit_fails_only_if_it_left_nothing_to_print():
    print_reply(reply("max_tokens", reasoning="Hm."))
    print_reply_json(reply("max_tokens", "", "Hm."))
    with pytest.raises(RedkilnError, match="before any answer"):
        print_reply(reply("max_tokens", "", "Hm."))


def test_it_says_that_it_waits_for_a_slow_pipe_and_takes_what_comes(tiny_model):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "ask", tiny_model, "hi"], **pipes) as ask:
        (watchdog := threading.Timer(20, ask.kill)).start()
        said = ask.stderr.readline()
        watchdog.cancel()
        assert b"Waiting for the piped input" in said
        assert b"piped input is not valid UTF-8" in ask.communicate(b"late \xff")[1]


def test_a_cached_prompt_is_named_and_a_few_tokens_give_no_rate(tiny_model):
    with Session(str(tiny_model), {"max_tokens": 1}) as session:
        first, again, longer = (list(Conversation(session).send("word " * count)) for count in (20, 20, 40))
    assert "prefill" in describe_reply(first[-1]) and "cached" not in describe_reply(first[-1])
    length = again[-1].prompt_tokens
    assert f"prompt cached ({length - 1} of {length})" in describe_reply(again[-1])
    assert "prefill" not in describe_reply(again[-1])
    assert f"tok/s ({longer[-1].cached_tokens} of {longer[-1].prompt_tokens} cached)" in describe_reply(longer[-1])
    plotted = [any(isinstance(event, PromptRead) for event in events) for events in (first, again, longer)]
    assert plotted == [True, False, True]


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.setattr(Session.__init__, "__defaults__", (start_scripted_worker, "alone"))


def test_a_pipe_gets_warnings_and_no_status(scripted, tiny_model, tmp_path, capsys):
    (report := tmp_path / "a.pdf").write_bytes(pdf("cone six", None))
    done = redkiln("ask", tiny_model, "Which?", "--attach", report)
    [warning] = done.stderr.splitlines()
    assert "cone six" in done.stdout and "as in a scan" in warning
    fell_back = Loaded("llamacpp", "CPU", "Vulkan was passed over (it crashed)", Settings(), notes=("No template.",))
    print_reply([fell_back, *reply("end_of_turn")])
    assert capsys.readouterr().err.splitlines() == [describe_engine(fell_back), "No template."]


def test_a_terminal_gets_the_status(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    print_reply([Loaded("llamacpp", "CPU", "set by gpu=none", Settings()), *reply("stop_string")])
    printed = capsys.readouterr()
    assert printed.out == "So\n" and "llama.cpp on CPU" in printed.err and "stop string" in printed.err


def test_with_no_model_named_the_default_answers(scripted, tiny_model, home):
    assert_clear_error(redkiln("ask", "How hot?"), "no default yet")
    saved_chat("Q", "A", model=tiny_model)
    assert redkiln("ask", "How hot?").stdout == redkiln("ask", stdin=b"How hot?").stdout == "Turn 1: How hot?\n"
    assert redkiln("ask", "-", "Why").stdout == "Turn 1: Why\n"
    assert_clear_error(redkiln("ask", "tinny", stdin=b"Why"), "tinny")
    (home / "config.toml").write_text('default_model = "gone"')
    assert_clear_error(redkiln("ask", "How hot?"), "default_model")
    assert_clear_error(redkiln("serve"), "default_model")


def test_what_the_shell_split_for_want_of_quotes_is_refused(scripted, tiny_model, tmp_path):
    for name in ("a.md", "b.md"):
        (tmp_path / name).write_text("cone")
    done = redkiln("ask", tiny_model, "--attach", tmp_path / "a.md", tmp_path / "b.md", stdin=b"Why?")
    assert done.returncode == 2 and "b.md has no --attach" in done.stderr
    done = redkiln("ask", "What", "is", "it")
    assert done.returncode == 2 and "Put the prompt in quotes" in done.stderr


def test_a_persona_gives_what_the_command_line_does_not(scripted, tiny_model):
    save = ["personas", "save", "Potter", "--system", "Be brief.", "--set", "temperature=0.2", "--set", "top_k=3"]
    assert redkiln(*save).returncode == 0 and "--force" in redkiln(*save).stderr
    assert [one["name"] for one in json.loads(redkiln("personas", "--json").stdout)] == ["Potter"]
    job = json.loads(
        redkiln("ask", tiny_model, script(echo_job=True), "--persona", "potter", "--temperature", 1).stdout
    )
    assert job["messages"][0]["content"] == "Be brief."
    assert (job["sampling"]["temperature"], job["sampling"]["top_k"]) == (1, 3)
    assert redkiln("personas", "delete", "Potter").returncode == 0
    assert_clear_error(redkiln("ask", tiny_model, "hi", "--persona", "Potter"), "no persona")
