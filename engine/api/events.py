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
    bytes_per_s: float | None = None
    """Of a download, lately."""


class DevicePlan(msgspec.Struct, frozen=True):
    """One device's part of a model that is split by layers."""

    name: str
    """A card's, or `remote 1` for the first in the setting `remote`. It never holds an address."""
    pci: str | None
    layers: int
    needed: int
    available: int


class MemoryPlan(msgspec.Struct, frozen=True):
    """What a load is expected to take, in bytes. The parts are those on the GPU, or in RAM where none is used."""

    weights: int
    cache: int
    recurrent_state: int
    scratch: int
    runtime: int
    host: int
    """RAM beside the GPU's share."""
    offloaded_experts: int = 0
    """Of a mixture's experts, what the GPU does not hold at any one time."""
    projector: int = 0
    """A vision projector's weights and scratch."""
    devices: tuple[DevicePlan, ...] = ()
    """Where two cards or other PCs share the model. The parts above are then sums over them."""

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.recurrent_state + self.scratch + self.runtime + self.projector


class Loaded(Event, frozen=True):
    """What is really running, and why."""

    engine: EngineName
    device: str
    reason: str
    settings: Settings
    gpu_pci: str | None = None
    notes: tuple[str, ...] = ()
    launches_per_token: int | None = None
    memory_plan: MemoryPlan | None = None
    longest_context: int | None = None
    """The most that would fit with the same layers on the GPU, up to what the model was trained on."""
    launch_digest: str | None = None
    """Equal where two settings launch the very same kernels."""
    versions: dict[str, str] = {}
    recommended_sampling: dict[str, int | float] = {}
    """From the model's file. A chat starts from these; `settings` does not hold them."""


class ReloadedForImages(Event, frozen=True):
    """The model was loaded anew, because it could not read images as it was. It follows that load's `Loaded`."""

    message: str


class PromptRead(Event, frozen=True):
    prefill_tps: float


class CallDelta(msgspec.Struct, frozen=True):
    """More of a tool call. The first with an `index` begins that call, and the calls come one after another."""

    index: int
    id: str
    name: str
    arguments: str
    """Joined, they are the JSON that the model wrote. Of a call that was cut off, that is incomplete."""


class Logprob(msgspec.Struct, frozen=True):
    token: int
    piece: bytes
    logprob: float
    top: tuple["Logprob", ...] = ()
    """The likeliest tokens at this place, the best first."""


class Fragment(Event, frozen=True):
    """What one step added to the reply. Both texts are empty while a character or a tag is incomplete."""

    answer: str
    reasoning: str
    generated_tokens: int
    decode_tps: float | None
    calls: tuple[CallDelta, ...] = ()
    logprobs: tuple[Logprob, ...] = ()
    """Of the step's tokens, without one that ends the turn."""
    stop_string: str | None = None
    """The one that has just ended the reply."""


class Finished(Event, frozen=True):
    """The end of a reply. A rate is None where nothing was timed; cached tokens count in none."""

    stop_reason: StopReason
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    prefill_tps: float | None
    decode_tps: float | None
    ttft_s: float | None
    distinct_experts: float | None = None
    """That a layer used, on average. Counted only where given tokens are timed."""
    tokens_per_step: float | None = None
    draft_acceptance: float | None = None
    """The share of drafted tokens that were kept."""
    expert_hit_rate: float | None = None
    """The share of the experts that decoding ran which the GPU held already."""
    missed_bytes_per_token: float | None = None
    expert_held_share: float | None = None
    """Of all experts: the hit rate that uniform routing would have."""

    @property
    def steps_per_s(self) -> float:
        """Passes over the weights."""
        return (self.decode_tps or 0.0) / (self.tokens_per_step or 1.0)


Report = Callable[[Progress], None]


def ignore_progress(_progress: Progress) -> None:
    pass
