"""A worker with no model. The user's message is its script, as JSON; any other message is echoed."""

import json
import os
import sys
import time

import msgspec

from redkiln.engine.api.events import Finished, Fragment, Loaded, MemoryPlan, Progress, PromptRead
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.hardware.peers import LOST_PEER_EXIT_CODE
from redkiln.engine.settings import Settings
from redkiln.engine.text.window import Fitted
from redkiln.engine.worker.client import Worker
from redkiln.engine.worker.messages import Counted, CountTokens, Load
from redkiln.engine.worker.serving import serve

_PLAN = MemoryPlan(weights=4 * 2**30, cache=2**30, recurrent_state=0, scratch=0, runtime=0, host=0)


def start_scripted_worker(*_):
    return Worker([sys.executable, "-P", __file__])


def script(**steps):
    return json.dumps(steps)


def _handle(job, send, cancel):
    if isinstance(job, Load):
        print("native noise on stdout")
        send(Loaded("llamacpp", "Scripted card", "scripted", Settings(gpu_layers=3, context=4096), memory_plan=_PLAN))
        return
    if isinstance(job, CountTokens):
        send(Counted(sum(len(turn.text.split()) for turn in job.request.messages), 4096))
        return
    message = job.messages[-1].text
    steps = json.loads(message) if message.startswith("{") else {"pieces": [f"Turn {len(job.messages)}: ", message]}
    if message.startswith("<conversation>"):  # a summary has to be shorter
        steps["pieces"] = [message[:80], message[80:][-400:]]
    if steps.get("echo_job"):
        steps["pieces"] = [msgspec.json.encode(job).decode()]
    prompt_tokens = steps.get("prompt_tokens", 10 * len(job.messages))
    send(Fitted(prompt_tokens, 4096, steps.get("dropped", job.dropped_turns or 0)))
    if steps.get("endless_prefill"):
        send(Progress("Reading the prompt", 128, 4096, "tokens"))
        cancel.wait(60)
    if "refuse" in steps:
        raise RedkilnError(steps["refuse"], "Try less.")
    if "crash" in steps:
        raise ValueError(steps["crash"])
    pieces = [("", text) for text in steps.get("reasoning", [])]
    pieces += [(text, "") for text in steps.get("pieces", [])] * steps.get("repeat", 1)
    send(PromptRead(1234.0))
    started, rate, count = time.perf_counter(), steps.get("rate", 1000), 0
    for answer, reasoning in pieces:
        if cancel.is_set():
            break
        # Paced like an engine: time that a slow reader takes is lost for good.
        stepped = time.perf_counter()
        while time.perf_counter() - stepped < 1 / rate:
            time.sleep(0 if rate > 100 else 0.002)
        count += 1
        send(Fragment(answer, reasoning, count, count / (time.perf_counter() - started)))
    if steps.get("lose_peer") and not job.begun:
        time.sleep(0.1)
        os._exit(LOST_PEER_EXIT_CODE)
    reason = "cancelled" if cancel.is_set() else steps.get("stop_reason", "end_of_turn")
    send(Finished(reason, prompt_tokens, 0, count, 100.0, count / (time.perf_counter() - started), 0.01))


if __name__ == "__main__":
    serve(_handle)
