"""Decode through HTTP, plain and under a schema, as a share of the chat's. All three use one worker, in turns.

python tests/benchmark_http.py MODEL [KEY=VALUE...]

Each rate is timed where the tokens arrive, from the first to the last. Speculation is off unless you set it, since its
gain depends on the text, and a schema changes the text.
"""

import json
import statistics
import subprocess
import sys
import time
from http.client import HTTPConnection

from redkiln.app.chat.conversation import Conversation
from redkiln.app.config.file import parse_assignments
from redkiln.app.server.running import Server
from redkiln.app.session.session import Session
from redkiln.engine.api.events import Fragment

PAIRS, TOKENS = 7, 256
QUESTION = "Describe forty cities of the world, at length, as a JSON list with the name, country and history of each."
CITY = {"type": "object", "properties": {key: {"type": "string"} for key in ("name", "country", "history")}}
CITY |= {"required": list(CITY["properties"]), "additionalProperties": False}
ARMS = {"plain": ({}, 0.97), "schema": ({"json_schema": {"type": "array", "items": CITY, "minItems": 40}}, 0.9)}
CLIENT = "--client"


def chat_rate(session):
    events = Conversation(session, reasoning=False).send(QUESTION)
    (start, first), *_, (end, last) = [
        (time.perf_counter(), one.generated_tokens) for one in events if isinstance(one, Fragment)
    ]
    return (last - first) / (end - start)


def client(port):
    """In a process of its own, as a real one is. It prints a rate for each line of fields that it reads."""
    for fields in sys.stdin:
        body = {"messages": [{"role": "user", "content": QUESTION}], "reasoning_effort": "none", "stream": True}
        connection = HTTPConnection("127.0.0.1", int(port), timeout=600)
        body |= {"stream_options": {"include_usage": True}} | json.loads(fields)
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        reply = connection.getresponse()
        assert reply.status == 200, reply.read()
        chunks = [(time.perf_counter(), json.loads(line[6:])) for line in reply if line.startswith(b"data: {")]
        start = next(at for at, chunk in chunks if chunk["choices"][0]["delta"].get("content"))
        end, last = chunks[-1]
        print((last["usage"]["completion_tokens"] - 1) / (end - start), flush=True)
        connection.close()


def main(model, *assignments):
    overrides = parse_assignments(["temperature=0", f"max_tokens={TOKENS}", "speculation=off", *assignments])
    with Session(model, overrides, sharing="lends") as session, Server(lambda: session, 0) as server:
        *_, loaded = session.load()
        print(f"{loaded.engine} on {loaded.device}")
        command = [sys.executable, __file__, CLIENT, str(server.start().port)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

            def http_rate(fields):
                print(json.dumps(fields), file=process.stdin, flush=True)
                return float(process.stdout.readline())

            return all([compare(title, session, http_rate, *arm) for title, arm in ARMS.items()])  # noqa: C419


def compare(title, session, http_rate, fields, target):
    pairs = []
    for at in range(PAIRS + 1):
        if at % 2:
            pairs.append((chat_rate(session), http_rate(fields)))
        else:
            pairs.append((http_rate(fields), chat_rate(session))[::-1])
    del pairs[0]  # it warms up
    ratios = [http / chat for chat, http in pairs]
    chat, http = (statistics.median(rates) for rates in zip(*pairs, strict=True))
    print(f"{title}: chat {chat:.1f}, HTTP {http:.1f} tok/s; ratio {statistics.median(ratios):.3f}", end=" ")
    print(f"({min(ratios):.3f} to {max(ratios):.3f} in {PAIRS} pairs); the target is {target}", flush=True)
    return statistics.median(ratios) >= target


if __name__ == "__main__":
    sys.exit(client(sys.argv[2]) if sys.argv[1:2] == [CLIENT] else not main(*sys.argv[1:]))
