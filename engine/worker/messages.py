"""What client and worker say to each other. Each line is a JSON pair: a job's id, and a job or an event."""

from typing import Literal

import msgspec

from redkiln.engine.api.decode_profile import DecodeProfile
from redkiln.engine.api.events import Event, Finished, Fragment, Loaded, Progress, PromptRead
from redkiln.engine.api.kernel_reports import CompiledKernel, KernelBench, SelfCheck
from redkiln.engine.api.messages import Completion, Message, Request
from redkiln.engine.api.probes import Passage, Probed
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.settings import Overrides, Sampling
from redkiln.engine.text.window import Fitted


class _Job(msgspec.Struct, frozen=True, tag=True):
    pass


class Load(_Job, frozen=True):
    path: str
    settings: Overrides


class Adjust(_Job, frozen=True):
    """Change those settings that need no reload. Answered with `Loaded`."""

    settings: Overrides


class Measure(_Job, frozen=True):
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
    turns: tuple[Message, ...] = ()
    """With `prose`, the prompt ends in these, so that the reply is an answer to them."""
    looks_up: bool = False
    """Speculation may guess from the text so far. Only for a reply so short that it does not yet repeat itself."""
    is_turn: bool = False
    """As a chat's next turn after `depth` tokens: the checkpoint that a chat would take is timed too."""


class CountTokens(_Job, frozen=True):
    """Answered with `Counted`, also where the prompt is over the context. Nothing is generated."""

    request: Request | Completion


class Probe(_Job, frozen=True):
    passages: tuple[Passage, ...]
    target: str


class ProfileDecode(_Job, frozen=True):
    depth: int


class Convert(_Job, frozen=True):
    checkpoint: str
    target: str
    name: str
    quant: str | None
    """None keeps the checkpoint's own formats, and llama.cpp's quantiser does not run."""


class Synthesise(_Job, frozen=True):
    shape: str
    format: str
    target: str


class Verify(_Job, frozen=True):
    """Answered with `Loaded` if this worker's runtime computes rightly on the GPU."""

    settings: Overrides


class MeasureBandwidth(_Job, frozen=True):
    """Answered with `Bandwidth`. It needs no model."""

    settings: Overrides


class RunKernels(_Job, frozen=True):
    """On the model at `path`, or else on a synthetic `shape`, which needs no file."""

    task: Literal["check", "bench"]
    settings: Overrides
    path: str | None
    shape: str


class CompileKernels(_Job, frozen=True):
    preset: str
    target: str
    shape: str
    formats: tuple[str, ...]
    settings: Overrides


class ListCards(_Job, frozen=True):
    """Answered with `Cards`."""

    engine: str


class Share(_Job, frozen=True):
    """Lend this PC's devices to another's llama.cpp. Answered with `Sharing`, and it never ends."""

    settings: Overrides
    port: int
    cache: str | None


class Cancel(_Job, frozen=True):
    """Ends the job with its id, whether that is running or waiting. It has no answer of its own."""


class Started(Event, frozen=True):
    """A worker's first message. On Windows the process that the client starts is only a launcher."""

    pid: int


class Counted(Event, frozen=True):
    prompt_tokens: int
    context: int


class Cards(Event, frozen=True):
    """The PCI addresses of the cards that an engine sees, in its order."""

    addresses: tuple[str, ...]


class Sharing(Event, frozen=True):
    address: str
    devices: tuple[str, ...]


class Bandwidth(Event, frozen=True):
    """How fast a runtime reads the memory of its device."""

    gb_per_s: float


class Done(Event, frozen=True):
    """The last message for a request that ended well."""

    was_waiting: bool = False
    """It was cancelled before it began."""


class Failed(Event, frozen=True):
    """The last message for a request that did not. After a fatal one the worker exits."""

    cause: str
    fix: str
    fatal: bool = False
    engine_failed: bool = False
    does_not_fit: bool = False
    too_long: tuple[int, int] | None = None
    """The prompt's tokens, and the context's."""


ModelJob = Adjust | Request | Completion | CountTokens | Measure | Probe | ProfileDecode
Job = (
    Load | ModelJob | Convert | Synthesise | Verify | MeasureBandwidth | RunKernels | CompileKernels | ListCards | Share
)
Response = (
    Started
    | Progress
    | Loaded
    | Fitted
    | Counted
    | PromptRead
    | Fragment
    | Finished
    | Probed
    | DecodeProfile
    | SelfCheck
    | CompiledKernel
    | KernelBench
    | Cards
    | Sharing
    | Bandwidth
    | Done
    | Failed
)

job_decoder = msgspec.json.Decoder(tuple[int, Job | Cancel])
response_decoder = msgspec.json.Decoder(tuple[int, Response])


def encode(job_id: int, message: Job | Cancel | Event) -> bytes:
    try:
        return msgspec.json.encode((job_id, message)) + b"\n"
    except UnicodeEncodeError as error:
        cause = f"{error.object[:80]!a} holds bytes that are not text in this system's encoding."
        raise RedkilnError(cause, "Rename the file, or type the text again.") from error
