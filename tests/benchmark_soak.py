"""Many turns, random stops and model switches. Exits with 1 unless memory, files, threads and processes stay flat.

The first half of the turns has all the switches. The second half stays with one worker, since a switch would hide
that worker's own leaks. It works in a temporary folder, unless REDKILN_HOME is set.
"""

import argparse
import asyncio
import os
import random
import sys
import tempfile
import time
from collections import Counter
from itertools import cycle, islice

import psutil

from redkiln.app.config.file import parse_assignments
from redkiln.app.library.hub.obtain import obtain
from redkiln.engine.runtimes.routes import start_worker
from redkiln.engine.text.filler import endless_sentences
from support.flatness import Gauge, report
from support.leaks import leak, start_leaky_worker
from support.soak_chats import in_the_app, through_a_session

MODELS = ["synthetic:tiny-llama", "synthetic:tiny-qwen3moe", "synthetic:tiny-qwen35moe"]
SHARE_STOPPED = 0.4


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--model", action="append", help="may be repeated; three tiny ones by default")
    parser.add_argument("--turns", type=int, default=500)
    parser.add_argument("--switches", type=int, default=50)
    parser.add_argument("--no-tui", action="store_true", help="through Session, without Textual")
    parser.add_argument("--leak", choices=["app", "worker"], help="plant leaks there, which must be found")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_intermixed_args()
    if not 0 <= arguments.switches <= arguments.turns // 2:
        parser.error("--switches can be at most half of --turns")
    return arguments


async def soak(arguments):
    models = [list(obtain(spec))[-1].path for spec in arguments.model or MODELS]
    overrides = parse_assignments(["max_tokens=96", "context=2048", *arguments.settings])
    start = start_leaky_worker if arguments.leak == "worker" else start_worker
    chance, sentences, gauge = random.Random(arguments.seed), endless_sentences(arguments.seed), Gauge(overrides)
    switch_turns = {(count + 1) * (arguments.turns // 2) // arguments.switches for count in range(arguments.switches)}
    next_models, endings, reply_s = cycle(models), Counter(), 0.1
    model, series, workers = next(next_models), {"app": [], "one worker": []}, set()
    before = gauge.of_card()
    async with (through_a_session if arguments.no_tui else in_the_app)(model, overrides, start) as chat:
        for turn in range(arguments.turns):
            if turn in switch_turns:
                await chat.switch(model := next(next_models))
            stop_after_s = chance.uniform(0, reply_s) if chance.random() < SHARE_STOPPED else None
            started = time.monotonic()
            endings[await chat.turn(" ".join(islice(sentences, chance.randint(1, 3))), stop_after_s)] += 1
            reply_s = time.monotonic() - started if stop_after_s is None else reply_s
            if arguments.leak == "app":
                leak()
            series["app"].append(gauge.of_app())
            worker = gauge.of_worker(chat.worker_pid)
            if turn == 0 or turn in switch_turns:
                series.setdefault(f"each load of model {models.index(model) + 1}", []).append(worker)
            if turn >= arguments.turns // 2:
                series["one worker"].append(worker)
                workers.add(chat.worker_pid)
        loaded = chat.loaded
    print(f"{arguments.turns} turns and {len(switch_turns)} switches, with {loaded.engine} on {loaded.device}")
    print("endings:", ", ".join(f"{count} {ending}" for ending, count in endings.most_common()))
    series["before and after"] = [before | {"children": 0}, gauge.once_released(before)]
    problems = report(series)
    problems += ["the worker was replaced unasked"] * (len(workers) > 1)
    return problems + ["no reply was stopped"] * (not endings["cancelled"])


def main():
    arguments, started = parse_arguments(), time.monotonic()
    with tempfile.TemporaryDirectory() as home:
        os.environ.setdefault("REDKILN_HOME", home)
        os.environ["REDKILN_OTHER_APPS"] = "off"
        try:
            problems = asyncio.run(soak(arguments))
        finally:
            for child in psutil.Process().children(recursive=True):
                child.kill()
    assert not (arguments.no_tui and "textual" in sys.modules)
    print(f"{time.monotonic() - started:.0f} s.", f"FAILED: {'; '.join(problems)}" if problems else "All is flat.")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
