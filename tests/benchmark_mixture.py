"""A trained mixture: its parity, the expert cache's hit rate on its routing, and what `tail_skip` costs.

Arguments: `parity`, `cache`, `guesses` or `tail_skip` (or none, for all), and then perhaps another model.
"""

import dataclasses
import sys
import tempfile
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from redkiln.app.library.hub.obtain import obtain
from redkiln.engine import open_backend
from redkiln.engine.api.messages import Message
from redkiln.engine.backends.llamacpp.quantise import quantise_file
from redkiln.engine.backends.llamacpp.tokenizer import Tokenizer
from redkiln.engine.backends.triton.blocks import moe
from redkiln.engine.gguf.header import read_header
from redkiln.engine.text.prompt import PromptBuilder
from redkiln.kernels.elementwise.rows import true_values
from redkiln.kernels.formats.matrix import dequantise_rows
from redkiln.kernels.moe.expert_cache import Residency, admit_experts, admit_guesses, no_moves
from redkiln.kernels.moe.routing import Routing
from support.parity import ON_CPU, divergences, yardstick

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
REQUESTS = (
    "Write a short story about a lighthouse keeper who finds a letter.",
    "Write a Python class for a bounded queue, with type hints and tests.",
    "A train covers 342 km in 3 hours and 10 minutes. Work out its speed step by step, in km/h and in m/s.",
    "Erkläre ausführlich auf Deutsch, wie eine Wärmepumpe funktioniert.",
    "Give a JSON array of eight planets, each with its name, radius in km and number of moons.",
    "Compare the causes of the French and the American revolutions.",
)
REPLY_TOKENS, GRADED_TOKENS = 200, 32
CACHED_SHARES = (3 / 8, 1 / 2, 5 / 8, 3 / 4, 7 / 8)
TAIL_SKIPS = (0.1, 0.2, 0.3)
TRITON = {"threads": 1, "engine": "triton", "context": 512, "speculation": "off"}


@cache
def chats(path):
    """The tokens of each request, and of the model's own reply. Only replies go through the cache."""
    tokenizer, made = Tokenizer(path), []
    with open_backend(path, ON_CPU | {"threads": 1, "context": 512, "speculation": "off"}) as backend:
        for request in REQUESTS:
            prompt = PromptBuilder(tokenizer).build([Message("user", request)]).token_ids
            backend.reset()
            logits, reply, rng = backend.prefill(prompt), [], np.random.default_rng(0)
            while len(reply) < REPLY_TOKENS:
                token = int((logits / 0.7 + rng.gumbel(size=len(logits))).argmax())
                if tokenizer.ends_turn(token):
                    break
                reply.append(token)
                logits = backend.step(token)
            made.append((prompt, reply))
    return made


def parity(path, scratch):
    for prompt, reply in chats(path)[:2]:
        yardstick(path, prompt + reply[:48], scratch).error(speculation="off")


def routing_of(path):
    """The experts that each layer chose, as [layer, token, rank], with one reply after another."""
    seen, replies = [], []

    def noting(function):
        return lambda out, *rest: (function(out, *rest), seen.append(out.experts.cpu().numpy().copy()))

    route = dataclasses.replace(moe.route, kernel=noting(moe.route.kernel), reference=noting(moe.route.reference))
    with open_backend(path, TRITON | {"prefill_chunk": 512}) as backend, patch.object(moe, "route", route):
        for prompt, reply in chats(path):
            backend.reset()
            seen.clear()
            backend.prefill(prompt + reply)
            replies.append(np.stack([layer[len(prompt) :] for layer in seen]))
    return np.concatenate(replies, axis=1)


def misses_of_ours(steps, experts, slots):
    places = torch.arange(experts, dtype=torch.int32)
    counts = torch.zeros(3, dtype=torch.int32)
    held = Residency(torch.where(places < slots, places, -1 - places), torch.zeros_like(places), counts, torch.zeros(1))
    for chosen in torch.tensor(steps)[:, None]:
        routing = Routing(chosen, torch.ones(chosen.shape), None)
        admit_experts.reference(routing, no_moves(chosen.numel(), chosen.device), held, None)
    return int(counts[1])


def misses_keeping(worth, steps, slots):
    """`worth` is [step, expert]. Of the experts that a step does not need, those worth least make room."""
    held, misses = set(range(slots)), 0
    for needed, now in zip(map(set, steps.tolist()), worth.tolist(), strict=True):
        misses += len(needed - held)
        held = needed | set(sorted(held - needed, key=now.__getitem__, reverse=True)[: slots - len(needed)])
    return misses


def last_uses(steps, experts):
    uses = np.full((len(steps), experts), -1)
    np.put_along_axis(uses, steps, np.arange(len(steps))[:, None], axis=1)
    return np.maximum.accumulate(uses)


