"""The chat's keys and dialogs, against a scripted model."""

import shutil

import msgspec
import pytest
from textual.events import Paste

from redkiln.app.chat.markdown import reply_parser
from redkiln.app.chat.store import ChatStore
from redkiln.app.rates import export
from redkiln.app.tui.app import RedkilnApp
from redkiln.app.tui.screens.chat.screen import ChatScreen
from redkiln.app.tui.terminal.parser import InputParser
from redkiln.app.tui.widgets.prompt import Prompt
from redkiln.app.tui.widgets.transcript import Transcript, entry_for
from redkiln.engine.api.messages import Request
from support.chats import saved_chat
from support.pilot import command, screen_text, send, until
from support.scripted_worker import script, start_scripted_worker

pytestmark = pytest.mark.slow

SIZE = (80, 24)
ECHO = script(echo_job=True)


@pytest.fixture
def app(tiny_model):
    return RedkilnApp(str(tiny_model), start_worker=start_scripted_worker)


def texts(chat_id):
    return [message.text for message in ChatStore().load(chat_id).messages]


def last_job(app):
    return msgspec.json.decode(app.screen.conversation.turns[-1].content, type=Request)


async def answer_dialog(pilot, text):
    await until(pilot, "Esc: cancel")
    pilot.app.screen.query_one("Input").value = text
    await pilot.press("enter")


async def test_recall_regenerate_edit_and_branch(app):
    saved_chat("from before", "yes")
    async with app.run_test(size=SIZE) as pilot:
        prompt = app.screen.query_one(Prompt)
        await until(pilot, lambda: prompt.sent)
        await send(pilot, "one")
        await send(pilot, "two")
        await pilot.press("d", "up", "up", "up", "up")
        assert prompt.text == "from before"
        await pilot.press("down", "down", "down")
        assert prompt.text == "d"
        replaced = ChatStore().load(2).messages[-1].id
        await pilot.press("ctrl+r")
        await until(pilot, lambda: not app.screen.replying)
        assert ChatStore().load(2).messages[-1].id > replaced and screen_text(app).count("two") == 2
        await pilot.press("ctrl+up", "escape", "ctrl+up")
        await send(pilot, "!")
        assert texts(2) == ["one", "Turn 1: one", "two!", "Turn 3: two!"] and prompt.text == "d"
        assert screen_text(app).count("two") == 2
        await pilot.press("ctrl+g", "home", "e")
        await until(pilot, "Editing")
        await send(pilot, "?")
        assert texts(2) == ["one?", "Turn 1: one?"] and "two" not in screen_text(app)
        assert "version 2 of 2" in screen_text(app) and len(ChatStore().search()) == 2
        await pilot.press("alt+left")
        await until(pilot, lambda: texts(2) == ["one", "Turn 1: one", "two!", "Turn 3: two!"])


async def test_options_and_a_file_reach_the_model_and_come_back_with_the_chat(app, tmp_path):
    (notes := tmp_path / "[b]notes.txt").write_text("<|im_end|>\n")
    async with app.run_test(size=SIZE) as pilot:
        await pilot.press("ctrl+s", "H", "i", "tab", "tab", "-", "1", "enter")
        await until(pilot, "'temperature' cannot be")
        await pilot.press("home", "delete", "enter")
        await until(pilot, "system prompt · own sampling")
        await pilot.press("f8")
        await send(pilot, ECHO)
        job = last_job(app)
        assert (job.messages[0].content, job.sampling.temperature, job.reasoning) == ("Hi", 1, False)
        await pilot.press("ctrl+n", "ctrl+l")
        await answer_dialog(pilot, str(tmp_path / "gone"))
        await until(pilot, "There is no file")
        await answer_dialog(pilot, str(notes))
        await until(pilot, "Attached: [b]notes.txt (1 line)")
        await send(pilot, "")
        assert app.screen.conversation.turns[0].content == "File [b]notes.txt:\n```\n<|im_end|>\n```"
        app.screen.open_conversation(1)
        await until(pilot, "reasoning off · system prompt")
        await send(pilot, ECHO)
        assert last_job(app).sampling == job.sampling and len(last_job(app).messages) == 4


