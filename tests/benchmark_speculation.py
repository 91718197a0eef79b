"""What `auto` gains on a copying task, what a step with a draft costs, and what text that never matches loses."""

import statistics
import sys
import threading
import time
from pathlib import Path

from redkiln.app.config.file import parse_assignments
from redkiln.app.library.hub.obtain import STARTER, obtain
from redkiln.engine import open_backend
from redkiln.engine.api.messages import Message
from redkiln.engine.backends.llamacpp.tokenizer import Tokenizer
from redkiln.engine.generation.reply import stream_reply
from redkiln.engine.settings import Sampling
from redkiln.engine.text.prompt import PromptBuilder

TASK = """Rename the variable total to amount in this code:

```python
def summarise(orders):
    total = 0
    for order in orders:
        if order.is_cancelled:
            continue
        for item in order.items:
            total += item.price * item.quantity
        total += order.shipping_cost
    print("Number of orders:", len(orders))
    print("Sum of all orders:", total)
    return total
```"""
NEVER_REPEATING = Sampling(temperature=5, top_k=200, top_p=1, min_p=0, max_tokens=128)
ROUNDS, STEPS = 7, 32


def measure(backend, tokenizer):
    def reply(text, sampling):
        prompt = PromptBuilder(tokenizer).build([Message("user", text)])
        *_, finished = stream_reply(backend, tokenizer, prompt, sampling, threading.Event(), text != TASK)
        return finished

    copying = reply(TASK, Sampling(temperature=0, max_tokens=128))
    figures = {"copying, tok/s": copying.decode_tps, "copying, tokens a step": copying.tokens_per_step}
    started = time.process_time()
    figures["never matching, tok/s"] = reply("Hello", NEVER_REPEATING).decode_tps
    figures["never matching, tokens a second of CPU time"] = NEVER_REPEATING.max_tokens / (
        time.process_time() - started
    )
    width = backend.settings.step_tokens
    with backend.model.runner.sampler(backend.tokens, NEVER_REPEATING, None) as decoding:
        decoding.next_token()
        started = time.perf_counter()
        for _ in range(STEPS):
            token = decoding.next_token() if width > 1 else decoding.append_next()
            backend.tokens += [token] + [0] * (decoding.verify([0] * (width - 1)) if width > 1 else 0)
        decoding.next_token()
    return figures | {"a step, ms": (time.perf_counter() - started) / STEPS * 1000}


def main(spec=STARTER, *assignments):
    *_, model = obtain(spec)
    settings, tokenizer = {"context": 1024} | parse_assignments(assignments), Tokenizer(Path(model.path))
    with (
        open_backend(model.path, settings | {"speculation": "off"}) as plain,
        open_backend(model.path, settings) as drafting,
    ):
        pairs = [(measure(plain, tokenizer), measure(drafting, tokenizer)) for _ in range(ROUNDS + 1)][1:]
    for name in pairs[0][0]:
        off, on = (statistics.median(pair[arm][name] for pair in pairs) for arm in (0, 1))
        ratios = [pair[1][name] / pair[0][name] for pair in pairs]
        ratio = f"{statistics.median(ratios):.3f}x ({min(ratios):.3f} to {max(ratios):.3f})"
        print(f"{name}: off {off:.2f}, on {on:.2f}; {ratio}")


if __name__ == "__main__":
    main(*sys.argv[1:])
