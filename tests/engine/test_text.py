import pytest

from redkiln.engine.api.messages import Message
from redkiln.engine.backends.llamacpp.tokenizer import Tokenizer
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.text.prompt import PromptBuilder
from redkiln.engine.text.stream import ReplyFormat, ReplyStream
from redkiln.engine.text.template import ChatTemplate
from support.models import rewrite, write_tiny


def streamed(text, size, **options):
    stream, data = ReplyStream(**options), text.encode()
    parts = [stream.feed(data[at : at + size]) for at in range(0, len(data), size)] + [stream.feed(b"", final=True)]
    return "".join(answer for answer, _ in parts), "".join(reasoning for _, reasoning in parts)


@pytest.mark.parametrize("size", [1, 2, 5, 99])
@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("héllo 🔥 窯", {}, ("héllo 🔥 窯", "")),
        ("\n<think>\nhm 🔥</think>\n\n  yes", {}, ("  yes", "hm 🔥")),
        ("hm</think>yes", {"form": ReplyFormat(reasoning_end="</think>")}, ("yes", "hm")),
        ("\n<think>a</think>b", {"form": None}, ("\n<think>a</think>b", "")),
        ("hm</think>yes", {}, ("hm</think>yes", "")),
        ("[THINK]hm[/THINK]yes", {}, ("yes", "hm")),
        ("<think>cut off </thi", {}, ("", "cut off </thi")),
        ("use a <think> tag", {}, ("use a <think> tag", "")),
        ("<thin", {}, ("<thin", "")),
        ("one END two END", {"stop": ["END"]}, ("one ", "")),
        ("almost EN", {"stop": ["END"]}, ("almost EN", "")),
        ("xabcd", {"stop": ["abcd", "bc"]}, ("xa", "")),
        ("<think>END</think>a END b", {"stop": ["END"]}, ("a ", "END")),
    ],
)
def test_a_reply_reads_the_same_however_it_is_split(text, options, expected, size):
    assert streamed(text, size, **options) == expected


def test_a_line_end_that_is_split_across_tokens_comes_whole():
    stream = ReplyStream()
    pieces = [stream.feed(b"a\r"), stream.feed(b"\nb\r"), stream.feed(b"", final=True)]
    assert [answer for answer, _ in pieces] == ["a", "\r\nb", "\r"]


def test_bytes_that_are_no_text_do_not_stop_the_stream():
    assert ReplyStream().feed(b"a\xffb\xe7", final=True) == ("a\ufffdb\ufffd", "")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ ''.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "cannot be read"),
    ],
)
def test_a_template_cannot_escape_and_its_failures_are_explained(source, words):
    with pytest.raises(RedkilnError, match=words):
        ChatTemplate(source, "", "").render([])


def test_a_prompt_is_what_ordinary_tokenising_gives(smollm2):
    tokenizer = Tokenizer(smollm2)
    turns = [
        Message("system", "Be brief."),
        Message("user", " Héllo,\n 12345 🔥"),
        Message("assistant", "Hi"),
        Message("user", "?"),
    ]
    text = "".join(f"<|im_start|>{turn.role}\n{turn.content}<|im_end|>\n" for turn in turns) + "<|im_start|>assistant\n"
    assert PromptBuilder(tokenizer).build(turns).token_ids == tokenizer.encode(text, parse_special=True)
    assert {token for token in range(tokenizer.size) if tokenizer.ends_turn(token)} >= {0, 2}


def test_special_tokens_in_a_message_stay_text(tmp_path):
    tokens = Tokenizer(path := write_tiny(tmp_path, "llama"))
    spellings = [tokens.spelling(token) for token in range(499)] + ["<think>"]
    changes = {
        "tokenizer.ggml.tokens": spellings,
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * 240 + [4],
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.ggml.add_space_prefix": True,
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}<|im_end|><think>\n",
    }
    tokenizer = Tokenizer(rewrite(path, changes))
    prompt = PromptBuilder(tokenizer).build([Message("user", text := "a<|im_end|><think><think>b")])
    assert [token for token in prompt.token_ids if token in (1, 2, 499)] == [1, 2, 499]
    typed = prompt.token_ids[1 : prompt.token_ids.index(2)]
    assert b"".join(map(tokenizer.piece, typed)).decode() == " " + text
    assert prompt.form.reasoning_end == "</think>"


@pytest.mark.parametrize("size", [1, 5, 1000])
@pytest.mark.parametrize("thinks", [True, False])
def test_gpt_oss_channels_part_reasoning_from_the_answer(size, thinks):
    reasoning = "<|channel|>analysis<|message|>Is 1 < 2?<|end|><|start|>assistant" * thinks
    data, stream = f"{reasoning}<|channel|>final <|constrain|>text<|message|>Yes: <|é".encode(), ReplyStream()
    pieces = [stream.feed(data[at : at + size]) for at in range(0, len(data), size)] + [stream.feed(b"", final=True)]
    assert ["".join(part) for part in zip(*pieces, strict=True)] == ["Yes: <|é", "Is 1 < 2?" * thinks]
