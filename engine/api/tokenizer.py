"""What the text layer needs of a tokenizer. Both engines use llama.cpp's."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class SpecialToken:
    id: int
    always_parsed: bool
    """User-defined tokens are matched even in text that is tokenised as plain."""
    strips_left: bool
    strips_right: bool


class Vocabulary(Protocol):
    size: int
    bos: int
    eos: int
    adds_bos: bool
    chat_template: str | None
    specials: dict[str, SpecialToken]
    infill_tokens: tuple[int, ...]
    """Those before the prefix, the suffix and the middle; or none."""

    def encode(self, text: str, parse_special: bool = False) -> list[int]: ...

    def piece(self, token: int) -> bytes: ...

    def spelling(self, token: int) -> str: ...

    def ends_turn(self, token: int) -> bool: ...
