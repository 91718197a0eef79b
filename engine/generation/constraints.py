"""Structured output and forced calls: a grammar for the whole reply, which llguidance turns into token masks."""

from collections.abc import Sequence
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np

from redkiln.engine.api.backend import TokenMask
from redkiln.engine.api.messages import Tool
from redkiln.engine.common.errors import RedkilnError, quoted
from redkiln.engine.text.encoder import Encoder
from redkiln.engine.text.grammar import Grammar
from redkiln.engine.text.stream import ReplyFormat


def _llguidance() -> ModuleType:
    try:
        import llguidance
    except ImportError as error:
        cause = "Structured output and forced tool calls need llguidance, which this runtime does not have."
        raise RedkilnError(cause, "Run `redkiln setup --update`.") from error
    return llguidance


class GrammarConstraint:
    def __init__(self, matcher: Any, ending: Sequence[int], vocabulary_size: int) -> None:
        self._matcher, self._ending, self._words = matcher, frozenset(ending), -(-vocabulary_size // 32)
        self._has_ended = False
        self._mask: TokenMask | None = self._computed()

    def mask(self) -> TokenMask:
        if self._mask is None:
            self._mask = self._computed()
        return self._mask

    def accept(self, token: int) -> None:
        """An engine draws a little past the end of a reply. There the last mask stands."""
        self._has_ended |= token in self._ending
        if not self._has_ended:
            self._matcher.consume_token(token)
            self._mask = None

    def _computed(self) -> TokenMask:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32, self._words)
        if self._matcher.is_error():
            raise RedkilnError(f"The schema cannot be followed: {_cause(self._matcher.get_error())}", "Simplify it.")
        return mask


class Constraints:
    """For one model. The vocabulary is indexed when the first constraint is asked for."""

    def __init__(self, encoder: Encoder, vocabulary_size: int) -> None:
        self._encoder, self._size = encoder, vocabulary_size

    def for_reply(
        self, form: ReplyFormat | None, schema: dict[str, Any] | None, tools: Sequence[Tool]
    ) -> GrammarConstraint:
        """The reply is JSON for `schema`, or calls of `tools`. The model may reason first."""
        if schema is not None:
            self._check(schema, "The schema")
        for tool in tools:
            self._check(tool.parameters, f"The schema of {quoted(tool.name)}")
        grammar, form = Grammar(self._encoder), form or ReplyFormat()
        framing, options, reasoning = form.framing, [], ""
        if schema is not None:
            start, answer = grammar.marker(framing.answer_start), grammar.json(schema)
            if start and not framing.has_channels:  # the prompt may have written the start
                start, answer = f"({start})?", f"{answer} {self._unless_ending(grammar, framing.answer_end)}"
            options.append(f"{start} {answer}")
        if tools and form.syntax:
            calls = form.syntax.grammar(grammar, tools, form.parallel)
            is_framed = framing.answer_start and not framing.has_channels
            options.append(f"({grammar.marker(framing.answer_start)})? {calls}" if is_framed else calls)
        joint = f"{grammar.marker(framing.joint)} {grammar.SPACE}"
        if form.reasoning_end:
            reasoning = f"{grammar.text_until(form.reasoning_end)} {joint}"
        elif framing.reasons:
            start, end = framing.reasoning[0]
            reasoning = f"({grammar.SPACE} {grammar.marker(start)} {grammar.text_until(end)} {joint})?"
        source = grammar.source(f"{reasoning} {grammar.either(options)}")
        matcher = _llguidance().LLMatcher(self._tokenizer, source, log_level=0)
        return GrammarConstraint(matcher, self._ending, self._size)

    def _unless_ending(self, grammar: Grammar, marker: str) -> str:
        is_ending = not set(self._encoder.encode(marker, is_start=False)).isdisjoint(self._ending)
        return f"({grammar.marker(marker)})?" if marker and not is_ending else ""

    def _check(self, schema: dict[str, Any], title: str) -> None:
        grammar = Grammar(self._encoder)
        failed, words = _llguidance().LLMatcher.validate_grammar_with_warnings(grammar.source(grammar.json(schema)))
        if failed or words:
            raise RedkilnError(f"{title} cannot be honoured: {_cause(words[0])}", "Change that part, or leave it out.")

    @cached_property
    def _ending(self) -> list[int]:
        tokenizer = self._encoder.tokenizer
        return list(filter(tokenizer.ends_turn, range(min(tokenizer.size, self._size))))

    @cached_property
    def _tokenizer(self) -> Any:
        library = _llguidance()
        if not self._ending:
            raise RedkilnError("This model has no token that ends a reply, so it cannot be held to a schema.")
        vocabulary = library.TokenizerWrapper(_Vocabulary(self._encoder, self._size, self._ending))
        return library.LLTokenizer(vocabulary, eos_token=self._ending)


class _Vocabulary:
    """As llguidance takes one. A first byte of 0xFF marks a special token, which no text or JSON string may hold."""

    bos_token_id = None

    def __init__(self, encoder: Encoder, size: int, ending: list[int]) -> None:
        self._encoder, tokenizer = encoder, encoder.tokenizer
        self.eos_token_id = ending[0]
        self.tokens = [tokenizer.piece(token) if token < tokenizer.size else b"" for token in range(size)]
        for token in {*ending, *(special.id for special in tokenizer.specials.values() if special.id < size)}:
            self.tokens[token] = b"\xff" + tokenizer.spelling(token).encode()
        self._bytes = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, data: bytes) -> list[int]:
        token_ids = self._encoder.as_text(data.decode(errors="replace"), continues=True)
        is_exact = b"".join(self.tokens[token] for token in token_ids) == data  # a tokenizer may normalise
        return token_ids if is_exact else [self._bytes[byte] for byte in data if byte in self._bytes]


def _cause(message: str) -> str:
    """llguidance's message, without its place in our grammar and the listing of that."""
    first, *rest = message.splitlines()
    cause = first.rpartition("failed to compile JSON schema: ")[2]
    detail = next((line.removeprefix("error:") for line in rest if line.startswith("error:")), "")
    return f"{cause + detail:.300}."
