"""From a reply's bytes to its parts: whole characters, reasoning, the answer up to a stop string, and tool calls."""

import codecs
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from redkiln.engine.api.messages import Tool
from redkiln.engine.text.calls.syntax import Calls, Syntax
from redkiln.engine.text.framing import CHANNEL, CHANNEL_BODY, Framing
from redkiln.engine.text.reader import Parsing, Reader, Sink
from redkiln.engine.text.scanner import Scanner

_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_FUNCTIONS = "functions."


@dataclass(frozen=True)
class ReplyFormat:
    """How the reply to one prompt is written."""

    framing: Framing = Framing()  # noqa: RUF009
    reasoning_end: str | None = None
    """The marker to wait for, if the prompt itself started the reasoning."""
    syntax: Syntax | None = None
    tools: tuple[Tool, ...] = ()
    """With none, nothing is read as a call."""
    is_forced: bool = False
    """Whether the calls follow their syntax's grammar."""
    parallel: bool = True
    resumes: Literal["reasoning", "answer"] | None = None
    """The part of the reply that the prompt ends in."""


class ReplyStream:
    def __init__(self, stop: Sequence[str] = (), form: ReplyFormat | None = ReplyFormat()) -> None:
        """With no `form`, all is answer, just as it is written."""
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held_return = ""
        self._stop, self._reader = Scanner(stop), Reader()
        self._answer: list[str] = []
        self._reasoning: list[str] = []
        self._has_written: set[Sink] = set()
        self._form = form or ReplyFormat()
        self._syntax = self._form.syntax if self._form.tools else None
        self.calls = Calls(self._form.tools, self._form.is_forced, None if self._form.parallel else 1)
        self.has_ended = False
        """The model waits for its tools' results, or has made the one call that it may."""
        self._parser: Parsing[object] = self._parse() if form else self._reader.until((), self._add_answer)

    @property
    def stop_string(self) -> str | None:
        return self._stop.found

    def feed(self, data: bytes, final: bool = False) -> tuple[str, str]:
        """Return the new (answer, reasoning). Stop strings apply to the answer alone."""
        if self.stop_string:
            return "", ""
        self._reader.add(self._whole_characters(data, final), final)
        next(self._parser, None)
        if final and not self.stop_string:
            self._answer.append(self._stop.feed("", final=True))
        new = "".join(self._answer), "".join(self._reasoning)
        self._answer, self._reasoning = [], []
        return new

    def _parse(self) -> Parsing[None]:
        framing, reader = self._form.framing, self._reader
        ends = dict(framing.reasoning)
        if self._form.resumes == "answer":  # no line break is stripped, and no tag opens reasoning
            yield from reader.until([*filter(None, [framing.answer_end])], self._add_answer)
            yield from reader.until((), lambda _: None)
            return
        if self._form.reasoning_end:
            write = self._add_reasoning if self._form.resumes else self._section(self._add_reasoning)
            yield from reader.until([self._form.reasoning_end], write)
        elif header := (yield from reader.take(CHANNEL, *["to="] * framing.has_channels)):
            yield from self._parse_channels(header)
            return
        starts = [*ends, *filter(None, [framing.answer_start])]
        start = yield from reader.take(*starts, *filter(None, [framing.joint]))
        while True:
            if start in ends:
                yield from reader.until([ends[start]], self._section(self._add_reasoning))
            elif not start or start != framing.joint:
                if not (yield from self._parse_answer()):
                    return
                # All between one framed section and the next is framing.
                if not (start := (yield from reader.until(starts, lambda _: None))):
                    return
                continue
            start = yield from reader.take(*starts, *filter(None, [framing.joint]))

    def _parse_answer(self) -> Parsing[bool]:
        """Return whether more may follow."""
        reader, syntax, write = self._reader, self._syntax, self._section(self._add_answer)
        answer_end = self._form.framing.answer_end
        starts = (syntax.start, *syntax.other_starts) if syntax else ()
        markers = [one for one in (answer_end, *starts, syntax and syntax.end_of_reply) if one]
        while (marker := (yield from reader.until(markers, write))) and not self.stop_string:
            if not syntax or marker == answer_end:
                return True
            while marker and marker in starts:
                count = self.calls.count
                reader.mark()
                yield from syntax.read(reader, self.calls)
                reader.release(goes_back=self.calls.count == count)
                if self.calls.count == count:
                    write(marker)
                    break
                if self.calls.is_full:
                    self.has_ended = True
                    return False
                yield from reader.peek()
                marker = yield from reader.take(*starts)
            if marker == syntax.end_of_reply:
                self.has_ended = True
                return False
        return False

    def _parse_channels(self, start: str) -> Parsing[None]:
        """gpt-oss's messages. Those on the analysis channel, or to a tool that it was not given, are reasoning."""
        header = [start]
        while (yield from self._reader.until([CHANNEL_BODY], header.append)) and not self.stop_string:
            text, header = "".join(header), []
            recipient = match[1] if (match := _RECIPIENT.search(text)) else ""
            if self._syntax and recipient.startswith(_FUNCTIONS):
                self.calls.begin(recipient.removeprefix(_FUNCTIONS))
                yield from self._reader.json_value(self.calls.add)
                if self.calls.is_full:
                    self.has_ended = True
                    return
                continue
            is_reasoning = recipient or text.partition(CHANNEL)[2].lstrip().startswith("analysis")
            yield from self._reader.until(
                ["<|end|>"], self._section(self._add_reasoning if is_reasoning else self._add_answer)
            )

    def _section(self, sink: Sink) -> Sink:
        """It loses its first line breaks, and a blank line parts it from an earlier one of its kind."""
        has_begun = False

        def write(text: str) -> None:
            nonlocal has_begun
            if has_begun:
                sink(text)
            elif text := text.lstrip("\n"):
                sink("\n\n" * (sink in self._has_written) + text)
                self._has_written.add(sink)
                has_begun = True

        return write

    def _add_answer(self, text: str) -> None:
        if not self.stop_string:
            self._answer.append(self._stop.feed(text))

    def _add_reasoning(self, text: str) -> None:
        self._reasoning.append(text)

    def _whole_characters(self, data: bytes, final: bool) -> str:
        """A CR waits for its LF: alone it would be drawn as a control character."""
        text = self._held_return + self._decoder.decode(data, final)
        self._held_return = "\r" if text.endswith("\r") and not final else ""
        return text.removesuffix(self._held_return)
