"""llama.cpp's own chat templates and vocabularies."""

import json
from functools import cache
from itertools import pairwise
from pathlib import Path

import pytest

from redkiln.engine.api.messages import Message, Tool, ToolCall
from redkiln.engine.backends.llamacpp.tokenizer import Tokenizer
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.text.calls.known import GRANITE, PROMPTED, SYNTAXES
from redkiln.engine.text.dialect import Dialect
from redkiln.engine.text.prompt import PromptBuilder
from redkiln.engine.text.stream import ReplyFormat, ReplyStream
from redkiln.engine.text.template import ChatTemplate
from support.llamacpp_source import llamacpp_source
from support.replies import parsed

pytestmark = pytest.mark.slow

MODELS = llamacpp_source() / "models"
TEMPLATES = sorted(MODELS.glob("templates/*.jinja"))
VOCABULARIES = sorted(path.with_suffix("") for path in MODELS.glob("*.gguf.inp"))

# These are not for chat, and each must fail with its cause.
REFUSALS = {
    "MiniMaxAI-MiniMax-Music3-tts": "expects",
    "Zyphra-ZONOS3-Mini-tts": "tts_norm_sub",
    "hexgrad-Kokoro-82M-tts": "tts_dict",
    "n4ze3m-tiny-voca-tts": "tts_norm_sub",
    "google-translategemma-4b-it": "source_lang_code",
}
CASE_END = "\n__ggml_vocab_test__\n"
ROLES = {"S": "system", "D": "developer", "Q": "user", "A": "assistant", "": "assistant"}
CHATS = {
    "three turns": ["Q-one", "A-one", "Q-two", "A-two", "Q-three"],
    "with a system prompt": ["S-only", "Q-one", "A-one", "Q-two", "A-two", "Q-three"],
    "stopped while reasoning": ["S-only", "Q-one", "", "Q-two", "A-two", "Q-three"],
    "killed before the reply": ["S-only", "Q-one", "A-one", "Q-two", "Q-three"],
    "instructions in the middle": ["S-one", "D-one", "Q-one", "A-one", "S-two", "Q-two", "D-two"],
}
FOR_CHAT = [one for one in TEMPLATES if one.stem not in REFUSALS]
each_chat_template = pytest.mark.parametrize("path", FOR_CHAT, ids=lambda path: path.stem)
PROPERTIES = {"city": {"type": "string", "description": "Where."}, "days": {"type": "integer", "description": "Span."}}
TOOLS = (Tool("get_weather", "T-forecasts", {"type": "object", "properties": PROPERTIES, "required": ["city"]}),)
ARGUMENTS = [{"city": "C-one", "days": 2}, {"city": "17"}]
CALLS = tuple(ToolCall(f"toolu_{at}", "get_weather", json.dumps(one)) for at, one in enumerate(ARGUMENTS))


def turns_of(texts):
    return [Message(ROLES[text[:1]], text) for text in texts]


@cache
def dialect_of(path):
    return Dialect(ChatTemplate(path.read_text("utf-8"), "<s>", "</s>"))


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_template_renders_every_message_in_order(path):
    dialect = dialect_of(path)
    if path.stem in REFUSALS:
        with pytest.raises(RedkilnError, match=REFUSALS[path.stem]):
            dialect.render(turns_of(CHATS["three turns"]))
        return
    for name, texts in CHATS.items():
        for reasoning in (None, True, False):
            rendered = dialect.render(turns_of(texts), reasoning)
            places = [rendered.find(text) for text in texts if text[:1] in ("Q", "A") or "two" in text]
            assert places == sorted(places) and all(text in rendered for text in texts), (name, reasoning)
            assert reasoning is not False or not dialect.framing.opened_reasoning(rendered)


@each_chat_template
def test_a_template_with_a_reasoning_switch_obeys_it(path):
    off, on = (dialect_of(path).render(turns_of(["Q-one"]), reasoning) for reasoning in (False, True))
    source = path.read_text("utf-8")
    if any(name in source for name in ("enable_thinking", "thinking_budget", "thinking_mode", "reasoning_effort")):
        assert off != on


