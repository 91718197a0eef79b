"""What interruptions cost a server on a tiny model: side requests, cut connections, and a killed worker.

python tests/benchmark_server_soak.py

Each of the soak's requests has a schema that allows only its own name, so a reply that went astray shows.
"""

import json
import os
import random
import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import psutil

from support.commands import wait_until
from support.flatness import Gauge, report
from support.models import write_tiny
from support.serving import serve_command

CLIENTS, REQUESTS, KILLED_AT, CONVERSATION_TOKENS = 8, 500, 60, 4000
HTTP = httpx2.Client(trust_env=False, timeout=120)


def share_read_again(url):
    def usage(*texts):
        messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
        reply = HTTP.post(f"{url}/v1/chat/completions", json={"messages": messages, "max_tokens": 4})
        return reply.raise_for_status().json()["usage"]

    long = ""
    while HTTP.post(f"{url}/v1/messages/count_tokens", json=asking(long)).json()["input_tokens"] < CONVERSATION_TOKENS:
        long += f"Kiln {len(long)} is fired to cone six, and cools over night. "
    usage(long)
    usage("Give this chat a title.")
    later = usage(long, "Noted.", "Go on.")
    return later["prompt_tokens"] - later["prompt_tokens_details"]["cached_tokens"], later["prompt_tokens"]


def asking(text):
    return {"messages": [{"role": "user", "content": text}]}


def outcome(url, number):
    name, is_cut, answer = f"reply {number} " * 3, number % 5 == 0, ""
    body = asking(f"Request {number}.") | {"stream": True, "json_schema": {"const": name}}
    headers = {"User-Agent": f"client-{number % CLIENTS}"}
    chunks_left = random.Random(number).randrange(1, 8) if is_cut else sys.maxsize
    with HTTP.stream("POST", f"{url}/v1/chat/completions", json=body, headers=headers) as reply:
        if reply.status_code != 200:
            return f"status {reply.status_code}"
        for chunk in (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {")):
            if "error" in chunk:
                return "told of the crash"
            answer += chunk["choices"][0]["delta"].get("content") or ""
            if not (chunks_left := chunks_left - 1):
                return "cut off" if json.dumps(name).startswith(answer.lstrip()) else "ASTRAY"
    return "right" if json.loads(answer) == name else "ASTRAY"


def soak(server):
    app, gauge, lock = psutil.Process(server.pid), Gauge({}), threading.Lock()
    outcomes, series = Counter(), {"server": [], "worker": []}

    def one(number):
        result = outcome(server.url, number)
        with lock:
            outcomes[result] += 1
            if outcomes.total() == KILLED_AT:
                app.children()[0].kill()
            elif outcomes.total() > 2 * KILLED_AT and outcomes.total() % 10 == 0:
                series["server"].append({"RAM MiB": gauge.of_worker(app.pid)["RAM MiB"]})
                series["worker"].append(gauge.of_worker(app.children()[0].pid))

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(one, range(REQUESTS)))
    HTTP.close()
    wait_until(lambda: len(app.net_connections()) == 1)  # only the one that listens
    print(dict(outcomes))
    failures = outcomes.total() - outcomes["right"] - outcomes["cut off"]
    return not report(series) and not outcomes["ASTRAY"] and failures <= 2


def main(folder):
    os.environ["REDKILN_HOME"], is_good = str(folder / "home"), True
    for kind in ("llama", "qwen35"):
        with serve_command(write_tiny(folder, kind, context=8192), "context=8192", "threads=1") as server:
            read, length = share_read_again(server.url)
        print(f"tiny-{kind}: after a side request, {read} of {length:,} tokens are read again ({read / length:.1%})")
        is_good &= read / length < 0.02
    with serve_command(write_tiny(folder, "llama"), "threads=1") as server:
        return soak(server) and is_good


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch)))
