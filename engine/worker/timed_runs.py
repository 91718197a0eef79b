"""The `Measure` job: one timed reply, to random tokens, to prose, or to a conversation."""

import threading

from redkiln.engine.api.events import Progress
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.generation.reply import stream_reply
from redkiln.engine.generation.sequence import Sequence, shared_prefix
from redkiln.engine.measure.timing import Prose, random_tokens, time_bare_steps, time_bare_turn
from redkiln.engine.text.prompt import Prompt, PromptBuilder
from redkiln.engine.worker.messages import Measure
from redkiln.engine.worker.serving import Send

_OPENING_TOKENS = 3
"""What a template writes to open a reply, as in ChatML. A chat takes its checkpoint before them."""


def run_timed(
    sequence: Sequence, prompts: PromptBuilder, prose: Prose, job: Measure, send: Send, cancel: threading.Event
) -> None:
    if job.bare and not job.is_turn:
        sequence.reset()
        send(time_bare_steps(sequence, job.prompt_tokens, job.sampling.max_tokens or 1, job.variant))
        return
    tokens, sequence.looks_up = _tokens(sequence, prompts, prose, job), job.looks_up
    if unread := tokens[sequence.rewind(shared_prefix(sequence.tokens, tokens[: job.depth])) : job.depth]:
        for done in sequence.read(unread):
            send(Progress("Filling the context", done, len(unread), "tokens"))
            if cancel.is_set():
                break
        sequence.checkpoint()
    sequence.model.cache.wait_for_copies()  # an earlier run's checkpoint is no part of this one
    if job.bare:
        send(time_bare_turn(sequence, tokens[job.depth :]))
        return
    prompt = Prompt(tokens, settled=len(tokens) - _OPENING_TOKENS if job.is_turn else None)
    try:
        for event in stream_reply(sequence, prompts.encoder.tokenizer, prompt, job.sampling, cancel, True):
            send(event)
    finally:
        sequence.looks_up = False


def _tokens(sequence: Sequence, prompts: PromptBuilder, prose: Prose, job: Measure) -> list[int]:
    """Always `depth` and `prompt_tokens` of them. A conversation comes last: cut to its end, or after some prose."""
    length = job.depth + job.prompt_tokens
    if not job.prose:
        return random_tokens(sequence, length, job.variant)
    tokens, tokenizer = prose.variant(length, job.depth, job.variant), prompts.encoder.tokenizer
    if not job.turns:
        return tokens
    try:
        said = prompts.build(job.turns, reasoning=False).token_ids[tokenizer.adds_bos :]
    except RedkilnError:  # its text may quote the turns, and is stored with the trial
        raise RedkilnError("The model's chat template refuses the text to be timed.", "Time prose instead.") from None
    room = length - max(job.depth, tokenizer.adds_bos)
    return tokens[: length - min(len(said), room)] + said[-room:]
