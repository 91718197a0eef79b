"""What earlier releases stored opens whole, and what later ones store is left alone.

The samples in `stored/` are never edited. A new version of a format adds a folder beside `v1`.
"""

import json
import shutil
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from redkiln.app.chat.attachments import Attachment
from redkiln.app.chat.records import ChatMessage, ChatOptions
from redkiln.app.chat.store import ChatStore
from redkiln.app.config.edit import save_setting
from redkiln.app.config.file import layered_overrides, preferences
from redkiln.app.config.knobs import changes_of, load_catalogue
from redkiln.app.config.preferences import Preferences
from redkiln.app.library.hub import downloads
from redkiln.app.library.local.known import known_models
from redkiln.app.library.local.partials import list_partials, read_download
from redkiln.app.library.local.store import LocalModel, find_model, read_model_record
from redkiln.app.profiles.store import ProfileStore
from redkiln.app.rates.record import read_rates
from redkiln.app.tuner.journal import open_journal
from redkiln.engine.api.events import Finished
from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.runtimes.installed import installed_runtimes, python_in, read_runtime_record
from redkiln.engine.settings import Settings, parse_settings
from support import sysfs
from support.commands import assert_clear_error
from support.in_process import redkiln

V1 = Path(__file__).parent / "stored" / "v1"
FOLDER = "models/owner/Example/Q8_0"
NEWER = b'{"format_version": 2, "what": "no release knows yet"}\r\n'


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def stored(name, path):
    return put(path, (V1 / name).read_bytes())


def sample(name):
    return json.loads((V1 / name).read_bytes())


def assert_whole(loaded, written, place="$"):
    """Every value that was written is there. A later release may add others."""
    loaded = msgspec.to_builtins(loaded)
    if isinstance(written, dict):
        for key in written.keys() - {"format_version"}:
            assert_whole(loaded[key], written[key], f"{place}.{key}")
    elif isinstance(written, list):
        for one, other in zip(loaded, written, strict=True):
            assert_whole(one, other, f"{place}[]")
    else:
        assert loaded == written, place


def stored_database(home):
    home.mkdir()
    with closing(sqlite3.connect(home / "chats.db")) as connection:
        connection.executescript("PRAGMA journal_mode = WAL;" + (V1 / "chats.sql").read_text("utf-8"))
    return home / "chats.db"


def test_a_database_opens_whole_and_takes_more(home):
    stored_database(home)
    with ChatStore() as store:
        chat = store.load(1)
        assert (chat.title, chat.model, chat.model_path) == ("Firing", "owner/Example:Q8_0", "/models/m.gguf")
        assert chat.options == ChatOptions("Be brief.", {"temperature": 0.2, "stop": ["END"]}, True)
        assert [(one.role, one.text, one.reasoning, one.created - chat.created) for one in chat.messages] == [
            ("user", "How hot is a 窯?", "", 0),
            ("assistant", "About 1,220 °C 🔥", "Cone 6, so…", 1),
            ("user", "And cone 10?", "", 2),
            ("assistant", "About", "", 3),
        ]
        question, answer, _, cut_off = chat.messages
        assert question.attachments == (Attachment("notes.txt", "cone 6\nglaze\n"),) and answer.model == chat.model
        assert (answer.finished, cut_off.finished) == (Finished("end_of_turn", 100, 10, 20, 900.0, 50.0, 0.1), None)
        assert [[one.id for one in store.search(words)] for words in ("", "glaze")] == [[2, 1], [1]]
        chat.messages.append(ChatMessage("user", "Porcelain?"))
        store.save(chat)
    assert "Firing" in redkiln("chats", "search", "porcelain").stdout
    assert "About 1,220 °C 🔥" in redkiln("chats", "export", 1).stdout


