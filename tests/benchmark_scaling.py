"""Time and memory of each reader and splitter, at a large usual size and at ten times that. pytest leaves it out.

Run with .venv's Python. It exits 1 if either grows more than twice as fast as the input.
"""

import gc
import io
import json
import os
import struct
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

from msgspec.structs import replace

from redkiln.app.chat.attachments import with_attachments
from redkiln.app.chat.reading.collecting import Collection
from redkiln.app.chat.reading.files import Manner, read_file
from redkiln.app.chat.reading.targets import Target
from redkiln.app.config.edit import save_setting
from redkiln.app.config.file import read_config
from redkiln.app.config.knobs import parse_knobs
from redkiln.app.rates.compare import compare
from redkiln.app.rates.export import exported
from redkiln.app.rates.record import read_rates
from redkiln.engine.common.paths import config_file
from redkiln.engine.common.user_files import read_stream
from redkiln.engine.convert.shards import read_shards
from redkiln.engine.gguf.header import read_header
from redkiln.engine.gguf.metadata import CHATML
from redkiln.engine.memory.needs import Footprint
from redkiln.engine.settings import Settings, parse_settings
from redkiln.engine.text.scanner import Scanner
from redkiln.engine.text.stream import ReplyStream
from redkiln.engine.text.template import ChatTemplate
from redkiln.presets.preset import load_preset
from support.documents import pdf
from support.gguf_bytes import gguf_bytes
from support.records import XTX_RECORD

FACTOR, SLACK = 10, 2
LINE = "The kiln cools overnight, and by `morning` the glaze has set. 窯\r\n"
CASES = []


def case(title, usual):
    """The function prepares an input of a size, and returns the job to measure."""
    return lambda prepare: CASES.append((title, usual, prepare))


def written(name, data):
    (path := config_file().with_name(name)).write_bytes(data)
    return path


def layered_model(layers):
    keys = {"general.architecture": "llama", "llama.block_count": layers, "llama.embedding_length": 256}
    tensors = {f"blk.{layer}.part{part}.weight": ((256,), 8) for layer in range(layers) for part in range(18)}
    return written("m.gguf", gguf_bytes(keys, tensors))


def feed_all(stream, pieces):
    for piece in pieces:
        stream.feed(piece)


@case("GGUF header: tokens", 150_000)
def _(count):
    path = written("m.gguf", gguf_bytes({"tokenizer.ggml.tokens": [f"t{number}" for number in range(count)]}, {}))
    return lambda: read_header(path)


@case("GGUF header: keys", 60)
def _(count):
    path = written("m.gguf", gguf_bytes({f"key.{number}": [number] * 8 for number in range(count)}, {}))
    return lambda: read_header(path)


@case("GGUF header: layers of 18 tensors", 48)
def _(count):
    path = layered_model(count)
    return lambda: read_header(path)


@case("Memory plan: layers of 18 tensors", 48)
def _(count):
    header = read_header(layered_model(count))
    return lambda: Footprint(header, "llamacpp", Settings(), load_preset("cpu")).plan(4096, None)


@case("Safetensors header: tensors", 400)
def _(count):
    spans = {f"w{at}": {"dtype": "F32", "shape": [1], "data_offsets": [4 * at, 4 * at + 4]} for at in range(count)}
    text = json.dumps(spans).encode()
    path = written("model.safetensors", struct.pack("<Q", len(text)) + text + bytes(4 * count))
    return lambda: read_shards(path.parent)


@case("Settings: stop strings", 20)
def _(count):
    layer = {"stop": [f"end {number}" for number in range(count)]}
    return lambda: parse_settings(layer)


def model_tables(count):
    tables = (f'# mine\n[models."m{number}"]\ncontext = 4096\nkv_type = "q8_0"\n\n' for number in range(count))
    return "".join(tables).encode()


@case("Config file, read: models", 30)
def _(count):
    written("config.toml", model_tables(count))
    return read_config


@case("Config file, edited: models", 30)
def _(count):
    return lambda: (written("config.toml", model_tables(count)), save_setting("seed", 1, ["m1"]))


