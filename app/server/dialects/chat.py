"""OpenAI's /v1/chat/completions."""

from typing import Literal

import msgspec

from redkiln.app.server.dialects.completions import ChoiceBody, ChoiceWriter
from redkiln.app.server.dialects.fields import Part, content_of, conversation, read_body, reasons_at
from redkiln.app.server.dialects.writer import Block, Order, logprob_entries
from redkiln.app.server.errors import Json, refused
from redkiln.engine.api.events import Logprob
from redkiln.engine.api.messages import Message, NamedTool, Request, Tool, ToolCall
from redkiln.engine.settings import Sampling


class Function(msgspec.Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None


class FunctionTool(msgspec.Struct):
    function: Function
    type: Literal["function"] = "function"


class Called(msgspec.Struct):
    name: str
    arguments: str | Json | None = None


class Call(msgspec.Struct):
    function: Called
    id: str = ""


class Turn(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None


class ChatBody(ChoiceBody, kw_only=True):
    messages: list[Turn]
    max_completion_tokens: int | None = None
    tools: list[FunctionTool] = []
    tool_choice: Literal["auto", "none", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = 0
    reasoning_effort: str | None = None


def read_chat(data: bytes) -> Order:
    body = read_body(data, ChatBody)
    functions = (tool.function for tool in body.tools)
    job = Request(
        conversation([_message(turn, f"messages[{at}]") for at, turn in enumerate(body.messages)], "messages"),
        Sampling(),
        body.reasons(reasons_at(body.reasoning_effort)),
        tools=tuple(Tool(one.name, one.description or "", one.parameters or {}) for one in functions),
        tool_choice=choice if isinstance(choice := body.tool_choice, str) else NamedTool(choice.function.name),
        parallel_calls=body.parallel_tool_calls,
        constraint=body.constraint,
        logprobs=body.top_logprobs if body.logprobs or body.top_logprobs else None,
    )
    limit = body.token_limit if body.max_completion_tokens is None else body.max_completion_tokens
    writer = _ChatWriter(body, job.logprobs is not None)
    return Order(body.model, job, body.sampling(limit, body.stop), writer, body.stream)


def _message(turn: Turn, field: str) -> Message:
    if turn.content is None and turn.role != "assistant":
        raise refused(field, "has no content.")
    calls = tuple(
        ToolCall(one.id, one.function.name, _as_text(one.function.arguments)) for one in turn.tool_calls or ()
    )
    reasoning = turn.reasoning_content or turn.reasoning or ""
    content = content_of(turn.role, turn.content, f"{field}.content")
    return Message(turn.role, content, reasoning, calls, turn.tool_call_id)


def _as_text(arguments: str | Json | None) -> str:
    return arguments if arguments and isinstance(arguments, str) else msgspec.json.encode(arguments or {}).decode()


class _ChatWriter(ChoiceWriter):
    ID_PREFIX, OBJECTS = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def began(self, unread_tokens: int) -> None:
        self.chunk({"delta": {"role": "assistant", "content": None}})

    def opened(self, block: Block) -> None:
        if block.call:
            self.chunk({"delta": {"tool_calls": [{"index": block.call.index} | _call(block)]}})

    def grew(self, block: Block, text: str) -> None:
        if block.call:
            self.chunk({"delta": {"tool_calls": [{"index": block.call.index, "function": {"arguments": text}}]}})
        else:
            self.chunk({"delta": {"content" if block.kind == "answer" else "reasoning_content": text}})

    def content(self, is_whole: bool) -> Json:
        if not is_whole:
            return {"delta": {}}
        message: Json = {"role": "assistant", "content": self.text_of("answer") or (None if self.has_calls else "")}
        if reasoning := self.text_of("reasoning"):
            message["reasoning_content"] = reasoning
        if self.has_calls:
            message["tool_calls"] = [_call(block) for block in self.blocks if block.call]
        return {"message": message}

    def spelled_logprobs(self, entries: list[Logprob]) -> Json:
        return {"content": logprob_entries(entries)}


def _call(block: Block) -> Json:
    assert block.call
    return {"id": block.call.id, "type": "function", "function": {"name": block.call.name, "arguments": block.text}}
