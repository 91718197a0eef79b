"""The loop behind every reply and every rate: reuse the cache, read the prompt, sample, decode text."""

import time
from collections.abc import Iterator
from contextlib import closing
from itertools import takewhile
from threading import Event

from redkiln.engine.api.backend import Constraint
from redkiln.engine.api.errors import PromptTooLong
from redkiln.engine.api.events import Finished, Fragment, Progress, PromptRead, StopReason
from redkiln.engine.api.tokenizer import Vocabulary
from redkiln.engine.generation.logprobs import Logprobs
from redkiln.engine.generation.sequence import Sequence, shared_prefix
from redkiln.engine.settings import Sampling
from redkiln.engine.text.caching import is_mostly_overhead
from redkiln.engine.text.prompt import Prompt
from redkiln.engine.text.stream import ReplyStream

_READING = "Reading the prompt"
_CHECKPOINT_STRIDE = 8192


class _Meter:
    """Times prefill and decode apart. Decode runs from the first token to the last."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._first_token_at: float | None = None
        self._first_step_tokens = 0
        self.generated = self.steps = 0
        self.prefill_tps: float | None = None
        self.decode_tps: float | None = None
        self.ttft_s: float | None = None

    def read(self, tokens: int) -> None:
        self.prefill_tps = tokens / (time.perf_counter() - self._started)

    def step(self, tokens: int) -> None:
        now = time.perf_counter()
        self.generated, self.steps = self.generated + tokens, self.steps + 1
        if self._first_token_at is None:
            self._first_token_at, self._first_step_tokens, self.ttft_s = now, tokens, now - self._started
        else:
            self.decode_tps = (self.generated - self._first_step_tokens) / (now - self._first_token_at)


def stream_reply(
    sequence: Sequence,
    tokenizer: Vocabulary,
    prompt: Prompt,
    sampling: Sampling,
    cancel: Event,
    ignore_end_of_turn: bool = False,
    constraint: Constraint | None = None,
    top_logprobs: int | None = None,
) -> Iterator[Progress | PromptRead | Fragment | Finished]:
    token_ids = prompt.token_ids
    if len(token_ids) >= sequence.context:
        raise PromptTooLong(len(token_ids), sequence.context)
    # The last token is always read again: its logits start the reply.
    cached = sequence.rewind(shared_prefix(sequence.tokens, token_ids[:-1]))
    unread = token_ids[cached:]
    meter = _Meter()

    def finished(reason: StopReason) -> Finished:
        rates = meter.prefill_tps, meter.decode_tps, meter.ttft_s
        figures, drafts, traffic = {}, sequence.drafts, sequence.model.profiler.take_expert_traffic()
        if meter.steps:
            figures = {"tokens_per_step": meter.generated / meter.steps}
            figures |= {"draft_acceptance": drafts.accepted / drafts.drafted} if drafts.drafted else {}
            figures |= traffic.figures(meter.generated) if traffic else {}
        return Finished(reason, len(token_ids), cached, meter.generated, *rates, **figures)

    yield Progress(_READING, 0, len(unread), "tokens")
    for done in _read(sequence, prompt):
        meter.read(done)
        if cancel.is_set():
            yield finished("cancelled")
            return
        yield Progress(_READING, done, len(unread), "tokens")

    sequence.model.profiler.take_expert_traffic()
    if not is_mostly_overhead(len(token_ids), cached):
        yield PromptRead(meter.prefill_tps or 0.0)
    text = ReplyStream(sampling.stop, prompt.form)
    logprobs = None if top_logprobs is None else Logprobs(sequence.model.runner, tokenizer, top_logprobs)
    reason: StopReason | None = None
    with closing(sequence.generate(sampling, constraint)) as steps:
        for tokens in steps:
            said = tokens if ignore_end_of_turn else list(takewhile(lambda one: not tokenizer.ends_turn(one), tokens))
            reason = "end_of_turn" if len(said) < len(tokens) else None
            meter.step(len(said) + bool(reason))
            new = text.feed(b"".join(map(tokenizer.piece, said)))
            likelihoods = logprobs.of_step(tokens)[: len(said)] if logprobs else ()
            yield Fragment(*new, meter.generated, meter.decode_tps, text.calls.take(), likelihoods, text.stop_string)
            reason = "stop_string" if text.stop_string else "end_of_turn" if text.has_ended else reason
            if reason := reason or ("cancelled" if cancel.is_set() else None):
                break
    if not text.stop_string:
        held, calls = text.feed(b"", final=True), text.calls.take()
        if any(held) or calls or text.stop_string:
            yield Fragment(*held, meter.generated, meter.decode_tps, calls, stop_string=text.stop_string)
        reason = "stop_string" if text.stop_string else reason
    yield finished(
        reason or ("max_tokens" if sampling.max_tokens and meter.generated >= sampling.max_tokens else "context_full")
    )


def _read(sequence: Sequence, prompt: Prompt) -> Iterator[int]:
    """A model that cannot rewind keeps its state where a next turn, a regenerate or an edit may part from it."""
    token_ids, settled, start = prompt.token_ids, prompt.settled, len(sequence.tokens)
    if settled is None or not sequence.model.cache.keeps_checkpoints:
        yield from sequence.read(token_ids[start:], prompt.tiles)
        return
    latest, kept = start, {settled, prompt.images_end}
    for end in sorted(length for length in {*kept, len(token_ids)} if length > start):
        for _ in sequence.read(token_ids[len(sequence.tokens) : end], prompt.tiles):
            if (length := len(sequence.tokens)) in kept or latest + _CHECKPOINT_STRIDE <= length < settled:
                sequence.checkpoint()
                latest = length
            yield length - start