def reply_format(dialect, prompt, tools=()):
    return ReplyFormat(dialect.framing, dialect.framing.opened_reasoning(prompt), dialect.syntax, tools)


def named(start):
    return dialect_of(next(path for path in TEMPLATES if start in path.stem))


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("muse-glimmer", " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>Yes."),
        ("Cohere2MoE", "Hm.<|END_THINKING|><|START_TEXT|>Yes.<|END_TEXT|>"),
        ("command-r7b", "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>Yes.<|END_RESPONSE|>"),
        ("Apriel-1.6", "Hm.\n[BEGIN FINAL RESPONSE]\nYes."),
        (
            "Kimi-K3",
            "Hm.<|close|>think<|sep|><|open|>response<|sep|>Yes.<|close|>response<|sep|><|close|>message<|sep|>",
        ),
        ("Inkling-2", "<|message_model|><|content_thinking|>Hm.<|end_message|><|message_model|><|content_text|>Yes."),
        ("functionary-medium-v3.2", "all\nYes."),
        ("Solar-Open", "<|think|>Hm.<|end|><|begin|>assistant<|content|>Yes.<|end|>"),
        ("gemma-4", "<|channel>thought\nHm.\n<channel|>Yes."),
        ("Ministral", "[THINK]Hm.[/THINK]Yes."),
        ("Kimi-K2-Thinking", "<think>Hm.</think>Yes."),
        ("Hy3", "Hm.</think:opensource>Yes."),
    ],
)
def test_no_marker_leaks_into_an_answer(name, reply):
    dialect = named(name)
    form = reply_format(dialect, dialect.render(turns_of(["Q-one"]), True))
    for size in (1, 999):
        answer, reasoning, _ = parsed(reply, form, size)
        assert (answer, reasoning.strip()) == ("Yes.", "Hm." * ("Hm." in reply))


def test_a_lesser_effort_has_its_own_tag():
    assert named("IFM-K2").render(turns_of(["Q-one"]), False).endswith("</ifm|think_faster>")


@each_chat_template
def test_a_reply_that_a_template_wrote_reads_back(path):
    dialect = dialect_of(path)
    for reasoning in (True, False):
        prompt = dialect.render(turns_of(["Q-one"]), reasoning)
        turn = dialect.render(
            [Message("user", "Q-one"), Message("assistant", "A-one", "R-one" * reasoning)], reasoning, False
        )
        form, written = reply_format(dialect, prompt), turn.removeprefix(prompt).rpartition("A-one")[0] + "A-one"
        # Otherwise the template rewrites a past turn, which is then not what the model wrote.
        if turn.startswith(prompt) and ("R-one" in written or not form.reasoning_end):
            answer, thought, _ = parsed(written, form, 3)
            assert (answer.strip(), thought.strip()) == ("A-one", "R-one" * ("R-one" in written))


@each_chat_template
def test_a_tool_loop_loses_nothing(path):
    results = [Message("tool", f"O-{at}", tool_call_id=f"toolu_{at}") for at in (1, 0)]
    turns = [*turns_of(["S-only", "Q-one"]), Message("assistant", "A-one", "R-one", CALLS), *results]
    for more in ([], ["A-two", "Q-two"]):
        rendered = dialect_of(path).render(turns + turns_of(more), tools=TOOLS)
        places = [rendered.find(text) for text in ("Q-one", "A-one", "C-one", "O-0", "O-1", *more)]
        assert -1 not in places and places == sorted(places)
        assert "T-forecasts" in rendered and "S-only" in rendered


@each_chat_template
def test_calls_that_a_template_wrote_read_back(path):
    dialect = dialect_of(path)
    turn = dialect.render([Message("user", "Q-one"), Message("assistant", "", "", CALLS)], None, False, TOOLS)
    written = turn.rpartition("Q-one")[2]
    written = (
        written[written.find(" to=") :]
        if dialect.framing.has_channels
        else written[written.find(dialect.syntax.start) :]
    )
    *_, calls = parsed(written, reply_format(dialect, "", TOOLS), 2)
    assert calls[:2] == [("get_weather", arguments) for arguments in ARGUMENTS]