POLICIES = {
    "ours": misses_of_ours,
    "LRU": lambda steps, experts, slots: misses_keeping(last_uses(steps, experts), steps, slots),
    # Belady's keeps the experts that will be needed soonest, which is LRU with time reversed.
    "Belady": lambda steps, experts, slots: misses_keeping(last_uses(steps[::-1], experts)[::-1], steps, slots),
}


def hit_rates(path, scratch):
    routing, experts = routing_of(path), read_header(path).hyperparameter("expert_count")
    print(f"{routing.shape[1]} tokens in {len(routing)} layers, each choosing {routing.shape[2]} of {experts}")
    for slots in (round(share * experts) for share in CACHED_SHARES):
        missed = {name: sum(count(layer, experts, slots) for layer in routing) for name, count in POLICIES.items()}
        print(f"{slots} cached:", ", ".join(f"{name} {1 - total / routing.size:.1%}" for name, total in missed.items()))


def routing_and_guesses(path):
    """Each layer's choices, and its router's ranking for the input of the layer before, as [layer, token, rank]."""
    inputs, chosen, guessed = [], [], []
    prefill = moe.MoeBlock.prefill

    def noting(block, chunk, normed, for_router=None):
        inputs.append((dequantise_rows(block._routers[0]), true_values(for_router or normed)))
        return prefill(block, chunk, normed, for_router)

    used = read_header(path).hyperparameter("expert_used_count")
    with open_backend(path, TRITON | {"prefill_chunk": 512}) as backend, patch.object(moe.MoeBlock, "prefill", noting):
        for prompt, reply in chats(path):
            backend.reset()
            inputs.clear()
            backend.prefill(prompt + reply)
            for ranks, lag in ((chosen, 0), (guessed, 1)):
                scores = (inputs[at - lag][1] @ inputs[at][0].T for at in range(1, len(inputs)))
                ranks.append(torch.stack([one[len(prompt) :].topk(used).indices.int() for one in scores]))
    return torch.cat(chosen, 1), torch.cat(guessed, 1)


def guesses(path, scratch):
    """With half of the experts cached."""
    (chosen, guessed), experts = routing_and_guesses(path), read_header(path).hyperparameter("expert_count")
    for count in (0, 1, 2, 3, 8):
        counts, places = torch.zeros(3, dtype=torch.int32), torch.arange(experts, dtype=torch.int32)
        right = 0
        for steps, likely in zip(chosen, guessed, strict=True):
            slots = torch.where(places < experts // 2, places, -1 - places)
            held = Residency(slots, torch.zeros_like(places), counts, torch.zeros(1))
            for step, guess in zip(steps[:, None].clone(), likely, strict=True):
                routing = Routing(step, torch.ones(step.shape), None)
                admit_guesses.reference(guess[None], ahead := no_moves(count, step.device), held, None)
                right += int(torch.isin(ahead.records[ahead.slots >= 0], step).sum())
                admit_experts.reference(routing, no_moves(step.numel(), step.device), held, None)
        needed, missed, fetched = counts.tolist()
        print(
            f"{count} ahead: {right / max(fetched, 1):.1%} right; of those needed, {missed / needed:.1%} waited for,",
            end=" ",
        )
        print(f"and {(missed + fetched) / needed:.1%} fetched in all ({chosen.shape[1]} tokens)")


def tail_skip(path, scratch):
    """In F32, where torch's references are several times as fast. The cache takes half of the experts' bytes."""
    quantise_file(path, expanded := scratch / "expanded.gguf", "F32")
    half = sum(one.size for name, one in read_header(expanded).tensors.items() if "_exps" in name) // 2
    exact = None
    for share in (0, *TAIL_SKIPS):
        rows = []
        with open_backend(expanded, TRITON | {"expert_cache": f"{half >> 20}MiB", "tail_skip": share}) as backend:
            for prompt, reply in chats(path):
                backend.reset()
                backend.prefill(prompt)
                rows += [backend.step(token).copy() for token in reply[:GRADED_TOKENS]]
            traffic = backend.model.profiler.take_expert_traffic()
        logits = np.stack(rows)
        exact = logits if exact is None else exact
        kl, same = divergences(exact, logits).mean(), (exact.argmax(1) == logits.argmax(1)).mean()
        print(f"tail_skip={share}: mean KL {kl:.2g}, same top token {same:.1%} of {len(rows)}; {traffic}")


def main(part="", spec=MODEL):
    *_, model = obtain(spec)
    parts = {"cache": hit_rates, "guesses": guesses, "parity": parity, "tail_skip": tail_skip}
    with tempfile.TemporaryDirectory() as scratch:
        for measure in [parts[part]] if part else parts.values():
            measure(Path(model.path), Path(scratch))


if __name__ == "__main__":
    main(*sys.argv[1:])
