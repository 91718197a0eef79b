"""Writing a reply: the engine's fragments become a row of blocks, which each dialect spells in its own way."""

import secrets
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import msgspec

from redkiln.app.server.errors import ApiError, Json
from redkiln.engine.api.events import CallDelta, Finished, Fragment, Logprob
from redkiln.engine.api.messages import Completion, Request
from redkiln.engine.settings import Overrides
from redkiln.engine.worker.messages import CountTokens

Kind = Literal["reasoning", "answer", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    call: CallDelta | None = None
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Writer(ABC):
    """Its hooks `emit` server-sent events. A reply that is not streamed drops those, and takes `whole`."""

    ID_PREFIX: ClassVar[str]
    STREAMS_OVERFLOW: ClassVar[bool] = False
    """Whether a streamed request learns in its stream that its prompt is too long."""

    def __init__(self) -> None:
        self.id, self.created = self.ID_PREFIX + secrets.token_hex(12), int(time.time())
        self.model = ""
        self.blocks: list[Block] = []
        self.logprobs: list[Logprob] = []
        self.reasoning_tokens = self._generated = self._logprobs_sent = 0
        self.stop_string: str | None = None
        self.is_cut = False
        self._output: list[bytes] = []

    def take(self) -> bytes:
        output, self._output = b"".join(self._output), []
        return output

    def emit(self, data: Json, name: str = "") -> None:
        self.write((f"event: {name}\n".encode() if name else b"") + b"data: " + msgspec.json.encode(data))

    def write(self, event: bytes) -> None:
        self._output.append(event + b"\n\n")

    def add(self, fragment: Fragment) -> None:
        self.logprobs += fragment.logprobs
        self.stop_string = fragment.stop_string
        self.reasoning_tokens += fragment.generated_tokens - self._generated if fragment.reasoning else 0
        self._generated = fragment.generated_tokens
        calls = list(fragment.calls)
        while calls and self._goes_on("call", calls[0]):  # its end came before any text of the same step
            self._append("call", calls[0].arguments, calls.pop(0))
        if fragment.reasoning:
            self._append("reasoning", fragment.reasoning)
        if fragment.answer:
            self._append("answer", fragment.answer)
        for call in calls:
            self._append("call", call.arguments, call)

    def finish(self, finished: Finished) -> None:
        self.is_cut = finished.stop_reason in ("max_tokens", "context_full")
        if self.blocks:
            self.closed(self.blocks[-1])
        self.ended(finished)

    def text_of(self, kind: Kind) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    @property
    def has_calls(self) -> bool:
        return any(block.call for block in self.blocks)

    def new_logprobs(self) -> list[Logprob]:
        new, self._logprobs_sent = self.logprobs[self._logprobs_sent :], len(self.logprobs)
        return new

    def _goes_on(self, kind: Kind, call: CallDelta | None) -> bool:
        last = self.blocks[-1] if self.blocks else None
        return bool(last and last.kind == kind and (last.call and last.call.index) == (call and call.index))

    def _append(self, kind: Kind, text: str, call: CallDelta | None = None) -> None:
        if not self._goes_on(kind, call):
            if self.blocks:
                self.closed(self.blocks[-1])
            self.blocks.append(Block(kind, len(self.blocks), call))
            self.opened(self.blocks[-1])
        if text:
            self.blocks[-1].pieces.append(text)
            self.grew(self.blocks[-1], text)

    def began(self, unread_tokens: int) -> None:  # noqa: B027
        """`unread_tokens` is 0 if the stream starts while the request waits."""

    def opened(self, block: Block) -> None:  # noqa: B027
        pass

    def closed(self, block: Block) -> None:  # noqa: B027
        pass

    def keep_alive(self) -> None:
        self.write(b": keep-alive")

    def failed(self, error: ApiError) -> None:
        self.emit(error.for_openai())

    @abstractmethod
    def grew(self, block: Block, text: str) -> None: ...

    @abstractmethod
    def ended(self, finished: Finished) -> None: ...

    @abstractmethod
    def whole(self, finished: Finished) -> Json: ...


@dataclass(frozen=True)
class Order:
    """A request, translated."""

    model: str
    job: Request | Completion | CountTokens
    sampling: Overrides
    """It goes over the model's and the user's own, which are known once the model has loaded."""
    writer: Writer
    is_streamed: bool = False


def spelled(entry: Logprob) -> str:
    return entry.piece.decode(errors="replace")


def logprob_entries(entries: list[Logprob]) -> list[Json]:
    def one(entry: Logprob) -> Json:
        return {"token": spelled(entry), "logprob": entry.logprob, "bytes": list(entry.piece)}

    return [one(entry) | {"top_logprobs": list(map(one, entry.top))} for entry in entries]
