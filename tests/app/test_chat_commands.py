"""Files, versions, slash commands and personas in the chat's screen, against a scripted model."""

import shutil
import threading
from pathlib import Path

import pytest
from textual.events import Paste

from redkiln.app.chat.personas import Personas
from redkiln.app.chat.reading import collecting
from redkiln.app.chat.records import ChatOptions
from redkiln.app.chat.store import ChatStore
from redkiln.app.library.local.store import ModelRecord, model_folder, register
from redkiln.app.tui.app import RedkilnApp
from redkiln.app.tui.screens.chat.commands import COMMANDS, parse_command, suggest
from redkiln.app.tui.screens.chat.screen import ChatScreen
from redkiln.engine.common.errors import RedkilnError
from support.chats import saved_chat
from support.documents import pdf
from support.pilot import screen_text, send, until
from support.scripted_worker import script, start_scripted_worker
from support.vision import png

pytestmark = pytest.mark.slow


@pytest.fixture
def start(tiny_model, tmp_path, monkeypatch):
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    return lambda model=str(tiny_model), **options: RedkilnApp(
        model, start_worker=start_scripted_worker, **options
    ).run_test(size=(100, 40))


def saved():
    return ChatStore().load(1).messages


def prompt_of(pilot):
    return pilot.app.chat.query_one("Prompt")


async def answered(pilot, count):
    await until(pilot, lambda: len(pilot.app.chat.conversation.chat.messages) == count and not pilot.app.chat.replying)


def test_commands_are_told_from_messages_and_each_has_its_action():
    assert [
        parse_command(text) for text in ("/summ", "/Bye ", "/system a\nb", "/usr/bin is?", " /new", "/no_think")
    ] == [*(("summarise", ""), ("quit", ""), ("system", "a\nb"), None, None, None)]
    for text, words in {"/e": "/edit or /export", "/etc is?": "no command /etc", "/new york": "takes nothing"}.items():
        with pytest.raises(RedkilnError, match=words):
            parse_command(text)
    with pytest.raises(RedkilnError, match="Type / by itself"):
        parse_command("/xyz")
    for command in COMMANDS.values():
        owner, _, action = command.action.rpartition(".")
        assert hasattr(RedkilnApp if owner else ChatScreen, f"action_{action}")


def test_any_part_of_a_models_name_is_completed(tiny_model):
    (folder := model_folder("owner/kiln", "Q8_0")).mkdir(parents=True)
    register(folder, ModelRecord(name="owner/kiln:Q8_0", files=(Path(shutil.copy(tiny_model, folder)).name,)))
    assert [one.text for one in suggest("/model KIL")] == ["owner/kiln:Q8_0"] and not suggest("/model oven")


async def test_a_mention_is_completed_counted_and_read_when_sent(start):
    Path("report.pdf").write_bytes(pdf("cone six"))
    async with start() as pilot:
        await pilot.press("@", "r", "tab", "?")
        assert prompt_of(pilot).text == "@report.pdf?"
        await until(pilot, "files 8 tokens")
        assert "Attached: report.pdf (1 page)" in screen_text(pilot.app)
        Path("report.pdf").write_bytes(pdf("cone ten"))
        await pilot.press("enter")
        await answered(pilot, 2)
        assert "cone ten" in saved()[1].text and not pilot.app.chat.files
        await send(pilot, "@gone.pdf")
        await until(pilot, "Press Enter again")
        assert prompt_of(pilot).text == "@gone.pdf" and len(saved()) == 2
        await pilot.press("enter")
        await answered(pilot, 4)


async def test_a_dropped_file_is_read(start):
    (report := Path("my report.pdf").absolute()).write_bytes(pdf("cone six"))
    async with start() as pilot:
        pilot.app.post_message(Paste(f"'{report}' "))
        await until(pilot, "Attached: my report.pdf")
        assert prompt_of(pilot).text == f'@"{report}" '
        await pilot.press("enter")
        await answered(pilot, 2)
    assert "cone six" in saved()[1].text


async def test_keys_work_while_a_file_is_read_and_the_message_waits_for_it(start, monkeypatch):
    Path("a.txt").write_text("cone")
    may_read, read_file = threading.Event(), collecting.read_file
    monkeypatch.setattr(collecting, "read_file", lambda *given: may_read.wait(60) and read_file(*given))
    async with start() as pilot:
        await send(pilot, "/attach a.txt")
        await until(pilot, "Reading the files")
        await pilot.press("w", "enter", "x")
        assert pilot.app.chat.draft.text == "w\n\nx" and not ChatStore().search()
        may_read.set()
        await answered(pilot, 2)
    assert saved()[0].text == "w" and saved()[0].attachments[0].text == "cone"