def test_a_config_file_opens_whole(home):
    stored("config.toml", home / "config.toml")
    everywhere = {"threads": 1, "temperature": 0.6, "vram_budget": 12 * 2**30, "flash_attention": True}
    own = {"context": 4096, "stop": ("\n\n", "窯"), "tiles": {"matvec_qkv": "2x32x1x2"}}
    expected = Settings(**everywhere, **own, env={"RADV_PERFTEST": "nogttspill"})
    assert parse_settings(layered_overrides(["Qwen3.5-9B"], {})) == expected
    assert preferences() == Preferences(
        models_dir=str(Path.home() / "models"),
        model_folders=(str(home / "gguf"),),
        theme="nord",
        idle_unload_minutes=20,
        keys={"new_chat": "alt+n"},
    )


def test_a_knob_file_opens_whole(home):
    queue, chunks = (knob for knob in load_catalogue([V1 / "knobs.toml"]) if knob.id in ("graphics-queue", "my-chunks"))
    assert changes_of(queue) == [{"env.GGML_VK_ALLOW_GRAPHICS_QUEUE": "1"}] and not queue.danger
    assert changes_of(chunks) == [{"prefill_chunk": size, "kv_type": "q8_0"} for size in (1536, 3072)]
    assert_whole(chunks, msgspec.toml.decode((V1 / "knobs.toml").read_bytes())["knob"][1])


def test_a_profile_is_found_by_its_models_content_and_opens_whole(home):
    model = put(home / "m.gguf", b"GGUF" + bytes(range(256)) * 9000)
    stored("profile.json", home / "profiles" / "8a64fb9d598bad99488309d1.json")
    history = ProfileStore(LocalModel("m", str(model), 0), None).history()
    assert_whole(history, sample("profile.json")["profiles"])
    assert parse_settings(history[0].settings).threads == 2
    assert "--threads 2 " in redkiln("tune", model, "--export", "--set", "gpu=none").stdout


def test_an_unfinished_tune_opens_whole():
    written = sample("tune.json")
    assert written["results"] and written["effective"]
    assert_whole(open_journal(V1 / "tune.json", written["software"], written["question"], False), written)


def test_a_rates_record_opens_whole(home):
    assert_whole(read_rates(stored("rates.json", home / "rates" / "r.json")), sample("rates.json"))
    assert "| 4,000 |" in redkiln("rates", "export", home / "rates" / "r.json").stdout
    assert "r.json" in redkiln("rates", "list").stdout


def test_the_librarys_records_open_whole(home):
    stored("model.json", home / FOLDER / "model.json")
    parts = [put(home / FOLDER / name, b"GGUF") for name in sample("model.json")["files"]]
    assert_whole(read_model_record(home / FOLDER), sample("model.json"))
    assert find_model("example") == LocalModel("owner/Example:Q8_0", str(parts[0]), 8, "0123abcd" * 5)

    unfinished = stored("download.json", home / "models/owner/Example/Q4_0/download.json").parent
    put(unfinished / "m-Q4_0.gguf.0123456789ab.part", bytes(1000))
    assert_whole(read_download(unfinished), sample("download.json"))
    assert [(one.name, one.done, one.total) for one in list_partials()] == [("owner/Example:Q4_0", 1000, 4000)]

    stored("known_models.json", home / "known_models.json")
    assert_whole(known_models(), sample("known_models.json")["models"])


def test_the_download_queue_opens_whole(home, monkeypatch):
    stored("downloads.json", home / "downloads.json")
    monkeypatch.setattr(threading.Thread, "start", lambda _: None)
    assert [one.spec for one in downloads.Downloads().resume_interrupted()] == ["owner/Example:Q4_0"]


def test_a_runtimes_record_opens_whole(home):
    stored("runtime.json", home / "runtimes/hip/runtime.json")
    put(python_in(home / "runtimes/hip/env-a1b2c3"), b"")
    assert_whole(read_runtime_record("hip"), sample("runtime.json"))
    assert installed_runtimes()[0].gfx == "gfx1100"


def assert_refused_and_untouched(folder, *commands, version=2):
    """Locks, logs, the cache and SQLite's empty side files are no data."""

    def data():
        files = (path for path in folder.rglob("*") if path.is_file() and not path.name.endswith(("lock", "-shm")))
        return {
            path: content for path in files if path.parent.parent.name != "cache" and (content := path.read_bytes())
        }

    before = data()
    for command in commands:
        assert_clear_error(redkiln(*command), f"format version {version}", "Update redkiln")
        assert data() == before, command


