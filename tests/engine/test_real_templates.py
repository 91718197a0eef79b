"""llama.cpp's own chat templates and vocabularies. REDKILN_TEST_LLAMA_CPP names its source folder."""

import os
from itertools import pairwise
from pathlib import Path

import pytest

from redkiln.engine.api.messages import Message
from redkiln.engine.backends.llamacpp.tokenizer import Tokenizer
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.text.dialect import Dialect
from redkiln.engine.text.prompt import PromptBuilder
from redkiln.engine.text.stream import ReplyStream, opened_reasoning
from redkiln.engine.text.template import ChatTemplate

SOURCE = os.environ.get("REDKILN_TEST_LLAMA_CPP")
pytestmark = pytest.mark.skipif(not SOURCE, reason="REDKILN_TEST_LLAMA_CPP is not set")
MODELS = Path(SOURCE or "", "models")
TEMPLATES = sorted(MODELS.glob("templates/*.jinja")) if SOURCE else []
VOCABULARIES = sorted(path.with_suffix("") for path in MODELS.glob("*.gguf.inp")) if SOURCE else []

# These are not for chat, and each must fail with its cause.
REFUSALS = {
    "MiniMaxAI-MiniMax-Music3-tts": "expects",
    "Zyphra-ZONOS3-Mini-tts": "tts_norm_sub",
    "hexgrad-Kokoro-82M-tts": "tts_dict",
    "n4ze3m-tiny-voca-tts": "tts_norm_sub",
    "google-translategemma-4b-it": "source_lang_code",
}
CASE_END = "\n__ggml_vocab_test__\n"
ROLES = {"S": "system", "Q": "user", "A": "assistant", "": "assistant"}
CHATS = {
    "three turns": ["Q-one", "A-one", "Q-two", "A-two", "Q-three"],
    "with a system prompt": ["S-only", "Q-one", "A-one", "Q-two", "A-two", "Q-three"],
    "stopped while reasoning": ["S-only", "Q-one", "", "Q-two", "A-two", "Q-three"],
    "killed before the reply": ["S-only", "Q-one", "A-one", "Q-two", "Q-three"],
}


def turns_of(texts):
    return [Message(ROLES[text[:1]], text) for text in texts]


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
            places = [rendered.find(text) for text in texts if text[:1] in ("Q", "A")]
            assert places == sorted(places) and all(text in rendered for text in texts), (name, reasoning)
            assert reasoning is not False or not opened_reasoning(rendered)


@pytest.mark.parametrize("path", [one for one in TEMPLATES if one.stem not in REFUSALS], ids=lambda path: path.stem)
def test_a_template_with_a_reasoning_switch_obeys_it(path):
    off, on = (dialect_of(path).render(turns_of(["Q-one"]), reasoning) for reasoning in (False, True))
    source = path.read_text("utf-8")
    if any(name in source for name in ("enable_thinking", "thinking_budget", "thinking_mode", "reasoning_effort")):
        assert off != on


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


def test_no_template_doubles_the_bos(vocabulary):
    _, tokenizer = vocabulary
    for path in (one for one in TEMPLATES if one.stem not in REFUSALS):
        tokenizer.chat_template = path.read_text("utf-8")
        ids = PromptBuilder(tokenizer).build(turns_of(["S-only", "Q-one"])).token_ids
        assert (tokenizer.bos, tokenizer.bos) not in pairwise(ids[:3]), path.stem
        if tokenizer.adds_bos:
            assert ids[0] == tokenizer.bos and tokenizer.bos not in ids[1:4], path.stem


def test_every_special_token_stays_text_in_a_message(vocabulary):
    _, tokenizer = vocabulary
    tokenizer.chat_template = "{{ messages[0].content }}"
    builder, specials = PromptBuilder(tokenizer), {token.id for token in tokenizer.specials.values()}
    for text in list(tokenizer.specials)[:400]:
        ids = builder.build([Message("user", f"a {text}{text} b")]).token_ids[tokenizer.adds_bos :]
        assert specials.isdisjoint(ids), text


def test_emoji_and_cjk_stream_whole(vocabulary):
    path, tokenizer = vocabulary
    if "bert" in path.name:
        pytest.skip("an embedding model's vocabulary loses what it does not know")
    text, stream = "窯の火 🔥 👩‍🚀 한국어 𠜎 🦙", ReplyStream()
    pieces = [stream.feed(tokenizer.piece(token))[0] for token in tokenizer.encode(text)]
    assert "".join(pieces).lstrip(" ") == text and "" in pieces
