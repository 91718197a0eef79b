import psutil
import pytest
from textual.widgets import Markdown

from redkiln.app.chat.store import ChatStore
from redkiln.app.library.hub.obtain import STARTER
from redkiln.app.tui.app import RedkilnApp
from redkiln.app.tui.widgets.prompt import Prompt
from redkiln.app.tui.widgets.transcript import Transcript
from support.chats import saved_chat
from support.pilot import screen_text, send, until
from support.scripted_worker import script, start_scripted_worker

pytestmark = pytest.mark.slow

SIZE = (80, 24)


@pytest.fixture
def scripted(tiny_model):
    return RedkilnApp(str(tiny_model), start_worker=start_scripted_worker)


async def test_smollm2_answers(smollm2):
    app = RedkilnApp(str(smollm2), {"temperature": 0, "max_tokens": 7})
    async with app.run_test(size=SIZE) as pilot:
        assert isinstance(app.focused, Prompt)
        await pilot.press(*"What is the capital of France?", "enter")
        await until(pilot, "7 tokens ·")
        assert "The capital of France is Paris." in screen_text(app)
        status = "\n".join(screen_text(app).splitlines()[-3:-1])
        assert all(part in status for part in ("SmolLM2-135M", "llama.cpp · CPU", "tok/s", "VRAM n/a", " GiB"))
        assert "n/a tok/s" not in status
        worker = psutil.Process(app.session.worker_pid)
    assert not worker.is_running()


async def test_going_back_to_a_chat_keeps_the_worker_and_reads_only_the_new_message(smollm2):
    """The first chat has outgrown its context, so its prompt no longer starts with its first message."""
    kilns = [f"Kiln {number} is fired to cone six, and then cools slowly over night." for number in range(28)]
    saved_chat(*kilns, model=smollm2), saved_chat(*(text.replace("Kiln", "Oven") for text in kilns[:2]), model=smollm2)
    app = RedkilnApp(overrides={"temperature": 0, "max_tokens": 2, "context": 256, "threads": 1}, chat_id=1)
    async with app.run_test(size=SIZE) as pilot:
        replies, workers = [], set()
        for chat_id in (1, 2, 1, 2):
            if replies:
                app.chat.open_conversation(chat_id)
            await until(pilot, lambda chat_id=chat_id: app.chat.conversation.chat.id == chat_id)
            await send(pilot, "Which is the hottest? " * 7)
            replies.append(ChatStore().load(chat_id).messages[-1].finished)
            workers.add(app.session.worker_pid)
    assert len(workers) == 1 and all(workers)
    for first, second in zip(replies[:2], replies[2:], strict=True):
        assert second.cached_tokens >= first.prompt_tokens > 80


async def test_the_first_run_offers_the_starter_and_opens_the_chat(hub, tiny_model):
    hub.repos[STARTER.partition(":")[0]] = {"starter-Q8_0.gguf": tiny_model.read_bytes()}
    app = RedkilnApp()
    async with app.run_test(size=SIZE) as pilot:
        await until(pilot, "Download the starter model")
        assert hub.downloads == []
        await pilot.press("enter")
        await until(pilot, "llama.cpp · CPU")
        assert isinstance(app.focused, Prompt)
    async with RedkilnApp().run_test(size=SIZE) as pilot:
        await until(pilot, "llama.cpp · CPU")
    assert len(hub.downloads) == 1


async def test_a_failed_download_leaves_the_app_and_the_message(no_network):
    app = RedkilnApp("owner/model")
    async with app.run_test(size=SIZE) as pilot:
        await send(pilot, "hello")
        assert "Cannot reach" in screen_text(app)
        assert app.screen.query_one(Prompt).text == "hello"
        await pilot.press("ctrl+o")
        await until(pilot, "No model is on this PC yet")


async def test_a_killed_worker_costs_no_turn_and_the_next_message_reloads(scripted):
    async with scripted.run_test(size=(80, 40)) as pilot:
        await send(pilot, "first")
        await send(pilot, script(pieces=["partial "], repeat=9999, rate=50), wait=False)
        await until(pilot, "partial partial")
        psutil.Process(scripted.session.worker_pid).kill()
        await until(pilot, lambda: not scripted.screen.replying)
        await until(pilot, "process ended")
        await send(pilot, "third")
        assert "Turn 1: first" in screen_text(scripted) and "Turn 5: third" in screen_text(scripted)
        psutil.Process(scripted.session.worker_pid).kill()
        await until(pilot, "not loaded")
        await send(pilot, "fourth")
        assert "Turn 7: fourth" in screen_text(scripted)


async def test_escape_stops_a_reply_and_keeps_it_while_keys_still_type(scripted):
    async with scripted.run_test(size=SIZE) as pilot:
        await send(pilot, script(pieces=["word "], repeat=99999, rate=50), wait=False)
        await until(pilot, "word word")
        worker = scripted.session.worker_pid
        await pilot.press("h", "ctrl+j", "i", "enter", "escape")
        await until(pilot, "stopped")
        assert scripted.session.worker_pid == worker
        assert scripted.screen.conversation.turns[-1].content.startswith("word word")
        assert scripted.screen.query_one(Prompt).text == "h\ni"


async def test_escape_stops_a_prefill_and_hands_the_message_back(scripted):
    async with scripted.run_test(size=SIZE) as pilot:
        await send(pilot, message := script(endless_prefill=True), wait=False)
        await until(pilot, "Reading the prompt: 128 of 4,096 tokens")
        await pilot.press("escape")
        await until(pilot, lambda: scripted.screen.query_one(Prompt).text == message)
        assert scripted.screen.conversation.turns == [] and scripted.session.worker_pid
        await until(pilot, "context 0/4,096")


@pytest.mark.parametrize("failure", ["refuse", "crash"])
async def test_an_engine_error_is_shown_and_the_chat_goes_on(scripted, failure):
    async with scripted.run_test(size=SIZE) as pilot:
        await send(pilot, script(**{failure: "bad [/INST] thing"}))
        scripted.screen.query_one(Prompt).clear()
        await until(pilot, "bad [/INST] thing")
        await send(pilot, "again")
        assert "Turn 1: again" in screen_text(scripted)


async def test_markdown_streams_and_model_text_stays_text(scripted):
    text = "# Title\n\nVec<String> [/INST] [bold]x \x1b[2J\n\n```python\nprint(1)\n```\n\nend"
    async with scripted.run_test(size=(80, 50)) as pilot:
        await send(pilot, script(reasoning=["pondering"], pieces=list(text), rate=80))
        reply = screen_text(scripted).partition("Reasoning")[2].partition("╭")[0]
        assert "Vec<String> [/INST] [bold]x \u241b[2J" in reply and "print(1)" in reply
        assert "pondering" not in reply and "```" not in reply and "# Title" not in reply
        assert scripted.screen.query_one(Markdown).query("MarkdownFence")
        assert scripted.screen.conversation.turns[-1].content == text


async def test_output_is_followed_until_the_user_scrolls_away(scripted):
    async with scripted.run_test(size=SIZE) as pilot:
        transcript = scripted.screen.query_one(Transcript)
        await send(pilot, script(pieces=["line\n\n"], repeat=9999, rate=20), wait=False)
        await until(pilot, lambda: transcript.scroll_y > 20)
        await pilot.press("pageup")
        await until(pilot, lambda: not transcript.follows)
        place, height = transcript.scroll_y, transcript.max_scroll_y
        await until(pilot, lambda: transcript.max_scroll_y > height + 6)
        assert transcript.scroll_y == place
