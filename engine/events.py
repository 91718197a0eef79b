"""What a job reports while it runs. The CLI and the TUI are two views of these."""

from collections.abc import Callable
from typing import Literal

import msgspec

from redkiln.engine.settings import EngineName, Settings

StopReason = Literal["end_of_turn", "stop_string", "max_tokens", "context_full", "cancelled"]


class Event(msgspec.Struct, frozen=True, tag=True):
    pass


class Progress(Event, frozen=True):
    """A named wait. `total` is 0 while its length is unknown."""

    stage: str
    done: int = 0
    total: int = 0
    unit: Literal["bytes", "tokens", "steps"] = "steps"


class Loaded(Event, frozen=True):
    """What is really running, and why."""

    engine: EngineName
    device: str
    reason: str
    settings: Settings
    gpu_pci: str | None = None
    notes: tuple[str, ...] = ()
    launches_per_token: int | None = None


class Fragment(Event, frozen=True):
    """What one step added to the reply. Both texts are empty while a character or a tag is incomplete."""

    answer: str
    reasoning: str
    generated_tokens: int
    decode_tps: float | None


class Finished(Event, frozen=True):
    """The end of a reply. A rate is None where nothing was timed; cached tokens count in none."""

    stop_reason: StopReason
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    prefill_tps: float | None
    decode_tps: float | None
    ttft_s: float | None


Report = Callable[[Progress], None]


def ignore_progress(_progress: Progress) -> None:
    pass
