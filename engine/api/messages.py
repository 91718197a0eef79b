"""A conversation, and the request for its next message."""

import re
from typing import Any, Literal

import msgspec

from redkiln.engine.api.schemas import check_size
from redkiln.engine.common.errors import RedkilnError, quoted
from redkiln.engine.settings import Sampling

ANY_OBJECT = {"type": "object"}
"""The constraint for "any JSON object"."""
_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
"""What every syntax can write without quoting."""
MOST_TOOLS, MOST_LOGPROBS, MOST_IMAGES = 512, 20, 500


class Image(msgspec.Struct, frozen=True, tag=True):
    data: bytes
    """The content of an image file. `images.checked_image` makes one."""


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

    def __post_init__(self) -> None:
        title = f"The schema of {quoted(self.name)}"
        check_size(self.parameters, title)
        properties, required = self.parameters.get("properties", {}), self.parameters.get("required", [])
        if self.parameters.get("type", "object") != "object" or not isinstance(properties, dict):
            raise RedkilnError(f'{title} must have the "type" "object", and an object as its "properties".')
        if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
            raise RedkilnError(f'{title} must have a list of names as its "required".')


class NamedTool(msgspec.Struct, frozen=True):
    """As a `tool_choice`: the reply is one call of this tool."""

    name: str


class Message(msgspec.Struct, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | tuple[Part, ...]
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    """Of a tool's message: the call that it answers."""

    @property
    def is_instruction(self) -> bool:
        return self.role in ("system", "developer")

    @property
    def parts(self) -> tuple[Part, ...]:
        return (self.content,) if isinstance(self.content, str) else self.content

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def images(self) -> tuple[Image, ...]:
        return tuple(part for part in self.parts if isinstance(part, Image))


class Request(msgspec.Struct, frozen=True, tag=True):
    """Answered with `Progress`, `Fragment`s and `Finished`. The worker's client gives it an id, which they carry."""

    messages: tuple[Message, ...]
    sampling: Sampling
    reasoning: bool | None = None
    """None leaves it to the model's template."""
    dropped_turns: int | None = None
    """As in the last `Fitted`, or 0. With None, no turn is dropped and no `Fitted` is sent."""
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_calls: bool = True
    constraint: dict[str, Any] | None = None
    """A JSON Schema for the answer. The model may reason first, or call a tool instead."""
    logprobs: int | None = None
    """How many of the likeliest tokens to give with each token's own. None gives no logprobs."""
    begun: Message | None = None
    """A reply to go on with: its reasoning and its answer so far. The `Fragment`s hold only what is new."""

    def __post_init__(self) -> None:
        _check_options(self.constraint, self.logprobs)
        if len(self.tools) > MOST_TOOLS:
            raise RedkilnError(f"The request has {len(self.tools):,} tools, and the limit is {MOST_TOOLS}.")
        if (images := sum(len(message.images) for message in self.messages)) > MOST_IMAGES:
            cause = f"The conversation has {images:,} images, and the limit is {MOST_IMAGES}."
            raise RedkilnError(cause, "Start a new one.")
        names = [tool.name for tool in self.tools]
        if wrong := [name for name in names if not _TOOL_NAME.fullmatch(name)]:
            raise RedkilnError(f"{quoted(wrong[0])} cannot name a tool.", "Use 1 to 128 letters, digits or _ - . : /")
        if twice := [name for name in names if names.count(name) > 1]:
            raise RedkilnError(f"Two tools have the name {quoted(twice[0])}.")
        if isinstance(self.tool_choice, NamedTool) and not self.named_tool:
            raise RedkilnError(f"tool_choice names {quoted(self.tool_choice.name)}, which is not among the tools.")
        if self.tool_choice == "required" and not self.tools:
            raise RedkilnError("tool_choice requires a call, but the request has no tools.")

    @property
    def has_images(self) -> bool:
        return any(message.images for message in self.messages)

    @property
    def named_tool(self) -> Tool | None:
        return next((tool for tool in self.tools if NamedTool(tool.name) == self.tool_choice), None)


class Completion(msgspec.Struct, frozen=True, tag=True):
    """A text to go on from, with no template. Answered as a `Request` is, and all of the reply is answer."""

    prompt: str | tuple[int, ...]
    """Its author writes the framing, so special tokens in a text are read as such, unless there is a `suffix`."""
    sampling: Sampling
    suffix: str | None = None
    """With one, the reply is what belongs between the prompt and it."""
    constraint: dict[str, Any] | None = None
    logprobs: int | None = None

    def __post_init__(self) -> None:
        _check_options(self.constraint, self.logprobs)
        if self.suffix is not None and not isinstance(self.prompt, str):
            raise RedkilnError("A suffix needs a prompt that is text, not token ids.")


def _check_options(constraint: dict[str, Any] | None, logprobs: int | None) -> None:
    check_size(constraint, "The schema")
    if not 0 <= (logprobs or 0) <= MOST_LOGPROBS:
        raise RedkilnError(f"logprobs can list 0 to {MOST_LOGPROBS} tokens, not {logprobs}.")
