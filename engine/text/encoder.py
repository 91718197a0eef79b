"""From text to token ids, with special tokens only where they are meant."""

import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from redkiln.engine.api.tokenizer import SpecialToken, Vocabulary


class Encoder:
    def __init__(self, tokenizer: Vocabulary) -> None:
        self.tokenizer = tokenizer
        self._special = _any_of(tokenizer.specials)
        self._always_parsed = _any_of(text for text, token in tokenizer.specials.items() if token.always_parsed)
        # Inside a special token, this hides it from the template and from the split. No filter alters digits.
        self._shield = str(10**24 + secrets.randbits(64))

    def shielded(self, value: Any) -> Any:
        """A text or a JSON value, in which `encode` finds no special token, whatever a template puts around it."""
        if isinstance(value, dict):
            return {self.shielded(key): self.shielded(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self.shielded(inner) for inner in value]
        if not isinstance(value, str):
            return value
        text = self._shield.join(_cut_inside(self._special, value))
        (starts, ends, longest), core = self._halves, text.strip()
        sizes = range(1, min(longest, len(core)) + 1)
        before = self._shield * any(core[:size] in ends for size in sizes)
        after = self._shield * any(core[-size:] in starts for size in sizes)
        return text.replace(core, before + core + after, 1) if before or after else text

    def split(self, text: str) -> list[str | SpecialToken]:
        """Texts and special tokens in turn, with a text at each end."""
        parts = self._special.split(text)
        return [self.tokenizer.specials[part] if at % 2 else part for at, part in enumerate(parts)]

    def encode(self, rendered: str, is_start: bool = True) -> list[int]:
        parts = self._special.split(rendered)
        gaps, specials = parts[::2], [self.tokenizer.specials[text] for text in parts[1::2]]
        token_ids: list[int] = []
        for before, gap, after in zip([None, *specials], gaps, [*specials, None], strict=True):
            gap = gap.lstrip() if before and before.strips_right else gap
            gap = gap.rstrip() if after and after.strips_left else gap
            token_ids += self.as_text(gap.replace(self._shield, "")) + ([after.id] if after else [])
        return self.started(token_ids) if is_start else token_ids

    def started(self, token_ids: list[int]) -> list[int]:
        bos = [self.tokenizer.bos]
        return bos + token_ids if self.tokenizer.adds_bos and token_ids[:1] != bos else token_ids

    def as_text(self, text: str, continues: bool = False) -> list[int]:
        first, *rest = _cut_inside(self._always_parsed, text)
        start = self._continuation(first) if continues else self.tokenizer.encode(first)
        return start + [token for part in rest for token in self._continuation(part)]

    def _continuation(self, text: str) -> list[int]:
        # SentencePiece puts a space before whatever it is given; a throwaway line break takes that space.
        lead, token_ids = self.tokenizer.encode("\n"), self.tokenizer.encode("\n" + text)
        return token_ids[len(lead) :] if token_ids[: len(lead)] == lead else self.tokenizer.encode(text)

    @cached_property
    def _halves(self) -> tuple[set[str], set[str], int]:
        """Every start and every end of a special token, and the longest one's length."""
        cuts = [(text, at) for text in self.tokenizer.specials for at in range(1, len(text))]
        longest = max(map(len, self.tokenizer.specials), default=0)
        # A letter alone is left out, or words of a schema that a template looks up could be changed.
        starts, ends = {text[:at] for text, at in cuts}, {text[at:] for text, at in cuts}
        return {one for one in starts if not one.isalnum()}, {one for one in ends if not one.isalnum()}, longest


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile("(" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")")


def _cut_inside(pattern: re.Pattern[str], text: str) -> list[str]:
    """Cut `text` after the first character of every match, so that no part holds one."""
    cuts = [0]
    while match := pattern.search(text, cuts[-1]):
        cuts.append(match.start() + 1)
    return [text[start:end] for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True)]
