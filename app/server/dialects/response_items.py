"""OpenAI's /v1/responses: writing the reply as items and their events."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import count

import msgspec

from redkiln.app.server.dialects.writer import Block, Writer, logprob_entries
from redkiln.app.server.errors import ApiError, Json
from redkiln.engine.api.events import Finished, Logprob

_ITEM_PREFIXES = {"reasoning": "rs", "answer": "msg", "call": "fc"}
_TEXT_KINDS = {"reasoning": "reasoning_text", "answer": "output_text"}


@dataclass(frozen=True)
class Declared:
    """A tool as the client knows it. The model sees one flat list of functions."""

    name: str
    namespace: str | None = None
    takes_text: bool = False


class _FreeText(msgspec.Struct):
    input: str


class ResponseWriter(Writer):
    ID_PREFIX, STREAMS_OVERFLOW = "resp_", True

    def __init__(self, tools: dict[str, Declared], echoed: Json) -> None:
        super().__init__()
        self._tools, self._echoed, self._numbers = tools, echoed, count()
        self._items: list[Json] = []
        self._block_logprobs: list[Logprob] = []

    def began(self, unread_tokens: int) -> None:
        self._send("response.created", response=self._response("in_progress"))
        self.keep_alive()

    def keep_alive(self) -> None:
        """An event, since Codex does not count a comment as a sign of life."""
        self._send("response.in_progress", response=self._response("in_progress"))

    def opened(self, block: Block) -> None:
        self._block_logprobs = []
        self._send("response.output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
        if not block.call:
            self._about(block, "content_part.added", content_index=0, part=self._part(block))

    def grew(self, block: Block, text: str) -> None:
        self._block_logprobs += (new := self.new_logprobs())
        if not block.call:
            kind = _TEXT_KINDS[block.kind]
            self._about(block, f"{kind}.delta", content_index=0, delta=text, logprobs=logprob_entries(new))
        elif not self._declared(block).takes_text:
            self._about(block, "function_call_arguments.delta", delta=text)

    def closed(self, block: Block) -> None:
        self._items.append(item := self._item(block, "incomplete" if self.is_cut else "completed"))
        if not block.call:
            part = self._part(block)
            logprobs = part.get("logprobs", [])
            self._about(block, f"{part['type']}.done", content_index=0, text=block.text, logprobs=logprobs)
            self._about(block, "content_part.done", content_index=0, part=part)
        elif "input" in item:
            if self.is_cut:  # half a free text looks whole, and Codex runs an item as soon as it is done
                return
            self._about(block, "custom_tool_call_input.delta", delta=item["input"])
            self._about(block, "custom_tool_call_input.done", input=item["input"])
        else:
            self._about(block, "function_call_arguments.done", name=item["name"], arguments=block.text)
        self._send("response.output_item.done", output_index=block.index, item=item)

    def ended(self, finished: Finished) -> None:
        response = self.whole(finished)
        self._send(f"response.{response['status']}", response=response)

    def failed(self, error: ApiError) -> None:
        """Codex reads the first event, and OpenAI's libraries raise at the second."""
        cause = {"code": error.code or "server_error", "message": error.message}
        self._send("response.failed", response=self._response("failed") | {"error": cause})
        self._send("error", **cause, param=error.param, **error.for_openai())

    def whole(self, finished: Finished) -> Json:
        usage = {
            "input_tokens": finished.prompt_tokens,
            "input_tokens_details": {"cached_tokens": finished.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": finished.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": finished.prompt_tokens + finished.generated_tokens,
        }
        details = {"reason": "max_output_tokens"} if self.is_cut else None
        response = self._response("incomplete" if self.is_cut else "completed")
        return response | {"usage": usage, "incomplete_details": details}

    def _response(self, status: str) -> Json:
        head = {"id": self.id, "object": "response", "created_at": self.created, "model": self.model, "status": status}
        return head | self._echoed | {"output": self._items, "error": None, "store": False}

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._id_of(block), "status": status}
        if block.call:
            tool = self._declared(block)
            item |= {"call_id": block.call.id, "name": tool.name}
            item |= {"namespace": tool.namespace} if tool.namespace else {}
            if tool.takes_text:
                return item | {"type": "custom_tool_call", "input": _free_text(block.text)}
            return item | {"type": "function_call", "arguments": block.text}
        content = [self._part(block)] if block.pieces else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _part(self, block: Block) -> Json:
        part: Json = {"type": _TEXT_KINDS[block.kind], "text": block.text}
        if block.kind == "answer":
            part |= {"annotations": [], "logprobs": logprob_entries(self._block_logprobs)}
        return part

    def _declared(self, block: Block) -> Declared:
        assert block.call
        return self._tools.get(block.call.name, Declared(block.call.name))

    def _id_of(self, block: Block) -> str:
        return f"{_ITEM_PREFIXES[block.kind]}_{self.id.removeprefix(self.ID_PREFIX)}{block.index:02}"

    def _about(self, block: Block, kind: str, **fields: object) -> None:
        self._send(f"response.{kind}", item_id=self._id_of(block), output_index=block.index, **fields)

    def _send(self, kind: str, **fields: object) -> None:
        self.emit({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)


def _free_text(arguments: str) -> str:
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(arguments, type=_FreeText).input
    return arguments