async def test_a_code_page_is_chosen_and_what_is_too_long_or_unseen_stays_in_the_draft(start):
    Path("ru.txt").write_bytes("Печь ".encode("cp1251") * 5000)
    Path("a.png").write_bytes(png("red").data)
    async with start() as pilot:
        await send(pilot, "/attach ru.txt", wait=False)
        await until(pilot, "Cyrillic")
        await pilot.press("escape")
        await until(pilot, "no code page was chosen")
        await send(pilot, "/attach ru.txt", wait=False)
        await until(pilot, "Cyrillic")
        await pilot.press(*["down"] * [one.encoding for one in pilot.app.screen._choices].index("cp1251"), "enter")
        await until(pilot, "files 5,004 tokens: too long")
        assert pilot.app.chat.attachments[0].text.startswith("Печь")
        await send(pilot, "/attach a.png")
        await until(pilot, "cannot read images")
        await send(pilot, "/detach ru.txt")
        await send(pilot, "What is it?")
        assert prompt_of(pilot).text == "What is it?" and not ChatStore().search()
        assert [file.name for file in pilot.app.chat.attachments] == ["a.png"]


async def test_versions_are_a_key_apart_and_a_reply_is_edited_and_summed_up(start, tiny_model):
    saved_chat("Q", "first reply", model=tiny_model)
    async with start(chat_id=1) as pilot:
        await until(pilot, "first reply")
        await send(pilot, "/retry")
        await until(pilot, "version 2 of 2")
        await pilot.press("left")
        await until(pilot, "first reply")
        await send(pilot, "/edit")
        await send(pilot, ", edited")
        await until(pilot, "version 3 of 3 · edited")
        await pilot.press("ctrl+g", "left", "escape")
        await until(pilot, lambda: saved()[1].text == "Turn 1: Q")
        await pilot.press("alt+s")
        await answered(pilot, 3)
        assert "in place of the messages above" in screen_text(pilot.app)
        await pilot.press("ctrl+f", *"first", "space", "e", "enter")
        await until(pilot, "version 3 of 3")


async def test_a_summary_is_offered_also_when_the_context_cut_the_reply(start):
    async with start() as pilot:
        await send(pilot, script(pieces=["So"], prompt_tokens=4095, stop_reason="context_full"))
        await until(pilot, "nearly full · Alt+S summarise · Ctrl+↓ continue")


async def test_a_lost_peer_is_named_and_the_reply_goes_on(start):
    async with start() as pilot:
        await send(pilot, script(pieces=["half "], lose_peer=True))
        assert "holds a part of the model, was lost" in screen_text(pilot.app) and saved()[1].text == "half "
        await until(pilot, "continues it, and Ctrl+R")
        await pilot.press("ctrl+down")
        await until(pilot, "continued")
    assert [one.text for one in saved()[1:]] == ["half half "] and not saved()[1].is_cut


async def test_a_persona_is_saved_and_used_in_another_chat(start):
    potter = ChatOptions("Be brief.", {"temperature": 0.2})
    async with start() as pilot:
        for text in ("/system Be brief.", "/set temperature 0.2", "/set context 9"):
            await send(pilot, text)
        await until(pilot, "F6 has the other settings")
        prompt_of(pilot).clear()
        await send(pilot, "/save Potter", wait=False)
        await until(pilot, "Name it.")
        await pilot.press("enter")
        await send(pilot, "/new")
        await until(pilot, lambda: pilot.app.chat.conversation.options == ChatOptions())
        await pilot.press("alt+p")
        await until(pilot, "temperature=0.2")
        await pilot.press("enter")
        await send(pilot, "hello")
        assert ChatStore().load(1).options == potter
        await pilot.press("alt+p", "d")
        await until(pilot, "Delete it?")
        await pilot.press("y")
        await until(pilot, "None is saved yet")
        await pilot.press("escape")
        await send(pilot, "/continue")
        assert [one[9:] for one in pilot.app.notices if "nothing" in one] == ["/continue does nothing now."]
    assert Personas(ChatStore().database).all() == {}


async def test_the_app_starts_on_the_last_model_while_it_is_there(start, tiny_model):
    last = Path(shutil.copy(tiny_model, "last.gguf")).absolute()
    for model in (str(last), None):
        async with start(model) as pilot:
            await send(pilot, "hello")
            assert pilot.app.session.model.path == str(last)
    last.unlink()
    async with start(None) as pilot:
        await until(pilot, lambda: any("last is gone" in notice for notice in pilot.app.notices))
        assert pilot.app.chat is None