def test_a_newer_database(home):
    with closing(sqlite3.connect(stored_database(home))) as connection:
        connection.execute("PRAGMA user_version = 3")
    verbs = [], ["search", "cone"], ["export", 1], ["rename", 1, "x"], ["delete", 1]
    assert_refused_and_untouched(
        home, ["chat", "--continue"], ["personas"], *(["chats", *verb] for verb in verbs), version=3
    )


def test_a_newer_config_file_or_knob_file(home, tiny):
    path = put(home / "config.toml", before := b"format_version = 2\r\nunheard_of = 1\r\n")
    assert_refused_and_untouched(home, ["chat"], ["models"], ["ask", tiny.path, "hi"])
    with pytest.raises(RedkilnError, match="format version 2"):
        save_setting("threads", 1)
    assert path.read_bytes() == before
    shutil.move(path, put(home / "knobs" / "mine.toml", b""))
    assert_refused_and_untouched(home, ["tune", tiny.path])


@pytest.mark.parametrize("newer", [".json", ".tune.json"])
def test_a_newer_profile_or_unfinished_tune(home, tiny, newer):
    put(stored("profile.json", ProfileStore(tiny, None).path).with_suffix(newer), NEWER)
    commands = [["tune", "--undo"], ["tune", "--yes", "--start-over"]]
    commands += [["ask", "hi"], ["tune", "--export"]] if newer == ".json" else []
    on_cpu = ([verb, tiny.path, *rest, "--set", "gpu=none"] for verb, *rest in commands)
    assert_refused_and_untouched(home / "profiles", *on_cpu)


def test_a_newer_rates_record(home, tiny):
    path, sound = put(home / "rates" / "newer.json", NEWER), V1 / "rates.json"
    reading = ["rates", "export", path], ["rates", "compare", sound, path], ["tune", tiny.path, "--from", path]
    writing = ["bench", tiny.path, "--extend"], ["bench", tiny.path, "--out"], ["rates", "export", sound, "--out"]
    assert_refused_and_untouched(home, *reading, ["rates", "reproduce", path], *([*one, path] for one in writing))
    assert "format version 2" in redkiln("rates", "list").stderr


@pytest.mark.parametrize("record", ["model.json", "download.json"])
def test_a_newer_model_or_unfinished_download(home, hub, tiny, record):
    hub.repos["owner/Example"] = {"m-Q8_0.gguf": b"GGUF of the Hub's"}
    for folder in (FOLDER, "models/synthetic/tiny-llama/Q8_0", "models/_imported/mine/F16"):
        put(home / folder / record, NEWER)
        put(home / folder / "m-Q8_0.gguf.0123456789ab.part", b"GGUF")
    assert_refused_and_untouched(
        home,
        *(["pull", spec] for spec in ("owner/Example", "owner/Example:Q8_0", "synthetic:tiny-llama:Q8_0")),
        *(["remove", spec, "--yes"] for spec in ("example", "synthetic:tiny-llama")),
        ["ask", "example", "hi"],
        ["import", tiny.path, "--name", "mine"],
    )
    assert not hub.downloads and "format version 2" in redkiln("models").stderr


def test_a_newer_index_of_models_is_reported_and_does_not_stop_the_library(home, tiny):
    path = put(home / "known_models.json", NEWER)
    assert redkiln("import", tiny.path, "--name", "mine").returncode == 0
    listed = redkiln("models")
    assert "mine:F16" in listed.stdout and "format version 2" in listed.stderr
    assert redkiln("remove", "mine", "--yes").returncode == 0 and path.read_bytes() == NEWER


def test_a_newer_runtime_is_not_installed_over(home, machine):
    machine(sysfs.XTX)
    path, python = put(home / "runtimes/vulkan/runtime.json", NEWER), put(home / "runtimes/vulkan/env-1/python", b"")
    done = redkiln("setup", "--only", "vulkan", "--yes")
    assert done.returncode == 1 and "format version 2" in done.stderr
    assert path.read_bytes() == NEWER and python.exists()
