"""What a probe is given and what it reports. Light, so that the UI process can import it."""

from typing import Literal

import msgspec

from redkiln.engine.api.events import Event

Phase = Literal["prefill", "decode", "second turn", "long prompt"]


class Passage(msgspec.Struct, frozen=True):
    text: str
    steps: int
    """Single-token steps, which take the text's end. A third of them come after a second turn."""
    padding: str = ""
    """Goes before the text, cut so that the two are `padded_tokens` long."""
    padded_tokens: int = 0


class Probed(Event, frozen=True):
    """Row i of the float32 .npy file at `path` belongs to `phases[i]`."""

    path: str
    phases: tuple[Phase, ...]
    padding_tokens: int
    """How long the passages' uncut padding is in this vocabulary."""
    tokens_digest: int = 0
    """Of the tokens that were fed. Two probes can be compared only if it is the same."""
