"""Reading calls from replies, and what the template is given."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from redkiln.engine.api.messages import Image, Message, NamedTool, Request, Tool, ToolCall
from redkiln.engine.backends.llamacpp.tokenizer import Tokenizer
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.gguf.metadata import CHATML
from redkiln.engine.settings import Sampling
from redkiln.engine.text.calls.known import GRANITE, PROMPTED, SYNTAXES
from redkiln.engine.text.dialect import Dialect
from redkiln.engine.text.framing import Framing
from redkiln.engine.text.prompt import PromptBuilder
from redkiln.engine.text.stream import ReplyFormat, ReplyStream
from redkiln.engine.text.template import ChatTemplate
from support.properties import examples
from support.replies import parsed

ALL = SYNTAXES | {"Granite": GRANITE, "prompted": PROMPTED}
PROPERTIES = {"s": {"type": "string"}, "n": {"type": "integer"}, "o": {"type": ["string", "null"]}, "any": {}}
TOOLS = (Tool("f", "", {"properties": PROPERTIES}), Tool("g"))
HARMONY = Framing(answer_start="<|channel|>final<|message|>")
F, G = '{"name": "f", "arguments": {"s": "a \\"}</tool_call> 窯"}}', '{"name": "g"}'
BOTH = [("f", {"s": 'a "}</tool_call> 窯'}), ("g", {})]


def form_of(name, **options):
    return ReplyFormat(HARMONY if name == "Harmony" else Framing(), None, ALL[name], TOOLS, **options)


def qwen(*pairs):
    arguments = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in pairs)
    return f"<tool_call>\n<function=f>\n{arguments}</function>\n</tool_call>"


REPLIES = [
    ("Hermes", f"Look.<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n", "Look.", BOTH),
    ("Hermes", '<tool_call>{"arguments": {"n": 1}, "name": "f"}</tool_call>', "", [("f", {"n": 1})]),
    ("Hermes", '<tool_call>{"name": "f", "arguments": "{\\"n\\": 1}"}', "", [("f", {"n": 1})]),
    ("Hermes", '<tool_call>{"name": "f", "arguments": {"n": 1</tool_call>', "", [("f", '{"n": 1')]),
    ("Hermes", "Write <tool_call> {first}, so.", "Write <tool_call> {first}, so.", []),
    ("prompted", f"<tool_call>[{F}, {G}]</tool_call>", "", BOTH),
    ("Granite", f"<|tool_call|>[{F},\n{G}]", "", BOTH),
    ("Granite", f"<tool_call>[{F}, {G}]", "", BOTH),
    ("Mistral", '[TOOL_CALLS]f[ARGS]{"n": 1}[TOOL_CALLS]g[ARGS]{}', "", [("f", {"n": 1}), ("g", {})]),
    (
        "Qwen",
        qwen(("s", '  "17"\n<b>\n'), ("n", "17"), ("o", "17"), ("any", "True")) + "\n" + qwen(("o", "null"), ("s", "")),
        "",
        [("f", {"s": '  "17"\n<b>\n', "n": 17, "o": "17", "any": True}), ("f", {"o": None, "s": ""})],
    ),
    ("Qwen", qwen(("any", '{"a": [1]}'), ("n", "many")), "", [("f", {"any": {"a": [1]}, "n": "many"})]),
    ("Qwen", "<tool_call>\n<function=f>\n<parameter=s>\nrm -r /tm", "", [("f", '{"s": "rm -r /tm')]),
    ("GLM", "<tool_call>f<arg_key>n</arg_key><arg_value>2</arg_value></tool_call>", "", [("f", {"n": 2})]),
    ("GLM", "The <tool_call> tag is one.", "The <tool_call> tag is one.", []),
    (
        "Gemma",
        '<|tool_call>call:f{any:{a b:[1.5,true,<|"|>x<|"|>],1:null},s:<|"|>"a",\n}<|"|>}<tool_call|>'
        "<|tool_call>call:g{}<tool_call|><|tool_response>invented",
        "",
        [("f", {"any": {"a b": [1.5, True, "x"], "1": None}, "s": '"a",\n}'}), ("g", {})],
    ),
    ("Harmony", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n":1}', "", [("f", {"n": 1})]),
    (
        "Harmony",
        "<|channel|>commentary<|message|>Look.<|end|><|start|>assistant"
        " to=functions.g<|channel|>commentary<|message|>{}",
        "Look.",
        [("g", {})],
    ),
    ("Harmony", " to=functions.g<|channel|>commentary json<|message|>{}", "", [("g", {})]),
]


@pytest.mark.parametrize(("name", "reply", "answer", "calls"), REPLIES, ids=[name for name, *_ in REPLIES])
def test_calls_read_the_same_however_the_reply_is_split(name, reply, answer, calls):
    thought = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant" if name == "Harmony" else "<think>Hm.</think>"
    )
    for size in (1, 2, 7, 999):
        assert parsed(reply, form_of(name), size) == (answer, "", calls)
        assert parsed(thought + reply, form_of(name), size) == (answer, "Hm.", calls)
        assert parsed(reply, form_of(name, parallel=False), size)[2] == calls[:1]


@examples(300)
@given(st.sampled_from(REPLIES), st.integers(0, 200), st.integers(0, 20), st.text('<>{}[]",:\\ \na', max_size=3))
def test_a_damaged_call_never_breaks_the_parser_or_depends_on_the_split(case, at, lost, added):
    name, reply, *_ = case
    reply = reply[:at] + added + reply[at + lost :]
    assert parsed(reply, form_of(name), 1) == parsed(reply, form_of(name), 999)


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("Hermes", '<tool_call>{"name": "f", "arguments": {"s": "abc'),
        ("Qwen", "<tool_call>\n<function=f>\n<parameter=s>\nabc"),
        ("Gemma", '<|tool_call>call:f{s:<|"|>abc'),
        ("Harmony", '<|channel|>commentary to=functions.f<|message|>{"s":"abc'),
    ],
)
def test_arguments_come_while_they_are_written(name, start):
    (stream := ReplyStream(form=form_of(name))).feed(start.encode())
    [delta] = stream.calls.take()
    assert (delta.name, delta.arguments.replace(" ", "")) == ("f", '{"s":"abc')


def test_with_no_tools_a_call_is_text():
    assert parsed(text := f"<tool_call>{G}</tool_call>", ReplyFormat(syntax=PROMPTED), 1) == (text, "", [])


def test_a_template_with_no_tools_is_given_them_as_text():
    calls = ToolCall("1", "f", '{"n": 1}'), ToolCall("2", "g", '{"n": ')
    results = [Message("tool", f"R{name}", tool_call_id=name) for name in "219"]
    turns = [Message("developer", "D"), Message("user", "Q"), Message("assistant", "", "", calls), *results]
    system, _, reply, result, _ = Dialect(ChatTemplate(CHATML, "", "")).render(turns, tools=TOOLS).split("<|im_end|>")
    assert system.startswith("<|im_start|>system\nD\n\n") and '"name": "g"' in system
    assert parsed(reply, form_of("prompted"), 9)[2] == [("f", {"n": 1}), ("g", {"arguments": '{"n": '})]
    assert result.split() == ["<|im_start|>user"] + [
        word for name in "129" for word in ("<tool_response>", f"R{name}", "</tool_response>")
    ]


def test_an_image_is_refused_without_a_projector(tiny_model):
    with pytest.raises(RedkilnError, match="cannot read an image"):
        PromptBuilder(Tokenizer(tiny_model)).build([Message("user", ("What is this?", Image(b"PNG")))])


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"constraint": nested(65)}, "over 64 levels"),
        ({"constraint": {"enum": ["word"] * 60_000}}, "over 262,144 characters"),
        ({"constraint": {"properties": dict.fromkeys(map(str, range(1001)), True)}}, "over 1,000 keys"),
        ({"tools": TOOLS * 257}, "514 tools"),
        ({"tools": (Tool("a b"),)}, "'a b' cannot name a tool"),
        ({"tools": TOOLS * 2}, "Two tools have the name 'f'"),
        ({"tools": TOOLS, "tool_choice": NamedTool("h")}, "names 'h'"),
        ({"tool_choice": "required"}, "no tools"),
        ({"logprobs": 21}, "0 to 20"),
    ],
)
def test_a_request_past_a_limit_is_refused_as_it_is_made(options, words):
    Request((), Sampling(), constraint=nested(64))
    with pytest.raises(RedkilnError, match=words):
        Request((), Sampling(), **options)


@pytest.mark.parametrize("schema", [{"type": "string"}, {"properties": []}, {"required": "s"}, nested(65)])
def test_a_tool_with_a_wrong_schema_is_refused_by_name(schema):
    with pytest.raises(RedkilnError, match="schema of 'f'"):
        Tool("f", "", schema)
