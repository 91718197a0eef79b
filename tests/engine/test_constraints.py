"""Whatever a grammar lets a model write must read back as valid. Here the model draws its tokens at random."""

import json
import sys
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from redkiln.engine.api.messages import ANY_OBJECT, Message, Tool
from redkiln.engine.api.tokenizer import SpecialToken
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.generation.constraints import Constraints
from redkiln.engine.text.prompt import PromptBuilder
from support.llamacpp_source import llamacpp_source
from support.replies import parsed

pytestmark = pytest.mark.slow

TEMPLATES = llamacpp_source() / "models" / "templates"
MARKERS = """
<think> </think> <tool_call> </tool_call> <|tool_call|> <arg_key> </arg_key> <arg_value> </arg_value> <|channel|>
<|message|> <|end|> <|start|> <|constrain|> <|channel> <channel|> <|tool_call> <tool_call|> <|"|> [ARGS] [TOOL_CALLS]
[THINK] [/THINK] <|START_THINKING|> <|END_THINKING|> <|START_TEXT|> <|END_TEXT|>
""".split()  # noqa: SIM905
PROPERTIES = {
    "text": {"type": "string", "description": "Any."},
    "unit": {"type": "string", "enum": ["°C", "7"]},
    "code": {"type": "string", "pattern": "^[a-c]{2}$"},
    "count": {"type": "integer", "minimum": 1, "maximum": 9},
    "a b": {"type": "array", "items": {"$ref": "#/$defs/flag"}, "maxItems": 2},
}
SCHEMA = {
    "type": "object",
    "properties": PROPERTIES,
    "required": ["unit", "count"],
    "additionalProperties": False,
    "$defs": {"flag": {"type": "boolean"}},
}
TOOLS = (Tool("note", "Notes.", SCHEMA), Tool("note_time", "Has no arguments."))
FAMILIES = """
Qwen3.5-4B Qwen-Qwen3-0.6B openai-gpt-oss-120b google-gemma-4-31B-it ibm-granite-granite-3.3-2B-Instruct GLM-4.7-Flash
mistralai-Ministral-3-14B-Reasoning-2512 microsoft-Phi-3.5-mini-instruct Cohere2MoE
""".split()  # noqa: SIM905


class Bytes:
    """A vocabulary of single bytes, a few markers and one end."""

    bos, eos, adds_bos = -1, 256, False

    def __init__(self, template, has_specials=True):
        self._words = ["<eos>", "</parameter>", *MARKERS]
        self.size, self.chat_template = 256 + len(self._words), (TEMPLATES / f"{template}.jinja").read_text("utf-8")
        specials = ["<eos>", *MARKERS * has_specials]
        self.specials = {one: SpecialToken(256 + self._words.index(one), False, False, False) for one in specials}

    def encode(self, text):
        return list(text.encode())

    def piece(self, token):
        return bytes([token]) if token < 256 else self.spelling(token).encode()

    def spelling(self, token):
        return self._words[token - 256] if token >= 256 else ""

    def ends_turn(self, token):
        return token == self.eos


def random_replies(tokenizer, schema, tools, count=10, parallel=True):
    builder, rng = PromptBuilder(tokenizer), np.random.default_rng(0)
    form = replace(builder.build([Message("user", "?")], True, tools).form, is_forced=True, parallel=parallel)
    constraints, weights = Constraints(builder.encoder, tokenizer.size), np.ones(tokenizer.size)
    weights[256:] = weights[list(b'"{}[]\n<>_ ')] = 20
    for _ in range(count):
        constraint, data = constraints.for_reply(form, schema, tools), b""
        while True:
            shares = weights * np.unpackbits(constraint.mask().view(np.uint8), bitorder="little")[: tokenizer.size]
            constraint.accept(token := int(rng.choice(tokenizer.size, p=shares / shares.sum())))
            if token == tokenizer.eos:
                break
            data += tokenizer.piece(token)
        yield data.decode(), *parsed(data.decode(), form, 3)


@pytest.mark.parametrize("has_specials", [True, False])
@pytest.mark.parametrize("template", FAMILIES)
def test_forced_calls_are_valid(template, has_specials):
    replies = list(random_replies(Bytes(template, has_specials), None, TOOLS))
    for text, answer, _, calls in replies:
        assert calls and not answer.strip(), text
        for name, arguments in calls:
            jsonschema.validate(arguments, SCHEMA if name == "note" else {"const": {}})
    assert {name for *_, calls in replies for name, _ in calls} == {"note", "note_time"}
    assert all(len(calls) == 1 for *_, calls in random_replies(Bytes(template), None, TOOLS, 3, parallel=False))


@pytest.mark.parametrize("template", FAMILIES)
def test_an_answer_is_valid_and_reasoning_may_come_first(template):
    schema = SCHEMA | {"properties": PROPERTIES | {"text": {"type": "string", "maxLength": 4}}}
    replies = list(random_replies(Bytes(template), schema, ()))
    for _, answer, _, _ in replies:
        jsonschema.validate(json.loads(answer), schema)
    assert any(reasoning for _, _, reasoning, _ in replies) == ("Phi" not in template)


def test_any_object_or_a_call():
    replies = list(random_replies(Bytes("Qwen-Qwen2.5-7B-Instruct"), ANY_OBJECT, TOOLS, 20))
    assert {bool(calls) for *_, calls in replies} == {True, False}
    assert all(calls or isinstance(json.loads(answer), dict) for _, answer, _, calls in replies)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"not": {"type": "string"}, "x-guidance": {"lenient": True}}, "not"),
        ({"if": {"type": "string"}, "then": {"minLength": 1}}, "if"),
        ({"type": "array", "contains": {"const": 1}}, "contains"),
        ({"type": "object", "dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"type": "object", "propertyNames": {"maxLength": 1}}, "propertyNames"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"type": "string", "format": "glaze"}, "glaze"),
        ({"type": "string", "pattern": "(?=a)b"}, "look-ahead"),
        ({"$ref": "#/$defs/lost"}, "lost"),
        ({"$ref": "other.json"}, "other.json"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
    ],
)
def test_a_keyword_that_cannot_be_honoured_is_refused_by_name(schema, words):
    with pytest.raises(RedkilnError, match=f"The schema cannot be honoured: .*{words}"):
        next(random_replies(Bytes("Qwen3.5-4B"), schema, ()))


def test_a_syntax_that_cannot_keep_a_rule_of_the_whole_call_says_so():
    with pytest.raises(RedkilnError, match="'minProperties' in the parameters of 'f'"):
        next(random_replies(Bytes("Qwen3.5-4B"), None, [Tool("f", "", {"minProperties": 1})]))


def test_a_runtime_without_llguidance_names_the_update(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(RedkilnError, match="redkiln setup --update"):
        next(random_replies(Bytes("Qwen3.5-4B"), ANY_OBJECT, ()))
