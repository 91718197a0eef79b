"""A chat holds what was said, in order. What was not sent stays a draft, and what was deleted is gone."""

import os
import shutil
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from msgspec.structs import replace

from redkiln.app.chat.attachments import Attachment
from redkiln.app.chat.recorded import RecordedConversation
from redkiln.app.chat.records import ChatMessage, ChatOptions
from redkiln.app.chat.store import ChatStore
from redkiln.app.session.session import Session
from redkiln.app.tui.app import RedkilnApp
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.text.window import Fitted
from support.chats import chat_of, saved_chat
from support.in_process import redkiln
from support.pilot import send, until
from support.scripted_worker import script, start_scripted_worker

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def session(tiny_model):
    with Session(str(tiny_model), {}, start_scripted_worker) as shared:
        yield shared


@pytest.fixture
def window(session, tiny_model):
    """Call it to open chat 1."""
    saved_chat("Q0", "A0", model=tiny_model)
    with ChatStore() as store:
        yield lambda: RecordedConversation(session, store, store.load(1))


@pytest.fixture
def start(tiny_model):
    return lambda: RedkilnApp(str(tiny_model), start_worker=start_scripted_worker).run_test(size=(80, 24))


def stored():
    store = ChatStore()
    return {one.id: [message.text for message in store.load(one.id).messages] for one in store.search()}


def prompt_of(pilot):
    return pilot.app.chat.query_one("Prompt")


async def test_a_message_that_was_handed_back_is_no_turn(start):
    async with start() as pilot:
        await send(pilot, script(refuse="too long"))
        assert stored() == {}
        prompt_of(pilot).clear()
        await send(pilot, "one")
        await send(pilot, script(endless_prefill=True), wait=False)
        await until(pilot, "Reading the prompt")
        await pilot.press("escape")
        await until(pilot, lambda: not pilot.app.chat.replying)
        prompt_of(pilot).clear()
    assert list(stored().values()) == [["one", "Turn 1: one"]]


def test_a_message_that_is_unanswered_refused_or_replaced_pushes_nothing_out(window):
    def dropped(events):
        return next(event.dropped_turns for event in list(events) if isinstance(event, Fitted))

    (killed := window()).ask("never answered")
    killed.save()
    chat = window()
    with pytest.raises(RedkilnError):
        list(chat.send(script(dropped=2, refuse="no")))
    assert dropped(chat.send("Q1")) == 0
    assert stored() == {1: ["Q0", "A0", "never answered", "Q1", "Turn 3: Q1"]}
    assert dropped(chat.send(script(dropped=2, pieces=["A2"]))) == 2
    assert dropped(chat.answer(chat.ask("shorter", instead_of=chat.latest_question))) == 0


def test_two_windows_never_interleave(window):
    first, second = window(), window()
    waiting = first.ask("Q1")
    first.save()
    with pytest.raises(RedkilnError):
        list(second.send(script(refuse="the GPU is taken")))
    assert stored() == {1: ["Q0", "A0", "Q1"]}
    list(second.send("Q2"))
    list(first.answer(waiting))
    assert sorted(stored().values()) == [["Q0", "A0", asked, f"Turn 3: {asked}"] for asked in ("Q1", "Q2")]
    assert {one.title for one in ChatStore().search()} == {"Q0", "Q0 (copy)"}


def test_a_window_that_is_behind_undoes_nothing(window):
    first, second, third = window(), window(), window()
    first.set_options(ChatOptions("Be brief."))
    list(first.send("Q1"))
    second.save()
    list(second.answer(second.ask_again()))
    assert stored() == {1: ["Q0", "A0", "Q1", "Turn 4: Q1"], 2: ["Q0", "Turn 1: Q0"]}
    assert ChatStore().load(1).options.system == "Be brief."
    first.store.delete(1)
    third.save()
    assert list(stored()) == [2]


async def test_an_idle_window_follows_the_other(start):
    async with start() as pilot:
        await send(pilot, "one")
        with ChatStore() as store:
            (chat := store.load(1)).messages += chat_of("two", "said elsewhere").messages
            store.save(chat)
        await until(pilot, "said elsewhere", timeout=10)
        await send(pilot, "three")
    assert stored() == {1: ["one", "Turn 1: one", "two", "said elsewhere", "three", "Turn 5: three"]}


async def test_recalling_a_prompt_loses_neither_the_draft_nor_a_change(start):
    saved_chat("old", "answer")
    async with start() as pilot:
        prompt = prompt_of(pilot)
        await until(pilot, lambda: prompt.sent)
        await pilot.press("d", "up", "!", "down")
        assert prompt.text == "d"
        await pilot.press("up")
        await send(pilot, "")
        assert stored()[2][0] == "old!" and prompt.text == "d"
        await pilot.press("up", "ctrl+up", "escape")
        assert prompt.text == "d"


