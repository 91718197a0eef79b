"""Start-up, opening, searching and streaming with many saved chats. Run it as tests/benchmarks.py is run."""

import asyncio
import os
import statistics
import tempfile
import time
from itertools import islice
from pathlib import Path

from benchmarks import MODEL, REPLY, seconds_until

from redkiln.app.chat.store import ChatStore
from redkiln.app.library.hub.obtain import obtain
from redkiln.app.tui.app import RedkilnApp
from redkiln.app.tui.common.collector import collect_rarely
from redkiln.engine.common.units import size
from redkiln.engine.text.filler import endless_sentences
from support.chats import chat_of
from support.pilot import screen_text
from support.scripted_worker import start_scripted_worker

CHATS, MESSAGES, LONG_CHAT = 1000, 20, 500
RUNS, STREAM_S = 5, 4
SIZE = (160, 50)
SEARCHES = {"a rare word": "zirconium", "a word in every chat": "the", "signs, by a scan": "窯"}


def fill(model):
    sentences = endless_sentences(0)

    def prose(count):
        return " ".join(islice(sentences, count))

    def exchange():
        steps = "\n".join(f"- **{number}** {prose(1)}" for number in range(3))
        return prose(2), f"{prose(4)}\n\n{steps}\n\n```python\nfor kiln in kilns:\n    kiln.fire()\n```\n\n{prose(3)}"

    with ChatStore() as store:
        for _ in range(CHATS - 1):
            store.save(chat_of(*(text for _ in range(MESSAGES // 2) for text in exchange()), model=model), False)
        texts = [text for _ in range(LONG_CHAT // 2) for text in exchange()]
        texts[LONG_CHAT // 2] += " zirconium 窯"
        texts[-1] += " Finis."
        store.save(chat := chat_of(*texts, model=model))
    return chat.id


async def waited(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.005)


async def timed(app, act, text):
    """Until `text` is on the screen."""
    assert text not in screen_text(app)
    started = time.perf_counter()
    act()
    await waited(lambda: text in screen_text(app))
    return time.perf_counter() - started


async def browse(long_chat):
    """In a new app, so that what is imported or cached on first use counts in the first run."""
    app, times = RedkilnApp(MODEL, start_worker=start_scripted_worker), {}
    async with app.run_test(size=SIZE) as pilot:
        await waited(lambda: app.session and app.session.loaded)
        await pilot.pause(0.5)
        times["open the long chat"] = await timed(app, lambda: app.screen.open_conversation(long_chat), "Finis.")
        await pilot.pause(0.5)
        times["open the list"] = await timed(app, lambda: app.simulate_key("ctrl+f"), f"{CHATS:,} saved")
        field = app.screen.query_one("Input")
        for name, words in SEARCHES.items():
            await pilot.pause(0.3)
            found = f" {len(ChatStore().search(words)):,} found"
            times[f"search: {name}"] = await timed(app, lambda words=words: setattr(field, "value", words), found)
        await pilot.pause(0.3)
        started = time.perf_counter()
        app.simulate_key("enter")
        await waited(lambda: app.screen is app.chat and "zirconium" in screen_text(app))
        times["open at a found message"] = time.perf_counter() - started
    return times


async def stream(chat_id):
    app = RedkilnApp(MODEL, start_worker=start_scripted_worker)
    async with app.run_test(size=SIZE) as pilot:
        await waited(lambda: app.session and app.session.loaded)
        if chat_id:
            await timed(app, lambda: app.screen.open_conversation(chat_id), "Finis.")
        screen, prompt = app.screen, app.screen.query_one("Prompt")
        prompt.insert(REPLY)
        await pilot.press("enter")
        await waited(lambda: screen._reply and screen._reply.generated_tokens)
        reply, delays, gaps = screen._reply, [], []

        async def watch_frames():
            while True:
                drawn, at = reply.generated_tokens, time.perf_counter()
                await waited(lambda drawn=drawn: reply.generated_tokens > drawn)
                gaps.append(time.perf_counter() - at)

        watcher = asyncio.create_task(watch_frames())
        started, before = time.perf_counter(), reply.generated_tokens
        while (pressed := time.perf_counter()) - started < STREAM_S:
            app.simulate_key("x")
            await waited(lambda: len(prompt.text) > len(delays))
            delays.append(time.perf_counter() - pressed)
            await asyncio.sleep(0.1)
        rate = (reply.generated_tokens - before) / (time.perf_counter() - started)
        watcher.cancel()
        app.simulate_key("escape")
        await waited(lambda: not screen.replying)
        chat = screen.conversation.chat  # the next run starts from the same chat
        chat.discarded, chat.messages = chat.messages[-2:], chat.messages[:-2]
        screen.conversation.save()
    return [rate], gaps, delays


def describe_streams(runs):
    rates, gaps, delays = ([value for run in measure for value in run] for measure in zip(*runs, strict=True))
    return f"{statistics.median(rates):.0f} tok/s drawn; between frames {spread(gaps)}; a key {spread(delays)}"


def spread(seconds):
    return f"{statistics.median(seconds) * 1e3:.0f} ms (at worst {max(seconds) * 1e3:.0f})"


def first_paint():
    return spread([seconds_until(b"tok/s", "chat", MODEL) for _ in range(RUNS)])


def main():
    collect_rarely()
    *_, model = obtain(MODEL)
    print(f"load average: {os.getloadavg()[0]:.2f}")
    print(f"first paint, no chats: {first_paint()}")
    long_chat = fill(Path(model.path))
    print(f"first paint, {CHATS:,} chats in {size(ChatStore().database.path.stat().st_size)}: {first_paint()}")
    runs = [asyncio.run(browse(long_chat)) for _ in range(RUNS)]
    for name in runs[0]:
        print(f"{name}: {spread([times[name] for times in runs])}")
    # In turn, so that a change in the machine's load meets both alike.
    empty, long = zip(*([asyncio.run(stream(chat)) for chat in (None, long_chat)] for _ in range(RUNS)), strict=True)
    print(f"streaming, empty chat: {describe_streams(empty)}")
    print(f"streaming, {LONG_CHAT} messages: {describe_streams(long)}")
    print(f"load average: {os.getloadavg()[0]:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["REDKILN_HOME"] = home
        main()
