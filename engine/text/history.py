"""A conversation as the dictionaries that a template takes, in the form that this template needs."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import msgspec
from msgspec.structs import replace

from redkiln.engine.api.messages import Message, Tool, ToolCall
from redkiln.engine.api.schemas import DEEPEST, levels
from redkiln.engine.text.calls.json_calls import JsonObjects
from redkiln.engine.text.calls.known import PROMPTED

Entry = dict[str, Any]
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # templates agree on no one name
_INSTRUCTION = """You can call functions. These are the functions that you have:
<tools>{tools}</tools>

To call one or more of them, reply in exactly this format:
<tool_call>[{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}]</tool_call>
Their results come back between <tool_response> tags. If no function is needed, answer in plain words."""


@dataclass(frozen=True)
class Form:
    takes_system: bool = True
    takes_later_system: bool = True
    needs_reasoning: bool = False
    """It fails on a reply that has no such field."""
    writes_calls: JsonObjects | None = None
    """Set where the template cannot: calls are then part of a reply's text."""
    takes_results: bool = True
    takes_parallel_calls: bool = True
    takes_text_with_calls: bool = True


def tool_entries(tools: Sequence[Tool]) -> list[Entry]:
    empty = {"type": "object", "properties": {}}
    functions = (
        {"name": one.name, "description": one.description, "parameters": empty | one.parameters} for one in tools
    )
    return [{"type": "function", "function": function} for function in functions]


def arguments_as_object(call: ToolCall) -> dict[str, Any]:
    """A model's own faulty call comes back with the tool's complaint, and must not end the conversation."""
    try:
        arguments = msgspec.json.decode(call.arguments.strip() or "{}", type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return {"arguments": call.arguments}
    return arguments if len(list(levels(arguments))) <= DEEPEST else {"arguments": call.arguments}


def entries(turns: Sequence[Message], tools: Sequence[Tool], form: Form) -> list[Entry]:
    """Roles alternate, even after a reply that was stopped before its first word or never began."""
    spoken = [turn for turn in turns if turn.role != "assistant" or turn.text.strip() or turn.tool_calls]
    start = next((at for at, turn in enumerate(spoken) if not turn.is_instruction), len(spoken))
    if tools and form.writes_calls is PROMPTED:
        listed = json.dumps(tool_entries(tools), ensure_ascii=False)
        spoken.insert(start, Message("system", _INSTRUCTION.format(tools=listed)))
        start += 1
    for at, turn in enumerate(spoken):
        if turn.is_instruction:
            is_taken = form.takes_system if at < start else form.takes_later_system
            spoken[at] = Message("system" if is_taken else "user", turn.text)
    arranged = list(_with_results(_merged(spoken, "assistant"), form))
    names = {call.id: call.name for turn in arranged for call in turn.tool_calls}
    return [_entry(turn, names, form) for turn in _merged(arranged, "user", "system")]


def _merged(turns: Sequence[Message], *roles: str) -> list[Message]:
    merged: list[Message] = []
    for role, group in groupby(turns, key=lambda turn: turn.role):
        run = list(group)
        text, reasoning = (
            "\n\n".join(filter(None, texts)) for texts in zip(*((one.text, one.reasoning) for one in run), strict=True)
        )
        calls = tuple(call for turn in run for call in turn.tool_calls)
        merged += [Message(role, text, reasoning, calls)] if role in roles else run
    return merged


def _with_results(turns: Sequence[Message], form: Form) -> Iterator[Message]:
    """Each result follows its call, in the calls' order: few templates show ids."""
    starts = sorted({0, *(at for at, turn in enumerate(turns) if turn.role == "assistant")})
    for start, end in zip(starts, [*starts[1:], len(turns)], strict=True):
        rest = list(turns[start:end])
        if rest and rest[0].tool_calls:
            reply, results = rest.pop(0), []
            for call in reply.tool_calls:
                found = next((one for one in rest if one.role == "tool" and one.tool_call_id == call.id), None)
                results.append(rest.pop(rest.index(found)) if found else None)
            yield from _exchange(reply, results, form)
        yield from (_as_user(turn) if turn.role == "tool" else turn for turn in rest)


def _exchange(reply: Message, results: list[Message | None], form: Form) -> Iterator[Message]:
    if form.writes_calls:
        written = form.writes_calls.written([(call.name, arguments_as_object(call)) for call in reply.tool_calls])
        yield Message("assistant", "\n".join(filter(None, (reply.text, written))), reply.reasoning)
        yield from (one if form.takes_results else _as_user(one) for one in results if one)
        return
    if reply.text and not form.takes_text_with_calls:
        yield Message("assistant", reply.text)
        reply = replace(reply, content="")
    if form.takes_parallel_calls:
        yield from (reply, *filter(None, results))
        return
    for call, result in zip(reply.tool_calls, results, strict=True):
        yield from (replace(reply, tool_calls=(call,)), *filter(None, [result]))
        reply = Message("assistant", "")


def _as_user(result: Message) -> Message:
    return Message("user", f"<tool_response>\n{result.text}\n</tool_response>")


def _entry(turn: Message, names: dict[str, str], form: Form) -> Entry:
    entry: Entry = {"role": turn.role, "content": turn.text}
    if turn.role == "assistant" and form.needs_reasoning:
        entry["reasoning_content"] = ""
    if turn.reasoning:
        entry |= dict.fromkeys(_REASONING_FIELDS, turn.reasoning)
    if turn.tool_calls:
        entry["tool_calls"] = [
            {
                "id": _short(one.id),
                "type": "function",
                "function": {"name": one.name, "arguments": arguments_as_object(one)},
            }
            for one in turn.tool_calls
        ]
    if turn.role == "tool":
        entry |= {"tool_call_id": _short(turn.tool_call_id or ""), "name": names.get(turn.tool_call_id or "", "")}
    return entry


def _short(call_id: str) -> str:
    """Mistral's templates take nine letters or digits. Nor can a digest hold a special token."""
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]
