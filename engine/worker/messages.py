"""What client and worker say to each other: one JSON object a line."""

from typing import Literal

import msgspec

from redkiln.engine.decode_profile import DecodeProfile
from redkiln.engine.errors import RedkilnError
from redkiln.engine.events import Event, Finished, Fragment, Loaded, Progress, PromptRead
from redkiln.engine.kernel_reports import CompiledKernel, KernelBench, SelfCheck
from redkiln.engine.passages import Passage, Probed
from redkiln.engine.settings import Overrides, Sampling
from redkiln.engine.text.turns import Turn
from redkiln.engine.text.window import Fitted


class _Request(msgspec.Struct, frozen=True, tag=True):
    pass


class Load(_Request, frozen=True):
    path: str
    settings: Overrides


class Adjust(_Request, frozen=True):
    """Change those settings that need no reload. Answered with `Loaded`."""

    settings: Overrides


class Chat(_Request, frozen=True):
    turns: tuple[Turn, ...]
    sampling: Sampling
    reasoning: bool | None = None
    """None leaves it to the model's template."""
    dropped_turns: int | None = None
    """As in the last `Fitted`, or 0. With None, no turn is dropped and no `Fitted` is sent."""


class Measure(_Request, frozen=True):
    """A reply to `prompt_tokens` seeded tokens, none of them cached, that no end-of-turn token cuts short."""

    prompt_tokens: int
    sampling: Sampling
    bare: bool = False
    """Feed given tokens instead of sampling them."""
    prose: bool = False
    """The prompt is text, not random tokens."""
    depth: int = 0
    """Tokens before the prompt. They are not timed, and are kept from one job to the next."""
    variant: int = 0
    """Each gives another prompt. An expert cache learns a reply that comes again, and then flatters it."""


class Probe(_Request, frozen=True):
    passages: tuple[Passage, ...]
    target: str


class ProfileDecode(_Request, frozen=True):
    depth: int


class Convert(_Request, frozen=True):
    checkpoint: str
    target: str
    name: str
    quant: str | None
    """None keeps the checkpoint's own formats, and llama.cpp's quantiser does not run."""


class Synthesise(_Request, frozen=True):
    shape: str
    format: str
    target: str


class Verify(_Request, frozen=True):
    """Answered with `Loaded` if this worker's runtime computes rightly on the GPU."""

    settings: Overrides


class MeasureBandwidth(_Request, frozen=True):
    """Answered with `Bandwidth`. It needs no model."""

    settings: Overrides


class RunKernels(_Request, frozen=True):
    """On the model at `path`, or else on a synthetic `shape`, which needs no file."""

    task: Literal["check", "bench"]
    settings: Overrides
    path: str | None
    shape: str


class CompileKernels(_Request, frozen=True):
    preset: str
    target: str
    shape: str
    formats: tuple[str, ...]
    settings: Overrides


class ListCards(_Request, frozen=True):
    """Answered with `Cards`."""

    engine: str


class Cancel(_Request, frozen=True):
    """Ends the reply that is being written. It has no answer of its own."""


class Started(Event, frozen=True):
    """A worker's first message. On Windows the process that the client starts is only a launcher."""

    pid: int


class Cards(Event, frozen=True):
    """The PCI addresses of the cards that an engine sees, in its order."""

    addresses: tuple[str, ...]


class Bandwidth(Event, frozen=True):
    """How fast a runtime reads the memory of its device."""

    gb_per_s: float


class Done(Event, frozen=True):
    """The last message for a request that ended well."""


class Failed(Event, frozen=True):
    """The last message for a request that did not. After a fatal one the worker exits."""

    cause: str
    fix: str
    fatal: bool = False
    engine_failed: bool = False
    does_not_fit: bool = False


ModelJob = Adjust | Chat | Measure | Probe | ProfileDecode
Job = Load | ModelJob | Convert | Synthesise | Verify | MeasureBandwidth | RunKernels | CompileKernels | ListCards
Request = Job | Cancel
Response = (
    Started
    | Progress
    | Loaded
    | Fitted
    | PromptRead
    | Fragment
    | Finished
    | Probed
    | DecodeProfile
    | SelfCheck
    | CompiledKernel
    | KernelBench
    | Cards
    | Bandwidth
    | Done
    | Failed
)

request_decoder: msgspec.json.Decoder[Request] = msgspec.json.Decoder(Request)
response_decoder: msgspec.json.Decoder[Response] = msgspec.json.Decoder(Response)


def encode(message: Request | Event) -> bytes:
    try:
        return msgspec.json.encode(message) + b"\n"
    except UnicodeEncodeError as error:
        cause = f"{error.object[:80]!a} holds bytes that are not text in this system's encoding."
        raise RedkilnError(cause, "Rename the file, or type the text again.") from error
