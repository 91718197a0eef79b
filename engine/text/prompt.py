"""From a conversation to token ids. Only the template can write a control token: what people type stays text."""

import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from os.path import commonprefix

from redkiln.engine.api.messages import Message
from redkiln.engine.api.tokenizer import Vocabulary
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.gguf.metadata import CHATML
from redkiln.engine.text.dialect import Dialect
from redkiln.engine.text.stream import opened_reasoning
from redkiln.engine.text.template import ChatTemplate

_COUNTED_AT_ONCE = 1 << 16
"""Characters. So many that the token which a cut may add does not matter."""


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    reasoning_end: str | None = None
    """The closing tag to wait for, if the template opened the reasoning itself."""
    settled: int | None = None
    """How many tokens come before the opening of the reply, which the next turn may spell differently."""


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("(" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")")


class PromptBuilder:
    def __init__(self, tokenizer: Vocabulary) -> None:
        self._tokenizer = tokenizer
        bos, eos = tokenizer.spelling(tokenizer.bos), tokenizer.spelling(tokenizer.eos)
        self._dialect = Dialect(ChatTemplate(tokenizer.chat_template or CHATML, bos, eos))
        self._special = _any_of(tokenizer.specials)
        self._always_parsed = _any_of(text for text, token in tokenizer.specials.items() if token.always_parsed)
        # Put after a special token's first character, this hides the token from the template and from the split.
        self._shield = f"\ue000{secrets.randbits(64)}\ue001"

    def build(self, turns: Sequence[Message], reasoning: bool | None = None) -> Prompt:
        """With `reasoning` None, the template decides."""
        hidden = self._hidden(turns)
        rendered = self._dialect.render(hidden, reasoning)
        token_ids = self._encode(rendered)
        try:
            conversation = commonprefix([rendered, self._dialect.render(hidden, reasoning, opens_reply=False)])  # noqa: RUF071
        except RedkilnError:
            conversation = rendered
        opening = self._encode(rendered[len(conversation) :], is_start=False)
        return Prompt(token_ids, opened_reasoning(rendered), max(len(token_ids) - max(len(opening), 1), 0))

    def far_exceeds(self, turns: Sequence[Message], reasoning: bool | None, tokens: int) -> bool:
        """Whether the prompt has over twice `tokens`. It tokenises only as much as it takes to tell."""
        rendered = self._dialect.render(self._hidden(turns), reasoning)
        pieces = (rendered[at : at + _COUNTED_AT_ONCE] for at in range(0, len(rendered), _COUNTED_AT_ONCE))
        counts = accumulate(len(self._encode(piece, is_start=False)) for piece in pieces)
        return any(count > 2 * tokens for count in counts)

    def _encode(self, rendered: str, is_start: bool = True) -> list[int]:
        parts = self._special.split(rendered)
        gaps, specials = parts[::2], [self._tokenizer.specials[text] for text in parts[1::2]]
        token_ids: list[int] = []
        for before, gap, after in zip([None, *specials], gaps, [*specials, None], strict=True):
            gap = gap.lstrip() if before and before.strips_right else gap
            gap = gap.rstrip() if after and after.strips_left else gap
            token_ids += self._encode_as_text(gap.replace(self._shield, "")) + ([after.id] if after else [])
        if is_start and self._tokenizer.adds_bos and token_ids[:1] != [self._tokenizer.bos]:
            token_ids.insert(0, self._tokenizer.bos)
        return token_ids

    def _hidden(self, turns: Sequence[Message]) -> list[Message]:
        return [Message(turn.role, self._shield.join(_cut_inside(self._special, turn.text))) for turn in turns]

    def _encode_as_text(self, text: str) -> list[int]:
        first, *rest = _cut_inside(self._always_parsed, text)
        return self._tokenizer.encode(first) + [token for part in rest for token in self._encode_continuation(part)]

    def _encode_continuation(self, text: str) -> list[int]:
        # SentencePiece puts a space before whatever it is given; a throwaway line break takes that space.
        lead, token_ids = self._tokenizer.encode("\n"), self._tokenizer.encode("\n" + text)
        return token_ids[len(lead) :] if token_ids[: len(lead)] == lead else self._tokenizer.encode(text)


def _cut_inside(pattern: re.Pattern[str], text: str) -> list[str]:
    """Cut `text` after the first character of every match, so that no part holds one."""
    cuts = [0]
    while match := pattern.search(text, cuts[-1]):
        cuts.append(match.start() + 1)
    return [text[start:end] for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True)]