@case("Knob file: knobs", 200)
def _(count):
    text = "".join(f'[[knob]]\nid = "k{at}"\nsettings = {{ threads = [2, 4] }}\n' for at in range(count))
    return lambda: parse_knobs("k.toml", text)


@case("Knob file: values of one knob", 100)
def _(count):
    text = f'[[knob]]\nid = "k"\nsettings = {{ prefill_chunk = {list(range(1, count + 1))}, kv_type = "f16" }}'
    return lambda: parse_knobs("k.toml", text)


@case("Record, read, exported, compared: runs", 99)
def _(count):
    runs = tuple(replace(XTX_RECORD.runs[at % 3], tier=f"{at // 3 + 1}K") for at in range(count))
    path = written("r.json", exported([replace(XTX_RECORD, runs=runs)], "json").encode())
    return lambda: (exported([read_rates(path)], "markdown"), compare(read_rates(path), read_rates(path)))


@case("Attachment in UTF-16: lines", 2000)
def _(count):
    path = written("notes.txt", (LINE * count).encode("utf-16"))
    return lambda: (with_attachments("Why?", [file := read_file(path, path.name, Manner())[0]]), file.label)


@case("Attached PDF: pages", 30)
def _(count):
    path = written("report.pdf", pdf(*["The kiln is fired to cone six, and cools over night.\n" * 50] * count))
    return lambda: Collection().add(Target(path))


@case("Attached folder: files", 100)
def _(count):
    (folder := config_file().with_name(f"folder-{count}")).mkdir()
    (folder / ".gitignore").write_text("*.log\nbuild/\n")
    for at in range(count):
        (folder / f"{at}.txt").write_text(LINE * 50, "utf-8")
    return lambda: Collection().add(Target(folder))


@case("Piped prompt: lines", 2000)
def _(count):
    data = (LINE * count).encode()
    return lambda: read_stream(io.BytesIO(data), "input")


@case("Template: messages", 100)
def _(count):
    template, messages = ChatTemplate(CHATML, "", ""), [{"role": "user", "content": LINE * 10}] * count
    return lambda: template.render(messages)


@case("Stream: tokens", 4000)
def _(count):
    thought = [b"<think>", *[b" \xe7\xaa", b"\xaf <"] * (count // 4), b"</think>"]
    return lambda: feed_all(ReplyStream(["\n\nUser:", "<END>"]), [*thought, *[b" word\n"] * (count // 2)])


@case("Stream: tokens of leading space", 4000)
def _(count):
    return lambda: feed_all(ReplyStream(), [b"  \n\n"] * count)


@case("Stream: gpt-oss messages at once", 400)
def _(count):
    return lambda: ReplyStream().feed(b"<|channel|>analysis<|message|>Let me see.<|end|>" * count)


@case("Stop splitter: strings", 10)
def _(count):
    return lambda: feed_all(Scanner([f"\nUser {number}:" for number in range(count)]), [" word\n"] * 1000)


@case("Stop splitter: characters in a string", 100)
def _(count):
    return lambda: feed_all(Scanner([" " * count + "!"]), ["word", "  "] * 500)


def measure(job):
    """The least CPU time of a run, and the most that Python had allocated."""
    job()
    rounds = []
    for _ in range(5):
        gc.collect()
        started, runs = time.process_time(), 0
        while (spent := time.process_time() - started) < 0.05:
            job()
            runs += 1
        rounds.append(spent / runs)
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(rounds), peak


def main():
    print(f"{'':42}{'usual':>8}{'ms':>9}{'KiB':>8}   at {FACTOR} times: time  memory")
    failed = False
    for title, usual, prepare in CASES:
        (seconds, peak), (more_seconds, higher_peak) = (measure(prepare(size)) for size in (usual, FACTOR * usual))
        growth = more_seconds / seconds, higher_peak / peak
        failed |= (is_steep := max(growth) > SLACK * FACTOR)
        figures = f"{usual:8,}{seconds * 1e3:9.2f}{peak / 1024:8,.0f}{growth[0]:19.1f}x{growth[1]:7.1f}x"
        print(f"{title:42}{figures}{'  too steep' * is_steep}", flush=True)
    return int(failed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ["REDKILN_HOME"] = str(Path(home))
        sys.exit(main())
