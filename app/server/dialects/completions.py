"""OpenAI's /v1/completions, and what /v1/chat/completions took over from it."""

from abc import abstractmethod
from typing import ClassVar

import msgspec

from redkiln.app.server.dialects.fields import Body, Format, constraint_of, read_body
from redkiln.app.server.dialects.writer import Block, Order, Writer, spelled
from redkiln.app.server.errors import Json, refused
from redkiln.engine.api.events import Finished, Logprob
from redkiln.engine.api.messages import Completion
from redkiln.engine.settings import Sampling


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class ChoiceBody(Body, kw_only=True):
    max_tokens: int | None = None
    n_predict: int | None = None
    stop: str | list[str] | None = None
    stream_options: StreamOptions | None = None
    response_format: Format | None = None
    json_schema: Json | None = None

    @property
    def token_limit(self) -> int | None:
        return self.n_predict if self.max_tokens is None else self.max_tokens

    @property
    def constraint(self) -> Json | None:
        wanted = constraint_of(self.response_format, "response_format")
        return self.json_schema if wanted is None else wanted


class CompletionBody(ChoiceBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    suffix: str = ""
    logprobs: int | None = None


def read_completion(data: bytes) -> Order:
    body = read_body(data, CompletionBody)
    job = Completion(_only_prompt(body.prompt), Sampling(), body.suffix or None, body.constraint, body.logprobs)
    writer = _TextWriter(body, body.logprobs is not None)
    return Order(body.model, job, body.sampling(body.token_limit, body.stop), writer, body.stream)


def _only_prompt(prompt: str | list[str | int | list[int]]) -> str | tuple[int, ...]:
    if isinstance(prompt, str):
        return prompt
    if len(tokens := tuple(one for one in prompt if isinstance(one, int))) == len(prompt):
        return tokens
    if len(prompt) > 1 or isinstance(first := prompt[0], int):
        raise refused("prompt", "holds several prompts. Send a request for each.")
    return first if isinstance(first, str) else tuple(first)


class ChoiceWriter(Writer):
    OBJECTS: ClassVar[tuple[str, str]]
    """The names of a whole reply and of a chunk."""

    def __init__(self, body: ChoiceBody, has_logprobs: bool) -> None:
        super().__init__()
        self._has_logprobs = has_logprobs
        self._sends_usage = bool(body.stream_options and body.stream_options.include_usage)

    @abstractmethod
    def content(self, is_whole: bool) -> Json:
        """A choice's own fields: with the whole reply, or with nothing."""

    @abstractmethod
    def spelled_logprobs(self, entries: list[Logprob]) -> Json: ...

    def chunk(self, content: Json, finish_reason: str | None = None) -> None:
        choice = self._choice(content, self.new_logprobs(), finish_reason)
        self.emit(self._envelope(self.OBJECTS[1], [choice]))

    def ended(self, finished: Finished) -> None:
        self.chunk(self.content(is_whole=False), self._finish_reason)
        if self._sends_usage:
            self.emit(self._envelope(self.OBJECTS[1], []) | _figures(finished))
        self.write(b"data: [DONE]")

    def whole(self, finished: Finished) -> Json:
        choice = self._choice(self.content(is_whole=True), self.logprobs, self._finish_reason)
        return self._envelope(self.OBJECTS[0], [choice]) | _figures(finished)

    @property
    def _finish_reason(self) -> str:
        return "length" if self.is_cut else "tool_calls" if self.has_calls else "stop"

    def _choice(self, content: Json, entries: list[Logprob], finish_reason: str | None) -> Json:
        logprobs = self.spelled_logprobs(entries) if self._has_logprobs and entries else None
        return {"index": 0, **content, "logprobs": logprobs, "finish_reason": finish_reason}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model, "choices": choices}


class _TextWriter(ChoiceWriter):
    ID_PREFIX, OBJECTS = "cmpl-", ("text_completion", "text_completion")

    def grew(self, block: Block, text: str) -> None:
        self.chunk({"text": text})

    def content(self, is_whole: bool) -> Json:
        return {"text": self.text_of("answer") if is_whole else ""}

    def spelled_logprobs(self, entries: list[Logprob]) -> Json:
        tokens = list(map(spelled, entries))
        offsets, at = [], sum(len(spelled(one)) for one in self.logprobs[: -len(entries)])
        for token in tokens:
            offsets.append(at)
            at += len(token)
        return {
            "tokens": tokens,
            "token_logprobs": [one.logprob for one in entries],
            "top_logprobs": [{spelled(rival): rival.logprob for rival in reversed(one.top)} for one in entries],
            "text_offset": offsets,
        }


def _figures(finished: Finished) -> Json:
    """`timings` is llama-server's, and front ends show its rates."""
    prompt, cached, generated = finished.prompt_tokens, finished.cached_tokens, finished.generated_tokens
    usage = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
    timings = {"cache_n": cached, "prompt_n": prompt - cached, "predicted_n": generated}
    return {
        "usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}},
        "timings": timings | {"prompt_per_second": finished.prefill_tps, "predicted_per_second": finished.decode_tps},
    }
