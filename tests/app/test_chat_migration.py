"""The chats' file of the first release becomes today's, whole, wherever the process is killed."""

import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from itertools import count
from pathlib import Path

import pytest

from redkiln.app.chat.personas import Personas
from redkiln.app.chat.records import ChatOptions
from redkiln.app.chat.store import ChatStore
from redkiln.engine.api.images import dimensions

STORED = Path(__file__).parent / "stored"
KILLED = """
import os, signal, sys
from pathlib import Path
from redkiln.app.chat.database import Database

def kill_at_its_turn(_statement, left=[int(sys.argv[2])]):
    left[0] -= 1
    if not left[0]:
        os.kill(os.getpid(), signal.SIGKILL)

(database := Database(Path(sys.argv[1]))).prepare()
database._writer.execute("PRAGMA cache_size = 0")  # so that unfinished work reaches the disk
database._writer.set_trace_callback(kill_at_its_turn)
with database.writing():
    pass
"""


def database(path, version):
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("PRAGMA journal_mode = WAL;" + (STORED / version / "chats.sql").read_text("utf-8"))
    return path


def version_of(path):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("PRAGMA user_version").fetchone()[0]


def contents(path):
    store = ChatStore(path)
    chats = [store.load(one.id) for one in store.search()]
    said = [[(one.role, one.state, one.attachments, one.model, one.created) for one in chat.messages] for chat in chats]
    return said, [(chat.title, chat.options, chat.model_path, chat.hidden) for chat in chats], store.search("glaze")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGKILL")
def test_a_kill_before_any_statement_of_the_migration_loses_nothing(tmp_path):
    expected = contents(database(tmp_path / "untouched.db", "v1"))
    assert [len(messages) for messages in expected[0]] == [1, 4] and expected[2]
    for statement in count(1):
        path = database(tmp_path / f"{statement}.db", "v1")
        status = subprocess.run([sys.executable, "-P", "-c", KILLED, path, str(statement)]).returncode
        assert (status, version_of(path)) in ((-signal.SIGKILL, 1), (0, 2)) and contents(path) == expected
        with ChatStore(path) as store:
            Personas(store.database).save("Brief", ChatOptions("Be brief."))
        assert version_of(path) == 2 and contents(path) == expected
        if not status:
            break
    assert statement > 7


def test_a_database_of_version_2_opens_whole(home):
    database(home / "chats.db", "v2")
    chat = (store := ChatStore()).load(1)
    assert [(one.role, one.text, one.origin) for one in chat.messages] == [
        ("user", "How hot is a 窯?", ""),
        ("assistant", "About 1,240 °C", "edited"),
        ("summary", "A kiln reaches 1,240 °C.", ""),
        ("user", "And this one?", ""),
        ("assistant", "It is red hot.", "continued"),
    ]
    assert [one.text for one in chat.versions()[chat.messages[1]]] == ["About 1,220 °C 🔥", "About 1,240 °C", "Very."]
    [report] = chat.messages[0].attachments
    assert (report.label, report.source, report.text) == ("docs/firing.pdf (1 page)", "docs/", "[Page 1]\ncone 6")
    assert dimensions(chat.messages[3].turn().images[0]) == (2, 1) and chat.messages[2].sums_up
    assert Personas(store.database).all() == {"Potter": ChatOptions("Be brief.", {"temperature": 0.2}, False)}
    assert [one.id for one in store.search("very")] == [1]
