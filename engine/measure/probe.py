"""Feed a model a given text, and keep its logits along each path that a setting could bend."""

import zlib
from pathlib import Path

import numpy as np

from redkiln.engine.api.backend import Logits
from redkiln.engine.api.events import Progress, Report
from redkiln.engine.api.probes import Passage, Phase, Probed
from redkiln.engine.api.tokenizer import Vocabulary
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.generation.sequence import Sequence

_SCORED_PROMPT_TOKENS = 16
_SECOND_TURN_TOKENS = 24


def run_probe(
    sequence: Sequence, tokenizer: Vocabulary, passages: tuple[Passage, ...], path: Path, report: Report
) -> Probed:
    """Rows go straight to disk, so memory stays small at any vocabulary."""
    total = sum(_SCORED_PROMPT_TOKENS + passage.steps for passage in passages)
    rows = np.lib.format.open_memmap(path, "w+", np.float32, (total, sequence.vocabulary_size))
    phases: list[Phase] = []
    digest = 0

    def read(tokens: list[int]) -> None:
        for _ in sequence.read(tokens):
            report(Progress("Reading the test texts", len(phases), total))

    def keep(logits: Logits, phase: Phase) -> None:
        rows[len(phases)] = logits
        phases.append(phase)
        report(Progress("Reading the test texts", len(phases), total))

    for passage in passages:
        tokens = _tokens(tokenizer, passage)
        digest = zlib.crc32(repr(tokens).encode(), digest)
        later = passage.steps // 3
        second_turn_end = len(tokens) - later
        decode_end = second_turn_end - _SECOND_TURN_TOKENS
        prompt_end = decode_end - (passage.steps - later)
        if prompt_end <= _SCORED_PROMPT_TOKENS:
            raise RedkilnError("A probe text is too short for this model's vocabulary.")
        sequence.reset()
        read(tokens[: prompt_end - _SCORED_PROMPT_TOKENS])
        for logits in sequence.score(tokens[prompt_end - _SCORED_PROMPT_TOKENS : prompt_end]):
            keep(logits, "long prompt" if passage.padding else "prefill")
        for part in (tokens[prompt_end : decode_end - 2], tokens[max(decode_end - 2, prompt_end) : decode_end]):
            if len(sequence.tokens) == decode_end - 2:
                sequence.checkpoint()
            for logits in sequence.replay(part):
                keep(logits, "long prompt" if passage.padding else "decode")
        # As in a chat, where a new turn parts from the cache a little before its end.
        read(tokens[sequence.rewind(decode_end - 2) : second_turn_end])
        for logits in sequence.replay(tokens[second_turn_end:]):
            keep(logits, "second turn")
    rows.flush()
    sequence.reset()
    padding_tokens = sum(len(tokenizer.encode(passage.padding)) for passage in passages)
    return Probed(str(path), tuple(phases), padding_tokens, digest)


def _tokens(tokenizer: Vocabulary, passage: Passage) -> list[int]:
    start, text = [tokenizer.bos] if tokenizer.adds_bos else [], tokenizer.encode(passage.text)
    return start + tokenizer.encode(passage.padding)[: max(passage.padded_tokens - len(text) - len(start), 0)] + text
