"""What terminals really send: to the parser, and to the app in a pseudo-terminal."""

import json
import os
import select
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from textual.events import Key, MouseEvent, Paste

from support.commands import wait_until
from support.properties import examples

LINES = [f"line {number}\tof a log" for number in range(200)]
APP = """
import json, os, sys
from redkiln.app.tui.app import RedkilnApp
from support.scripted_worker import start_scripted_worker

def tell():
    if app.chat and app.chat.is_mounted:
        sent = [message.text for message in app.chat.conversation.chat.messages]
        state = {"screen": type(app.screen).__name__, "draft": app.chat.query_one("Prompt").text, "sent": sent}
        with open(sys.argv[2] + ".new", "w") as file:
            json.dump(state, file)
        os.replace(file.name, sys.argv[2])

async def watch(pilot):
    app.set_interval(0.05, tell)

os.close(os.open(os.ttyname(0), os.O_RDWR))  # makes it this session's terminal
(app := RedkilnApp(sys.argv[1], start_worker=start_scripted_worker)).run(auto_pilot=watch)
"""


def parsed(*reads, gap_s=0.001):
    from redkiln.app.tui.terminal.parser import InputParser

    now, events = 0.0, []
    parser = InputParser(clock=lambda: now)
    for data in reads:
        events += parser.feed_bytes(data if isinstance(data, bytes) else data.encode())
        now += gap_s
        events += parser.tick()
    now += 10
    return [*events, *parser.tick()]


def names(*reads, **options):
    events = (event for event in parsed(*reads, **options) if isinstance(event, Key | Paste))
    return [event.text if isinstance(event, Paste) else event.key for event in events]


@pytest.mark.parametrize("read_size", [1, 7, 4096])
@pytest.mark.parametrize("line_end", ["\r", "\r\n", "\n"])
def test_an_unmarked_paste_arrives_whole_and_presses_nothing(read_size, line_end):
    data = (text := line_end.join(["窯\tfirst", "", *LINES, ""])).encode()
    events = parsed(*(data[at : at + read_size] for at in range(0, len(data), read_size)))
    assert all(event.is_printable for event in events if isinstance(event, Key))
    assert "".join(event.text if isinstance(event, Paste) else event.character for event in events) == text


def test_an_unmarked_paste_outlasts_gaps_and_keeps_its_control_characters():
    parts = ["one\rtwo", "\r\x1b[31mred\x1b[0m\x0c\x11\r", "three\r"]
    assert names(*parts, gap_s=0.2) == ["".join(parts)]
    assert names("one\rtwo", "\x11") == ["one\rtwo", "ctrl+q"]
    assert names("one\rtwo", "\r", gap_s=0.5) == ["one\rtwo", "enter"]


def test_typing_stays_typing():
    assert names("hi\r") == ["h", "i", "enter"]
    assert names(*"a\rb\tc\r\r", gap_s=0.03) == ["a", "enter", "b", "tab", "c", "enter", "enter"]
    assert names("\r\x1b[A\x1b[3~\x1bOP\x1b\x1b") == ["enter", "up", "delete", "f1", "escape", "escape"]
    assert names("\x1b", "[", "A") == ["up"]
    assert names("\x1b[200~its end is lost") == ["its end is lost"]


@pytest.mark.parametrize(
    ("sequence", "expected"),
    [
        ("1090::110;5u", ["ctrl+n"]),  # Russian
        ("1090;5u", ["ctrl+n"]),
        ("957::110;133u", ["ctrl+n"]),  # Greek, with Num Lock
        ("1089:1057:99;6u", ["ctrl+shift+c"]),
        ("113::97;5u", ["ctrl+q"]),  # French: a Latin letter stands for itself
        ("13;2u", ["shift+enter"]),
        ("13;129u", ["enter"]),
        ("27u", ["escape"]),
        ("127;2u", ["backspace"]),
        ("32;2u", ["space"]),
        ("57413;129u", ["plus"]),
        ("97;1:3u", []),
        ("0;;" + ":".join(map(str, map(ord, "今天的窑温是多少度呢"))) + "u", list("今天的窑温是多少度呢")),
    ],
)
def test_a_key_under_the_kitty_protocol(sequence, expected):
    assert names(f"\x1b[{sequence}") == expected


