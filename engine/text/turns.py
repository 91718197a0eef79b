"""One message of a conversation."""

from typing import Literal

import msgspec


class Turn(msgspec.Struct, frozen=True):
    role: Literal["system", "user", "assistant"]
    content: str