async def test_a_draft_outlasts_quitting_and_is_gone_once_sent(start, home):
    async with start() as pilot:
        await send(pilot, "one")
        pilot.app.chat.attachments.append(notes := Attachment("notes.txt", "cone 6"))
        await pilot.press("d", "ctrl+up", "!", "ctrl+q")
    async with start() as pilot:
        await until(pilot, lambda: prompt_of(pilot).text == "d\n\none!", timeout=10)
        assert pilot.app.chat.attachments == [notes]
        await send(pilot, "")
    assert not list(home.glob("drafts/*.json"))


def test_each_window_has_its_own_draft_and_a_stored_one_opens_whole(home):
    from redkiln.app.chat.drafts import Draft, DraftFile

    (home / "drafts").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("stored") / "v2" / "draft.json", home / "drafts" / "1.json")
    first, second, third, fourth = (DraftFile() for _ in range(4))
    draft = first.take_up()
    assert draft == Draft("How hot is a 窯?", (Attachment("notes.txt", "cone 6\n"),))
    assert not second.take_up()
    second.save(other := replace(draft, text="another"))
    first.close(), second.close()
    assert {third.take_up(), fourth.take_up()} == {draft, other}
    third.close(), fourth.close()


def test_deleted_and_replaced_words_leave_the_disk(home):
    def on_disk(word):
        return any(word in path.read_bytes() for path in home.glob("chats.db*"))

    with ChatStore() as store:
        for number in range(12):
            store.save(kept := chat_of(f"question {number} " + "zebrafish " * (number == 5), "an answer " * 200))
        store.delete(6)
        assert not on_disk(b"ebrafish")
        kept.messages.append(ChatMessage("user", "quokka"))
        store.save(kept)
        kept.discarded.append(kept.messages.pop())
        store.save(kept)
    assert not on_disk(b"uokka") and len(ChatStore().search("question")) == 11


@contextmanager
def without_roots_rights():
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.mark.skipif(sys.platform == "win32", reason="sets POSIX permissions")
@pytest.mark.parametrize("has_crashed", [False, True])
def test_a_read_only_home_lists_searches_and_exports(home, monkeypatch, has_crashed):
    commands = [("chats",), ("chats", "search", "kiln"), ("chats", "export", 1)]
    with ChatStore() as store, tempfile.TemporaryDirectory() as backup:
        store.save(chat_of("How hot is a kiln?", "Very."))
        expected = [redkiln(*command).stdout for command in commands]
        if not has_crashed:
            store.close()
        for path in filter(Path.exists, (home / "chats.db", home / "chats.db-wal")):
            Path(shutil.copy(path, backup)).chmod(0o444)
        Path(backup).chmod(0o555)
        monkeypatch.setenv("REDKILN_HOME", backup)
        with without_roots_rights():
            assert [redkiln(*command).stdout for command in commands] == expected
            assert redkiln("chats", "delete", 1).returncode == 1
    assert all("kiln" in text for text in expected)


def test_an_export_follows_a_link_and_spares_a_model(tmp_path):
    saved_chat("How hot is a kiln?", "Very.")
    (real := tmp_path / "real.md").write_text("notes")
    (link := tmp_path / "link.md").symlink_to(real)
    assert "--force" in redkiln("chats", "export", 1, "--out", link).stderr and real.read_text() == "notes"
    assert redkiln("chats", "export", 1, "--out", link, "--force").returncode == 0
    assert link.is_symlink() and "kiln" in real.read_text()
    real.write_bytes(b"GGUF....")
    assert "it is a model" in redkiln("chats", "export", 1, "--out", link, "--force").stderr


async def test_the_app_asks_before_an_export_replaces_a_file(start, tmp_path):
    (notes := tmp_path / "notes.md").write_text("mine")
    async with start() as pilot:
        await send(pilot, "one")
        await pilot.press("f12")
        await until(pilot, "Esc: cancel")
        pilot.app.screen.query_one("Input").value = str(notes)
        for answer in ("n", "\N{CYRILLIC SMALL LETTER EN}"):  # on the Y key
            await pilot.press("enter")
            await until(pilot, "Replace it?", timeout=10)
            assert notes.read_text() == "mine"
            await pilot.press(answer)
        await until(pilot, lambda: pilot.app.screen is pilot.app.chat, timeout=10)
    assert "Turn 1: one" in notes.read_text()
