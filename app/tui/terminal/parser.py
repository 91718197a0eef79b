"""Cuts a terminal's input into text, pastes and reports. Textual's parser is given only what it reads rightly."""

import codecs
import re
import time
from collections.abc import Callable, Iterator

from textual._xterm_parser import XTermParser
from textual.constants import ESCAPE_DELAY
from textual.events import Key, Paste
from textual.message import Message

from redkiln.app.tui.terminal.reports import OldMouse, kitty_key

_PASTE_START, _PASTE_END = b"\x1b[200~", b"\x1b[201~"
# Cut as bytes, since an old mouse report is not UTF-8.
_UNFINISHED = re.compile(rb"\x1b(?:\[M.{0,2}|\[[0-?]*[ -/]*|O)?\Z", re.DOTALL)
_TOKEN = re.compile(
    rb"(?P<old_mouse>\x1b\[M...)|(?P<colour>\x1b\[[\d;]*m|\x1b\[K)|(?P<report>\x1b\[[0-?]*[ -/]*[@-~]|\x1bO[ -~])"
    rb"|(?P<text>[^\x00-\x08\x0b\x0c\x0e-\x1f\x7f]+)|\x1b[ -~\x7f\r]|.",
    re.DOTALL,
)
_SECOND_LINE = re.compile(r"\S\s*[\r\n]\s*\S|[\r\n]\s*\S.", re.DOTALL)
_BREAK = re.compile(r"[\r\n\t]")
_NEXT_LINE_S = 0.02
"""Nobody types on so soon after Enter, and a held key repeats more slowly."""
_PASTE_PAUSE_S = 0.3
"""The gaps in a paste that comes over a network."""
_LOST_END_S = 3.0


class InputParser:
    """Not every terminal marks a paste. Lines that arrive together are one all the same, and send nothing."""

    def __init__(self, debug: bool = False, clock: Callable[[], float] = time.monotonic) -> None:
        self._keys, self._mouse, self._clock = XTermParser(debug), OldMouse(), clock
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unread = bytearray()
        self._is_in_brackets = self._is_pasting = False
        self._held: list[str] = []
        """A paste so far, or text that may yet prove to be one."""
        self._read_at = 0.0

    @property
    def is_waiting(self) -> bool:
        """Whether `tick` has something to decide."""
        return bool(self._held or self._unread or self._is_in_brackets)

    def feed(self, data: str) -> Iterator[Message]:
        """As Textual's driver for Windows calls it."""
        return self.feed_bytes(data.encode(errors="replace"))

    def feed_bytes(self, data: bytes) -> Iterator[Message]:
        self._unread += data
        at, unread = 0, self._unread
        searched = max(len(unread) - len(data) - len(_PASTE_END), 0)
        while at < len(unread):
            if self._is_in_brackets:
                if (end := unread.find(_PASTE_END, max(at, searched))) < 0:
                    break
                yield _paste(unread[at:end].decode(errors="replace"))
                at, self._is_in_brackets = end + len(_PASTE_END), False
            elif _UNFINISHED.match(unread, at):
                break
            elif token := _TOKEN.match(unread, at):
                yield from self._take(bytes(token[0]), token.lastgroup, is_alone=token[0] == data)
                at = token.end()
        del unread[:at]
        self._read_at = self._clock()

    def tick(self) -> Iterator[Message]:
        """Call it while no input comes."""
        quiet_s = self._clock() - self._read_at
        if quiet_s >= (_PASTE_PAUSE_S if self._is_pasting else _NEXT_LINE_S):
            yield from self._release()
        if self._is_in_brackets:
            if quiet_s >= _LOST_END_S:  # or no key would ever work again
                yield _paste(self._unread.decode(errors="replace"))
                self._unread, self._is_in_brackets = bytearray(), False
        elif self._unread and quiet_s >= ESCAPE_DELAY:
            yield from self._release()
            rest, self._unread = self._unread.decode(errors="replace"), bytearray()
            yield from [Key("escape", rest)] if rest == "\x1b" else self._typed(rest)
        yield from self._keys.tick()

    def _take(self, token: bytes, kind: str | None, is_alone: bool) -> Iterator[Message]:
        if kind == "text":
            yield from self._take_text(self._decoder.decode(token))
            return
        yield from self._take_text(self._decoder.decode(b"", final=True))
        sequence = self._mouse.as_sgr(token) if kind == "old_mouse" else token.decode()
        if kind == "colour":
            self._held += [sequence] if self._held else []
        elif self._is_pasting and not (kind or is_alone):  # such as a form feed, which would be Ctrl+L
            self._held.append(sequence)
        elif self._is_pasting and sequence.startswith("\x1b[<"):  # the mouse moved meanwhile
            yield from self._typed(sequence)
        else:
            yield from self._release()
            if token == _PASTE_START:
                self._is_in_brackets = True
            elif token == b"\x1b":
                yield Key("escape", sequence)
            elif token != _PASTE_END:
                plain = kitty_key(sequence)
                yield from self._typed(sequence if plain is None else plain)

    def _take_text(self, text: str) -> Iterator[Message]:
        if self._held or _BREAK.search(text):
            self._held.append(text)
            self._is_pasting = self._is_pasting or bool(_SECOND_LINE.search("".join(self._held)))
        else:
            yield from self._typed(text)

    def _release(self) -> Iterator[Message]:
        text, self._held = "".join(self._held), []
        is_paste, self._is_pasting = self._is_pasting, False
        yield from [_paste(text)] if is_paste else self._typed(text)

    def _typed(self, text: str) -> Iterator[Message]:
        for sign in text:
            # A text field ignores a key that Python calls unprintable: Persian's half space, an emoji's joiner.
            if not (sign.isascii() or sign.isprintable()):
                yield Paste(sign)
                continue
            try:
                yield from self._keys.feed(sign)
            except (ValueError, OverflowError, ZeroDivisionError):  # a garbled report, after which it reads no more
                self._keys = XTermParser()


def _paste(text: str) -> Paste:
    return Paste(text.replace("\0", ""))
