"""A conversation, and the request for its next message."""

from typing import Any, Literal

import msgspec

from redkiln.engine.settings import Sampling


class Image(msgspec.Struct, frozen=True, tag=True):
    data: bytes
    """The content of an image file."""


Part = str | Image


class ToolCall(msgspec.Struct, frozen=True):
    id: str
    name: str
    arguments: str
    """A JSON object."""


class Tool(msgspec.Struct, frozen=True):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    """A JSON Schema."""


class Message(msgspec.Struct, frozen=True):
    role: Literal["system", "user", "assistant", "tool"]
    content: str | tuple[Part, ...]
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    """Of a tool's message: the call that it answers."""

    @property
    def parts(self) -> tuple[Part, ...]:
        return (self.content,) if isinstance(self.content, str) else self.content

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))


class Request(msgspec.Struct, frozen=True, tag=True):
    """Answered with `Progress`, `Fragment`s and `Finished`. The worker's client gives it an id, which they carry."""

    messages: tuple[Message, ...]
    sampling: Sampling
    reasoning: bool | None = None
    """None leaves it to the model's template."""
    dropped_turns: int | None = None
    """As in the last `Fitted`, or 0. With None, no turn is dropped and no `Fitted` is sent."""
    tools: tuple[Tool, ...] = ()