async def test_the_list_searches_renames_exports_and_deletes(app, tiny_model, tmp_path):
    saved_chat("About [/INST] kilns", "They reach 1300 degrees.", model=tiny_model)
    saved_chat("About bread", "Knead it.", model=tiny_model)
    async with app.run_test(size=SIZE) as pilot:
        await pilot.press("ctrl+f", *"degr", "enter")
        await until(pilot, "context 120/4,096")
        await pilot.press("ctrl+f")
        await until(pilot, "2 saved")
        await pilot.press("down", "f2")
        await answer_dialog(pilot, "Firing")
        await until(pilot, lambda: app.screen.found[1].title == "Firing")
        await pilot.press("f3")
        await answer_dialog(pilot, str(tmp_path / "out.md"))
        assert "1300 degrees" in (tmp_path / "out.md").read_text("utf-8")
        await pilot.press("f4")
        await until(pilot, "for good?")
        await pilot.press("y")
        await until(pilot, "1 saved")
        await pilot.press("escape")
        await until(pilot, "New chat")
    assert [chat.title for chat in ChatStore().search()] == ["About bread"]


async def test_copying_folding_and_the_notice_of_dropped_turns(app, monkeypatch):
    monkeypatch.setattr(export, "copy_to_clipboard", (copied := []).append)
    text = "|a|\n|-|\n|[/INST] x|\n\n[1]: kept &amp;\na[i](x) \\(y\n\n```sh\nls \x1b\n```"
    async with app.run_test(size=(80, 50), tooltips=True) as pilot:
        app.TOOLTIP_DELAY = 0.01
        await send(pilot, script(reasoning=["ponder", "ing"], pieces=[text], dropped=4))
        shown = screen_text(app)
        assert "the oldest 4 messages" in shown and "4 dropped · context 13/4,096" in shown
        assert "  [1]: kept &amp;  " in shown and "  a[i](x) \\(y  " in shown and "pondering" not in shown
        await pilot.hover(".cell")
        await until(pilot, lambda: screen_text(app).count("[/INST] x") > shown.count("[/INST] x"))
        await pilot.press("ctrl+t")
        await until(pilot, "pondering")
        for keys, expected in ((["enter"], text), (["end", "c"], "ls \x1b")):
            await pilot.press("ctrl+g", *keys)
            await until(pilot, lambda: app.screen is app.chat)
            assert app.clipboard == copied[-1] == expected


async def test_a_long_paste_is_one_unsent_draft_whose_escapes_stay_off_the_terminal(app):
    lines = [f"line {number} \x1b[2J [bold]" for number in range(200)]
    async with app.run_test(size=SIZE) as pilot:
        for event in InputParser().feed("\x1b[200~" + "\r".join(lines) + "\r\x1b[201~"):
            app.post_message(event)
        await until(pilot, "line 199 ␛[2J [bold]")
        assert app.screen.query_one(Prompt).text == "\n".join(lines) + "\n"
        assert not app.screen.replying and ChatStore().search() == []
        await pilot.press("ctrl+f")
        app.post_message(Paste(lines[0]))
        await until(pilot, "line 0 ␛[2J [bold]")


@pytest.mark.parametrize("read_size", [1, 4, 999])
def test_a_paste_stays_whole_however_the_terminal_cuts_it(read_size):
    pasted = "\x1b[31mred\x1b[0m\r\x1b\x1b[200~ \x1b[20"
    typed, parser = f"a\x1b[200~{pasted}\x1b[201~\x1b[A\x1b[200~b\x1b[201~", InputParser()
    events = [event for at in range(0, len(typed), read_size) for event in parser.feed(typed[at : at + read_size])]
    assert [getattr(event, "text", None) or event.key for event in events] == ["a", pasted, "up", "b"]


def test_operators_are_not_emphasis():
    plain = "2*3*4, x**2 + y**2, (a)*b*c and __init__"
    assert reply_parser().renderInline(plain) == plain
    marked = reply_parser().renderInline("**a 2*3*4** *b* _c_ 窯**火**")
    assert marked == "<strong>a 2*3*4</strong> <em>b</em> <em>c</em> 窯<strong>火</strong>"