def test_the_catalogues_models_call_tools_in_their_own_syntax():
    expected = {"Qwen3.5": "Qwen", "Qwen2.5": "Hermes", "gpt-oss": "Harmony", "gemma-4": "Gemma", "GLM-4.7": "GLM"}
    assert all(named(name).syntax is SYNTAXES[syntax] for name, syntax in expected.items())
    assert named("granite-3.3").syntax is GRANITE and named("Phi-3.5").syntax is PROMPTED


@pytest.mark.parametrize(("words", "name"), [("qwen35", "Qwen3.5"), ("gemma-4", "gemma-4"), ("phi-3", "Phi-3.5")])
def test_no_part_of_a_tool_can_hold_a_control_token(words, name):
    tokenizer = Tokenizer(MODELS / f"ggml-vocab-{words}.gguf")
    tokenizer.chat_template = next(path for path in TEMPLATES if name in path.stem).read_text("utf-8")
    builder, specials = PromptBuilder(tokenizer), {token.id for token in tokenizer.specials.values()}

    def built(text):
        tool = Tool(text, text, {"properties": {text: {"type": "string", "description": text, "enum": [text]}}})
        call = ToolCall(text, text, json.dumps({text: text, "list": [{text: text}]}))
        turns = [Message("user", text), Message("assistant", text, text, (call,)), Message("tool", text, "", (), text)]
        return builder.build(turns, tools=[tool]).token_ids

    expected = [token for token in built("plain") if token in specials]
    used = {tokenizer.spelling(token) for token in expected}
    for text in ("".join(used), *(one[:-1] for one in used), *(one[1:] for one in used)):
        assert [token for token in built(text) if token in specials] == expected, text
    assert "".join(used) in b"".join(map(tokenizer.piece, built("".join(used)))).decode()
    tokenizer.close()


@pytest.fixture(scope="module", params=VOCABULARIES, ids=lambda path: path.stem.removeprefix("ggml-vocab-"))
def vocabulary(request):
    yield request.param, (tokenizer := Tokenizer(request.param))
    tokenizer.close()


def test_a_vocabulary_gives_the_expected_ids(vocabulary):
    path, tokenizer = vocabulary
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(CASE_END).split(CASE_END)
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    assert len(texts) > 40
    assert [tokenizer.encode(text) for text in texts] == expected
    tokenizer.chat_template = "{{ messages[0].content }}"
    builder, bos = PromptBuilder(tokenizer), [tokenizer.bos] * tokenizer.adds_bos
    assert [builder.build([Message("user", text)]).token_ids for text in texts] == [bos + ids for ids in expected]


def test_no_template_doubles_the_bos():
    tokenizer = Tokenizer(MODELS / "ggml-vocab-llama-spm.gguf")
    for path in FOR_CHAT:
        tokenizer.chat_template = path.read_text("utf-8")
        ids = PromptBuilder(tokenizer).build(turns_of(["S-only", "Q-one"])).token_ids
        assert (tokenizer.bos, tokenizer.bos) not in pairwise(ids[:3]), path.stem
        assert ids[0] == tokenizer.bos and tokenizer.bos not in ids[1:4], path.stem


def test_every_special_token_stays_text_in_a_message(vocabulary):
    _, tokenizer = vocabulary
    tokenizer.chat_template = "{{ messages[0].content }}"
    builder, specials = PromptBuilder(tokenizer), {token.id for token in tokenizer.specials.values()}
    texts = [f"a {text}{text} b" for text in list(tokenizer.specials)[:400]]
    ids = builder.build([Message("user", "".join(texts))]).token_ids[tokenizer.adds_bos :]
    assert specials.isdisjoint(ids), [tokenizer.spelling(token) for token in specials.intersection(ids)]


def test_emoji_and_cjk_stream_whole(vocabulary):
    path, tokenizer = vocabulary
    if "bert" in path.name:
        pytest.skip("an embedding model's vocabulary loses what it does not know")
    text, stream = "窯の火 🔥 👩‍🚀 한국어 𠜎 🦙", ReplyStream()
    pieces = [stream.feed(tokenizer.piece(token))[0] for token in tokenizer.encode(text)]
    assert "".join(pieces).lstrip(" ") == text and "" in pieces