def test_an_old_mouse_report_is_a_mouse_event_at_any_column():
    # The first one's position is also the UTF-8 for é.
    *events, key = parsed(b"\x1b[M \xc3\xa9\x1b[M#\xc3", b"\xa9\x1b[M`\x90\x25\x1b[MC\x00\x25a")
    assert [(type(one).__name__, one.x, one.y, one.button) for one in events if isinstance(one, MouseEvent)] == [
        ("MouseDown", 162, 136, 1),
        ("MouseUp", 162, 136, 1),
        ("MouseScrollUp", 111, 4, 0),
    ]
    assert len(events) == 3 and key.key == "a"


@examples(150)
@given(
    st.lists(
        st.binary(max_size=3) | st.sampled_from([b"\x1b", b"\x1b[", b"\x1b[M", b"9999999", *map(str.encode, ":;u~")])
    )
)
def test_no_bytes_end_the_input(pieces):
    assert names(b"".join(pieces), b"\x1b[201~\x1b[B", gap_s=5)[-1] == "down"


class Terminal:
    def __init__(self, descriptor, state):
        self._descriptor, self._state, self.output = descriptor, state, b""

    def type(self, data):
        os.write(self._descriptor, data if isinstance(data, bytes) else data.encode())

    def until(self, condition=lambda: True, **expected):
        def holds():
            with suppress(OSError):
                while select.select([self._descriptor], [], [], 0)[0]:
                    self.output += os.read(self._descriptor, 1 << 16)
            state = json.loads(self._state.read_text()) if self._state.exists() else {}
            return {key: state.get(key) for key in expected} == expected and condition()

        wait_until(holds, timeout=20)


@pytest.fixture
def terminal(tiny_model, tmp_path):
    if sys.platform != "linux":
        pytest.skip("needs Linux's pseudo-terminals")
    (editor := tmp_path / "editor").write_text("#!/bin/sh\necho in the editor\nexec sleep 30\n")
    editor.chmod(0o700)
    ours, theirs = os.openpty()
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])]))
    command = [sys.executable, "-P", "-c", APP, tiny_model, state := tmp_path / "state.json"]
    environment = os.environ | {"PYTHONPATH": path, "VISUAL": str(editor)}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(command, env=environment, start_new_session=True, **streams) as app:
        try:
            (terminal := Terminal(ours, state)).until(screen="ChatScreen")
            yield terminal
        finally:
            app.kill()
            os.close(ours), os.close(theirs)


def test_the_app_takes_bad_bytes_and_every_script(terminal):
    terminal.type(b"\x1b[MC\x90\x25\x1b[200~caf\xe9 \x1b[201~")
    terminal.until(lambda: b"not UTF-8" in terminal.output, draft="caf\ufffd ")
    terminal.type(text := "می\u200cخواهم 👩\u200d🚀 窯\u3000火\xa0! नमस्ते \U0001fae8")  # noqa: RUF001
    terminal.until(draft=f"caf\ufffd {text}")


def test_the_app_keeps_an_unmarked_paste_until_enter(terminal):
    terminal.type("\r".join(LINES))
    terminal.until(draft="\n".join(LINES), sent=[])
    terminal.type("\r")
    terminal.until(sent=["\n".join(LINES), "Turn 1: " + "\n".join(LINES)])


def test_shortcuts_work_on_a_russian_layout(terminal):
    terminal.type("\x1b[1072;5u")
    terminal.until(screen="ChatListScreen")
    assert b"\x1b[>5u" in terminal.output


def test_ctrl_c_in_the_editor_ends_only_the_editor(terminal):
    terminal.type("\x1b[17~")
    terminal.until(screen="SettingsScreen")
    terminal.type("\x0f")
    terminal.until(lambda: b"in the editor" in terminal.output)
    terminal.type("\x03")
    terminal.until(lambda: b"Editing failed" in terminal.output.partition(b"in the editor")[2])
    terminal.type("\x1b")
    terminal.until(screen="ChatScreen")