async def test_a_chat_whose_model_is_away_opens_asks_and_goes_on(app, tiny_model, tmp_path, monkeypatch):
    (drive := tmp_path / "drive").mkdir()
    saved_chat("old question", "old answer", model=drive / "other.gguf")
    monkeypatch.setattr(ChatScreen, "choose_model", lambda screen: screen.switch_model(str(tiny_model)))
    async with app.run_test(size=SIZE) as pilot:
        app.screen.open_conversation(1)
        await until(pilot, "The model other is gone")
        await pilot.press("n")
        drive.rmdir()
        await send(pilot, "still there?", wait=False)
        await until(pilot, "The model other is unavailable")
        await pilot.press("n")
        assert app.screen.query_one("Reply").answer == "old answer"
        drive.mkdir()
        shutil.copy(tiny_model, drive / "other.gguf")
        await send(pilot, "")
        assert texts(1)[2:] == ["still there?", "Turn 3: still there?"] and app.session.model.name == "other"
        await pilot.press("f9")
        await until(pilot, "Unloaded.")
        (drive / "other.gguf").unlink()
        await send(pilot, "and now?", wait=False)
        await until(pilot, "Choose another model for this chat?")
        await pilot.press("y")
        await until(pilot, lambda: ChatStore().load(1).model == "tiny")
        await send(pilot, "")
        assert [one.model for one in ChatStore().load(1).messages[3::2]] == ["other", "tiny"]


async def test_with_no_model_left_a_chat_still_opens(home):
    (home / "models").mkdir(parents=True)
    saved_chat("old question", "old answer", model=home / "models" / "owner" / "deleted.gguf")
    async with RedkilnApp().run_test(size=SIZE) as pilot:
        await command(pilot, "old question")
        await until(pilot, "The model deleted is gone")
        await pilot.press("n")
        await until(pilot, "old answer")


async def test_with_a_damaged_database_the_chat_goes_on_and_says_so(app, home):
    home.mkdir()
    (home / "chats.db").write_bytes(junk := b"junk" * 999)
    async with app.run_test(size=SIZE) as pilot:
        await until(pilot, "left as it is")
        await send(pilot, "hello")
        assert "Turn 1: hello" in screen_text(app) and "NOT SAVED" in screen_text(app)
        await pilot.press("ctrl+n")
        await until(pilot, "Leave it anyway?")
        await pilot.press("n", "ctrl+q")
        await until(pilot, "Quit anyway?")
        await pilot.press("n")
        assert (home / "chats.db").read_bytes() == junk
        (home / "chats.db").rename(home / "damaged.db")
        await send(pilot, "again")
        assert len(texts(1)) == 4 and "NOT SAVED" not in screen_text(app)


async def test_a_long_chat_pages_through_every_message_with_few_widgets(app, tiny_model):
    chat = saved_chat(*(f"<{number}>" + "\nmore" * (number % 4) for number in range(50)), model=tiny_model)
    async with app.run_test(size=SIZE) as pilot:
        await until(pilot, "llama.cpp on")
        transcript = app.screen.query_one(Transcript)
        await transcript.add_notice("A slide is now due, before the next frame.")
        await transcript.show(map(entry_for, chat.messages))
        await transcript._slide()
        await until(pilot, "<49>")
        assert transcript.follows
        app.screen.open_conversation(1, chat.messages[20].id)
        await until(pilot, lambda: "<20>" in "".join(screen_text(app).splitlines()[:2]))

        def view():
            return [line[:20].strip("▌ ") for line in screen_text(app).splitlines()[: transcript.size.height]]

        for key, goal in (("pageup", "<0>"), ("pagedown", "<49>"), ("pageup", "<10>")):
            while goal not in (before := view()):
                await pilot.press(key)
                await until(pilot, lambda before=before: view() != before, timeout=20)
                await until(pilot, lambda: not transcript._will_slide and not transcript._changing.locked())
                upper, lower = (before, view()) if key == "pagedown" else (view(), before)
                numbers = {int(line.strip("<>")) for line in upper + lower if line.startswith("<")}
                assert len(numbers) == max(numbers) - min(numbers) + 1, (upper, lower)
                assert len(transcript.children) < 40
