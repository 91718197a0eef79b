"""Input and engines that once hung or crashed a chat."""

import subprocess
import sys
import threading
import time

import psutil
import pytest
from gguf.vocab import bytes_to_unicode

from redkiln.engine.api.messages import Message, Request
from redkiln.engine.backends.llamacpp.tokenizer import Tokenizer
from redkiln.engine.common.errors import RedkilnError, Stopped
from redkiln.engine.gguf.header import read_header
from redkiln.engine.settings import Sampling
from redkiln.engine.text.template import ChatTemplate
from redkiln.engine.worker import client
from redkiln.engine.worker.messages import Load
from support.models import rewrite, write_tiny
from support.scripted_worker import script, start_scripted_worker

ON_LINUX = sys.platform == "linux"  # where a signal stops each thread in its own time
TOKENISE = """
import sys
from pathlib import Path
from redkiln.engine.backends.llamacpp.tokenizer import Tokenizer
for path in sys.argv[1:]:
    tokenizer = Tokenizer(Path(path))
    for run in ("A", "a", " ", "\\n", "=", "7", "\\u7aaf", "x\\u0301", "ab ", "a1"):
        text = run * (30_000 // len(run))
        assert b"".join(map(tokenizer.piece, tokenizer.encode(text))) == text.encode(), (path, run)
"""


def with_splitter(folder, name):
    (folder := folder / name).mkdir()
    path = write_tiny(folder, "llama")
    size = len(read_header(path).metadata["tokenizer.ggml.tokens"])
    tokens = ["<unk>", "<|im_start|>", "<|im_end|>", *bytes_to_unicode().values(), "ab", '":']
    values = {"model": "gpt2", "pre": name, "merges": ["a b", '" :'], "scores": None}
    values["tokens"] = tokens + [f"unused{at}" for at in range(len(tokens), size)]
    values["token_type"] = [2, 3, 3] + [1] * (size - 3)
    return rewrite(path, {f"tokenizer.ggml.{key}": value for key, value in values.items()})


def test_no_run_of_characters_crashes_a_splitter(tmp_path):
    paths = [with_splitter(tmp_path, name) for name in ("gpt-4o", "bloom")]
    done = subprocess.run([sys.executable, "-P", "-c", TOKENISE, *paths], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-500:]


def test_a_long_line_of_short_words_keeps_its_tokens(tmp_path):
    tokenizer = Tokenizer(with_splitter(tmp_path, "gpt-4o"))
    for unit in (" abab", 'abab":'):
        assert tokenizer.encode(unit * 3000) == tokenizer.encode(unit) * 3000
    tokenizer.close()


@pytest.mark.parametrize(
    "change",
    [
        "{% set m.content = m.content ~ '!' %}",
        "{%- set m['content'] = m.content ~ '!' -%}",
        "{% set messages[loop.index0].content = m.content ~ '!' %}",
        "{% set m.content %}{{ m.content }}!{% endset %}",
        "{% set _ = m.update({'content': m.content ~ '!'}) %}",
        "{% set parts = [m.content] %}{% set _ = parts.append('!') %}{% set m.content = parts | join %}",
    ],
)
def test_a_template_may_change_its_own_copy_of_a_message(change):
    source = "{% for m in messages %}{% if m.role == 'assistant' %}" + change + "{% endif %}{{ m.content }}{% endfor %}"
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    template = ChatTemplate(source, "", "")
    assert template.render(messages) == template.render(messages) == "QA!"


def test_a_template_sets_fields_of_nothing_but_its_data():
    with pytest.raises(RedkilnError, match="has no fields"):
        ChatTemplate("{% set raise_exception.x = 1 %}", "", "").render([])


@pytest.mark.parametrize("length", [1, 500_000])
def test_a_stop_ends_an_engine_that_has_hung(tiny_model, monkeypatch, length):
    """The longer prompt fills the pipe."""
    monkeypatch.setattr(client, "_STOP_PATIENCE_S", 0.2, raising=False)
    with start_scripted_worker() as worker:
        list(worker.run(Load(str(tiny_model), {})))
        (process := psutil.Process(worker.pid)).suspend()
        while any(psutil.Process(one.id).status() != psutil.STATUS_STOPPED for one in process.threads() if ON_LINUX):
            time.sleep(0.01)
        (stop := threading.Event()).set()
        (watchdog := threading.Timer(10, process.kill)).start()
        with pytest.raises(Stopped, match="did not stop"):
            list(worker.run(Request((Message("user", "x" * length),), Sampling()), stop))
        watchdog.cancel()
        assert not worker.alive


def test_a_job_that_has_had_enough_may_take_its_time(monkeypatch):
    monkeypatch.setattr(client, "_STOP_PATIENCE_S", 0)
    (enough := threading.Event()).set()
    with start_scripted_worker() as worker:
        job = Request((Message("user", script(pieces=["a"], repeat=99, rate=5)),), Sampling())
        assert list(worker.run(job, threading.Event(), enough))[-1].stop_reason == "cancelled" and worker.alive
