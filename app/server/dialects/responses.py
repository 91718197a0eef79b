"""OpenAI's /v1/responses, which Codex speaks: reading a request."""

from collections.abc import Iterator
from typing import Literal

import msgspec

from redkiln.app.server.dialects.fields import (
    Body,
    Format,
    Part,
    constraint_of,
    content_of,
    conversation,
    read_body,
    reasons_at,
    text_of,
)
from redkiln.app.server.dialects.response_items import Declared, ResponseWriter
from redkiln.app.server.dialects.writer import Order
from redkiln.app.server.errors import Json, refused
from redkiln.engine.api.messages import Message, NamedTool, Request, Tool, ToolCall
from redkiln.engine.common.errors import quoted
from redkiln.engine.settings import Sampling

_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Item(msgspec.Struct):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str = ""
    name: str | None = None
    namespace: str | None = None
    arguments: str = ""
    input: str = ""
    output: str | list[Part] | None = None


class ToolEntry(msgspec.Struct, omit_defaults=True):
    type: str
    name: str = ""
    namespace: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None
    tools: list["ToolEntry"] = []


class Reasoning(msgspec.Struct):
    effort: str | None = None


class TextOptions(msgspec.Struct):
    format: Format | None = None


class ResponsesBody(Body, kw_only=True):
    input: str | list[Item]
    instructions: str | None = None
    prompt: Json | None = None
    max_output_tokens: int | None = None
    tools: list[ToolEntry] = []
    tool_choice: Literal["auto", "none", "required"] | ToolEntry = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = msgspec.field(default_factory=Reasoning)
    text: TextOptions = msgspec.field(default_factory=TextOptions)
    truncation: Literal["auto", "disabled"] = "disabled"
    include: list[str] = []
    top_logprobs: int = 0


def read_response(data: bytes) -> Order:
    body = read_body(data, ResponsesBody)
    if body.prompt:
        raise refused("prompt", "names a stored prompt, and nothing is stored. Use instructions.")
    tools = [pair for at, entry in enumerate(body.tools) for pair in _flattened(entry, f"tools[{at}]")]
    if not isinstance(choice := body.tool_choice, str) and choice.type not in ("function", "custom"):
        raise refused("tool_choice", f"has the type {quoted(choice.type)}. Name a function.")
    turns = [Message("user", body.input)] if isinstance(body.input, str) else _messages(body.input)
    system = [Message("system", body.instructions)] if body.instructions and turns else []
    job = Request(
        conversation([*system, *turns], "input"),
        Sampling(),
        body.reasons(reasons_at(body.reasoning.effort)),
        dropped_turns=0 if body.truncation == "auto" else None,
        tools=tuple(tool for tool, _ in tools),
        tool_choice=choice if isinstance(choice, str) else NamedTool(_flat_name(choice.namespace, choice.name)),
        parallel_calls=body.parallel_tool_calls,
        constraint=constraint_of(body.text.format, "text.format"),
        logprobs=body.top_logprobs if body.top_logprobs or "message.output_text.logprobs" in body.include else None,
    )
    echoed = (
        "instructions",
        "max_output_tokens",
        "parallel_tool_calls",
        "temperature",
        "top_p",
        "tool_choice",
        "tools",
    )
    writer = ResponseWriter(
        {tool.name: declared for tool, declared in tools}, {key: getattr(body, key) for key in echoed}
    )
    return Order(body.model, job, body.sampling(body.max_output_tokens), writer, body.stream)


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _flattened(entry: ToolEntry, field: str, namespace: str | None = None) -> Iterator[tuple[Tool, Declared]]:
    name, description = _flat_name(namespace, entry.name), entry.description or ""
    if entry.type == "function":
        yield Tool(name, description, entry.parameters or {}), Declared(entry.name, namespace)
    elif entry.type == "custom":
        if grammar := (entry.format or {}).get("definition"):
            description += f"\nThe input follows this grammar:\n{grammar}"
        yield Tool(name, description, _FREE_TEXT), Declared(entry.name, namespace, takes_text=True)
    elif entry.type == "namespace" and namespace is None:
        for at, inner in enumerate(entry.tools):
            yield from _flattened(inner, f"{field}.tools[{at}]", entry.name)
    elif not entry.type.startswith("web_search"):  # Codex offers it unasked, and works if it is never used
        raise refused(field, f"has the type {quoted(entry.type)}, which only OpenAI can run. Give a function.")


def _messages(items: list[Item]) -> list[Message]:
    """The reasoning, the text and the calls of one reply are items of their own, and become one message."""
    messages: list[Message] = []
    for at, item in enumerate(items):
        new = _message(item, f"input[{at}]")
        if messages and (last := messages[-1]).role == new.role == "assistant":
            text, reasoning = (
                "\n".join(filter(None, pair)) for pair in ((last.text, new.text), (last.reasoning, new.reasoning))
            )
            messages[-1] = Message("assistant", text, reasoning, last.tool_calls + new.tool_calls)
        else:
            messages.append(new)
    return messages


def _message(item: Item, field: str) -> Message:
    match item.type:
        case "message" if item.role and item.content is not None:
            return Message(item.role, content_of(item.role, item.content, f"{field}.content"))
        case "message":
            raise refused(field, "needs a role and content.")
        case "reasoning":
            return Message("assistant", "", text_of(item.content or item.summary, field))
        case "function_call" | "custom_tool_call":
            is_text = item.type == "custom_tool_call"
            arguments = msgspec.json.encode({"input": item.input}).decode() if is_text else item.arguments or "{}"
            call = ToolCall(item.call_id, _flat_name(item.namespace, item.name or ""), arguments)
            return Message("assistant", "", tool_calls=(call,))
        case "function_call_output" | "custom_tool_call_output":
            return Message("tool", content_of("tool", item.output, f"{field}.output"), tool_call_id=item.call_id)
    raise refused(field, f"has the type {quoted(item.type)}. Send messages, reasoning, calls and their outputs.")
