"""gpt-oss's replies: a series of messages, each with a header that names its channel."""

from redkiln.engine.text.scanner import Scanner

OPENING = "<|channel|>"
_BODY_START, _BODY_END = "<|message|>", "<|end|>"


class ChannelSplitter:
    """The analysis channel is reasoning. The others are meant for the user."""

    def __init__(self) -> None:
        self._scanner = Scanner([_BODY_START])
        self._header: str | None = ""
        self._is_reasoning = False
        self._has_written = {True: False, False: False}

    def feed(self, text: str, final: bool) -> tuple[str, str]:
        """Return the new (answer, reasoning)."""
        written = {True: "", False: ""}
        while True:
            passed, rest = self._scanner.feed(text, final), self._scanner.rest
            if self._header is None:
                written[self._is_reasoning] += passed
            else:
                self._header += passed
            if rest is None:
                return written[False], written[True]
            if self._header is None:
                self._header, self._scanner = "", Scanner([_BODY_START])
            else:
                self._is_reasoning = self._header.partition(OPENING)[2].lstrip().startswith("analysis")
                written[self._is_reasoning] += "\n\n" * self._has_written[self._is_reasoning]
                self._has_written[self._is_reasoning] = True
                self._header, self._scanner = None, Scanner([_BODY_END])
            text = rest
