"""Reading a request's body: what the dialects have in common."""

import base64
import re
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec

from redkiln.app.server.errors import ApiError, Json, refused
from redkiln.engine.api.images import checked_image
from redkiln.engine.api.messages import ANY_OBJECT, Image, Message
from redkiln.engine.common.errors import RedkilnError, quoted
from redkiln.engine.settings import Overrides, parse_settings

Shape = TypeVar("Shape")
_SEEDS = 2**32 - 1
_MOST_STOPS = 64
IMAGE_TYPES = ("image_url", "input_image", "image")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_BILLING_STAMP = re.compile(r"\Ax-anthropic-billing-header:(?: *\w+=[^;\s]*;)*\s*")
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "best_of", "n_cmpl", "typical_p", "tfs_z", "length_penalty"), (1,)),
    **dict.fromkeys(("frequency_penalty", "mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), (0,)),
    **dict.fromkeys(("min_tokens", "n_probs", "top_a", "n_indent"), (0,)),
    **dict.fromkeys(("echo", "ignore_eos", "background", "continue_final_message", "use_beam_search"), (False,)),
    **dict.fromkeys(("logit_bias", "lora", "mcp_servers", "functions", "stop_token_ids", "bad_words"), ({}, [])),
    **dict.fromkeys(("grammar", "chat_template", "previous_response_id", "conversation"), ("",)),
    **dict.fromkeys(("audio", "web_search_options", "container", "samplers", "structured_outputs"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "truncate_prompt_tokens"), ()),
    "function_call": ("none",),
    "modalities": (["text"],),
    "add_generation_prompt": (True,),
    "repeat_last_n": (64,),
    "top_n_sigma": (-1, 0),
}
"""Fields that would change the answer and that no engine honours, each with the values that change nothing."""
_INSTEAD = {
    "frequency_penalty": " Use presence_penalty or repetition_penalty.",
    "functions": " Use tools.",
    "grammar": " Use a JSON Schema.",
    **dict.fromkeys(("previous_response_id", "conversation"), " Nothing is stored, so send the whole conversation."),
}


class Body(msgspec.Struct, kw_only=True):
    """With those of llama-server's fields that every route takes."""

    model: str = ""
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    repeat_penalty: float | None = None
    seed: int | None = None
    chat_template_kwargs: Json = {}

    def reasons(self, by_dialect: bool | None) -> bool | None:
        for name, value in self.chat_template_kwargs.items():
            if name not in ("enable_thinking", "thinking") or not isinstance(value, bool):
                why = "is not passed on. Only a true or false enable_thinking is."
                raise refused(f"chat_template_kwargs.{name[:100]}", why)
        return next(iter(self.chat_template_kwargs.values()), by_dialect)

    def sampling(self, max_tokens: int | None, stop: str | list[str] | None = None) -> Overrides:
        """Only what the client set. As in llama-server, -1 turns `max_tokens`, `top_k` and `seed` off."""
        stops = [one for one in ([stop] if isinstance(stop, str) else stop or []) if one]
        if len(stops) > _MOST_STOPS:
            raise refused("stop", f"has {len(stops):,} texts, and the limit is {_MOST_STOPS}.")
        given = {key: getattr(self, key) for key in ("temperature", "top_p", "min_p", "presence_penalty")} | {
            "repetition_penalty": self.repeat_penalty if self.repetition_penalty is None else self.repetition_penalty,
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "seed": None if self.seed is None or self.seed == -1 else self.seed % _SEEDS,
            "max_tokens": None if max_tokens == -1 else max_tokens,
            "stop": stops or None,
        }
        chosen = {key: value for key, value in given.items() if value is not None}
        try:
            parse_settings(chosen)
        except RedkilnError as error:
            raise ApiError(400, f"{error.cause} {error.fix}", "invalid_value") from error
        return chosen


class ImageUrl(msgspec.Struct):
    url: str


class Source(msgspec.Struct):
    type: str
    data: object = None


class Part(msgspec.Struct):
    type: str
    image_url: str | ImageUrl | None = None
    source: Source | None = None
    text: str | None = None
    refusal: str | None = None
    tool_name: str | None = None


class Format(msgspec.Struct):
    type: str
    schema: Json | None = None
    json_schema: Json | None = None


def read_body(data: bytes, shape: type[Shape]) -> Shape:
    try:
        fields = msgspec.json.decode(data, type=Json)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not a JSON object: {error}.", "invalid_json") from error
    fields = {name: value for name, value in fields.items() if value is not None}
    for name, value in fields.items():
        if name in _NEUTRAL and value not in _NEUTRAL[name]:
            raise refused(name, f"would change the answer, and redkiln cannot honour it.{_INSTEAD.get(name, '')}")
    return shaped(fields, shape)


def shaped(value: object, shape: type[Shape], where: str = "The request") -> Shape:
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise ApiError(400, f"{where} is not valid: {error}.".replace("`$.", "`"), "invalid_value") from error


def text_of(content: str | Sequence[Part] | None, field: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    return "\n".join(_text_in(part, field) for part in content)


def content_of(role: str, content: str | Sequence[Part] | None, field: str) -> str | tuple[str | Image, ...]:
    if content is None or isinstance(content, str) or not any(part.type in IMAGE_TYPES for part in content):
        return text_of(content, field)
    if role not in ("user", "tool"):
        raise refused(field, "has an image, which only a user's message or a tool's result can hold.")
    return tuple(_image_in(part, field) if part.type in IMAGE_TYPES else _text_in(part, field) for part in content)


def _image_in(part: Part, field: str) -> Image:
    """Only from the request's own bytes."""
    url = part.image_url.url if isinstance(part.image_url, ImageUrl) else part.image_url or ""
    data: object = url[start.end() :] if (start := _DATA_URL.match(url)) else None
    if part.source and part.source.type == "base64":
        data = part.source.data
    if not isinstance(data, str):
        raise refused(field, "has an image that is not inline. Send it as base64: redkiln opens no URL or file.")
    try:
        return checked_image(base64.b64decode("".join(data.split()), validate=True), f"An image in `{field}`", False)
    except ValueError as error:
        raise refused(field, "has an image whose data is not base64.") from error


def _text_in(part: Part, field: str) -> str:
    if part.type == "tool_reference":  # what Claude Code's search for tools found. The model is shown them all
        return f"The tool {part.tool_name} is available."
    if part.type not in ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"):
        raise unreadable(part.type, field)
    if part.text is None and part.refusal is None:
        raise refused(field, f"has a part of type {part.type!r} with no text.")
    return part.text or part.refusal or ""


def unreadable(kind: str, field: str) -> ApiError:
    why = "redkiln reads only text and a user's or a tool's images, and opens no URL or file."
    return refused(field, f"has a part of type {quoted(kind)}. {why}")


def conversation(messages: Sequence[Message], field: str) -> tuple[Message, ...]:
    """Claude Code starts its system prompt with a stamp that changes, so that no prompt would be found in the cache."""
    if not messages:
        raise refused(field, "is empty.")
    return tuple(
        msgspec.structs.replace(one, content=_BILLING_STAMP.sub("", one.text)) if one.is_instruction else one
        for one in messages
    )


def constraint_of(wanted: Format | None, field: str) -> Json | None:
    if wanted is None or wanted.type == "text":
        return None
    schema = wanted.schema if wanted.json_schema is None else wanted.json_schema.get("schema")
    if wanted.type == "json_object":
        return schema or ANY_OBJECT
    if wanted.type != "json_schema":
        raise refused(field, f"has the type {quoted(wanted.type)}. Use text, json_object or json_schema.")
    if not isinstance(schema, dict):
        raise refused(field, "needs a `schema` that is a JSON object.")
    return schema


def reasons_at(effort: str | None) -> bool | None:
    return None if effort is None else effort not in ("none", "minimal")
