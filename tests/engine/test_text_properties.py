"""The stream decoder and the stop-string splitter against their definitions, and the limits on a template."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import pairwise

import psutil
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from redkiln.engine.api.messages import Message
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.gguf.metadata import CHATML
from redkiln.engine.text import template
from redkiln.engine.text.dialect import Dialect
from redkiln.engine.text.scanner import Scanner
from redkiln.engine.text.stream import ReplyFormat, ReplyStream
from redkiln.engine.text.template import ChatTemplate
from redkiln.engine.worker.client import Worker
from redkiln.engine.worker.messages import Load
from support.properties import examples

pytestmark = pytest.mark.slow

TAGS = ("<think>", "</think>", "[THINK]", "[/THINK]", "<thi", "<|channel|>", "<|message|>", "<|end|>")
CHANNELS = ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>")
PLAIN = [*(text.encode() for text in ("a", "b", " ", "\n", "\r", "é", "窯", "🔥")), b"\xff", b"\xf0\x9f", b"\x80"]
cuts = st.lists(st.integers(0, 60), max_size=12) | st.just(range(400))
stops = st.lists(st.text("ab \n🔥", min_size=1, max_size=4), max_size=3)


def bytes_of(pieces):
    return st.lists(st.sampled_from(pieces), max_size=12).map(b"".join)


def parts(whole, places):
    return [whole[start:end] for start, end in pairwise([0, *sorted(places), max([len(whole), *places])])]


def streamed(pieces, **options):
    stream = ReplyStream(**options)
    said = [*map(stream.feed, pieces), stream.feed(b"", final=True)]
    return "".join(answer for answer, _ in said), "".join(reasoning for _, reasoning in said), bool(stream.stop_string)


def before_first(markers, text):
    """By the definition: read a character at a time, and stop at the longest marker that ends there."""
    for end in range(len(text) + 1):
        if found := [len(marker) for marker in markers if text[:end].endswith(marker)]:
            return text[: end - max(found)], text[end:]
    return text, None


@examples(200)
@given(st.text("abcd", max_size=20), st.lists(st.slices(8), max_size=4), st.text("ab", min_size=1, max_size=5), cuts)
@example("abcd", [slice(0, 4), slice(1, 3)], "aa", [])
def test_the_splitter_cuts_at_the_first_marker_and_holds_back_no_more_than_it_must(text, spans, other, places):
    markers = [other, *filter(None, (text[span] for span in spans))]  # from the text, so that they overlap
    scanner, fed, passed = Scanner(markers), "", ""
    for piece in parts(text, places):
        fed, passed = fed + piece, passed + scanner.feed(piece)
        if scanner.rest is not None:
            assert (passed, scanner.rest) == before_first(markers, fed)
            return
        open_ends = [at for at in range(len(fed)) if any(marker.startswith(fed[at:]) for marker in markers)]
        assert passed == fed[: min(open_ends, default=len(fed))]
    assert (passed + scanner.feed("", final=True), None) == before_first(markers, text)


@examples(150)
@given(bytes_of(PLAIN), stops, cuts)
def test_any_bytes_stream_as_they_decode_whole(data, stop, places):
    answer, rest = before_first(stop, data.decode(errors="replace").lstrip("\n"))
    assert streamed(parts(data, places), stop=stop) == (answer, "", rest is not None)


@examples(200)
@given(
    st.sampled_from(("", "\n ", "<think>", " [THINK]", *CHANNELS)),
    bytes_of([*PLAIN, *(tag.encode() for tag in (*TAGS, *CHANNELS, *(f"<|end|>{one}" for one in CHANNELS)))]),
    stops,
    st.sampled_from((None, None, "</think>")),
    cuts,
)
def test_reasoning_and_answer_do_not_depend_on_the_split(opening, data, stop, reasoning_end, places):
    data, options = opening.encode() + data, {"stop": stop, "form": ReplyFormat(reasoning_end=reasoning_end)}
    answer, _, _ = whole = streamed([data], **options)
    assert streamed(parts(data, places), **options) == whole
    assert not any(one in answer for one in stop)


LOOP = "{% for _ in range(99999) %}"
DOUBLING = "{% set n = namespace(s='x') %}" + LOOP + "{% set n.s = n.s ~ n.s %}{% endfor %}"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, only the worker's watchdog bounds memory")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (LOOP * 3 + "{% endfor %}" * 3, "runs for over"),
        ("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}", "runs for over"),
        ("{{ range(99999) | map('center', 999999) | map('length') | sum }}", "runs for over"),
        (LOOP + "{{ 'x' * 9999 }}{% endfor %}", "writes over"),
        ("{{ 'x' * 10 ** 11 }}", "too much memory"),
        ("{{ 9 ** (9 ** 9) }}", "huge number"),
        ("{{ lipsum(10 ** 9) }}", "undefined"),
        ("{% if 1 %}" * 999 + "{% endif %}" * 999, "cannot be read"),
        ("x" * (2**19 + 1), "has over"),
        pytest.param(DOUBLING, "too much memory", marks=on_linux),
        pytest.param("{{ 'x' | center(2000000000) | length }}", "too much memory", marks=on_linux),
    ],
    ids=lambda text: text[:30],
)
def test_a_template_that_would_never_end_is_refused(monkeypatch, source, words):
    monkeypatch.setattr(template, "_SECONDS", 0.05 if "runs" in words else 60)
    monkeypatch.setattr(template, "_MEMORY", 2**25)
    with pytest.raises(RedkilnError, match=words):
        Dialect(ChatTemplate(source, "", "")).render([Message("system", "Be brief."), Message("user", "Hi")], False)
    assert ChatTemplate("{{ 1 + 1 }}", "", "").render([]) == "2"


@on_linux
def test_a_templates_limits_bind_no_other_work_of_the_worker(monkeypatch):
    import resource

    monkeypatch.setattr(template, "_SECONDS", 0.3)
    slow, limits = ChatTemplate(LOOP * 3 + "{% endfor %}" * 3, "", ""), set()
    with ThreadPoolExecutor() as pool:
        rendering = pool.submit(slow.render, [])
        while not wait([rendering], 0.01).done:
            limits.add(resource.getrlimit(resource.RLIMIT_AS))
    assert limits == {resource.getrlimit(resource.RLIMIT_AS)} and "runs for over" in str(rendering.exception())


def test_a_template_that_hangs_its_process_is_refused_and_the_next_one_runs(monkeypatch):
    sound = ChatTemplate("fine", "", "")
    with monkeypatch.context() as patch:
        patch.setattr(template, "_PATIENCE_S", 0.1 - template._SECONDS)
        psutil.Process(template._renderer._process.pid).suspend()
        with pytest.raises(RedkilnError, match="hangs"):
            sound.render([])
    assert sound.render([]) == "fine"


def test_the_process_of_the_templates_ends_with_a_killed_worker(tiny_model):
    with Worker() as worker:
        list(worker.run(Load(str(tiny_model), {"engine": "llamacpp"})))
        [child, *_] = psutil.Process(worker.pid).children()
    with suppress(psutil.NoSuchProcess):
        for _ in range(1000):
            if child.status() == psutil.STATUS_ZOMBIE:
                return
            time.sleep(0.01)
        pytest.fail("it is still running")


def test_the_limits_grow_with_the_conversation_and_loops_work_as_before():
    long = [{"role": "user", "content": "x" * 2**21}]
    assert len(ChatTemplate(CHATML, "", "").render(long)) > 2**21
    source = "{% for n in [1, 2, 3] if n > 1 %}{{ loop.revindex }}{{ loop.nextitem }}{{ '-' * n }}{% endfor %}"
    assert ChatTemplate(source + "{% for n in nothing %}{% else %}!{% endfor %}", "", "").render([]) == "23--1---!"
