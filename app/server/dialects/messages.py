"""Anthropic's /v1/messages, which Claude Code speaks."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Literal

import msgspec

from redkiln.app.server.dialects.fields import (
    Body,
    Format,
    Part,
    Source,
    constraint_of,
    content_of,
    conversation,
    read_body,
    text_of,
    unreadable,
)
from redkiln.app.server.dialects.writer import Block, Order, Writer
from redkiln.app.server.errors import ApiError, Json, refused
from redkiln.engine.api.events import Finished
from redkiln.engine.api.messages import Message, NamedTool, Request, Tool, ToolCall
from redkiln.engine.common.errors import quoted
from redkiln.engine.settings import Sampling
from redkiln.engine.worker.messages import CountTokens

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "answer": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {
    "max_tokens": "max_tokens",
    "context_full": "model_context_window_exceeded",
    "stop_string": "stop_sequence",
}
_SIGNATURE = "unsigned"
"""Clients send back only the thinking that has one."""


class Content(msgspec.Struct):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: str | list[Part] | None = None
    is_error: bool | None = None
    source: Source | None = None


class Exchange(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Content]


class ClientTool(msgspec.Struct):
    name: str
    type: str | None = None
    description: str | None = None
    input_schema: Json = {}


class Choice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(msgspec.Struct):
    type: str


class OutputConfig(msgspec.Struct):
    format: Format | None = None


class MessagesBody(Body, kw_only=True):
    messages: list[Exchange]
    system: str | list[Part] = ""
    max_tokens: int | None = None
    stop_sequences: list[str] = []
    tools: list[ClientTool] = []
    tool_choice: Choice = msgspec.field(default_factory=Choice)
    thinking: Thinking | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: Format | None = None


def read_messages(data: bytes) -> Order:
    body = read_body(data, MessagesBody)
    if body.messages and body.messages[-1].role == "assistant":
        raise refused("messages", "ends with the assistant's turn, and redkiln cannot go on from a prefilled reply.")
    return _order(body)


def read_count(data: bytes) -> Order:
    order = _order(read_body(data, MessagesBody))
    assert isinstance(order.job, Request)
    return replace(order, job=CountTokens(order.job), is_streamed=False)


def _order(body: MessagesBody) -> Order:
    for at, tool in enumerate(body.tools):
        if tool.type not in (None, "custom"):
            raise refused(f"tools[{at}]", f"is Anthropic's own {quoted(tool.type)}. Give a tool with an input_schema.")
    turns = [one for at, turn in enumerate(body.messages) for one in _messages(turn, f"messages[{at}].content")]
    system = [Message("system", text_of(body.system, "system"))] if body.system and turns else []
    choice = body.tool_choice
    job = Request(
        conversation([*system, *turns], "messages"),
        Sampling(),
        body.reasons(body.thinking.type != "disabled" if body.thinking else None),
        tools=tuple(Tool(one.name, one.description or "", one.input_schema) for one in body.tools),
        tool_choice=NamedTool(choice.name)
        if choice.type == "tool"
        else "required"
        if choice.type == "any"
        else choice.type,
        parallel_calls=not choice.disable_parallel_tool_use,
        constraint=constraint_of(body.output_config.format or body.output_format, "output_config.format"),
    )
    return Order(body.model, job, body.sampling(body.max_tokens, body.stop_sequences), _MessageWriter(), body.stream)


def _messages(turn: Exchange, field: str) -> Iterator[Message]:
    if isinstance(turn.content, str):
        yield Message(turn.role, turn.content)
        return
    parts, thoughts, calls = [], [], []
    for block in turn.content:
        if block.type in ("text", "image"):
            parts.append(Part(block.type, source=block.source, text=block.text))
        elif block.type == "thinking":
            thoughts.append(block.thinking)
        elif block.type == "tool_use":
            calls.append(ToolCall(block.id, block.name, msgspec.json.encode(block.input).decode()))
        elif block.type == "tool_result":
            result = content_of("tool", block.content, field)
            if block.is_error:
                result = f"Error: {result}" if isinstance(result, str) else ("Error:", *result)
            yield Message("tool", result, tool_call_id=block.tool_use_id)
        elif block.type != "redacted_thinking":  # which only Anthropic can decrypt
            raise unreadable(block.type, field)
    if parts or thoughts or calls:
        yield Message(turn.role, content_of(turn.role, parts, field), "\n".join(thoughts), tuple(calls))


class _MessageWriter(Writer):
    ID_PREFIX = "msg_"

    def began(self, unread_tokens: int) -> None:
        self._send("message_start", message=self._message([], _usage(unread_tokens, 0, 0)))

    def opened(self, block: Block) -> None:
        self._send("content_block_start", index=block.index, content_block=_content(block, {}))

    def grew(self, block: Block, text: str) -> None:
        kind, key = _DELTAS[block.kind]
        self._send("content_block_delta", index=block.index, delta={"type": kind, key: text})

    def closed(self, block: Block) -> None:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            self._send("content_block_delta", index=block.index, delta=delta)
        self._send("content_block_stop", index=block.index)

    def ended(self, finished: Finished) -> None:
        self._send("message_delta", delta=self._ending(finished), usage=_usage_of(finished))
        self._send("message_stop")

    def keep_alive(self) -> None:
        self._send("ping")

    def failed(self, error: ApiError) -> None:
        self.emit(error.for_anthropic(), "error")

    def whole(self, finished: Finished) -> Json:
        content = list(map(_whole_content, self.blocks))
        ending = self._ending(finished)
        if ending["stop_reason"] == "tool_use" and all(one["type"] != "tool_use" for one in content):
            ending["stop_reason"] = "end_turn"
        return self._message(content, _usage_of(finished)) | ending

    def _ending(self, finished: Finished) -> Json:
        reason = _STOP_REASONS.get(finished.stop_reason, "tool_use" if self.has_calls else "end_turn")
        return {"stop_reason": reason, "stop_sequence": self.stop_string}

    def _message(self, content: list[Json], usage: Json) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": content, "stop_reason": None, "stop_sequence": None, "usage": usage}

    def _send(self, kind: str, **fields: object) -> None:
        self.emit({"type": kind, **fields}, kind)


def _content(block: Block, arguments: Json) -> Json:
    if block.call:
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.pieces else ""}
    return {"type": "text", "text": block.text}


def _whole_content(block: Block) -> Json:
    """A call that was cut off, or is no JSON object, is passed as text, so that nobody runs half a command."""
    if not block.call:
        return _content(block, {})
    with suppress(ValueError, RecursionError):
        return _content(block, msgspec.json.decode(block.text, type=Json))
    return {"type": "text", "text": f"{block.call.name} {block.text}"}


def _usage_of(finished: Finished) -> Json:
    return _usage(finished.prompt_tokens - finished.cached_tokens, finished.cached_tokens, finished.generated_tokens)


def _usage(read: int, cached: int, generated: int) -> Json:
    cache = {"cache_creation_input_tokens": 0, "cache_read_input_tokens": cached}
    return {"input_tokens": read, **cache, "output_tokens": generated}
