"""Parsing text that is still being written. A parser is a generator, which yields whenever it needs more."""

import re
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

from redkiln.engine.text.scanner import Scanner

_Result = TypeVar("_Result")
Parsing = Generator[None, None, _Result]
Sink = Callable[[str], object]

_WORD = re.compile(r"[\w.+\-/:$@]*")
_JSON_SIGNS = re.compile(r'["\\{}\[\]<]')


class Reader:
    def __init__(self) -> None:
        self.text = ""
        """What has come and was not read yet."""
        self.is_final = False
        self._since_mark: list[str] | None = None

    def add(self, text: str, is_final: bool) -> None:
        self.text, self.is_final = self.text + text, is_final
        if self._since_mark is not None:
            self._since_mark.append(text)

    def mark(self) -> None:
        self._since_mark = [self.text]

    def release(self, goes_back: bool) -> None:
        if goes_back and self._since_mark:
            self.text = "".join(self._since_mark)
        self._since_mark = None

    def until(self, markers: Collection[str], sink: Sink) -> Parsing[str | None]:
        """Pass text on up to the first marker, and return that. None at the end of the text."""
        scanner = Scanner(markers)
        while True:
            sink(scanner.feed(self.text, self.is_final))
            self.text = scanner.rest or ""
            if scanner.found or self.is_final:
                return scanner.found
            yield

    def take(self, *options: str, skips_space: bool = True) -> Parsing[str | None]:
        """Read the longest option that comes next. If none does, nothing is read, not even space."""
        space = []
        while True:
            visible = self.text.lstrip() if skips_space else self.text
            space.append(self.text[: len(self.text) - len(visible)])
            self.text = visible
            if self.is_final or not any(one != visible and one.startswith(visible) for one in options):
                break
            yield
        found = max(filter(visible.startswith, options), key=len, default=None)
        self.text = visible[len(found) :] if found else "".join((*space, visible))
        return found

    def take_all(self, markers: str) -> Parsing[bool]:
        """Read each of the markers, which spaces part."""
        for marker in markers.split():
            if not (yield from self.take(marker)):
                return False
        return True

    def peek(self) -> Parsing[str]:
        """Skip space, and return the next character."""
        while not (visible := self.text.lstrip()) and not self.is_final:
            self.text = ""
            yield
        self.text = visible
        return visible[:1]

    def word(self) -> Parsing[str]:
        """A name or a number."""
        yield from self.peek()
        parts = []
        while True:
            match = _WORD.match(self.text)
            assert match
            parts.append(match[0])
            self.text = self.text[match.end() :]
            if self.text or self.is_final:
                return "".join(parts)
            yield

    def json_value(self, sink: Sink) -> Parsing[None]:
        """Pass on one value as it is written. A tag outside its strings ends one that was never closed."""
        if (yield from self.peek()) not in ('"', "{", "["):
            sink((yield from self.word()))
            return
        depth, in_string, at = 0, False, 0
        while True:
            while match := _JSON_SIGNS.search(self.text, at):
                sign, at = match[0], match.end()
                if in_string:
                    in_string, at = sign != '"', at + (sign == "\\")
                elif sign == "<":
                    depth, at = 0, at - 1
                else:
                    in_string, depth = sign == '"', depth + (sign in "{[") - (sign in "}]")
                if not depth and not in_string:
                    sink(self.text[:at])
                    self.text = self.text[at:]
                    return
            sink(self.text)
            self.text, at = "", max(at - len(self.text), 0)
            if self.is_final:
                return
            yield
