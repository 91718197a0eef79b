"""What client and worker say to each other: one JSON object a line."""

import msgspec

from redkiln.engine.events import Event, Finished, Fragment, Loaded, Progress
from redkiln.engine.settings import Overrides, Sampling
from redkiln.engine.text.turns import Turn


class _Request(msgspec.Struct, frozen=True, tag=True):
    pass


class Load(_Request, frozen=True):
    path: str
    settings: Overrides


class Chat(_Request, frozen=True):
    turns: tuple[Turn, ...]
    sampling: Sampling


class Measure(_Request, frozen=True):
    """A reply to `prompt_tokens` seeded random tokens, on an empty cache, that no end-of-turn token cuts short."""

    prompt_tokens: int
    sampling: Sampling
    bare: bool = False
    """Feed given tokens instead of sampling them."""


class Convert(_Request, frozen=True):
    checkpoint: str
    target: str
    name: str
    quant: str


class Synthesise(_Request, frozen=True):
    shape: str
    format: str
    target: str


class Cancel(_Request, frozen=True):
    """Ends the reply that is being written. It has no answer of its own."""


class Done(Event, frozen=True):
    """The last message for a request that ended well."""


class Failed(Event, frozen=True):
    """The last message for a request that did not. After a fatal one the worker exits."""

    cause: str
    fix: str
    fatal: bool = False


Job = Load | Chat | Measure | Convert | Synthesise
Request = Job | Cancel
Response = Progress | Loaded | Fragment | Finished | Done | Failed

request_decoder: msgspec.json.Decoder[Request] = msgspec.json.Decoder(Request)
response_decoder: msgspec.json.Decoder[Response] = msgspec.json.Decoder(Response)


def encode(message: Request | Event) -> bytes:
    return msgspec.json.encode(message) + b"\n"
